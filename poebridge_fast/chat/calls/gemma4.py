"""Gemma 4's format. Keys are bare, and a string stands between two tokens with nothing escaped.

<|tool_call>call:f{x:1,y:[<|"|>a<|"|>]}<tool_call|><|tool_response>

Any key or value may also be JSON, which is how the grammar holds what this syntax cannot.
"""

import json
import re
from typing import Any

from ..form import CallFormat, Form, MalformedError, Previewing, Reading
from ..rules import Rules, either, literal
from ..scanner import SPACE, Scanner
from . import json_calls
from .bare_values import WORDS
from .gemma4_arguments import PUNCTUATION, QUOTE, GemmaArguments

_OPEN, _CLOSE, _RESULT, _CALL = "<|tool_call>", "<tool_call|>", "<|tool_response>", "call:"
_NAME = r"^{<\n"  # a class of characters


class Gemma4(CallFormat):
    sign, tags = re.escape(_OPEN + _CALL), (_OPEN, _CLOSE, QUOTE, _RESULT)
    openings, handovers = (_OPEN,), (_RESULT,)

    def read(self, text: Scanner, form: Form) -> Reading:
        yield from text.skip(_OPEN)
        yield from text.space()
        if not ((yield from text.skip(_CALL)) and (name := (yield from text.run(_NAME)))):
            raise MalformedError
        pieces = []
        for step in _as_json(text, name):
            pieces += [step.text] if step else []
            if step is None or name in form.functions:
                yield step
        yield from text.space()
        if not ((yield from text.peek(_CLOSE, _OPEN, _RESULT)) or (yield from text.is_at_end())):
            raise MalformedError
        yield json_calls.call_of(name, "".join([*pieces, "}"]))
        yield from text.skip(_CLOSE)

    def grammar(self, rules: Rules, form: Form, may_talk: bool) -> str:
        calls = []
        for name, function in form.functions.items():
            if not re.fullmatch(f"[{_NAME}]+", name):
                raise ValueError(f'Gemma cannot call "{name}": give the tool a name with no {{, < or newline')
            calls.append(f"{literal(_CALL + name)} {GemmaArguments(function).as_json(rules)}")
        whole = rules.among_text({_OPEN: f"{either(*calls)} {rules.tag(_CLOSE)}"}, may_talk)
        return f"{whole} {rules.tag(_RESULT)}?" if _RESULT in rules.added else whole

    def written(self, calls: list[tuple[str, Any]]) -> str:
        named = ((name, each if isinstance(each, dict) else {"arguments": each}) for name, each in calls)
        return "".join(f"{_OPEN}{_CALL}{name}{_written(arguments)}{_CLOSE}" for name, arguments in named)


def _as_json(text: Scanner, name: str) -> Previewing[None]:
    """Read an object, and preview all of its JSON but the closing brace. Its syntax is checked later."""
    if not (yield from text.skip("{")):
        raise MalformedError
    yield json_calls.preview_of(name, "{")
    depth = 1
    while True:
        word = (yield from text.run(f"^{PUNCTUATION}")).strip(SPACE)
        mark = yield from text.skip(QUOTE, *'{}[],:"')
        depth += (mark in ("{", "[")) - (mark in ("}", "]"))
        if not mark or (not depth and mark != "}"):
            raise MalformedError
        if word and mark == ":":
            word = f'"{json_calls.escaped(word)}"'
        yield json_calls.preview_of(name, json.dumps(WORDS[word]) if word in WORDS else word)
        if not depth:
            return
        yield json_calls.preview_of(name, {QUOTE: '"', ",": ", ", ":": ": "}.get(mark, mark))
        if mark == '"':
            yield from json_calls.rest_of_string(text, name)
        elif mark == QUOTE:
            while piece := (yield from text.some(QUOTE)):
                yield json_calls.preview_of(name, json_calls.escaped(piece))
            if (yield from text.skip(QUOTE)):
                yield json_calls.preview_of(name, '"')


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_written(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    is_plain = isinstance(value, str) and QUOTE not in value
    return f"{QUOTE}{value}{QUOTE}" if is_plain else json.dumps(value, ensure_ascii=False)


GEMMA4 = Gemma4()
