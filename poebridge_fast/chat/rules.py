"""Writing a grammar in llguidance's dialect of Lark."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import schemas

TEXT, SPACE = "/(?s:.)*/", r"/[ \t\r\n]*/"
BITS = 64  # in a rule's parameter


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"


def holding(*marks: str) -> str:
    """Any text with one of the marks in it."""
    return f"({TEXT} {either(*map(literal, marks))} {TEXT})"


class Rules:
    """Most methods return an expression, and define the rules that it names."""

    def __init__(self, added: Mapping[str, int]) -> None:
        """`added` has the ids of the special tokens. Any other tag is text."""
        self.added, self._count = added, 0
        self._lines: dict[str, str] = {}  # by name
        self._names: dict[str, str] = {}  # by expression
        self._wholes, self._parts = schemas.Budget(), schemas.Budget()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines.values()])

    def name(self) -> str:
        """For a rule that is defined later."""
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, expression: str, attributes: str = "") -> str:
        self._lines[name] = f"{name}{attributes}: {expression}"
        return name

    def rule(self, expression: str) -> str:
        if self._names.get(expression) not in self._lines:
            self._names[expression] = self.define(self.name(), expression)
        return self._names[expression]

    def terminal(self, expression: str) -> str:
        """One lexeme. Only there may `&` and `~` be used."""
        if self._names.get(key := f"TERMINAL {expression}") not in self._lines:
            self._names[key] = self.define(self.name().upper(), expression)
        return self._names[key]

    def lazy(self, expression: str) -> str:
        """A lexeme that ends at its first match, even if another could go on."""
        return self.define(self.name(), self.terminal(expression), "[lazy]")

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A ValueError ends the block, and takes back the rules that it defined."""
        count = len(self._lines)
        try:
            yield
        except ValueError:
            while len(self._lines) > count:
                self._lines.popitem()

    def whole(self, schema: dict[str, Any], is_strict: bool) -> str:
        """The right side of a rule for a schema that a client sent. It raises if the schema is refused."""
        return schemas.expression(schema, is_strict, self._wholes)

    def part(self, schema: dict[str, Any], is_strict: bool) -> str:
        """A rule for a part of a schema that `whole` has taken."""
        return self.rule(schemas.expression(schema, is_strict, self._parts))

    def charge(self, schema: dict[str, Any]) -> None:
        """For a part that is written without `part`. Many links to one part must not swell the grammar."""
        schemas.expression(schema, False, self._parts)

    def tried(self, name: str) -> str:
        """The rule, if llguidance can compile it. It raises otherwise."""
        if cause := schemas.Trials().fault("\n".join([name, *self._lines.values()])):
            raise ValueError(cause)
        return name

    def tag(self, tag: str) -> str:
        return f"<[{self.added[tag]}]>" if tag in self.added else literal(tag)

    def text_until(self, tag: str) -> str:
        """A parser sees only text, so a tag that is a token counts when other tokens spell it, too."""
        spelt = self.lazy(f"{TEXT} {literal(tag)}")
        return either(spelt, f"{TEXT} {self.tag(tag)}") if tag in self.added else spelt

    def among_text(self, calls: Mapping[str, str], may_talk: bool) -> str:
        """Calls with any text after each. `calls` has what follows each opening tag, the usual one first.

        Since any text may follow a call, only a whole tag commits the model to another.
        """
        rests = {tag: self.rule(rest) for tag, rest in calls.items()}
        more = f"{either(*(f'{self.text_until(tag)} {rest}' for tag, rest in rests.items()))}* {TEXT}"
        tag, rest = next(iter(rests.items()))
        return more if may_talk else f"{self.tag(tag)} {rest} {more}"

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], extra: str, between: str, keeps_order: bool
    ) -> str:
        """Each member at most once, in any order, and `extra` any number of times.

        If it `keeps_order`, each required member follows the required one before it.

        A rule's parameter has a bit for each member that has been written. Where the bits run out, required
        members come first, and optional ones may be repeated.
        """
        leading, required = (
            (required[:-BITS], required[-BITS:]) if keeps_order else (required[BITS:], required[:BITS])
        )
        counted = [*required, *optional]
        steps = [(each, f"set_bit({i})", f"%if bit_clear({i})") for i, each in enumerate(counted[:BITS])]
        for i in range(1, len(required) if keeps_order else 0):
            steps[i] = (*steps[i][:2], f"%if and(bit_clear({i}), bit_set({i - 1}))")
        steps += [(each, "_", "") for each in (*counted[BITS:], extra) if each]
        if not steps:
            return '""'
        member, rest = self.name(), self.name()
        self.define(member, " | ".join(f"{x} {rest}::{bits} {when}" for x, bits, when in steps), "::_")
        # With every member written, a separator would lead nowhere.
        has_room = f"%if not(is_ones([0:{len(steps)}]))" if steps[-1][2] else ""
        has_all = f"%if is_ones([0:{len(required)}])" if required else ""
        self.define(rest, f'{between} {member}::_ {has_room} | "" {has_all}', "::_")
        start = self.rule("".join(f"{each} {between} " for each in leading) + f"{member}::0x0")
        return start if required else f"{start}?"
