"""The decoder's keys and values."""

from torch import Tensor

from .layers import Weights


class KVCache:
    """One run of slots for each sequence. A text fills them from 0, and a pass writes its rows after it."""

    def __init__(self, weights: Weights, batch: int, capacity: int, persistent: bool) -> None:
        """Unless it is `persistent`, nothing outlives a pass, so the layers take turns in one buffer."""
        self.batch, self.capacity = batch, capacity
        layers = len(weights.layers) if persistent else 1
        self.entries = weights.embedding.new_zeros(
            layers, 2, batch, capacity, weights.key_heads, weights.head_size
        )

    def layer(self, index: int) -> Tensor:
        """[(keys, values), B, capacity, key heads, head size]."""
        return self.entries[index % len(self.entries)]

    def clear(self) -> None:
        """A NaN from an earlier request would spread even through a masked slot."""
        self.entries.zero_()
