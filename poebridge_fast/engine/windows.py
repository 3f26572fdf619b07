"""PoE-Bridge as in the paper: each of K candidates drafts a window, and the target scores them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.outputs import Chunks, Verdict

from .auto_window import AutoWindow, widest_window
from .engine import DEFAULT_RUNTIME, Engine, RoundKey, Runtime
from .interfaces import EngineConfig, Models
from .prefixes import Prefix
from .request import Request
from .rounds import Outcome
from .runners import ScoreKey


@dataclass(frozen=True)
class WindowsKey(RoundKey):
    score: ScoreKey
    selection: str


class WindowsEngine(Engine[WindowsKey]):
    """The target reads the last token and each candidate's first W - 1 drafts: K * W rows a round."""

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, request, runtime)
        self.drafter = self._add_drafter(models, runtime, self.config.max_chunk)
        self.target = self._add_target(models)
        self._auto = AutoWindow(request)

    @classmethod
    def config_for(cls, models: Models, request: Request) -> EngineConfig:
        candidates, window = len(request.temperatures), widest_window(request, models.device)
        return EngineConfig.of(request, candidates, window, candidates * window, request.options.draft_policy)

    def begin(self, request: Request, prefixes: Sequence[Prefix] = ()) -> None:
        self._auto = AutoWindow(request)
        super().begin(request, prefixes)

    def _round(self, key: WindowsKey) -> Outcome:
        state, params, window = self.state, self._params_for(key), key.draft.positions
        if window > (drafted_positions := self.drafter.model.positions or window):
            params = params._replace(drafted=drafted_positions)
        u = self._uniforms(state.passes, window)
        d = self.drafter.logits(key.draft)

        with record_function("poebridge.draft"):
            drafted = self.backend.draft(d, u.draft, params)
        layout, scored, rows = self.target.score_windows(key.score, drafted.tokens[..., :-1], self.request)
        a = layout.split(rows)
        with record_function("poebridge.verify"):  # bridge, accept, correct and weigh
            verdict = self.backend.verify(
                d, a, drafted, u.accept, u.correct, state.draft_left, self._stops, params
            )
        with record_function("poebridge.select"):
            if key.selection == "resample":
                winners = self.backend.select(verdict.log_weights, u.select)
            else:
                winners = _widest_logit_gap(d, a, verdict)

        chunks = Chunks(
            verdict.tokens, verdict.lengths, verdict.corrected, verdict.log_weights, verdict.broken
        )
        self._commit(winners, chunks)
        paths = layout.paths(winners)
        self.target.accept(layout, paths)
        return Outcome(chunks, drafted.tokens, scored.rows(rows, paths))

    def _keys(self, length: int) -> list[WindowsKey]:
        return [self._key(length, window) for window in self._auto.sizes]

    def _choose_key(self, length: int) -> WindowsKey:
        window = self._auto.choose(self.snapshot, self.drafter.model)
        if not self.backend.capturable:  # no graph needs a fixed shape
            window = min(window, int(self.snapshot.draft_left.max()))
        return self._key(length, window)

    def _key(self, length: int, window: int) -> WindowsKey:
        score = self.target.key(length, self.config.candidates * window)
        return WindowsKey(
            self._sampling_key, self._draft_key(window, length), score, self.request.options.selection
        )


def _widest_logit_gap(d: Tensor, a: Tensor, verdict: Verdict) -> Tensor:
    """The released code's rule: the highest chunk mean of a - d."""
    tokens = verdict.tokens.clamp(min=0)[..., None]
    gaps = a.gather(-1, tokens).float() - d[:, None].expand_as(a).gather(-1, tokens).float()
    means = torch.where(verdict.tokens >= 0, gaps[..., 0], 0).sum(-1) / verdict.lengths.clamp(min=1)
    return means.argmax(-1)
