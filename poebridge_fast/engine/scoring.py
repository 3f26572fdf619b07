"""The target's part of a round: its logits, after the processors and the penalties."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import CausalLayout, WindowLayout

from . import buckets
from .interfaces import Target
from .penalties import ActivePenalties, PenaltyBuffers
from .sequence import Processors
from .state import DeviceState


@dataclass(frozen=True)
class ScoreKey:
    """The target's part of a round's key."""

    max_kv_len: int
    penalties: ActivePenalties
    keeps_logits: bool


class TargetRows(NamedTuple):
    """The target's rows in a round, for a workload that `keeps_logits`."""

    logits: Tensor  # [B, rows, V], the model's own
    a: Tensor  # the same, after processors and penalties
    paths: Tensor  # [B, n]: the row behind each token of the winner's chunk


class Scored(NamedTuple):
    logits: Tensor  # processors and penalties may overwrite them
    kept: Tensor | None  # the same, but never overwritten; None unless the workload `keeps_logits`

    def rows(self, a: Tensor, paths: Tensor) -> TargetRows | None:
        return None if self.kept is None else TargetRows(self.kept, a, paths)


class Scorer:
    """Runs the target, and gives `a`."""

    def __init__(self, model: Target, state: DeviceState, penalties: PenaltyBuffers, bucketed: bool) -> None:
        self.model, self._state, self._penalties, self._bucketed = model, state, penalties, bucketed
        self.kv_start = torch.zeros_like(state.length)  # the target sees all of a text

    def key(self, length: int, rows: int, penalties: ActivePenalties, keeps_logits: bool) -> ScoreKey:
        """For a pass of this many rows after texts of at most this length."""
        max_kv_len = buckets.kv_length(length + rows) if self._bucketed else length + rows
        return ScoreKey(max_kv_len, penalties, keeps_logits)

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
        if kept is not None and (key.penalties.repetition or has_processors):
            kept = kept.clone()
        return Scored(logits.float() if has_processors else logits, kept)

    def penalise(self, key: ScoreKey, ids: Tensor, layout: CausalLayout, logits: Tensor) -> Tensor:
        with record_function("poebridge.penalise"):
            return self._penalties.apply(key.penalties, self._state, ids, layout, logits)

    def accept(self, layout: CausalLayout, paths: Tensor) -> None:
        with record_function("poebridge.keep_path"):
            self.model.accept(self._state, layout, paths)
