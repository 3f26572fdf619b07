"""PoE-Bridge as in the paper: each of K candidates drafts a window, and the target scores them all.

A block drafter gives `d` for B-1 positions. A window may cover B, and w is 0 at the last of them, so a window
that is all kept gets one more token from the target.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import SamplingParams
from poebridge_kernels.outputs import Chunks, Draft, Uniforms, Verdict

from .auto_window import AutoWindow, widest_window
from .interfaces import EngineConfig, Models
from .method import DEFAULT_RUNTIME, Method, RoundKey, Runtime
from .profiling import record_function
from .rounds import Outcome
from .scoring import ScoreKey
from .sequence import Workload
from .settings import SamplingKey
from .state import Snapshot


@dataclass(frozen=True)
class WindowsKey(RoundKey):
    score: ScoreKey
    selection: str


class _Windows(NamedTuple):
    u: Uniforms
    d: Tensor
    drafted: Draft


class WindowsMethod(Method[WindowsKey]):
    """The target reads the last token and each candidate's first W - 1 drafts: K * W rows a round."""

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        self.drafter = self._add_drafter(models, self.config.max_chunk)
        self.target = self._add_target(models)
        self._auto = AutoWindow(workload)

    @classmethod
    def config_for(cls, models: Models, workload: Workload) -> EngineConfig:
        candidates, window = workload.candidates, widest_window(workload, models.device)
        return EngineConfig.of(
            workload, candidates, window, candidates * window, workload.options.draft_policy
        )

    def reset(self, workload: Workload) -> None:
        self._auto = AutoWindow(workload)
        super().reset(workload)

    def _round(self, key: WindowsKey) -> Outcome:
        windows = self._stage(self._draft, key)
        if key.sampling.constrained:
            drafts, slots = windows.drafted.tokens.tolist(), self.state.active.nonzero()[:, 0].tolist()
            self.masks.fill((b, *own[:i]) for b in slots for own in drafts[b] for i in range(len(own)))
        return self._stage(self._verify, key, windows, is_last=True)

    def _params(self, key: WindowsKey) -> SamplingParams:
        params, most = self.settings.params(key.sampling), self.drafter.model.positions
        return params._replace(drafted=most) if most and key.draft.positions > most else params

    def _draft(self, key: WindowsKey) -> _Windows:
        u = self._uniforms(self.state.passes, key.draft.positions)
        d = self.drafter.drafted(key.draft).d
        with record_function("poebridge.draft"):
            return _Windows(u, d, self.backend.draft(d, u.draft, self._params(key)))

    def _verify(self, key: WindowsKey, windows: _Windows) -> Outcome:
        state, params, (u, d, drafted) = self.state, self._params(key), windows
        layout, scored, rows = self.target.score_windows(
            key.score, drafted.tokens[..., :-1], self.workload.processors
        )
        a = layout.split(rows)
        with record_function("poebridge.verify"):  # bridge, accept, correct and weigh
            verdict = self.backend.verify(
                d, a, drafted, u.accept, u.correct, state.draft_left, self.settings.stops, params
            )
        with record_function("poebridge.select"):
            if key.selection == "resample":
                winners = self.backend.select(verdict.log_weights, u.select)
            else:
                winners = _widest_logit_gap(d, a, verdict)
            if self.config.candidates > 1:  # a sequence that runs one candidate ignores the others
                winners = winners.masked_fill(self.settings.is_lone, 0)

        chunks = Chunks(
            verdict.tokens, verdict.lengths, verdict.corrected, verdict.log_weights, verdict.broken
        )
        self._commit(winners, chunks)
        return Outcome(
            chunks, drafted.tokens, self.target.accept(scored, rows, layout, layout.paths(winners))
        )

    def _keys(self, sampling: SamplingKey, length: int) -> list[WindowsKey]:
        return [self._key(sampling, length, window) for window in self._auto.sizes]

    def _choose_key(self, host: Snapshot, sampling: SamplingKey, length: int, busy: int) -> WindowsKey:
        window = self._auto.choose(host, self.drafter.lookahead)
        if not self.backend.capturable:  # no graph needs a fixed shape
            window = min(window, int(host.draft_left.max()))
        return self._key(sampling, length, window)

    def _key(self, sampling: SamplingKey, length: int, window: int) -> WindowsKey:
        score = self._score_key(sampling, length, self.config.candidates * window)
        return WindowsKey(sampling, self._draft_key(window, length), score, self.workload.options.selection)


def _widest_logit_gap(d: Tensor, a: Tensor, verdict: Verdict) -> Tensor:
    """The released code's rule: the highest chunk mean of a - d."""
    tokens = verdict.tokens.clamp(min=0)[..., None]
    gaps = a.gather(-1, tokens).float() - d[:, None].expand_as(a).gather(-1, tokens).float()
    means = torch.where(verdict.tokens >= 0, gaps[..., 0], 0).sum(-1) / verdict.lengths.clamp(min=1)
    return means.argmax(-1)
