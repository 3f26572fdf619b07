"""The autoregressive baseline: the target alone, one token a round."""

from dataclasses import dataclass

import torch

from poebridge_kernels.layout import Broken
from poebridge_kernels.outputs import Chunks

from ..config import DraftPolicy
from .interfaces import EngineConfig, Models
from .method import DEFAULT_RUNTIME, Method, RoundKey, Runtime
from .rounds import Outcome
from .scoring import ScoreKey
from .sequence import Workload
from .settings import SamplingKey


@dataclass(frozen=True)
class PlainKey(RoundKey):
    score: ScoreKey


class PlainMethod(Method[PlainKey]):
    """A round is one window of one row, and its token is drawn straight from the target."""

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        self.target = self._add_target(models)

    @classmethod
    def config_for(cls, models: Models, workload: Workload) -> EngineConfig:
        return EngineConfig.of(workload, 1, 1, 1, DraftPolicy(lookahead=1))

    def _round(self, key: PlainKey) -> Outcome:
        if key.sampling.constrained:
            self.masks.fill((b,) for b in self.state.active.nonzero()[:, 0].tolist())
        return self._stage(self._draw, key, is_last=True)

    def _draw(self, key: PlainKey) -> Outcome:
        state = self.state
        winners = torch.zeros_like(state.length)
        no_drafts = winners.new_empty(len(winners), 1, 0)
        layout, scored, a = self.target.score_windows(key.score, no_drafts, self.workload.processors)
        tokens, log_p, _ = self.backend.draft(
            a, self._uniforms(self.no_passes, 1).draft, self.settings.params(key.sampling)
        )
        lengths = state.draft_left[:, None].clone()  # 1, or 0 once done
        failed = tokens[..., 0] < 0
        chunks = Chunks(tokens, lengths, failed, log_p[..., 0], failed * lengths * Broken.TARGET.value)
        self._commit(winners, chunks)
        return Outcome(chunks, rows=self.target.accept(scored, a, layout, winners[:, None]))

    def _keys(self, sampling: SamplingKey, length: int) -> list[PlainKey]:
        return [PlainKey(sampling, self._draft_key(0, length), self._score_key(sampling, length, 1))]
