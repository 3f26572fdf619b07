"""The `Target` on our decoder."""

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, WindowLayout

from ..backends import Attention
from ..engine.state import DeviceState
from .decoder import Decoder

PREFILL_TOKENS = 2048  # at a time, over the batch, so that a long prompt needs no more working memory


class DecoderTarget:
    """A round's rows are written to the slots after the text, and the winner's are then moved up to it."""

    def __init__(self, decoder: Decoder, attention: Attention) -> None:
        self.decoder, self._attention = decoder, attention
        self.capturable = decoder.backend.capturable
        self._zeros = torch.zeros(decoder.cache.batch, dtype=torch.int64, device=decoder.device)
        self._grain = 32 if self.capturable else 1  # so that few sizes occur; capacities are multiples of it
        self._step = max(1, PREFILL_TOKENS // len(self._zeros) // 32) * 32

    def prefill(self, state: DeviceState, longest: int) -> None:
        self.decoder.cache.clear()
        for start in range(0, longest - 1, self._step):
            rows = min(self._step, longest - 1 - start)
            self._read(state, start, rows + -rows % self._grain, state.length - 1 - start)

    def compile_prefill(self, state: DeviceState, longest: int) -> None:
        if not self.capturable:
            return
        for start in range(0, min(longest, 3 * PREFILL_TOKENS), self._step):
            most = min(self._step, longest - start + self._grain - 1)
            for rows in range(self._grain, most + 1, self._grain):
                self._read(state, start, rows, self._zeros)

    def _read(self, state: DeviceState, start: int, rows: int, unread: Tensor) -> None:
        ids = state.token_ids[:, start : start + rows]
        layout = WindowLayout(
            rows, self._zeros, self._zeros + start, unread.clamp(0, rows), start + rows, rows
        )
        self.decoder.hidden(ids, layout, self._attention.text, keep=ids[:, :0])

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        hidden = self.decoder.hidden(ids, layout, self._attention.candidates, fork=self.capturable)
        return self.decoder.logits(hidden)

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        if layout.branches:  # a lone path is already in place
            self.decoder.backend.keep_path(
                self.decoder.cache.entries, layout.prefix_len, paths, state.chunk_len
            )
