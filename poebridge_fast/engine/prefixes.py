"""Cached texts, and finding the one that shares the longest prefix with a prompt."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Saved(NamedTuple):
    """One model's keys and values for one text. Only that model knows their form, and none changes them."""

    cache: Any = None
    length: int = 0  # how many of the text's first tokens it is good for

    def up_to(self, length: int) -> "Saved":
        return Saved(self.cache, min(self.length, length))

    def detached(self) -> "Saved":
        """A copy that outlasts its slot."""
        return Saved(self.cache.clone(), self.length) if isinstance(self.cache, Tensor) else self


class Prefix(NamedTuple):
    """A text with its caches."""

    ids: np.ndarray
    target: Saved = Saved()
    drafter: Saved = Saved()

    def detached(self) -> "Prefix":
        return Prefix(self.ids, self.target.detached(), self.drafter.detached())

    def serving(self, prompt: Sequence[int]) -> "Prefix":
        """Cut to what it shares with the prompt, whose last token is always left to be read."""
        common = _common(np.asarray(prompt[:-1]), self.ids)
        return Prefix(self.ids[:common], self.target.up_to(common), self.drafter.up_to(common))


class Found(NamedTuple):
    number: int | None
    common: int  # the tokens that it shares


class PrefixIndex:
    """Numbered texts in sorted order, where a prompt's best match is one of its two neighbours."""

    def __init__(self, texts: Iterable[tuple[int, np.ndarray]]) -> None:
        self._sorted = sorted((ids.tobytes(), number) for number, ids in texts)

    def add(self, number: int, ids: np.ndarray) -> None:
        bisect.insort(self._sorted, (ids.tobytes(), number))

    def best(self, prompt: Sequence[int]) -> Found:
        """The text that shares the most with it, if any shares a token."""
        if not self._sorted:
            return Found(None, 0)
        ids = np.asarray(prompt[:-1], dtype=np.int64)
        after = bisect.bisect(self._sorted, (ids.tobytes(), -1))
        near = self._sorted[max(after - 1, 0) : after + 1]
        common, number = max((_common(ids, np.frombuffer(text, np.int64)), number) for text, number in near)
        return Found(number if common else None, common)


def _common(a: np.ndarray, b: np.ndarray) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)
