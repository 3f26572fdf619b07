"""The decoder's keys and values."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ..engine.prefixes import Saved
from .layers import Weights


class KVCache:
    """One run of slots for each sequence. A text fills them from 0, and a pass writes its rows after it."""

    def __init__(self, weights: Weights, batch: int, capacity: int, persistent: bool) -> None:
        """Unless it is `persistent`, nothing outlives a pass, so the layers take turns in one buffer."""
        self.batch, self.capacity = batch, capacity
        layers = len(weights.layers) if persistent else 1
        self.entries = weights.norm.new_zeros(
            layers, 2, batch, capacity, weights.key_heads, weights.head_size
        )

    def grow(self, capacity: int) -> None:
        """The last slot is left behind, since padding rows write anything there."""
        old = self.entries[:, :, :, :-1]
        self.capacity, self.entries = capacity, F.pad(old, (0, 0, 0, 0, 0, capacity - old.shape[3]))

    def layer(self, index: int) -> Tensor:
        """[(keys, values), B, capacity, key heads, head size]."""
        return self.entries[index % len(self.entries)]

    def save(self, b: int, length: int) -> Saved:
        return Saved(self.entries[:, :, b, :length].clone(), length)

    def restore(self, saved: Sequence[Saved]) -> None:
        """All else is cleared: a NaN from an earlier request would spread even through a masked slot."""
        self.entries.zero_()
        for b, (entries, length) in enumerate(saved):
            if length:
                self.entries[:, :, b, :length] = entries[:, :, :length]
