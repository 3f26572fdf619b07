"""A table's cells. Each is text, and the field that it lands in says what that text means."""

import ast
import contextlib
import json
import re
from typing import Any

from ..answering.fields import FIELDS

_WHOLE = ("max_new_tokens", "min_new_tokens", "top_k", "seed")


class Cell(str):
    """Unlike a string in JSON, it may stand for a number, a list or an object."""


def typed(field: str, value: Any) -> Any:
    """What a request would hold in this field, if it is one of a request's."""
    if field == "stop_token_ids":
        return _ids(parsed(value))
    if field not in FIELDS or not isinstance(value, str):
        return value
    match FIELDS[field].setting:
        case "system_prompt" | "cache_salt":
            return value
        case "stop":
            return listed if isinstance(value, Cell) and isinstance(listed := parsed(value), list) else value
        case setting:
            truth = {"true": True, "false": False}.get(value.strip().lower())
            return number(parsed(value), setting in _WHOLE) if truth is None else truth


def _ids(value: Any) -> Any:
    if isinstance(value, list):
        return [number(each, is_whole=True) for each in value]
    return value if "," in str(value) else number(value, is_whole=True)  # 151,645 could be one id or two


def parsed(value: Any) -> Any:
    """The list or object that a string holds as JSON, or a cell as pandas writes it; else itself."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval) if isinstance(value, Cell) else (json.loads,):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                if isinstance(found := parse(value.strip()), list | dict):
                    return found
    return value


def number(value: Any, is_whole: bool) -> Any:
    """As people write them: .5, 0,5, 95%, 1e-2, 64.0 and 1,000. What is no number, or two, stays as it is."""
    if isinstance(value, str):
        text = re.sub(r"\s", "", value).replace("\N{MINUS SIGN}", "-")
        if is_whole and re.fullmatch(r"\d{1,3}\.\d{3}", text):  # a thousand to some, and one to others
            return value
        is_grouped = is_whole and re.fullmatch(r"\d{1,3}([,']\d{3})+", text)
        text = re.sub("[,']", "", text) if is_grouped else text.replace(",", ".")
        with contextlib.suppress(ValueError):
            if text.removeprefix("-").isdecimal():  # a float would round a large seed
                return int(text)
            value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    return int(value) if isinstance(value, float) and value.is_integer() else value
