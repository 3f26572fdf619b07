"""The `Target` on our decoder."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, WindowLayout

from ..backends import Attention
from ..backends.interface import Attend
from ..engine.interfaces import Observer
from ..engine.prefixes import Saved
from ..engine.state import DeviceState
from .decoder import Decoder, Taps

PREFILL_TOKENS = 2048  # at a time, over the batch, so that a long prompt needs no more working memory


class DecoderTarget:
    """A round's rows are written to the slots after the text, and the winner's are then moved up to it."""

    batch_invariant = False

    def __init__(self, decoder: Decoder, attention: Attention, observer: Observer | None = None) -> None:
        self.decoder, self._attention, self._observer = decoder, attention, observer
        self._scored: Taps | None = None  # the last round's rows, until they are accepted
        self.capturable = decoder.backend.capturable
        self._zeros = torch.zeros(decoder.cache.batch, dtype=torch.int64, device=decoder.device)
        self._grain = 32 if self.capturable else 1  # so that few sizes occur; capacities are multiples of it
        self._step = max(1, PREFILL_TOKENS // len(self._zeros) // 32) * 32

    def grow(self, capacity: int) -> None:
        self.decoder.grow(capacity)

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        self.decoder.cache.restore(saved)
        starts = [each.length for each in saved]
        unread = max(length - 1 - start for length, start in zip(lengths, starts, strict=True))
        # After a prefix, padding rows can lie past the cache's end, which flash-attn would read.
        attend = self._attention.candidates if any(starts) else self._attention.text
        first = self._zeros.new_tensor(starts)
        for done in range(0, unread, self._step):
            rows = min(self._step, unread - done)
            rows += -rows % self._grain
            self._read(state, first + done, rows, state.length - 1, max(starts) + done + rows, attend)

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        if not self.capturable:
            return
        for start in range(0, min(longest, 3 * PREFILL_TOKENS), self._step):
            most = min(self._step, longest - start + self._grain - 1)
            for rows in range(self._grain, most + 1, self._grain):
                self._read(state, self._zeros + start, rows, self._zeros, start + rows, self._attention.text)
        if resumes:  # few rows after a long text, which attention splits in other ways
            sizes = {min(rows, self._step) for rows in (32, 64, 128, 256, 512)}
            for rows, end in itertools.product(sizes, (512, 1024, 2048, 4096)):
                self._read(state, self._zeros, rows, self._zeros, end, self._attention.candidates)

    def save(self, b: int, length: int) -> Saved:
        return self.decoder.cache.save(b, length)

    def _read(
        self, state: DeviceState, start: Tensor, rows: int, end: Tensor, max_kv_len: int, attend: Attend
    ) -> None:
        """Each sequence reads up to `rows` tokens from its `start` on, and none from its `end` on."""
        capacity = self.decoder.cache.capacity
        positions = start[:, None] + torch.arange(rows, device=start.device)
        ids = state.token_ids.gather(1, positions.clamp(max=capacity - 1))
        query_len = (end - start).clamp(0, rows)
        layout = WindowLayout(rows, self._zeros, start, query_len, min(max_kv_len, capacity), rows)
        taps = self._taps(ids)
        needs_last_layer = taps is not None and len(self.decoder.weights.layers) - 1 in taps.layers
        self.decoder.hidden(ids, layout, attend, keep=None if needs_last_layer else ids[:, :0], taps=taps)
        if self._observer is not None and taps is not None:
            self._observer.observe(taps.states.flatten(2), start, query_len)

    def _taps(self, ids: Tensor) -> Taps | None:
        if self._observer is None:
            return None
        layers, norm = self._observer.layers, self.decoder.weights.norm
        return Taps(layers, norm.new_empty(*ids.shape, len(layers), len(norm)))

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        attend, self._scored = self._attention.candidates, self._taps(ids)
        return self.decoder.logits(
            self.decoder.hidden(ids, layout, attend, fork=self.capturable, drafts=True, taps=self._scored)
        )

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        if layout.branches:  # a lone path is already in place
            self.decoder.backend.keep_path(
                self.decoder.cache.entries, layout.prefix_len, paths, state.chunk_len
            )
        if self._observer is not None and self._scored is not None:
            kept = self._scored.states.flatten(2).take_along_dim(paths.clamp(min=0)[..., None], 1)
            self._observer.observe(kept, layout.prefix_len, state.chunk_len)
            self._scored = None
