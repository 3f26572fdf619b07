"""Settings from OpenAI's API that generate() lacks. A record or a request gives them; no flag does."""

from typing import Any

from .. import checks
from ..batch import cells

# Each with the value at which it changes nothing.
NEUTRAL: dict[str, Any] = {
    "response_format": {"type": "text"},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "ignore_eos": False,
}


def take(record: dict[str, Any], origin: str) -> dict[str, Any]:
    """Move them out of a record, and return those that have an effect."""
    found = {}
    for name, neutral in NEUTRAL.items():
        if name in record and (name != "parallel_tool_calls" or "tool_choice" in found):
            value = _from_cell(name, record.pop(name))
            if value not in (neutral, "", []):
                try:
                    found[name] = _checked(name, value)
                except (TypeError, ValueError) as error:
                    raise ValueError(f'{origin}: "{name}"{str(error).removeprefix(name)}') from error
    return found


def _from_cell(name: str, value: Any) -> Any:
    if isinstance(NEUTRAL[name], bool) and isinstance(value, str):
        return {"true": True, "1": True, "false": False, "0": False}.get(value.strip().lower(), value)
    return cells.number(value, is_whole=False) if name.endswith("_penalty") else cells.parsed(value)


def _checked(name: str, value: Any) -> Any:
    match name, value:
        case "response_format", {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's form
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case "response_format", {"type": "json_object"} | {
            "type": "json_schema",
            "json_schema": {"schema": dict()},
        }:
            return value
        case "response_format", _:
            raise ValueError(
                ' must have the "type" "text" or "json_object", or "json_schema" with a "json_schema" '
                'that holds a "schema"'
            )
        case "tool_choice", "none" | "required" | {"type": "function", "function": {"name": str()}}:
            return value
        case "tool_choice", _:
            raise ValueError(
                ' must be "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'
            )
        case "logit_bias", dict() if all(str(token).isdecimal() for token in value):
            for bias in value.values():
                checks.number(name, bias, -100, 100)
            return {str(int(token)): bias for token, bias in value.items()}
        case "logit_bias", _:
            raise ValueError(" must be an object from token ids to numbers")
        case "presence_penalty" | "frequency_penalty", _:
            checks.number(name, value, -2, 2)
        case _:
            checks.choice(name, value, (True, False))
    return value
