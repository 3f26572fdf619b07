"""A prompt's settings: the flags, over its record's own, over the pair's defaults. It needs no torch."""

import argparse
import os
from dataclasses import asdict
from typing import Any

from .. import presets
from ..config import BOUNDS, BY_DRAFTER, Options, check_settings
from . import arguments
from .records import parsed

Settings = dict[str, Any]

# The command applies these itself. All other settings are arguments of `fast_generate`.
PROMPTING = ("system_prompt", "stop", "chat_template_kwargs")
_TEMPLATE_FIELDS = ("tools", "documents")  # a record's fields that are arguments of the chat template
_FIELDS = {name: name for name in (*arguments.SETTINGS, *PROMPTING)} | {
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "system": "system_prompt",
}


def from_flags(args: argparse.Namespace) -> Settings:
    return arguments.given(args) | arguments.given(args, PROMPTING)


def take(record: dict[str, Any], flags: Settings, origin: str) -> tuple[Settings, list[str]]:
    """Move a record's settings out of it, and lay the flags over them. Name those that flags overrode."""
    own: Settings = {}
    overridden = []
    for field, name in _FIELDS.items():
        if field in record and name not in own:
            value = _value(name, record.pop(field))
            if name in flags and name != "chat_template_kwargs":
                overridden += [field] if value != flags[name] else []
            else:
                _check(name, value, f'{origin}: "{field}"')
                own[name] = value
    fields = {field: parsed(record.pop(field)) for field in _TEMPLATE_FIELDS if _lists_objects(record, field)}
    template, given = fields | own.pop("chat_template_kwargs", {}), flags.get("chat_template_kwargs", {})
    overridden += [name for name in given if template.get(name, given[name]) != given[name]]
    return own | flags | ({"chat_template_kwargs": template | given} if template else {}), overridden


def decoding(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in PROMPTING}


def of_run(args: argparse.Namespace, names: tuple[str, str] | None) -> dict[str, Settings]:
    """The "models" and "settings" that an answer records, before its prompt's are laid over them.

    Defaults are spelt out, so that naming one is no change. Some need the pair, and are absent without it.
    Those that go by the drafter's kind are always absent.
    """
    common = {name: value for name, value in asdict(Options()).items() if name not in BY_DRAFTER}
    common |= dict.fromkeys(PROMPTING) | {"chat_template": not args.no_chat_template}
    dtypes = {"dtype": args.dtype, "draft_dtype": args.draft_dtype or args.dtype}
    common |= {name: dtype or "auto" for name, dtype in dtypes.items()}
    common["quantize"] = None if args.quantize == "none" else args.quantize
    if args.draft_quantize is not None:  # or else the drafter and its device decide
        common["draft_quantize"] = None if args.draft_quantize == "none" else args.draft_quantize
    if names is None:
        return {"models": {}, "settings": common}
    draft, target = (
        os.path.abspath(n) if n not in (presets.TOY, presets.TOY_BLOCK) and os.path.isdir(n) else n
        for n in names
    )
    defaults = dict.fromkeys(arguments.SETTINGS) | presets.settings(*names)
    del defaults["do_sample"]  # always on: a temperature of 0 is greedy
    return {"models": {"draft": draft, "target": target}, "settings": common | defaults}


def _lists_objects(record: dict[str, Any], field: str) -> bool:
    value = parsed(record.get(field))
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _value(name: str, value: Any) -> Any:
    if name == "system_prompt":
        return value
    if name == "stop" and isinstance(value, str):
        return listed if isinstance(listed := parsed(value), list) else [value]
    value = parsed(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value  # pandas writes 64.0


def _check(name: str, value: Any, origin: str) -> None:
    if name in BOUNDS:
        try:
            check_settings(**{name: value})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{origin}{str(error).removeprefix(name)}") from error
    elif name == "system_prompt" and not isinstance(value, str):
        raise ValueError(f"{origin} must be a string")
    elif name == "stop" and not (isinstance(value, list) and all(isinstance(s, str) and s for s in value)):
        raise ValueError(f"{origin} must be a string or a list of strings, none of them empty")
    elif name == "chat_template_kwargs" and not isinstance(value, dict):
        raise ValueError(f'{origin} must be an object such as {{"enable_thinking": false}}')
