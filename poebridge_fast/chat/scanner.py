"""Reading a text that arrives in pieces, as if it were all there.

A parser is a generator that calls a `Scanner`'s methods with `yield from`. Each method yields until its
result is certain, so the parser cannot tell how the text was cut. Nothing is read twice, so the time is
linear in the text's length.
"""

import re
from collections.abc import Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
SPACE = " \t\r\n"


class Scanner:
    def __init__(self) -> None:
        self._text, self._place, self._is_whole = "", 0, False
        self._taken: list[str] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._place, self._is_whole = self._text[self._place :] + text, 0, is_last

    def taken(self) -> str:
        """All that has been read since the last call of this method."""
        text, self._taken = "".join(self._taken), []
        return text

    def is_at_end(self) -> Waiting[bool]:
        while self._place == len(self._text) and not self._is_whole:
            yield
        return self._place == len(self._text)

    def peek(self, *marks: str) -> Waiting[str]:
        """The mark that comes next, or "". No mark may begin with another."""
        while True:
            ahead = self._text[self._place : self._place + max(map(len, marks), default=0)]
            found = next((mark for mark in marks if ahead.startswith(mark)), "")
            if found or self._is_whole or not any(mark.startswith(ahead) for mark in marks):
                return found
            yield

    def skip(self, *marks: str) -> Waiting[str]:
        """Read the mark that comes next, if any."""
        mark = yield from self.peek(*marks)
        return self._take(self._place + len(mark))

    def character(self) -> Waiting[str]:
        return "" if (yield from self.is_at_end()) else self._take(self._place + 1)

    def some_of(self, characters: str) -> Waiting[str]:
        """Read what has come of a `run`. The result is "" once the run is over."""
        yield from self.is_at_end()
        found = re.compile(f"[{characters}]+").match(self._text, self._place)
        return self._take(found.end()) if found else ""

    def run(self, characters: str) -> Waiting[str]:
        """Read for as long as the characters are in this class of a regular expression."""
        pieces = []
        while piece := (yield from self.some_of(characters)):
            pieces.append(piece)
        return "".join(pieces)

    def space(self) -> Waiting[str]:
        return self.run(SPACE)

    def some(self, *marks: str) -> Waiting[str]:
        """Read what has come of the text before the next mark. The result is "" at a mark or the end."""
        pattern = re.compile("|".join(map(re.escape, marks)) or r"\Z")
        while True:
            found = pattern.search(self._text, self._place)
            held = 0 if found or self._is_whole else begun(self._text, marks)
            end = found.start() if found else len(self._text) - held
            if end > self._place or (found and marks) or self._is_whole:
                return self._take(end)
            yield

    def _take(self, end: int) -> str:
        self._taken.append(piece := self._text[self._place : end])
        self._place = end
        return piece


def begun(text: str, marks: Sequence[str]) -> int:
    """How many of the text's last characters are the beginning of one of the marks."""
    longest = 0
    for mark in marks:
        place = text.find(mark[:1], max(len(text) - len(mark) + 1, 0))
        while place >= 0 and not mark.startswith(text[place:]):
            place = text.find(mark[:1], place + 1)
        longest = max(longest, len(text) - place if place >= 0 else 0)
    return longest
