"""`response_format` and `tool_choice` as a grammar for a whole reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from . import schemas
from .dialect import CallFormat, Form, Tags


def of_reply(form: Form, wanted: Any, tool_choice: Any, added: Mapping[str, int]) -> str | None:
    """For the `wanted` response_format; None if any text will do.

    `added` has the ids of the tags that are tokens of their own.
    """
    calls, must_call = form.calls, tool_choice != "auto"
    if not (wanted or (calls and (must_call or any(f.get("strict") for f in form.functions.values())))):
        return None
    rules = _Rules(added)
    if calls is None:
        body = rules.answer(wanted)
    elif must_call:
        body = f"{rules.tag(calls.tags.open)} {rules.calls(form, calls)}"
    elif wanted:
        body = f"{rules.answer(wanted)} | {rules.tag(calls.tags.open)} {rules.calls(form, calls)}"
    elif calls.tags.open:
        body = f"TEXT | {rules.text_until(calls.tags.open)} {rules.calls(form, calls)}"
    else:
        body = rf"/[^{{\s](?s:.)*/ | {rules.calls(form, calls)}"
    thought = "" if form.thought is None else rules.thought(form.thought, form.in_thought)
    return "\n".join([f"start: {thought} ({body})", "TEXT: /(?s:.)*/", *rules.lines])


class _Rules:
    """Each method returns an expression, and adds the rules that it names to `lines`."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added, self.lines, self._budget = added, list[str](), schemas.Budget()

    def tag(self, tag: str) -> str:
        return f"<[{self._added[tag]}]>" if tag in self._added else _literal(tag)

    def text_until(self, tag: str) -> str:
        return (
            f"TEXT {self.tag(tag)}" if tag in self._added else self._rule(f"TEXT {_literal(tag)}", "[lazy]")
        )

    def thought(self, tags: Tags, is_open: bool) -> str:
        rest = rf"{self.text_until(tags.close)} /[\n ]{{1,4}}/?"
        return rest if is_open else f"({self.tag(tags.open)} {rest})?"

    def answer(self, response_format: Any) -> str:
        if response_format["type"] == "json_object":
            return self._json({"type": "object"}, is_strict=True)
        wanted = response_format["json_schema"]
        return self._json(wanted["schema"], wanted.get("strict") is not False)

    def calls(self, form: Form, calls: CallFormat) -> str:
        """All that follows the first opening tag."""
        one = self._rule(
            " | ".join(self._call(name, x, calls.arguments) for name, x in form.functions.items())
        )
        if calls.is_list:
            return f'" "? "[" {one} {"" if form.one_call else f"({_COMMA} {one})*"} "]"'
        if not calls.tags.open:
            return one
        rest = f"{_NEWLINE} {one} {_NEWLINE} {self.tag(calls.tags.close)}"
        return rest if form.one_call else f"{rest} ({_NEWLINE} {self.tag(calls.tags.open)} {rest})*"

    def _call(self, name: str, function: dict[str, Any], key: str) -> str:
        schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema = {"additionalProperties": False} | schema  # a function takes no arguments but its own
        head = _literal(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": ')
        return f'{head} {self._json(schema, bool(function.get("strict")))} "}}"'

    def _json(self, schema: dict[str, Any], is_strict: bool) -> str:
        return self._rule(schemas.expression(schema, is_strict, self._budget))

    def _rule(self, expression: str, attributes: str = "") -> str:
        self.lines.append(f"{(name := f'rule{len(self.lines)}')}{attributes}: {expression}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


_COMMA, _NEWLINE = _literal(", "), _literal("\n")
