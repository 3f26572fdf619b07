"""The target's part of a round: its logits, after the processors and the penalties."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, WindowLayout

from . import buckets
from .busy import spread
from .constraints import Masks
from .interfaces import Target
from .penalties import ActivePenalties, PenaltyBuffers
from .profiling import record_function
from .sequence import Logprobs, Processors
from .settings import SamplingKey
from .state import DeviceState


@dataclass(frozen=True)
class ScoreKey:
    """The target's part of a round's key."""

    max_kv_len: int
    penalties: ActivePenalties
    constrained: bool
    keeps_logits: bool


class TargetRows(NamedTuple):
    """The target's rows in a round whose key `keeps_logits`."""

    logits: Tensor  # [slots, rows, V], the model's own
    a: Tensor  # the same, after processors and penalties
    paths: Tensor  # [B, n]: the row behind each token of the winner's chunk
    slots: Tensor | None  # those that the round ran on, if it was not all B

    def behind(self, slot: int, tokens: int) -> tuple[int, Tensor]:
        """The index, in `logits` and `a`, of the rows behind the first tokens of a slot's chunk."""
        return slot if self.slots is None else self.slots.tolist().index(slot), self.paths[slot, :tokens]

    def logprobs(self, slot: int, chunk: list[int], top: int) -> list[Logprobs]:
        return Logprobs.of(self.logits[self.behind(slot, len(chunk))], chunk, top)


class Scored(NamedTuple):
    logits: Tensor  # processors and penalties may overwrite them
    kept: Tensor | None  # the same, but never overwritten; None unless the key `keeps_logits`
    states: Any  # see `Target.scored_states`


class Scorer:
    """Runs the target, and gives `a`."""

    def __init__(
        self, model: Target, state: DeviceState, penalties: PenaltyBuffers, masks: Masks, bucketed: bool
    ) -> None:
        self.model, self._state, self._bucketed = model, state, bucketed
        self._penalties, self._masks = penalties, masks
        self.kv_start = torch.zeros_like(state.length)  # the target sees all of a text

    def key(self, length: int, rows: int, sampling: SamplingKey, keeps_logits: bool) -> ScoreKey:
        """For a pass of this many rows after texts of at most this length."""
        max_kv_len = buckets.kv_bound(length + rows) if self._bucketed else length + rows
        return ScoreKey(
            max_kv_len, sampling.penalties, sampling.constrained, keeps_logits or sampling.keeps_logits
        )

    def score_windows(
        self, key: ScoreKey, drafts: Tensor, processors: Processors | None
    ) -> tuple[WindowLayout, Scored, Tensor]:
        """Read the last token and then drafts [B, K, W - 1]. The last result is `a` [B, K * W, V]."""
        state, candidates, window = self._state, drafts.shape[1], drafts.shape[2] + 1
        roots = state.last_tokens()[:, None].expand(-1, candidates, 1)
        ids = torch.cat([roots, drafts.clamp(min=0)], -1).flatten(1)
        rows = ids.shape[1]
        layout = WindowLayout(
            rows, self.kv_start, state.length - 1, state.active * rows, key.max_kv_len, window
        )
        scored = self.score(key, ids, layout, processors is not None)
        if processors is not None:
            paths = layout.paths(torch.arange(candidates, device=ids.device))
            needed = layout.split(layout.depths()) < state.draft_left[:, None, None]
            processors(state, ids, scored.logits, torch.where(needed, paths, -1), set())
        return layout, scored, self.penalise(key, ids, layout, scored.logits)

    def score(self, key: ScoreKey, ids: Tensor, layout: CausalLayout, has_processors: bool) -> Scored:
        """The model's own logits; in float32, if processors follow."""
        with record_function("poebridge.score"):
            logits = self.model.score(self._state, ids, layout)
        kept = logits if key.keeps_logits else None
        if kept is not None and (key.penalties.repetition or key.constrained or has_processors):
            kept = kept.clone()
        return Scored(logits.float() if has_processors else logits, kept, self.model.scored_states)

    def penalise(self, key: ScoreKey, ids: Tensor, layout: CausalLayout, logits: Tensor) -> Tensor:
        with record_function("poebridge.penalise"):
            if key.constrained:
                self._masks.apply(logits, layout.slots)
            return self._penalties.apply(key.penalties, self._state, ids, layout, logits)

    def accept(self, scored: Scored, a: Tensor, layout: CausalLayout, paths: Tensor) -> TargetRows | None:
        """After a commit. Return the round's rows, if its key `keeps_logits`."""
        self.model.scored_states = scored.states  # a round in stages has moved them
        with record_function("poebridge.keep_path"):
            self.model.accept(self._state, layout, paths)
        if scored.kept is None:
            return None
        return TargetRows(scored.kept, a, spread(paths, layout.slots, len(self.kv_start)), layout.slots)
