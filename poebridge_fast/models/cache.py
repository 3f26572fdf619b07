"""The decoder's keys and values."""

from collections.abc import Sequence

from torch import Tensor

from poebridge_kernels.cpu.program import HEAD_MULTIPLE

from ..engine.prefixes import Saved
from .layers import Weights


class KVCache:
    """One run of slots for each sequence. A text fills them from 0, and a pass writes its rows after it."""

    def __init__(self, weights: Weights, batch: int, capacity: int, persistent: bool) -> None:
        """Unless it is `persistent`, nothing outlives a pass, so the layers take turns in one buffer."""
        self.batch, self.capacity = batch, capacity
        layers = len(weights.layers) if persistent else 1
        self.entries = self._zeros(
            weights.norm, (layers, 2, batch, capacity, weights.key_heads, weights.head_size)
        )

    def _zeros(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        return like.new_zeros(shape)

    def grow(self, capacity: int) -> None:
        """The last slot is left behind, since padding rows write anything there."""
        old = self.entries[:, :, :, :-1]
        self.capacity, self.entries = capacity, self._zeros(old, (*old.shape[:3], capacity, *old.shape[4:]))
        self.entries[:, :, :, : old.shape[3]] = old

    def layer(self, index: int) -> Tensor:
        """[(keys, values), B, capacity, key heads, head size]."""
        return self.entries[index % len(self.entries)]

    def save(self, b: int, length: int) -> Saved:
        return Saved(self.entries[:, :, b, :length].clone(), length)

    def restore(self, saved: Sequence[Saved]) -> None:
        self._clear()
        for b, (entries, length) in enumerate(saved):
            if length:
                self.entries[:, :, b, :length] = entries[:, :, :length]

    def _clear(self) -> None:
        """A NaN from an earlier request would spread even through a masked slot."""
        self.entries.zero_()


class HeadMajorCache(KVCache):
    """For the native kernels. It has the same shape, but each head's slots follow each other in memory."""

    def _zeros(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        *outer, slots, heads, size = shape
        return like.new_zeros(*outer, heads, slots, size + -size % HEAD_MULTIPLE)[..., :size].transpose(
            -2, -3
        )

    def _clear(self) -> None:
        """They read no slot that a row does not see."""
