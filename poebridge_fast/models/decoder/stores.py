"""The three kinds of state that mixers keep for each slot. A store holds that of all layers of one shape.

Keys and values can be cut at any length. The other two cannot, so a shorter text needs a snapshot of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.program import HEAD_MULTIPLE, STATE_STRIP
from poebridge_kernels.recurrence import DeltaWeights

from ...backends import Backend
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved

LEAST_JOURNAL = 32  # rows in any journal, so that every engine can take up what another has saved
MOVED_BYTES = 2**27  # at a time, since a move within a pool goes through a copy


class PoolSize(NamedTuple):
    tokens: int
    margin: int  # positions after each slot's text, for the rows that a pass writes there


class Runs:
    """Where each slot's positions lie in some stores that follow an engine's `Pool`."""

    def __init__(self, size: PoolSize, slots: int, device: torch.device) -> None:
        self._margin, self.capacity = size.margin, size.tokens + slots * size.margin + 1
        self._margins = np.arange(slots) * size.margin
        self.starts = self._margins.copy()
        self.on_device = torch.tensor(self.starts, device=device)  # a graph reads this

    @property
    def ends(self) -> np.ndarray:
        """The last position is for padding rows."""
        return np.append(self.starts[1:], self.capacity - 1)

    def rearrange(self, arrangement: Arrangement, stores: Sequence["KeysAndValues"]) -> None:
        own = Arrangement(arrangement.starts + self._margins, arrangement.kept + self._margin)
        for entries in (store.entries[:, :, 0] for store in stores):
            for source, destination in own.moves(self.starts, MOVED_BYTES // entries[:, :, 0].nbytes + 1):
                entries[:, :, destination] = entries[:, :, source].clone()
        self.starts = own.starts
        self.on_device.copy_(torch.from_numpy(self.starts))


class KeysAndValues:
    """One run of positions for each slot. A text fills them from 0, and a pass writes its rows after it."""

    def __init__(self, like: Tensor, shape: Sequence[int], is_native: bool, runs: Runs | None = None) -> None:
        """The shape is [layers, 2, slots, capacity, key heads, head size]. `runs` lie in a single slot."""
        self._is_native, self.runs = is_native, runs
        self.entries = self._zeros(
            like, shape if runs is None else (*shape[:2], 1, runs.capacity, *shape[4:])
        )

    def _zeros(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """For the native kernels, each head's positions lie together in memory."""
        if not self._is_native:
            return like.new_zeros(shape)
        *outer, positions, heads, size = shape
        # Only a head's padding is read before it is written. With none, unused positions take no memory.
        make = like.new_zeros if size % HEAD_MULTIPLE else like.new_empty
        return make(*outer, heads, positions, size + -size % HEAD_MULTIPLE)[..., :size].transpose(-2, -3)

    @property
    def capacity(self) -> int:
        return self.entries.shape[3]

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    def grow(self, capacity: int) -> None:
        """The last position is left behind, since padding rows write anything there."""
        if self.runs is not None:
            return
        old = self.entries[:, :, :, :-1]
        self.entries = self._zeros(old, (*old.shape[:3], capacity, *old.shape[4:]))
        self.entries[:, :, :, : old.shape[3]] = old

    def commit(self, backend: Backend, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None:
        """Keep the first `lengths` rows of the last pass's paths. Each tensor has every slot."""
        starts = prefix_len if self.runs is None else self.runs.on_device + prefix_len
        backend.keep_path(self.entries, starts, paths, lengths)

    def save(self, slot: int, length: int) -> Saved:
        return Saved(self.run(slot)[:, :, :length], length)

    def restore(self, slot: int, saved: Any, length: int) -> None:
        """A slot may take up its own saved part, which then stays where it is."""
        self.run(slot)[:, :, :length] = saved[:, :, :length]
        self._clear(slot, length)

    def clear(self, slots: list[int]) -> None:
        self._clear(slots, 0)

    def run(self, slot: int) -> Tensor:
        """[layers, 2, positions, key heads, head size]."""
        if self.runs is None:
            return self.entries[:, :, slot]
        return self.entries[:, :, 0, self.runs.starts[slot] : self.runs.ends[slot]]

    def _clear(self, slots: int | list[int], start: int) -> None:
        """An earlier sequence's NaN would pass a mask. Natively or in a pool, no unused position is read."""
        if not self._is_native and self.runs is None:
            self.entries[:, :, slots, start:] = 0


class SlidingKeysAndValues(KeysAndValues):
    """Each text from its `origin` on. When that fills the room, its window moves to the front.

    The host does that between passes. So attention needs no ring, and a graph only reads the origins.
    """

    def __init__(self, like: Tensor, shape: Sequence[int], is_native: bool, window: int, rows: int) -> None:
        """Up to `rows` may be written between two calls of `slide`."""
        self._kept = window + 1  # a drafter that reads these keys sees one further back
        self.most = self._kept + rows + 1
        self.most += -self.most % 32
        super().__init__(like, (*shape[:3], min(shape[3], self.most), *shape[4:]), is_native)
        self.origins = like.new_zeros(shape[2], dtype=torch.int64)
        self._origins = [0] * shape[2]  # the host's copy

    @property
    def snapshot_bytes(self) -> int:
        return self.entries[:, :, 0, : self._kept].nbytes

    def grow(self, capacity: int) -> None:
        if self.capacity < self.most:
            super().grow(min(capacity, self.most))

    def slide(self, slot: int, length: int, rows: int, is_queued: bool) -> None:
        """Make room for so many rows after this length. If a round `is_queued`, it may write some of them."""
        if length + rows - self._origins[slot] >= self.most:
            shift = length - self._kept - self._origins[slot]
            for layer in self.entries[:, :, slot]:  # one at a time, since each takes a copy
                moved = layer[:, shift:-1][:, : self._kept + rows * is_queued]
                layer[:, : moved.shape[1]] = moved.clone()
            self._set_origin(slot, length - self._kept)

    def commit(self, backend: Backend, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None:
        super().commit(backend, prefix_len - self.origins, paths, lengths)

    def save(self, slot: int, length: int) -> Saved:
        origin = self._origins[slot]
        least = origin and origin + self._kept
        return Saved((self.entries[:, :, slot, : max(length - origin, 0)], origin), length, least)

    def snapshot(self, slot: int, length: int) -> Any:
        first, origin = max(length - self._kept, 0), self._origins[slot]
        return self.entries[:, :, slot, first - origin : length - origin].clone(), first

    def restore(self, slot: int, saved: Any, length: int) -> None:
        entries, origin = saved
        first = origin if length - origin < self.capacity else length - self._kept
        super().restore(slot, entries[:, :, first - origin :], length - first)
        self._set_origin(slot, first)

    def clear(self, slots: list[int]) -> None:
        super().clear(slots)
        for slot in slots:
            self._set_origin(slot, 0)

    def _set_origin(self, slot: int, origin: int) -> None:
        self._origins[slot] = origin
        self.origins[slot].fill_(origin)


class DeltaStates:
    """The states and the journals of `poebridge_kernels.recurrence`."""

    def __init__(
        self, like: Tensor, layers: int, slots: int, rule: DeltaWeights, is_native: bool, rows: int
    ) -> None:
        """A round has up to `rows` for a sequence."""
        self.rows, self.taps = max(rows, LEAST_JOURNAL), rule.convolution.shape[1]
        keys, values = rule.key_size, rule.value_size
        # Natively, whole strips; and an odd number of cache lines a row, so that a strip fits the L1 cache.
        padded = (
            (keys + -keys % STATE_STRIP, values + -values % STATE_STRIP + 16) if is_native else (keys, values)
        )
        states = like.new_zeros(layers, slots, len(rule.log_rates), *padded, dtype=torch.float32)
        self.states = states[..., :keys, :values]
        self._padded = states
        dtype = torch.float32 if is_native else like.dtype
        self.journal = like.new_zeros(layers, slots, self.rows + self.taps, rule.inputs, dtype=dtype)
        self.settled = like.new_zeros(slots, dtype=torch.int64)

    @property
    def nbytes(self) -> int:
        return self._padded.nbytes + self.journal.nbytes

    @property
    def snapshot_bytes(self) -> int:
        """At most. Usually only one token is waiting."""
        return self.states[:, 0].nbytes + self.journal[:, 0, : self.taps - 1 + LEAST_JOURNAL].nbytes

    def grow(self, capacity: int) -> None:
        """Its size does not depend on the texts'."""

    def commit(self, backend: Backend, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None:
        backend.keep_path(self.journal[:, None, :, :, None], prefix_len, paths, lengths)

    def save(self, slot: int, length: int) -> Saved:
        settled = int(self.settled[slot])
        length = min(length, settled + LEAST_JOURNAL)
        waiting = self.journal[:, slot, self._places(settled, length)]
        return Saved((self.states[:, slot], waiting, settled), length, settled)

    def snapshot(self, slot: int, length: int) -> Any:
        return self.save(slot, length).detached().cache

    def restore(self, slot: int, saved: Any, length: int) -> None:
        states, waiting, settled = saved
        if states.data_ptr() != self.states[:, slot].data_ptr():
            self.clear([slot])  # a NaN may have reached the padding
            self.states[:, slot] = states
        places = self._places(settled, length)
        self.journal[:, slot, places] = waiting[:, : len(places)].to(self.journal.dtype)
        self.settled[slot].fill_(settled)

    def clear(self, slots: list[int]) -> None:
        for slot in slots:
            self._padded[:, slot].zero_()
            self.settled[slot].zero_()

    def _places(self, settled: int, length: int) -> list[int]:
        """Of the waiting tokens, and of those that their convolution reads."""
        return (np.arange(settled - self.taps + 1, length) % self.journal.shape[2]).tolist()
