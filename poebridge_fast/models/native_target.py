"""The `Target` on the native decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, WindowLayout

from ..engine.prefixes import Saved
from ..engine.state import DeviceState
from .native_decoder import NativeDecoder, scattered
from .target import DecoderTarget

PREFILL_TOKENS = 512  # at a time, over the batch


class NativeTarget(DecoderTarget):
    """Its prefill reads each prompt's last token too. So a first round of one row needs no pass."""

    decoder: NativeDecoder
    batch_invariant = True
    _prefilled: tuple[Tensor, Tensor] | None = None  # the prompts' lengths, and their last tokens' states

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        decoder, capacity = self.decoder, self.decoder.cache.capacity
        decoder.cache.restore(saved)
        start = state.length.new_tensor([each.length for each in saved])
        final = decoder.rotary.new_zeros(len(start), 1, len(decoder.weights.norm))
        self._scored = self._taps(start[:, None])
        while (left := (state.length - start).clamp(min=0)).any():
            rows = min(max(32, PREFILL_TOKENS // len(start)), int(left.max()))
            ids = state.token_ids.gather(
                1, (start[:, None] + torch.arange(rows, device="cpu")).clamp(max=capacity - 1)
            )
            layout = WindowLayout(rows, self._zeros, start, left.clamp(max=rows), capacity, rows)
            taps, ends = self._taps(ids), (left > 0) & (left <= rows)
            final[ends] = decoder.hidden(ids, layout, self._attention.text, left[:, None] - 1, taps=taps)[
                ends
            ]
            if self._observer is not None and self._scored is not None and taps is not None:
                # The observer gets the last token from the first round, as from any target.
                self._observer.observe(taps.states.flatten(2), start, (left - 1).clamp(0, rows))
                self._scored.states[ends, 0] = taps.states[ends, left[ends] - 1]
            start = start + rows
        self._prefilled = state.length.clone(), final

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        prefilled, self._prefilled = self._prefilled, None
        if prefilled is not None and layout.rows == 1 and torch.equal(layout.prefix_len + 1, prefilled[0]):
            return self.decoder.logits(prefilled[1])
        (rows, real), self._scored = self.decoder.rows_of(ids, layout), self._taps(ids)
        final, tapped = self.decoder.read(rows, taps=() if self._scored is None else self._scored.layers)
        if self._scored is not None:
            self._scored.states.copy_(scattered(tapped, real).view(self._scored.states.shape))
        return scattered(self.decoder.logits(final), real)
