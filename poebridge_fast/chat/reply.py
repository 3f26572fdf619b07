"""One answer as it grows: its reasoning, its content and its tool calls.

It reads a token at a time, so the result is the same however many tokens each round makes.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..engine.sequence import Delta, Logprobs
from .completion import Completion, begun
from .dialect import Form
from .tool_calls import ToolCall, read_calls


class Token(NamedTuple):
    id: int
    offset: int  # where its text begins
    logprobs: Logprobs


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if log-probabilities were asked for

    def __iadd__(self, later: "Parts") -> "Parts":
        for name, value in vars(later).items():
            vars(self)[name] += value
        return self

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Reply:
    """`add` takes a sequence's deltas, until there is a `finish_reason`."""

    def __init__(self, completion: Completion, form: Form, budget: int) -> None:
        self.completion, self._parser, self._budget = completion, Parser(form), budget
        self._parsed = 0  # characters
        self._tokens: deque[Token] = deque()  # those whose text has not settled
        self.finish_reason: str | None = None

    def add(self, delta: Delta) -> Parts:
        """Return what has become certain."""
        completion, parser, parts = self.completion, self._parser, Parts()
        for i, token in enumerate(delta.tokens):
            if delta.logprobs and token not in completion.end_ids:
                self._tokens.append(Token(token, len(completion.text), delta.logprobs[i]))
            completion.add(token)
            if completion.stopped:
                break
            self._parse(completion.settled(), parts)
            if parser.is_done:
                break
        if delta.finished or completion.stopped or parser.is_done:
            completion.close()
            self._parse(len(completion.text), parts, is_last=True)
            is_cut = not (completion.stopped or parser.is_done) and completion.tokens == self._budget
            parts.tokens += self._tokens if is_cut else ()
            self.finish_reason = "length" if is_cut else "tool_calls" if parser.calls else "stop"
        return parts

    def _parse(self, end: int, parts: Parts, is_last: bool = False) -> None:
        self._parser.feed(self.completion.text[self._parsed : end], parts, is_last)
        self._parsed = max(self._parsed, end)
        while self._tokens and self._tokens[0].offset < end:
            parts.tokens.append(self._tokens.popleft())


class _State(Enum):
    START = auto()  # a thought may open
    THOUGHT = auto()
    ANSWER = auto()  # nothing but a thought has come yet
    CONTENT = auto()
    CALL = auto()


class Parser:
    """Splits text at a `Form`'s tags, and drops the whitespace around them. It holds back what may begin one.

    Text with no tags passes unchanged. So does a call that is malformed or cut off, as content.
    """

    def __init__(self, form: Form) -> None:
        self._form, self._held, self.calls = form, "", 0
        self._state = _State.THOUGHT if form.in_thought else _State.START
        self._strips = form.in_thought  # a tag has just ended
        self._searched = 0  # of a call's text, what holds no closing tag of its own

    @property
    def is_done(self) -> bool:
        return self._form.one_call and self.calls > 0

    def feed(self, text: str, parts: Parts, is_last: bool = False) -> None:
        """Add to `parts`."""
        self._held += text
        steps = (self._start, self._thought, self._answer, self._content, self._call)
        while not self.is_done:
            if self._strips:
                self._held = self._held.lstrip("\n" if self._state == _State.THOUGHT else None)
                self._strips = not self._held
            if not self._held or (state := steps[self._state.value - 1](parts, is_last)) is None:
                return
            self._state = state

    # Each of these returns the next state, or None to wait for more text.

    def _start(self, parts: Parts, is_last: bool) -> _State | None:
        tags, text = self._form.thought, self._held.lstrip()
        if tags is not None and text.startswith(tags.open):
            self._held, self._strips = text.removeprefix(tags.open), True
            return _State.THOUGHT
        return None if tags is not None and tags.open.startswith(text) and not is_last else _State.ANSWER

    def _thought(self, parts: Parts, is_last: bool) -> _State | None:
        assert self._form.thought is not None
        text, is_closed = self._until(tag := self._form.thought.close, is_last)
        parts.reasoning += text
        if not is_closed:
            return None
        self._held, self._strips = self._held.lstrip().removeprefix(tag), True
        return _State.ANSWER

    def _answer(self, parts: Parts, is_last: bool) -> _State | None:
        if (calls := self._form.calls) is None or calls.tags.open:
            return _State.CONTENT
        if self._held.isspace() and not is_last:
            return None
        return _State.CALL if self._held.lstrip().startswith("{") else _State.CONTENT

    def _content(self, parts: Parts, is_last: bool) -> _State | None:
        if (calls := self._form.calls) is None or not calls.tags.open:
            parts.content, self._held = parts.content + self._held, ""
            return None
        text, is_opened = self._until(calls.tags.open, is_last)
        parts.content += text
        return _State.CALL if is_opened else None

    def _call(self, parts: Parts, is_last: bool) -> _State | None:
        """A closing tag may be inside a string, so a call ends at the first that leaves it well formed."""
        assert self._form.calls is not None
        (opening, closing), held = self._form.calls.tags, self._held
        start = held.index(opening) + len(opening)
        while closing and (end := held.find(closing, max(start, self._searched))) >= 0:
            self._searched = end + len(closing)
            if calls := read_calls(held[start:end], self._form):
                return self._end_call(parts, calls, self._searched)
        if not is_last:
            return None
        if calls := read_calls(held[start:], self._form):
            return self._end_call(parts, calls, len(held))
        parts.content += held[:start]
        return self._end_call(parts, [], start)

    def _end_call(self, parts: Parts, calls: list[ToolCall], end: int) -> _State:
        parts.calls += calls[: 1 if self._form.one_call else None]
        self.calls += len(calls)
        self._held, self._strips, self._searched = self._held[end:], bool(calls), 0
        return _State.CONTENT

    def _until(self, tag: str, is_last: bool) -> tuple[str, bool]:
        """Take the text before the tag and its whitespace, or what may become those. Say if it came."""
        held = self._held
        end = held.find(tag)
        if not (is_found := end >= 0) and is_last:
            end = len(held)
        else:
            end = len(held[: end if is_found else len(held) - begun(held, [tag])].rstrip())
        self._held = held[end:]
        return held[:end], is_found
