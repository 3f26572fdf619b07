"""Llama 3's format: the answer begins with its calls, and no tag marks them.

{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}
"""

from typing import Any

from ..form import CallFormat, Form, MalformedError, Reading
from ..rules import SPACE, TEXT, Rules
from ..scanner import Scanner
from . import json_calls

_PYTHON_TAG = "<|python_tag|>"  # a special token that may come first. It has no text


class Llama3(CallFormat):
    sign, openings, opens_anywhere = r'\{"name": "probe", "parameters": \{"x"', ("{",), False

    def read(self, text: Scanner, form: Form) -> Reading:
        while (yield from text.peek("{")):
            # Beside a `response_format`, only what follows the object tells a call from an answer.
            call = yield from json_calls.read_call(text, () if form.may_be_json else form.functions)
            is_answer = form.may_be_json and (yield from text.peek("\n"))
            yield from text.space()
            # Only its name tells a call from an answer in JSON.
            if is_answer or call.name not in form.functions or (yield from text.peek(",", "}")):
                raise MalformedError
            yield call
            yield from text.skip(";")
            yield from text.space()

    def grammar(self, rules: Rules, form: Form, may_talk: bool) -> str:
        call = json_calls.any_one(rules, form, "parameters")
        tag = f"{rules.tag(_PYTHON_TAG)}?" if _PYTHON_TAG in rules.added else ""
        if form.may_be_json:
            return f'{tag} {call} ("; " {call})*'
        between = rules.terminal(f'{SPACE} ";"? {SPACE}')
        prose = rules.terminal(f"{TEXT} & ~({between} /[{{}},]/ {TEXT})")
        calls = f"{tag} {call} ({between} {call})* {prose}"
        words = rules.terminal(f'{TEXT} & ~({SPACE} "{{" {TEXT})')
        return f"{words} | {SPACE} {calls}" if may_talk else calls

    def written(self, calls: list[tuple[str, Any]]) -> str:
        return "; ".join(json_calls.written(calls, "parameters"))


LLAMA3 = Llama3()
