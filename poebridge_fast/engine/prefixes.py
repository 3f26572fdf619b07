"""What a finished request leaves for `reuse_prefix`. It belongs to no engine, so any other can take it up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Saved(NamedTuple):
    """One model's keys and values for one text. Only that model knows their form, and none changes them."""

    cache: Any = None
    length: int = 0  # how many of the text's first tokens it is good for

    def up_to(self, length: int) -> "Saved":
        return Saved(self.cache, min(self.length, length))


class Prefix(NamedTuple):
    ids: np.ndarray
    target: Saved
    drafter: Saved


def longest_match(prompt: Sequence[int], prefixes: Sequence[Prefix]) -> Prefix:
    """The prefix that serves most of the prompt, cut to that. Its last token is always left to be read."""
    best = Prefix(np.zeros(0, dtype=np.int64), Saved(), Saved())
    ids = np.asarray(prompt[:-1] if prefixes else ())
    for prefix in prefixes:
        size = min(len(ids), len(prefix.ids))
        common = int(np.append(ids[:size] != prefix.ids[:size], True).argmax())
        if common > len(best.ids):
            best = Prefix(prefix.ids[:common], prefix.target.up_to(common), prefix.drafter.up_to(common))
    return best
