"""The common logits processors, in a form that a graph can hold."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout

from .busy import take
from .sequence import Penalties
from .state import DeviceState


def mark(mask: Tensor, slots: Tensor, ids: list[tuple[int, ...]]) -> None:
    """Make each slot's row of mask [B, V] true at its ids only. As in generate(), others never match."""
    mask[slots] = False
    if known := [(n, i) for n, own in enumerate(ids) for i in own if 0 <= i < mask.shape[1]]:
        rows, columns = slots.new_tensor(known).T
        mask[slots[rows], columns] = True


class ActivePenalties(NamedTuple):
    """Which of them run. Their values need no new graph, but this does."""

    bans: bool
    repetition: bool
    biases: bool
    counts: bool  # the presence and frequency penalties

    @classmethod
    def of(cls, penalties: Penalties) -> "ActivePenalties":
        bans = bool(penalties.suppressed) or penalties.min_new_tokens > 0
        counts = penalties.presence != 0 or penalties.frequency != 0
        return cls(bans, penalties.repetition != 1, bool(penalties.biases), counts)


class PenaltyBuffers:
    """Each slot's `Penalties`, on the device."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._strengths = torch.zeros(3, slots, 1, 1, dtype=torch.float32, device=device)
        self._repetition, self._presence, self._frequency = self._strengths
        self._repetition.fill_(1)
        self._biases = self._strengths.new_empty(0)  # until some sequence has any
        self._minimum = torch.zeros(slots, 1, dtype=torch.int64, device=device)
        self._suppressed = torch.zeros(slots, 1, vocab_size, dtype=torch.bool, device=device)
        self._too_early = torch.zeros_like(self._suppressed)
        self._banned = torch.full((1,), -math.inf, dtype=torch.float32, device=device)

    def load(self, slots: Tensor, penalties: list[Penalties]) -> None:
        strengths = [(p.repetition, p.presence, p.frequency) for p in penalties]
        self._strengths.view(3, -1)[:, slots] = self._strengths.new_tensor(strengths).T
        self._minimum.view(-1)[slots] = self._minimum.new_tensor([p.min_new_tokens for p in penalties])
        mark(self._suppressed[:, 0], slots, [p.suppressed for p in penalties])
        mark(self._too_early[:, 0], slots, [p.too_early for p in penalties])
        biases = [(n, token, bias) for n, p in enumerate(penalties) for token, bias in p.biases]
        if biases and not self._biases.numel():
            self._biases = torch.zeros_like(self._suppressed, dtype=torch.float32)
        if self._biases.numel():
            self._biases[slots] = 0
        if biases:
            rows, tokens, values = map(list, zip(*biases, strict=True))
            self._biases[slots[rows], 0, slots.new_tensor(tokens)] = self._biases.new_tensor(values)

    def apply(
        self, active: ActivePenalties, state: DeviceState, ids: Tensor, layout: CausalLayout, logits: Tensor
    ) -> Tensor:
        """Penalise logits [B, rows, V], each row for its own path; like generate(), in float32.

        The repetition penalty may overwrite them.
        """
        if not any(active):
            return logits
        state = state.only(slots := layout.slots)
        if active.biases:
            logits = logits + take(self._biases, slots)
        if active.bans:
            early = state.new_tokens[:, None] + layout.depths() < take(self._minimum, slots)
            banned = take(self._suppressed, slots) | (take(self._too_early, slots) & early[..., None])
            logits = torch.where(banned, self._banned, logits)
        if active.repetition:
            # Positions that a row must not see name the text's first token instead: a repeat changes nothing.
            text = state.token_ids[:, None, : layout.max_kv_len - layout.rows]
            first = text[..., :1]
            inside = torch.arange(text.shape[-1], device=ids.device) < state.length[:, None, None]
            before = torch.where(inside, text, first).expand(-1, layout.rows, -1)
            seen = torch.cat([before, layout.path_tokens(ids, first)], -1)
            logits = logits.float()
            scores, strength = logits.gather(-1, seen), take(self._repetition, slots)
            logits.scatter_(-1, seen, torch.where(scores < 0, scores * strength, scores / strength))
        if active.counts:
            counts = _counts(state, ids, layout, logits.shape[-1])
            frequency, presence = take(self._frequency, slots), take(self._presence, slots)
            logits = logits - counts.mul(frequency).addcmul_(counts.clamp_(max=1), presence)
        return logits


def _counts(state: DeviceState, ids: Tensor, layout: CausalLayout, vocab_size: int) -> Tensor:
    """[B, rows, V]: how often each token is among the new ones that a row sees."""
    text = state.token_ids[:, : layout.max_kv_len - layout.rows]
    places = torch.arange(text.shape[-1], device=ids.device)
    is_new = (places >= state.prompt_len[:, None]) & (places < state.length[:, None])
    in_text = ids.new_zeros(len(ids), vocab_size, dtype=torch.float32).scatter_add_(1, text, is_new.float())
    zeros = torch.zeros_like(ids[:, :1, None])
    is_draft = layout.path_tokens((layout.depths() > 0).long().expand_as(ids), zeros)  # a root is in the text
    counts = in_text[:, None].repeat(1, layout.rows, 1)
    return counts.scatter_add_(2, layout.path_tokens(ids, zeros), is_draft.float())
