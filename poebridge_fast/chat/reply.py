"""One answer as it grows: its reasoning, its content and its tool calls.

It reads a token at a time, so the result is the same however many tokens each round makes.
"""

import json
from collections import deque
from collections.abc import Collection

from ..engine.sequence import Delta
from .call_stream import CallStream
from .completion import Completion
from .events import Content, Parts, Reasoning, Token
from .form import CallFormat, Form, MalformedError, Preview, Tags
from .scanner import SPACE, Scanner, Waiting


class Reply:
    """`add` takes a sequence's deltas, until there is a `finish_reason`."""

    def __init__(
        self,
        completion: Completion,
        form: Form,
        budget: int,
        is_json: bool = False,
        own_ends: Collection[int] = (),
    ) -> None:
        """It `is_json` under a `response_format`. Only the target's `own_ends` wait for a grammar's end."""
        self.completion, self._parser, self._budget = completion, Parser(form), budget
        self._form, self._is_json, self._own_ends = form, is_json, own_ends
        self._content: list[str] = []
        self._parsed = 0  # characters
        self._tokens: deque[Token] = deque()  # those whose text has not settled
        self.thought_tokens = 0
        self.finish_reason: str | None = None

    def add(self, delta: Delta) -> Parts:
        """Return what has become certain."""
        completion, parser, parts = self.completion, self._parser, Parts()
        token = None
        for i, token in enumerate(delta.tokens):
            if i < len(delta.logprobs) and token not in completion.end_ids:
                self._tokens.append(Token(token, len(completion.text), delta.logprobs[i]))
            completion.add(token)
            if completion.stopped:
                break
            was_thinking = parser.is_thinking
            self._parse(completion.settled(), parts)
            self.thought_tokens += was_thinking or parser.is_thinking
            if parser.is_done:
                break
        if delta.finished or completion.stopped or parser.is_done:
            completion.close()
            self._parse(len(completion.text), parts, is_last=True)
            is_cut = not (completion.stopped or parser.is_done) and completion.tokens == self._budget
            parts.tokens += self._tokens if is_cut else ()
            is_cut |= completion.stopped and token not in self._own_ends and not self._is_whole(parts.content)
            self.finish_reason = "length" if is_cut else "tool_calls" if parser.calls else "stop"
        self._content += [parts.content] if self._is_json else []
        return parts

    def _is_whole(self, last_content: str) -> bool:
        """Whether what was enforced is complete, though a stop string or a stop token has ended it."""
        form, parser = self._form, self._parser
        if form.must_call and not parser.calls:
            return False
        if parser.calls or not self._is_json:
            return not (form.is_enforced and parser.has_broken_call)
        try:  # nothing shows that a bare number has all its digits
            return type(json.loads("".join([*self._content, last_content]))) not in (int, float)
        except (ValueError, RecursionError):
            return False

    def _parse(self, end: int, parts: Parts, is_last: bool = False) -> None:
        self._parser.feed(self.completion.text[self._parsed : end], parts, is_last)
        self._parsed = max(self._parsed, end)
        while self._tokens and self._tokens[0].offset < end:
            parts.tokens.append(self._tokens.popleft())


class Parser:
    """Splits text at a `Form`'s tags, and drops the whitespace around them. It holds back what may begin one.

    Text with no tags passes unchanged. So does a call that is malformed or cut off, as content.
    """

    def __init__(self, form: Form) -> None:
        self._form, self._text, self._parts = form, Scanner(), Parts()
        self._space: list[str] = []  # whitespace that is kept only if more than a tag follows
        self._steps, self._has_content = self._reply(), False
        self._stream = CallStream(drops_repeats=not form.may_talk)
        self.calls = 0  # the whole ones so far
        self.is_thinking = bool(form.thought and form.in_thought)  # until the closing tag has been read
        self.has_broken_call = False
        self.is_done = False  # the reply ends here, whatever the model would add

    def feed(self, text: str, parts: Parts, is_last: bool = False) -> None:
        """Add to `parts`."""
        self._text.feed(text, is_last)
        self._parts = parts
        next(self._steps, None)
        parts.add(*self._stream.news())

    def _reply(self) -> Waiting[None]:
        text, form, calls = self._text, self._form, self._form.calls
        if form.thought or calls:
            self._space = [] if form.in_thought else [(yield from text.space())]
        if form.thought and (form.in_thought or (yield from text.skip(form.thought.open))):
            yield from self._thought(form.thought)
        if calls and not calls.opens_anywhere and (yield from text.peek(*calls.openings)):
            yield from self._calls(calls)
        openings = calls.openings if calls and calls.opens_anywhere else ()
        handovers, closing = calls.handovers if calls else (), (yield from self._answer_closing())
        marks = (*openings, *handovers, *closing)
        while not self.is_done:
            while piece := (yield from text.some(*marks)):
                self._say(piece, holds_space=bool(marks))
            if calls and (yield from text.peek(*openings)):
                yield from self._calls(calls)
            elif tag := (yield from text.skip(*closing)):
                space = yield from text.space()
                if (yield from text.is_at_end()):
                    return
                self._say(tag + space, holds_space=True)  # the answer only quotes its closing tag
            else:
                self._parts.add(Content("" if self.calls else "".join(self._space)))
                self.is_done = bool((yield from text.skip(*handovers)))
                return

    def _answer_closing(self) -> Waiting[tuple[str, ...]]:
        """Read the tag that opens the content, if it comes, and return the one that may then end it."""
        tags = self._form.thought.answer if self._form.thought else None
        if self.is_done or not (tags and (yield from self._text.skip(tags.open))):
            return ()
        self._space = []
        yield from self._text.space()
        return (tags.close,)

    def _thought(self, tags: Tags) -> Waiting[None]:
        text, self._space, self.is_thinking = self._text, [], True
        if tags.label and not self._form.in_thought:
            yield from text.skip(tags.label)
        yield from text.run(r"\n")
        while piece := (yield from text.some(tags.close)):
            self._parts.add(Reasoning(self._without_space(piece)))
        self.is_thinking = not (yield from text.skip(tags.close))
        if self.is_thinking:
            self._parts.add(Reasoning("".join(self._space)))
        self._space = []
        yield from text.space()

    def _calls(self, calls: CallFormat) -> Waiting[None]:
        """Where only calls may come, the reply ends as soon as the model repeats one, or turns to talk."""
        text, form = self._text, self._form
        text.taken()
        try:
            for step in calls.read(text, form):
                if step is None:
                    yield
                elif isinstance(step, Preview):
                    self._stream.add(step)
                else:
                    self._parts.add(*(events := self._stream.finish(step)))
                    text.taken()
                    self.calls += bool(events)
                    if not events or form.one_call:
                        self.is_done = True
                        return
        except MalformedError:
            self._parts.add(*self._stream.abandon())
            self.has_broken_call = True
            self._say(text.taken(), holds_space=calls.opens_anywhere)
            return
        space = yield from text.space()
        self._space = ["".join(self._space) or space] if self._has_content else []
        self.is_done = not (form.may_talk or (yield from text.peek(*calls.openings)))

    def _say(self, piece: str, holds_space: bool) -> None:
        if not holds_space:
            piece, self._space = "".join([*self._space, piece]), []
        self._parts.add(Content(said := self._without_space(piece) if holds_space else piece))
        self._has_content |= bool(said)

    def _without_space(self, piece: str) -> str:
        """The held whitespace and the piece, whose own last whitespace is held in turn."""
        if not (words := piece.rstrip(SPACE)):
            self._space.append(piece)
            return ""
        held, self._space = self._space, [piece[len(words) :]]
        return "".join([*held, words])
