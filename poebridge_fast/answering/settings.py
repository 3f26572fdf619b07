"""A prompt's settings: the flags, over its record's own, over the pair's defaults. It needs no torch."""

import argparse
from typing import Any

from ..batch import cells
from ..cli import arguments
from ..config import SAMPLING, check_settings
from . import extras

Settings = dict[str, Any]

# The command applies these itself. All other settings are arguments of `fast_generate`.
PROMPTING = ("system_prompt", "stop", "chat_template_kwargs")
OWN = (*SAMPLING, *PROMPTING)  # those that a record can have of its own
MODEL_FLAGS = ("dtype", "draft_dtype", "quantize", "draft_quantize")
_TEMPLATE_FIELDS = ("tools", "documents")  # a record's fields that are arguments of the chat template
_FIELDS = {name: name for name in OWN} | {
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "system": "system_prompt",
}
# Other servers' fields that would change an answer, with the values at which they would not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "function_call": ("auto",),
    "no_repeat_ngram_size": (0,),
    **dict.fromkeys(("best_of", "num_beams", "num_return_sequences", "typical_p"), (1,)),
    **dict.fromkeys(("structured_outputs", "stop_token_ids", "allowed_token_ids", "bad_words"), ({},)),
    **{f"guided_{name}": () for name in ("json", "regex", "choice", "grammar")},
}


def from_flags(args: argparse.Namespace) -> Settings:
    return arguments.given(args) | arguments.given(args, PROMPTING)


def take(record: dict[str, Any], flags: Settings, origin: str) -> tuple[Settings, list[str]]:
    """Move a record's settings out of it, and lay the flags over them. Name those that flags overrode."""
    own: Settings = extras.take(record, origin)
    overridden = []
    for field, name in _FIELDS.items():
        if field in record and name not in own:
            value = _value(name, record.pop(field))
            if name in flags and name != "chat_template_kwargs":
                overridden += [field] if value != flags[name] else []
            else:
                _check(name, value, f'{origin}: "{field}"')
                own[name] = value
    fields = {
        field: cells.parsed(record.pop(field)) for field in _TEMPLATE_FIELDS if _lists_objects(record, field)
    }
    template, given = fields | own.pop("chat_template_kwargs", {}), flags.get("chat_template_kwargs", {})
    overridden += [name for name in given if template.get(name, given[name]) != given[name]]
    return overlaid(own | ({"chat_template_kwargs": template} if template else {}), flags), overridden


def overlaid(own: Settings, flags: Settings) -> Settings:
    """A flag takes the place of a setting, but the chat template's arguments are merged."""
    template = own.get("chat_template_kwargs", {}) | flags.get("chat_template_kwargs", {})
    return own | flags | ({"chat_template_kwargs": template} if template else {})


def setting_of(field: str) -> str:
    """For a field that a flag has overridden."""
    return _FIELDS.get(field, "chat_template_kwargs")


def decoding(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in (*PROMPTING, *extras.NEUTRAL)}


def unsupported(record: dict[str, Any]) -> list[str]:
    values = (
        (name, cells.number(cells.parsed(x), False)) for name, x in record.items() if name in _UNSUPPORTED
    )
    return [name for name, x in values if x not in ("", [], *_UNSUPPORTED[name])]


def _lists_objects(record: dict[str, Any], field: str) -> bool:
    value = cells.parsed(record.get(field))
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _value(name: str, value: Any) -> Any:
    if name in SAMPLING:
        value = cells.number(value, is_whole=SAMPLING[name].kind is int)
        return 0 if (name, value) == ("top_k", -1) else value
    if name == "stop" and isinstance(value, str):
        listed = cells.parsed(value) if isinstance(value, cells.Cell) else None
        return listed if isinstance(listed, list) else [value] * bool(value)
    return value if name == "system_prompt" else cells.parsed(value)


def _check(name: str, value: Any, origin: str) -> None:
    if name in SAMPLING:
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
