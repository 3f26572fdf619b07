"""Masked diffusion models as drafters: one pass over the text and some masks gives all positions' logits.

A pass takes 4,096 tokens at a time, in whole sequences. Its last layer runs only on the masks' rows.
"""

import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Layout

from ... import backends
from ...backends import Attention
from ...config import DraftPolicy, Options
from ...engine import buckets
from ...engine.interfaces import Drafter, DraftPlan, LookaheadDrafter
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved
from ...engine.sequence import Workload
from ...engine.state import Array, DeviceState, Snapshot, State
from ..decoder.cache import Room
from ..decoder.decoder import Decoder
from ..decoder.native_decoder import decoder_for
from ..fallback import route
from ..families.borrowing import borrow
from ..vocabulary import Aligner, Vocabulary, end_ids
from ..weights.formats import PLAIN, WeightFormat
from . import masked_loading
from .base import DrafterSpec, DraftModel, Setup, logits_dtype

PIECE_TOKENS = 4096  # a pass takes this many at a time, in whole sequences, so a batch needs no more memory


def _load(*arguments: Any) -> DraftModel:
    return MaskedDraftModel(*masked_loading.load(*arguments))


class MaskedDraftModel(DraftModel):
    spec = DrafterSpec("masked", masked_loading.recognises, _load)

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        mask_id: int,
        context: int,  # the most tokens, masks included, that one pass may read
        shifted: bool = False,  # output i-1 predicts position i
        causal_class: bool = False,  # `model` is a causal LM class, which must be told to look both ways
        frame: tuple[list[int], list[int]] = ([], []),  # special tokens before and after the input
    ) -> None:
        super().__init__(model, tokenizer)
        self.context, self.shifted, self.causal_class, self.frame = context, shifted, causal_class, frame
        self.mask_id = mask_id

    def forward(self, ids: Tensor) -> Tensor:
        """The network's own logits [B, T, width] for ids [B, T], unshifted."""
        before, after = (ids.new_tensor(part).expand(len(ids), -1) for part in self.frame)
        framed = torch.cat([before, ids, after], 1)
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(framed)}
        if self.causal_class:
            everything = ids.new_zeros(len(ids), 1, ids.shape[1], ids.shape[1], dtype=self.dtype)
            arguments = {"attention_mask": everything, "use_cache": False}
        return self.model(input_ids=framed, **arguments).logits[:, before.shape[1] :][:, : ids.shape[1]]

    def drafter(self, setup: Setup) -> Drafter:
        config, aligner, policy = setup.config, setup.aligner, setup.config.draft_policy
        assert aligner is not None
        if (reason := setup.route.own_forward) is not None:
            if policy.kv_window is not None:
                raise ValueError(f"kv_window needs a drafter that runs on the built-in decoder, but {reason}")
            return ForwardDrafter(self, aligner, policy, config.slots)
        attention = backends.choose_attention(config.attention, setup.backend, self.device)
        room = Room.of(config, setup.capacity)._replace(persistent=policy.kv_window is not None)
        decoder = decoder_for(borrow(self.model), setup.backend, room, config.attention)
        return DecoderDrafter(self, aligner, policy, decoder, attention)

    def reading(self) -> route.Reading:
        reading = route.read(self.model, is_target=False, causal=False)
        return reading._replace(
            borrowed=(reading.borrowed, end_ids(self.model, self.tokenizer), self.context)
        )

    def aligner(self, vocabulary: Vocabulary, target_ends: frozenset[int]) -> Aligner:
        return Aligner(vocabulary, target_ends, self.model, self.tokenizer, self.device, self.mask_id)

    def options_for(
        self,
        workload: Workload,
        device: torch.device,
        form: WeightFormat = PLAIN,
        most_rows: int | None = None,
    ) -> Options:
        """If the masks would leave no room for text, they get half of the context."""
        options = workload.options
        fits = min(options.max_lookahead, workload.max_new_tokens) < self.context
        return options if fits else replace(options, max_lookahead=self.context // 2)


class MaskedDrafter(LookaheadDrafter):
    """Decides what a pass reads. Subclasses run the network."""

    def __init__(
        self, draft: MaskedDraftModel, aligner: Aligner, policy: DraftPolicy, outputs: Tensor
    ) -> None:
        self.device, self.dtype = draft.device, logits_dtype(draft.dtype)
        self._aligner, self._context = aligner, draft.context
        self._lookahead, self._kv_window = policy.lookahead, policy.kv_window
        self._mask_id, self._shift = draft.mask_id, int(draft.shifted)
        self._outputs = outputs  # [B, lookahead, features]: each sequence's current pass

    @abstractmethod
    def _head(self, outputs: Tensor) -> Tensor:
        """From rows of `_outputs` to logits over the drafter's tokens."""

    def pass_length(self, host: Snapshot, wanted: np.ndarray) -> int:
        _, _, count = self._extent(host, wanted)
        return int(count.max())

    def plan(self, host: Snapshot, wanted: np.ndarray) -> DraftPlan:
        end = int(((host.length + host.draft_left) * wanted).max())
        follows_saved = (host.passes == 0) & (host.previous_draft_start > 0)  # so it can have any size
        return replace(
            self._plan(self.pass_length(host, wanted), end), recurs=not (follows_saved & wanted).any()
        )

    def plans(self, max_length: int) -> Iterator[DraftPlan]:
        if not self.capturable:
            return
        ends = {buckets.kv_length(n) for n in range(1, max_length + 1)}
        sizes = {buckets.tokens(n) for n in range(1, min(max_length, self._context) + 1)}
        plans = (self._plan(rows, end) for rows in sorted(sizes, reverse=True) for end in sorted(ends))
        yield from filter(self._can_occur, dict.fromkeys(plans))

    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        places = (state.length - state.draft_start)[:, None] + torch.arange(positions, device=self.device)
        sequences = torch.arange(len(places), device=self.device)[:, None]
        return self._aligner(self._head(self._outputs[sequences, places.clamp(max=self._lookahead - 1)]))

    def _plan(self, rows: int, end: int) -> DraftPlan:
        """For a pass that computes at most `rows` positions, none of them at or past `end`."""
        if self.capturable:
            rows, end = buckets.tokens(rows), buckets.kv_length(end)
        return DraftPlan(rows, rows if self._kv_window is None else end)  # with no cache, it sees only itself

    def _can_occur(self, plan: DraftPlan) -> bool:
        """With a cache, a pass is a first one, which reads all that it can see, or a short later one."""
        if self._kv_window is None:
            return True
        is_later = plan.rows <= buckets.tokens(2 * self._lookahead + self._kv_window)
        is_first = buckets.kv_length(plan.rows) == plan.max_kv_len or plan.rows >= self._context
        return plan.rows <= plan.max_kv_len and (is_later or is_first)

    def _extent(self, state: State[Array], wanted: Array) -> tuple[Array, Array, Array]:
        """Three positions or counts for each sequence, on the device or on the host.

        They are the oldest token within the context; the first to compute, since those before it are
        cached; and how many to compute, which is 0 for a sequence that keeps its pass.
        """
        end = state.length + state.draft_left
        begin = oldest = (end - self._context).clip(min=0)
        if self._kv_window is not None:
            begin = oldest + (state.previous_draft_start - self._kv_window - oldest).clip(min=0)
        return oldest, begin, (end - begin) * wanted

    def _ids(self, state: DeviceState, begin: Tensor, rows: int, canvas: Tensor | None) -> Tensor:
        """The network's input from position `begin` on: the text in its own tokens, then masks."""
        positions = begin[:, None] + torch.arange(rows, device=self.device)
        text = state.token_ids.gather(1, positions.clamp(max=state.token_ids.shape[1] - 1))
        offsets = positions - state.draft_start[:, None]
        ahead = -1 if canvas is None else canvas.gather(1, offsets.clamp(0, self._lookahead - 1))
        ids = torch.where(offsets < 0, text, ahead)
        return torch.where(ids < 0, self._mask_id, self._aligner.to_draft[ids])


class DecoderDrafter(MaskedDrafter):
    """On our decoder. It keeps final states, so that the head runs only on the rows that a round needs."""

    def __init__(
        self,
        draft: MaskedDraftModel,
        aligner: Aligner,
        policy: DraftPolicy,
        decoder: Decoder,
        attention: Attention,
    ) -> None:
        cache, norm = decoder.cache, decoder.weights.norm.weight
        super().__init__(draft, aligner, policy, norm.new_zeros(cache.batch, policy.lookahead, len(norm)))
        self.decoder, self._attend = decoder, attention.text
        self.capturable = decoder.backend.capturable
        self.working_bytes = self._most_bytes()

    def grow(self, capacity: int) -> None:
        self.decoder.grow(capacity)
        self.working_bytes = self._most_bytes()

    def _most_bytes(self) -> int:
        longest = min(self.decoder.cache.capacity, self._context)
        return self.decoder.working_bytes(min(self.decoder.cache.batch * longest, max(PIECE_TOKENS, longest)))

    def rearrange(self, arrangement: Arrangement) -> None:
        self.decoder.cache.rearrange(arrangement)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.decoder.cache.admit(saved)

    def save(self, slot: int, host: Snapshot) -> Saved:
        length = int(host.last_draft_start[slot])
        return Saved() if self._kv_window is None else self.decoder.cache.save(slot, length)

    def run(self, plan: DraftPlan, state: DeviceState, wanted: Tensor, canvas: Tensor | None) -> None:
        oldest, begin, count = self._extent(state, wanted)
        dropped = oldest if self._kv_window is None else 0  # without a cache, positions start afresh
        extent = (oldest - dropped, begin - dropped, count)
        masks = min(self._lookahead, plan.rows)
        keep = (state.draft_start - begin - self._shift)[:, None] + torch.arange(masks, device=self.device)
        ids, keep = self._ids(state, begin, plan.rows, canvas), keep.clamp(0, plan.rows - 1)
        for first in range(0, len(ids), size := max(1, PIECE_TOKENS // plan.rows)):
            piece = slice(first, first + size)
            # A view's address could be unaligned, for which Triton would compile every kernel again.
            kv_start, prefix_len, query_len = (x[piece].clone() if first else x[piece] for x in extent)
            layout = Layout(plan.rows, kv_start, prefix_len, query_len, plan.max_kv_len)
            hidden = self.decoder.hidden(ids[piece], layout, self._attend, keep[piece], sequences=piece)
            kept = self._outputs[piece, :masks]
            torch.where(wanted[piece, None, None], hidden.to(kept.dtype), kept, out=kept)

    def _head(self, outputs: Tensor) -> Tensor:
        return self.decoder.logits(outputs)


class ForwardDrafter(MaskedDrafter):
    """Through the model's own `forward`. Sequences whose inputs are equally long share a batch."""

    def __init__(self, draft: MaskedDraftModel, aligner: Aligner, policy: DraftPolicy, batch: int) -> None:
        shape = (batch, policy.lookahead, draft.model.config.vocab_size)
        super().__init__(
            draft, aligner, policy, torch.zeros(shape, dtype=logits_dtype(draft.dtype), device=draft.device)
        )
        self._draft = weakref.ref(draft)

    def run(self, plan: DraftPlan, state: DeviceState, wanted: Tensor, canvas: Tensor | None) -> None:
        draft: Any = self._draft()
        _, begin, count = self._extent(state, wanted)
        ids = self._ids(state, begin, plan.rows, canvas)
        starts = state.draft_start - begin - self._shift
        for size in count[wanted].unique().tolist():
            sequences = (count == size).nonzero()[:, 0]
            masks = torch.arange(min(self._lookahead, size), device=self.device)
            places = (starts[sequences, None] + masks).clamp(max=size - 1)
            logits = draft(ids[sequences, :size])[
                torch.arange(len(places), device=self.device)[:, None], places
            ]
            self._outputs[sequences, : len(masks)] = logits.to(self.dtype)

    def _head(self, outputs: Tensor) -> Tensor:
        return outputs
