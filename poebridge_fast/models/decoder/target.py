"""The `Target` on our decoder."""

import itertools
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, WindowLayout

from ...backends import Attention
from ...backends.interface import Attend
from ...engine.busy import spread, take
from ...engine.interfaces import HiddenStateReader, Target
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from .cache import ALL
from .decoder import Decoder
from .eager import HiddenStates

PREFILL_TOKENS = 2048  # at a time, over the batch, so that a long prompt needs no more working memory


@runtime_checkable
class CacheReader(Protocol):
    """A `HiddenStateReader` that reads the target's cache too, and needs only a text's last final state."""

    def follow(self, decoder: Decoder) -> None:
        """This is the target's. Its cache is new, or has just grown."""


class DecoderTarget(Target):
    """A round's rows are written after the text, and the winner's are then moved up to it."""

    def __init__(
        self, decoder: Decoder, attention: Attention, reader: HiddenStateReader | None = None, lead: int = 0
    ) -> None:
        """A round, and one that is queued before it, write up to `lead` rows past what the host knows."""
        self._lead, self.needs_snapshots = lead, decoder.cache.needs_snapshots
        self.decoder, self._attention, self._reader = decoder, attention, reader
        self.scored_states: HiddenStates | None = None  # the last round's rows, until they are accepted
        self.capturable = decoder.backend.capturable
        self._zeros = torch.zeros(decoder.cache.batch, dtype=torch.int64, device=decoder.device)
        self._grain = 32 if self.capturable else 1  # so that few sizes occur; capacities are multiples of it
        self._share_cache()

    def grow(self, capacity: int) -> None:
        self.decoder.grow(capacity)
        self._share_cache()

    def _share_cache(self) -> None:
        if isinstance(self._reader, CacheReader):
            self._reader.follow(self.decoder)

    def rearrange(self, arrangement: Arrangement) -> None:
        self.decoder.cache.rearrange(arrangement)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.decoder.cache.admit(saved)

    def prefill(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        # After a prefix, padding rows can lie past the cache's end, which flash-attn would read.
        attend = self._attention.candidates if start.any() else self._attention.text
        first, last = self._zeros.new_tensor(start), self._zeros.new_tensor(end)
        unread, step = int((end - start).max()), _rows_at_a_time(len(start))
        for done in range(0, unread, step):
            rows = min(step, unread - done)
            rows += -rows % self._grain
            self._slide(slots, start + done, (end - start - done).clip(0, rows))
            self._read(state, slots, first + done, rows, last, int(start.max()) + done + rows, attend)

    def prefill_logits(self, state: DeviceState, slot: int, start: int, end: int) -> Tensor:
        slots, count = slice(slot, slot + 1), end - start
        rows, attend = count + -count % self._grain, self._attention.candidates
        self._slide(slots, np.array([start]), np.array([count]))
        first, last = self._zeros.new_tensor([start]), self._zeros.new_tensor([end])
        return self.decoder.logits(self._read(state, slots, first, rows, last, start + rows, attend, count))[
            0
        ]

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        if not self.capturable:
            return
        zeros, step = self._zeros, _rows_at_a_time(len(self._zeros))
        for start in range(0, min(longest, 3 * PREFILL_TOKENS), step):
            for rows in range(self._grain, min(step, longest - start + self._grain - 1) + 1, self._grain):
                self._read(state, ALL, zeros + start, rows, zeros, start + rows, self._attention.text)
        if len(zeros) > 1:  # a slot that is filled again is read alone, and few rows take other matmul tiles
            for rows in (32, 64, 128):
                self._read(state, slice(0, 1), zeros[:1], rows, zeros[:1], rows, self._attention.text)
        if resumes:  # few rows after a long text, which attention splits in other ways
            sizes = {min(rows, step) for rows in (32, 64, 128, 256, 512)}
            for count, rows, end in itertools.product({1, len(zeros)}, sizes, (512, 1024, 2048, 4096)):
                self._read(
                    state, slice(count), zeros[:count], rows, zeros[:count], end, self._attention.candidates
                )

    def snapshot(self, slot: int, length: int) -> Any:
        return self.decoder.cache.snapshot(slot, length)

    def before_round(self, host: Snapshot) -> None:
        if self.decoder.cache.sliding is not None:
            self._slide(slice(0, None), host.length - 1, host.active * self._lead, is_queued=True)

    def _slide(self, slots: slice, lengths: np.ndarray, rows: np.ndarray, is_queued: bool = False) -> None:
        if (store := self.decoder.cache.sliding) is not None:
            for i in rows.nonzero()[0].tolist():
                store.slide(slots.start + i, int(lengths[i]), int(rows[i]), is_queued)

    def save(self, slot: int, host: Snapshot) -> Saved:
        return self.decoder.cache.save(slot, int(host.length[slot]) - 1)

    def _read(
        self,
        state: DeviceState,
        slots: slice,
        start: Tensor,
        rows: int,
        end: Tensor,
        max_kv_len: int,
        attend: Attend,
        kept: int = 0,
    ) -> Tensor:
        """Each of the slots reads up to `rows` tokens from its `start` on, and none from its `end` on.

        Return the final states of the first `kept` rows.
        """
        ids, layout = self._piece(state, slots, start, rows, end, max_kv_len)
        exported = self._hidden_states(ids)
        keep = None if kept else ids[:, :0]
        final = self.decoder.hidden(ids, layout, attend, keep, exported=exported, sequences=slots)
        if self._reader is not None and exported is not None:
            self._reader.read(exported.states.flatten(2), start, layout.query_len, slots)
        return final[:, :kept]

    def _piece(
        self, state: DeviceState, slots: slice, start: Tensor, rows: int, end: Tensor, max_kv_len: int
    ) -> tuple[Tensor, WindowLayout]:
        capacity, positions = (
            self.decoder.cache.capacity,
            start[:, None] + torch.arange(rows, device=start.device),
        )
        ids, count = (
            state.token_ids[slots].gather(1, positions.clamp(max=capacity - 1)),
            (end - start).clamp(0, rows),
        )
        return ids, WindowLayout(
            rows, self._zeros[: len(start)], start, count, min(max_kv_len, capacity), rows
        )

    def _hidden_states(self, ids: Tensor) -> HiddenStates | None:
        if self._reader is None:
            return None
        layers, norm = self._reader.layers, self.decoder.weights.norm.weight
        return HiddenStates(layers, norm.new_empty(*ids.shape, len(layers), len(norm)))

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        attend, self.scored_states = self._attention.candidates, self._hidden_states(ids)
        return self.decoder.logits(
            self.decoder.hidden(
                ids, layout, attend, fork=self.capturable, drafts=True, exported=self.scored_states
            )
        )

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        slots, cache = layout.slots, self.decoder.cache
        if layout.branches:  # a lone path is already in place
            prefix_len, rows = (
                spread(layout.prefix_len, slots, cache.batch),
                spread(paths, slots, cache.batch),
            )
            cache.commit(self.decoder.backend, prefix_len, rows, state.chunk_len)
        if self._reader is not None and self.scored_states is not None:
            kept = self.scored_states.states.flatten(2).take_along_dim(paths.clamp(min=0)[..., None], 1)
            self._reader.read(
                kept, layout.prefix_len, take(state.chunk_len, slots), ALL if slots is None else slots
            )
            self.scored_states = None


def _rows_at_a_time(slots: int) -> int:
    return max(1, PREFILL_TOKENS // slots // 32) * 32
