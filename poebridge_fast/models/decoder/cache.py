"""The decoder's keys and values."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from poebridge_kernels.cpu.program import HEAD_MULTIPLE

from ...engine.prefixes import Saved
from .layers import Weights


class KVCache:
    """One run of positions for each slot. A text fills them from 0, and a pass writes its rows after it."""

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
        """The last position is left behind, since padding rows write anything there."""
        old = self.entries[:, :, :, :-1]
        self.capacity, self.entries = capacity, self._zeros(old, (*old.shape[:3], capacity, *old.shape[4:]))
        self.entries[:, :, :, : old.shape[3]] = old

    def layer(self, index: int) -> Tensor:
        """[(keys, values), B, capacity, key heads, head size]."""
        return self.entries[index % len(self.entries)]

    def save(self, slot: int, length: int) -> Saved:
        return Saved(self.entries[:, :, slot, :length], length)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        """A slot may take up its own saved part, which then stays where it is."""
        self._clear([slot for slot, each in saved.items() if not each.length])
        for slot, (entries, length) in saved.items():
            if length:
                self.entries[:, :, slot, :length] = entries[:, :, :length]
                self._clear(slot, length)

    def _clear(self, slots: int | list[int], start: int = 0) -> None:
        """A NaN from an earlier sequence would spread even through a masked position."""
        self.entries[:, :, slots, start:] = 0


class HeadMajorCache(KVCache):
    """For the native kernels. It has the same shape, but each head's positions lie together in memory."""

    def _zeros(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        *outer, positions, heads, size = shape
        # Only a head's padding is read before it is written. With none, unused positions take no memory.
        make = like.new_zeros if size % HEAD_MULTIPLE else like.new_empty
        return make(*outer, heads, positions, size + -size % HEAD_MULTIPLE)[..., :size].transpose(-2, -3)

    def _clear(self, slots: int | list[int], start: int = 0) -> None:
        """They read no position that a row does not see."""
