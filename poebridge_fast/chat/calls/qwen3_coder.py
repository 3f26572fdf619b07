"""The format of Qwen3-Coder and Qwen3.5. The model often leaves out a tag.

<tool_call>
<function=f>
<parameter=x>
1
</parameter>
</function>
</tool_call>
"""

import json
import re
from typing import Any

from ..form import CallFormat, Form, MalformedError, Preview, Previewing, Reading
from ..rules import BITS, TEXT, Rules, either, holding, literal
from ..scanner import SPACE, Scanner, begun
from ..schemas import may_force_much
from . import json_calls
from .arguments import Arguments
from .bare_members import BareMembers
from .bare_values import BareValue
from .hermes import CLOSE, HERMES, OPEN

_FUNCTION, _END_FUNCTION, _KEY, _END_VALUE = "<function=", "</function>", "<parameter=", "</parameter>"
_NAME = r"^<>\n"  # a class of characters


class Qwen3Coder(CallFormat):
    sign, tags, openings = r"<tool_call>\s*<function=", (OPEN, CLOSE), (OPEN, _FUNCTION)

    def read(self, text: Scanner, form: Form) -> Reading:
        is_wrapped = bool((yield from text.skip(OPEN)))
        yield from text.space()
        if not (yield from text.skip(_FUNCTION)):
            yield from HERMES.read(text, form)
            return
        name = yield from text.run(_NAME)
        if not (name and (yield from text.skip(">")) and (is_wrapped or name in form.functions)):
            raise MalformedError
        arguments = Arguments(form.functions.get(name, {}))
        members = BareMembers(name, arguments)
        for step in _exact(text, members) if form.is_enforced else _mended(text, members, is_wrapped):
            if step is None or name in form.functions:
                yield step
        yield members.call()
        yield from text.space()
        yield from text.skip(CLOSE)

    def grammar(self, rules: Rules, form: Form, may_talk: bool) -> str:
        tagged, others = list[str](), list[str]()
        for name, function in form.functions.items():
            arguments, count = Arguments(function), len(tagged)
            arguments.check(rules)
            with rules.attempt():
                tagged.append(_function(rules, name, arguments))
            if len(tagged) == count:  # these tags cannot hold its schema, but JSON can
                others.append(json_calls.one(rules, name, arguments))
        close = rf'"\n" {rules.tag(CLOSE)}'
        rests = [f"{rules.rule(either(*tagged))} {close}"] if tagged else []
        wrapped = either(*(f"{literal(_FUNCTION)} {x}" for x in rests), *(f"{x} {close}" for x in others))
        # With no function to name, a bare opening is never read as a call.
        bare = {_FUNCTION: rests[0] if rests else '"\\n"'}
        return rules.among_text({OPEN: rf'"\n" {wrapped}', **bare}, may_talk)

    def written(self, calls: list[tuple[str, Any]]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [OPEN, f"{_FUNCTION}{name}>"]
            named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
            for key, value in named.items():
                text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
                lines += [f"{_KEY}{key}>", text, _END_VALUE]
            lines += [_END_FUNCTION, CLOSE]
        return "\n".join(lines)


def _function(rules: Rules, name: str, arguments: Arguments) -> str:
    """From the function's name to its closing tag. A line of a string never begins with a tag."""
    members = arguments.members(arguments.root)
    if members is None or not all(re.fullmatch(f"[{_NAME}]+", key) for key in (name, *members.schemas)):
        raise ValueError("the tags cannot hold this function")
    if len(members.required) > BITS and may_force_much(arguments.check(rules)):
        raise ValueError("its required members come in a fixed order, so the tags would force too much")
    tags = (_KEY, _END_VALUE, _END_FUNCTION)
    lines = f"~{holding(*(chr(10) + tag for tag in tags))} & ~({either(*map(literal, tags))} {TEXT})"

    def member(key: str, written: str) -> str:
        value = BareValue(arguments, key).grammar(rules, lines, f"\n{_END_VALUE}")
        return rf'{literal(_KEY)} {written} "\n" {value} "\n"'

    named = {key: literal(f"{key}>") for key in members.schemas}
    extra = ""
    if members.extra is not False:
        unnamed = " & ~".join([f"/[{_NAME}]+>/", *named.values()])
        extra = member("", rules.terminal(unnamed))
    body = members.grammar(rules, {key: member(key, text) for key, text in named.items()}, extra, "")
    return rf'{literal(f"{name}>")} "\n" {body} {literal(_END_FUNCTION)}'


def _exact(text: Scanner, members: BareMembers) -> Previewing[None]:
    """Read the keys and values that the grammar has shaped."""
    yield members.open()
    while (yield from text.skip(f"\n{_KEY}")):
        yield members.begin((yield from text.run(_NAME)))
        yield from text.skip(">\n")
        while piece := (yield from text.some(f"\n{_END_VALUE}")):
            yield members.add(piece)
        if (yield from text.skip(f"\n{_END_VALUE}")):
            yield members.end()
    if not (yield from text.skip(f"\n{_END_FUNCTION}")):
        raise MalformedError


def _mended(text: Scanner, members: BareMembers, is_wrapped: bool) -> Previewing[None]:
    """Read keys and values that may lack a closing tag, or hold tags themselves.

    A tag ends a value if it follows the value's closing tag. It also does at the start of a line, if it has
    a parameter's name or ends the call. Inside a function that a value quotes, no tag counts.
    """
    yield members.open()
    value, depth = _LooseValue(members, None), 0
    while True:
        pieces = []
        while piece := (yield from text.some(_FUNCTION, _END_FUNCTION, _KEY)):
            pieces.append(piece)
            yield from value.add(piece)
        between = "".join(pieces)
        is_closed = not depth and (value.key is None or between.rstrip(SPACE).endswith(_END_VALUE))
        begins_line = not depth and between.endswith("\n")
        if not (tag := (yield from text.skip(_FUNCTION, _END_FUNCTION, _KEY))):
            raise MalformedError
        if tag == _END_FUNCTION:
            rest = yield from text.space()
            ends_call = (yield from text.peek(OPEN, CLOSE, _FUNCTION)) or (yield from text.is_at_end())
            if (is_closed or begins_line) if ends_call else (is_closed and not is_wrapped):
                yield from value.end()
                return
            depth = max(depth - 1, 0)
        else:
            name = yield from text.run(_NAME)
            rest = name + (is_whole := (yield from text.skip(">")))
            depth += bool(is_whole and tag == _FUNCTION)
            is_named = begins_line and name in members.arguments.properties
            if is_whole and tag == _KEY and (is_closed or is_named):
                yield from value.end()
                yield members.begin(name)
                value = _LooseValue(members, name)
                continue
        yield from value.add(tag + rest)


class _LooseValue:
    """Passes on the text after a key, without the newline at each end and the closing tag, if it has them."""

    def __init__(self, members: BareMembers, key: str | None) -> None:
        """With no `key`, the text is what precedes the first key, and must be blank."""
        self._members, self.key = members, key
        self._pieces: list[str] = []
        self._held: list[str] = []  # the end of the text, which is dropped if the value ends with it
        self._is_closed, self._has_begun = False, False

    def add(self, piece: str) -> Previewing[None]:
        self._pieces.append(piece)
        self._held.append(piece)
        if self.key is None or (self._is_closed and not piece.strip(SPACE)):
            return
        words = (text := "".join(self._held)).rstrip(SPACE)
        self._is_closed = words.endswith(_END_VALUE)
        end = len(words) - len(_END_VALUE) if self._is_closed else len(text) - begun(text, [_END_VALUE])
        end -= text.endswith("\n", 0, end)
        self._held = [text[end:]]
        yield self._pass_on(text[:end])

    def end(self) -> Previewing[None]:
        """A value whose own tags may have been meant as the call's is refused."""
        text = "".join(self._pieces)
        if self.key is None:
            self._members.is_malformed |= bool(text.strip(SPACE))
            return
        closings = text.count(_END_VALUE) - self._is_closed
        self._members.is_malformed |= text.count(_KEY) > closings or (closings > 0 and not self._is_closed)
        yield self._pass_on("" if self._is_closed else "".join(self._held).removesuffix("\n"))
        yield self._members.end()

    def _pass_on(self, text: str) -> Preview:
        own = text if self._has_begun else text.removeprefix("\n")
        self._has_begun |= bool(text)
        return self._members.add(own)


QWEN3_CODER = Qwen3Coder()
