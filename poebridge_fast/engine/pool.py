"""Caches whose slots share their memory, so that one text can take what the others leave.

Each slot has one run of positions, and the runs lie in the slots' order. So attention reads a text as it
would in a slot of its own, with no table of pages. When a run outgrows the gap after it, all are moved so
that the gaps are equal again. That is a copy of the caches, which costs far less than making them did.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Arrangement(NamedTuple):
    """New places for the runs."""

    starts: np.ndarray
    kept: np.ndarray  # how many of each run's first positions go with it

    def moves(self, old_starts: np.ndarray, piece: int) -> Iterator[tuple[slice, slice]]:
        """Sources and destinations of up to `piece` positions. None lands on a later one's source."""
        shifts = (self.starts - old_starts).tolist()
        slots = range(len(shifts))
        for slot in [*(b for b in slots if shifts[b] < 0), *(b for b in slots[::-1] if shifts[b] > 0)]:
            start, shift = int(old_starts[slot]), shifts[slot]
            end = start + int(self.kept[slot])
            for first in range(start, end, piece)[:: -1 if shift > 0 else 1]:
                last = min(first + piece, end)
                yield slice(first, last), slice(first + shift, last + shift)


class Pool:
    """The host's plan of the runs, in tokens. Each cache adds a margin to every run, for a round's rows."""

    def __init__(self, slots: int, tokens: int) -> None:
        self.tokens, self.sizes = tokens, np.zeros(slots, dtype=np.int64)
        self._starts = np.zeros_like(self.sizes)

    @property
    def unused(self) -> int:
        return self.tokens - int(self.sizes.sum())

    def resize(self, slot: int, size: int) -> Arrangement | None:
        """None if no run has to move, as when this one shrinks."""
        assert size - self.sizes[slot] <= self.unused
        kept, self.sizes[slot] = self.sizes.copy(), size
        if self._starts[slot] + size <= (*self._starts[1:], self.tokens)[slot]:
            return None
        strides = self.sizes + self.unused // len(self.sizes)
        self._starts = strides.cumsum() - strides
        return Arrangement(self._starts, kept)
