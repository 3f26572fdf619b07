"""The common logits processors, in a form that a graph can hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout

from .interfaces import Head
from .request import Penalties
from .state import DeviceState


def mark(mask: Tensor, ids: Iterable[int]) -> None:
    """Make mask [width] true at `ids` only. As in generate(), an id that the model lacks never matches."""
    mask.zero_()
    if known := [i for i in ids if 0 <= i < len(mask)]:
        mask[known] = True


@dataclass(frozen=True)
class ActivePenalties:
    """Which of them run. Their values need no new graph, but this does."""

    bans: bool = False
    repetition: bool = False


class PenaltyBuffers:
    """`Penalties` on the device."""

    def __init__(self, head: Head, device: torch.device) -> None:
        self._unused_ids = head.unused_ids
        self._repetition = torch.ones(1, dtype=torch.float32, device=device)
        self._minimum = torch.zeros(1, dtype=torch.int64, device=device)
        self._suppressed = torch.zeros(head.width, dtype=torch.bool, device=device)
        self._too_early = torch.zeros_like(self._suppressed)
        self._banned = torch.full((1,), -math.inf, dtype=torch.float32, device=device)

    def load(self, penalties: Penalties) -> ActivePenalties:
        self._repetition.fill_(penalties.repetition)
        self._minimum.fill_(penalties.min_new_tokens)
        mark(self._suppressed, (*self._unused_ids, *penalties.suppressed))
        mark(self._too_early, penalties.too_early)
        bans = bool(self._unused_ids or penalties.suppressed or penalties.min_new_tokens > 0)
        return ActivePenalties(bans, penalties.repetition != 1)

    def apply(
        self, active: ActivePenalties, state: DeviceState, ids: Tensor, layout: CausalLayout, logits: Tensor
    ) -> Tensor:
        """Penalise logits [B, rows, width], each row for its own path; like generate(), in float32.

        The repetition penalty may overwrite them.
        """
        if active.bans:
            early = state.new_tokens[:, None] + layout.depths() < self._minimum
            banned = self._suppressed | (self._too_early & early[..., None])
            logits = torch.where(banned, self._banned, logits)
        if active.repetition:
            # Slots that a row must not see name the text's first token instead: a repeat changes nothing.
            text = state.token_ids[:, None, : layout.max_kv_len - layout.rows]
            first = text[..., :1]
            inside = torch.arange(text.shape[-1], device=ids.device) < state.length[:, None, None]
            before = torch.where(inside, text, first).expand(-1, layout.rows, -1)
            seen = torch.cat([before, layout.path_tokens(ids, first)], -1)
            logits = logits.float()
            scores = logits.gather(-1, seen)
            logits.scatter_(
                -1, seen, torch.where(scores < 0, scores * self._repetition, scores / self._repetition)
            )
        return logits
