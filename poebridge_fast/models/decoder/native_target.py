"""The `Target` on the native decoder."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout

from ...backends import Attention
from ...engine.interfaces import HiddenStateReader
from ...engine.prefixes import Saved
from ...engine.state import DeviceState
from .decoder import Decoder
from .native_decoder import NativeDecoder, scattered
from .target import CacheReader, DecoderTarget

PREFILL_TOKENS = 512  # at a time, over the batch


class NativeTarget(DecoderTarget):
    """Its prefill reads each prompt's last token too. So a round of new sequences' roots needs no pass."""

    decoder: NativeDecoder
    batch_invariant = True

    def __init__(
        self, decoder: Decoder, attention: Attention, reader: HiddenStateReader | None = None, lead: int = 0
    ) -> None:
        super().__init__(decoder, attention, reader, lead)
        # For each slot: whether no round has followed its prefill, and its last token's states.
        self._is_new = np.zeros(len(self._zeros), dtype=bool)
        self._final = self._zeros.new_zeros(len(self._zeros), 1, decoder.weights.width, dtype=torch.float32)
        self._last_states = self._hidden_states(self._zeros[:, None])

    def admit(self, saved: Mapping[int, Saved]) -> None:
        super().admit(saved)
        self._is_new[list(saved)] = False

    def prefill(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        self._is_new[slots] = is_whole = end + 1 == state.length.numpy()[slots]
        first, last, whole = map(torch.from_numpy, (start, end + is_whole, is_whole))
        while (left := last - first).max() > 0:
            rows = min(max(32, PREFILL_TOKENS // len(first)), int(left.max()))
            self._slide(slots, first.numpy(), left.clamp(0, rows).numpy())
            ids, layout = self._piece(state, slots, first, rows, last, self.decoder.cache.capacity)
            ends, keep = whole & (left > 0) & (left <= rows), (left * whole)[:, None] - 1
            # The reader gets the last token from the first round, as from any target.
            count, exported = layout.query_len - ends.long(), self._hidden_states(ids)
            if isinstance(self._reader, CacheReader):  # so other rows stop at the last layer that caches
                keep, exported = torch.cat([keep, count[:, None] - 1], 1), None
            final = self.decoder.hidden(
                ids, layout, self._attention.text, keep, exported=exported, sequences=slots
            )
            self._final[slots][ends] = final[ends, :1]
            if self._reader is not None and self._last_states is not None:
                last_states = self._last_states.states[slots]
                if exported is None:
                    self._reader.read(final[:, 1:], first + count - 1, count.clamp(max=1), slots)
                    last_states[ends, 0] = final[ends, :1].to(last_states.dtype)
                else:
                    self._reader.read(exported.states.flatten(2), first, count, slots)
                    last_states[ends, 0] = exported.states[ends, left[ends] - 1]
            first = first + rows

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        is_read = layout.query_len.numpy() > 0
        are_new, self._is_new = self._is_new[is_read].all(), self._is_new & ~is_read
        if layout.rows == 1 and are_new:
            self.scored_states = self._last_states
            return scattered(self.decoder.logits(self._final[layout.query_len > 0, 0]), is_read[:, None])
        (rows, real), self.scored_states = self.decoder.rows_of(ids, layout), self._hidden_states(ids)
        final, states = self.decoder.read(
            rows, exported=() if self.scored_states is None else self.scored_states.layers
        )
        if self.scored_states is not None:
            self.scored_states.states.copy_(scattered(states, real).view(self.scored_states.states.shape))
        return scattered(self.decoder.logits(final), real)
