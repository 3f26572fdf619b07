"""Mistral's format: one list after a tag.

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
"""

from typing import Any

from ..form import CallFormat, Form, Reading
from ..rules import Rules
from ..scanner import Scanner
from . import json_calls


class TaggedList(CallFormat):
    def __init__(self, *tags: str, sign: str, result_role: str = "tool") -> None:
        """Any of the `tags` opens a list. The first is the one that we write."""
        self.tags = self.openings = tags
        self.sign, self.result_role = sign, result_role

    def read(self, text: Scanner, form: Form) -> Reading:
        yield from text.skip(*self.tags)
        yield from json_calls.read_calls(text, form, *self.tags)

    def grammar(self, rules: Rules, form: Form, may_talk: bool) -> str:
        return rules.among_text(dict.fromkeys(self.tags, json_calls.any_list(rules, form)), may_talk)

    def written(self, calls: list[tuple[str, Any]]) -> str:
        return f"{self.tags[0]}[{', '.join(json_calls.written(calls))}]"


MISTRAL = TaggedList("[TOOL_CALLS]", sign=r'\[TOOL_CALLS\]\s*\[\{"name"')
