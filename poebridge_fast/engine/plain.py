"""The autoregressive baseline: the target alone, one token a round."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from poebridge_kernels.layout import Broken
from poebridge_kernels.outputs import Chunks

from ..config import DraftPolicy
from .engine import DEFAULT_RUNTIME, Engine, RoundKey, Runtime
from .interfaces import EngineConfig, Models
from .request import Request
from .rounds import Outcome
from .runners import ProposalKey, ScoreKey


@dataclass(frozen=True)
class PlainKey(RoundKey):
    score: ScoreKey


class PlainEngine(Engine[PlainKey]):
    """A round is one window of one row, and its token is drawn straight from the target."""

    uses_drafter: ClassVar[bool] = False

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, request, runtime)
        self.target = self._add_target(models)

    @classmethod
    def config_for(cls, models: Models, request: Request) -> EngineConfig:
        return EngineConfig.of(request, 1, 1, 1, DraftPolicy(lookahead=1))

    def _round(self, key: PlainKey) -> Outcome:
        state = self.state
        winners = torch.zeros_like(state.length)
        no_drafts = winners.new_empty(len(winners), 1, 0)
        layout, scored, a = self.target.score_windows(key.score, no_drafts, self.request)
        tokens, log_p, _ = self.backend.draft(a, self._uniforms(None, 1).draft, self._params_for(key))
        lengths = state.draft_left[:, None].clone()  # 1, or 0 once done
        failed = tokens[..., 0] < 0
        chunks = Chunks(tokens, lengths, failed, log_p[..., 0], failed * lengths * Broken.TARGET.value)
        self._commit(winners, chunks)
        self.target.accept(layout, winners[:, None])
        return Outcome(chunks, rows=scored.rows(a, winners[:, None]))

    def _keys(self, length: int) -> list[PlainKey]:
        return [PlainKey(self._sampling_key, ProposalKey(0), self.target.key(length, 1))]
