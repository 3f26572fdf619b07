"""Cached texts, and finding the one that shares the longest prefix with a prompt."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

BLOCK = 64  # tokens
_ID = np.dtype(np.int32)


class StateSnapshot(NamedTuple):
    """A copy of a `Saved.state`. See `snapshots`."""

    length: int
    state: Any
    is_branch: bool  # several texts go on from it


class Saved(NamedTuple):
    """What one model holds of one text. Only that model knows its form, and none changes it."""

    cache: Any = None  # keys and values, which can be cut at any length
    length: int = 0  # how many of the text's first tokens it is good for
    least: int = 0  # the shortest length that `state` is good for
    state: Any = ()
    snapshots: tuple[StateSnapshot, ...] = ()

    def up_to(self, length: int) -> "Saved":
        """It may be good for fewer tokens than that."""
        length = min(self.length, length)
        snapshots = tuple(each for each in self.snapshots if each.length <= length)
        if length >= self.least:
            return self._replace(length=length, snapshots=snapshots)
        last = max(snapshots, key=lambda each: each.length, default=None)
        return Saved() if last is None else Saved(self.cache, last.length, last.length, last.state, snapshots)

    def detached(self) -> "Saved":
        """A copy that outlasts its slot."""
        return self._replace(cache=_cloned(self.cache), state=_cloned(self.state))


def _cloned(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else tuple(map(_cloned, x)) if isinstance(x, tuple) else x


class Prefix(NamedTuple):
    """A text with its caches."""

    ids: np.ndarray
    target: Saved = Saved()
    drafter: Saved = Saved()

    def detached(self) -> "Prefix":
        return Prefix(self.ids, self.target.detached(), self.drafter.detached())

    def up_to(self, length: int) -> "Prefix":
        return Prefix(self.ids[:length], self.target.up_to(length), self.drafter.up_to(length))


class Text(NamedTuple):
    """Token ids in a form that sorts and compares quickly."""

    ids: bytes  # all but the last, whose keys no cache holds
    salt: str = ""

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray, salt: str = "") -> "Text":
        return cls(np.asarray(ids[:-1], dtype=_ID).tobytes(), salt)

    @property
    def length(self) -> int:
        return len(self.ids) // _ID.itemsize

    def continues(self, other: "Text") -> bool:
        return bool(other.ids) and self.salt == other.salt and self.ids.startswith(other.ids)


class Found(NamedTuple):
    number: int | None
    length: int  # of the prefix that may be shared


class PrefixIndex:
    """Numbered texts, and what a prompt may share of them: nothing across salts, and otherwise whole blocks.

    Whoever sends a prompt can learn how much of it was shared, from `cached_tokens` or from the clock. So a
    guess at another's text must be right for a whole block, counted from the text's start. Only a prompt that
    continues all of a text shares it to the token, since nothing of that text is left to guess.
    """

    def __init__(self, block: int) -> None:
        self._block = block
        self._texts: dict[int, Text] = {}
        # For each salt. In this order, a prompt's longest match is one of its two neighbours.
        self._sorted: dict[str, list[tuple[bytes, int]]] = {}

    def add(self, number: int, text: Text) -> None:
        self._texts[number] = text
        bisect.insort(self._sorted.setdefault(text.salt, []), (text.ids, number))

    def remove(self, number: int) -> None:
        text = self._texts.pop(number)
        self._sorted[text.salt].remove((text.ids, number))

    def overlap(self, number: int) -> int:
        """How many of a text's tokens another text holds too, in whole blocks."""
        ids, salt = self._texts[number]
        texts, own = self._sorted[salt], np.frombuffer(ids, _ID)
        place = bisect.bisect_left(texts, (ids, number))
        near = [*texts[max(place - 1, 0) : place], *texts[place + 1 : place + 2]]
        length = max((_common(own, np.frombuffer(text, _ID)) for text, _ in near), default=0)
        return length - length % self._block

    def best(self, prompt: Text, preferred: int | None = None) -> Found:
        """The text of which it may share the most, if that is anything."""
        if not (texts := self._sorted.get(prompt.salt)):
            return Found(None, 0)
        ids, after = np.frombuffer(prompt.ids, _ID), bisect.bisect(texts, (prompt.ids,))
        near = texts[max(after - 1, 0) : after + 1]
        length, number = max((_common(ids, np.frombuffer(text, _ID)), number) for text, number in near)
        if self._block > 1:
            length, number = self._permitted(prompt, length - length % self._block, preferred)
        return Found(number if length else None, length)

    def _permitted(self, prompt: Text, blocks: int, preferred: int | None) -> tuple[int, int]:
        """The choice among texts must not depend on how a part of a block compares, or it would tell that."""
        head = prompt.ids[: blocks * _ID.itemsize]
        length, _, number = max(
            (text.length if prompt.continues(text) else blocks, number == preferred, number)
            for number, text in self._texts.items()
            if text.salt == prompt.salt and text.ids.startswith(head)
        )
        return length, number


def _common(a: np.ndarray, b: np.ndarray) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)
