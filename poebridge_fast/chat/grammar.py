"""`response_format`, `tool_choice` and strict functions as a grammar for a whole reply."""

import re
from collections.abc import Mapping
from typing import Any

from .form import Form, Tags
from .key_order import Schema
from .rules import SPACE, Rules, either, literal


def of_reply(form: Form, wanted: Any, added: Mapping[str, int]) -> str | None:
    """For the `wanted` response_format; None if any text will do.

    `added` has the ids of the special tokens.
    """
    if not (wanted or form.is_enforced):
        return None
    if wanted and wanted["type"] in ("regex", "choice") and form.calls:
        raise ValueError(f'a {wanted["type"]} cannot shape an answer that may be a call: leave out "tools"')
    rules = Rules(added)
    bodies = [form.calls.grammar(rules, form, form.may_talk)] if form.calls else []
    if wanted and not form.must_call:
        # Where a call has no tag, JSON that looks like one is told from it by a newline at its end.
        ending = literal("\n") if form.calls and not form.calls.opens_anywhere else ""
        bodies.append(f"{_answer(rules, wanted)} {ending}")
    may_talk = not wanted and form.may_talk
    thought = _thought(rules, form.thought, form.in_thought, may_talk) if form.thought else ""
    return rules.grammar(f"{thought} {either(*bodies)}")


def _thought(rules: Rules, tags: Tags, is_open: bool, may_talk: bool) -> str:
    """Where text may come in its place, a thought opens wherever the parser would take it to."""
    rest = rf"{rules.text_until(tags.close)} /[\n ]{{1,4}}/?"
    if is_open:
        return rest
    opening = rules.tag(tags.open)
    if may_talk:
        spelt = rules.lazy(f"{SPACE} {literal(tags.open)}")
        opening = either(spelt, f"{SPACE} {opening}") if tags.open in rules.added else spelt
    return f"({opening} {rest})?"


def _answer(rules: Rules, response_format: Any) -> str:
    if (kind := response_format["type"]) in ("regex", "choice"):
        given = response_format[kind]
        rules.charge({"enum": given} if kind == "choice" else {"const": given})  # so a schema's limits hold
        return rules.terminal(either(*map(literal, given)) if kind == "choice" else _pattern(given))
    wanted = response_format["json_schema"] if response_format["type"] == "json_schema" else {}
    root, is_strict = wanted.get("schema", {"type": "object"}), bool(wanted.get("strict"))
    return Schema(root, is_strict, '"response_format"', is_answer=True).as_json(rules)


def _pattern(pattern: str) -> str:
    """It must match the whole answer, so anchors at its ends say nothing."""
    from llguidance import regex_to_lark

    bare = re.sub(r"(?<!\\)((?:\\\\)*)\$\Z", r"\1", pattern.removeprefix("^"))
    return f"/(?:{regex_to_lark(bare, 'dw')})/"
