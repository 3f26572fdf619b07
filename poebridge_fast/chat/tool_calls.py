"""Reading tool calls out of a model's text."""

import contextlib
import json
import re
import secrets
import string
from typing import Any, NamedTuple

from .dialect import Form

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON

    def as_openai(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


def read_calls(body: str, form: Form) -> list[ToolCall]:
    """From the text between a call's tags. None at all, unless the whole of it is well formed."""
    try:
        tagged = _FUNCTION.fullmatch(body := body.strip())
        found = _from_tags(tagged[1], tagged[2], form) if tagged else json.loads(body, strict=False)
        calls = [_call(each) for each in (found if isinstance(found, list) else [found])]
    except (ValueError, RecursionError):
        return []
    # With no tag, only the name tells a call from an answer in JSON.
    is_bare = form.calls is not None and not form.calls.tags.open
    return [] if is_bare and any(call.name not in form.functions for call in calls) else calls


def _call(found: Any) -> ToolCall:
    if not (isinstance(found, dict) and isinstance(found.get("name"), str)):
        raise ValueError("not a call")
    arguments = found.get("arguments", found.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Mistral's templates take back only ids of nine letters and digits.
    own_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(own_id, *(x.encode(errors="backslashreplace").decode() for x in (found["name"], text)))


def _from_tags(name: str, body: str, form: Form) -> dict[str, Any]:
    """Qwen3-Coder's form, in which only the schema tells a string from a number."""
    schemas = (form.functions.get(name, {}).get("parameters") or {}).get("properties")
    arguments = dict[str, Any](_PARAMETER.findall(body))
    for key, text in arguments.items():
        schema = schemas.get(key) if isinstance(schemas, dict) else None
        if isinstance(schema, dict) and not _takes_string(schema):
            with contextlib.suppress(ValueError):
                arguments[key] = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text)
    return {"name": name, "arguments": arguments}


def _takes_string(schema: dict[str, Any]) -> bool:
    choices = schema.get("anyOf") if isinstance(schema.get("anyOf"), list) else None
    return any(isinstance(each, dict) and "string" in str(each.get("type")) for each in choices or [schema])
