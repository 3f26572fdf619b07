"""All that a decoder keeps of its texts: a store for each kind and shape of state among its layers."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import Layout
from poebridge_kernels.recurrence import Recurrence

from ...backends import Backend
from ...engine.busy import put, take
from ...engine.interfaces import EngineConfig
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved
from .layers import Weights
from .mixers import Attention
from .stores import DeltaStates, KeysAndValues, PoolSize, Runs, SlidingKeysAndValues

ALL = slice(None)


class Room(NamedTuple):
    """What a cache is made for."""

    slots: int
    capacity: int  # positions for each
    persistent: bool = True  # or else nothing outlives a pass, so the layers take turns in one buffer
    round_rows: int = 0  # the most that a round scores for a sequence
    sliding_rows: int | None = None  # if given, sliding layers hold only their window and so many rows
    pool: PoolSize | None = None  # if given, the layers that hold whole texts share it among the slots

    @classmethod
    def of(cls, config: EngineConfig, capacity: int, overhang: int = 0) -> "Room":
        """In an engine. Beside a round's rows, a pass may write `overhang` rows past a text's budget."""
        pool = None if config.pool is None else PoolSize(config.pool, config.max_rows + 1 + overhang)
        return cls(config.slots, capacity + overhang, pool=pool)

    def runs(self, device: torch.device) -> Runs | None:
        return None if self.pool is None else Runs(self.pool, self.slots, device)


class Cache:
    """A model has at most one shape of delta rule, and one of sliding layer."""

    def __init__(self, weights: Weights, room: Room, is_native: bool = False) -> None:
        self.batch, self.capacity, self.like = room.slots, room.capacity, weights.norm.weight
        groups = defaultdict[Hashable, list[int]](list)
        for index, layer in enumerate(weights.layers):
            if not isinstance(mixer := layer.mixer, Attention):
                groups[None].append(index)
            elif mixer.has_state:
                groups[
                    mixer.heads.key_heads, mixer.heads.size, room.sliding_rows and mixer.heads.window
                ].append(index)

        self.runs = room.runs(self.like.device)
        self.whole: list[KeysAndValues] = []
        self.sliding: SlidingKeysAndValues | None = None
        self.recurrent: DeltaStates | None = None
        self.places: dict[int, tuple[Any, int]] = {}  # for each layer, its store and its place there
        for members in groups.values():
            count, mixer = len(members) if room.persistent else 1, weights.layers[members[0]].mixer
            store: KeysAndValues | DeltaStates
            if not isinstance(mixer, Attention):
                sizes = (count, room.slots, mixer.weights, is_native, room.round_rows)
                store = self.recurrent = DeltaStates(self.like, *sizes)
            else:
                heads = mixer.heads
                shape = (count, 2, room.slots, room.capacity, heads.key_heads, heads.size)
                if room.sliding_rows and heads.window:
                    assert self.sliding is None
                    sliding = (is_native, heads.window, room.sliding_rows)
                    store = self.sliding = SlidingKeysAndValues(self.like, shape, *sliding)
                else:
                    self.whole.append(store := KeysAndValues(self.like, shape, is_native, self.runs))
            self.places |= {layer: (store, place % count) for place, layer in enumerate(members)}
        self._uncut = [each for each in (self.sliding, self.recurrent) if each is not None]
        self._stores = [*self.whole, *self._uncut]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._stores)

    @property
    def needs_snapshots(self) -> bool:
        return bool(self._uncut)

    def view(self, layout: Layout, sequences: slice = ALL, drafts: bool = False) -> "CacheView":
        return CacheView(self, layout, sequences, self.settles(layout, drafts))

    def settles(self, layout: Layout, drafts: bool) -> bool:
        """Whether a delta rule's state takes in the pass's rows, or leaves them in its journal."""
        if self.recurrent is None or layout.branches:
            return False
        return not drafts or layout.rows > self.recurrent.rows

    def rearrange(self, arrangement: Arrangement) -> None:
        assert self.runs is not None
        self.runs.rearrange(arrangement, self.whole)

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        for store in self._stores:
            store.grow(capacity)

    def commit(self, backend: Backend, prefix_len: Tensor, paths: Tensor, lengths: Tensor) -> None:
        """As `KeysAndValues.commit`."""
        for store in self._stores:
            store.commit(backend, prefix_len, paths, lengths)

    def save(self, slot: int, length: int) -> Saved:
        parts = [store.save(slot, length) for store in self._stores]
        held, cut = tuple(each.cache for each in parts), len(self.whole)
        return Saved(held[:cut], min(x.length for x in parts), max(x.least for x in parts), held[cut:])

    def snapshot(self, slot: int, length: int) -> Any:
        """A copy of `Saved.state`, just after a prefill has reached this length."""
        return tuple(store.snapshot(slot, length) for store in self._uncut)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        for store in self._stores:
            store.clear([slot for slot, each in saved.items() if not each.length])
        for slot, each in saved.items():
            if each.length:
                for store, part in zip(self._stores, (*each.cache, *each.state), strict=True):
                    store.restore(slot, part, each.length)


class CacheView:
    """A cache, as one pass over some of its `sequences` sees it."""

    def __init__(self, cache: Cache, layout: Layout, sequences: slice, settles: bool) -> None:
        self._cache, self._sequences, self.like = cache, sequences, cache.like
        self.layout, self.settles = layout, settles

    def keys_and_values(self, layer: int) -> tuple[Tensor, Layout]:
        """[(keys, values), B, capacity, key heads, head size], and where the pass lies in them."""
        store, place = self._cache.places[layer]
        if isinstance(store, SlidingKeysAndValues):
            return store.entries[place, :, self._sequences], self._slid
        if store.runs is not None:
            return store.entries[place], self._pooled
        return store.entries[place, :, self._sequences], self.layout

    def recurrence(self, layer: int) -> Recurrence:
        (store, place), own = self._cache.places[layer], self._sequences
        return Recurrence(store.states[place, own], store.journal[place, own], store.settled[own])

    def close(self) -> None:
        """After the pass."""
        if self._cache.recurrent is not None:
            layout, settled = self.layout, self._cache.recurrent.settled[self._sequences]
            reached = layout.prefix_len + layout.query_len - 1 if self.settles else layout.prefix_len
            put(
                settled, layout.slots, torch.where(layout.query_len > 0, reached, take(settled, layout.slots))
            )

    @cached_property
    def _pooled(self) -> Layout:
        assert self._cache.runs is not None
        # A view's address could be unaligned, for which Triton would compile its kernels again.
        starts = take(self._cache.runs.on_device[self._sequences], self.layout.slots).clone()
        return replace(self.layout, pool_starts=starts)

    @cached_property
    def _slid(self) -> Layout:
        store = self._cache.sliding
        assert store is not None
        return self.layout.from_origins(
            take(store.origins[self._sequences], self.layout.slots), store.capacity
        )
