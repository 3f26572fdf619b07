"""Hermes's format, which Qwen and SmolLM3 use. A model with no known format is told to use it too.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

from typing import Any

from ..form import CallFormat, Form, Reading
from ..rules import Rules
from ..scanner import Scanner
from . import json_calls

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    sign, tags, openings = r'<tool_call>\s*\{"name"', (OPEN, CLOSE), (OPEN,)

    def read(self, text: Scanner, form: Form) -> Reading:
        yield from text.skip(OPEN)
        yield from json_calls.read_calls(text, form, CLOSE, OPEN)
        yield from text.space()
        yield from text.skip(CLOSE)

    def grammar(self, rules: Rules, form: Form, may_talk: bool) -> str:
        rest = rf'"\n" {json_calls.any_one(rules, form)} "\n" {rules.tag(CLOSE)}'
        return rules.among_text({OPEN: rest}, may_talk)

    def written(self, calls: list[tuple[str, Any]]) -> str:
        return "\n".join(f"{OPEN}\n{call}\n{CLOSE}" for call in json_calls.written(calls))


HERMES = Hermes()
