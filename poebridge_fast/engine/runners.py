"""Each model's share of an engine: the model, and the buffers and graphs that go with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import CausalLayout, WindowLayout
from poebridge_kernels.outputs import Expanded

from .. import backends
from . import buckets
from .graphs import GraphFactory
from .interfaces import Drafter, DraftPlan, Head, Target
from .penalties import ActivePenalties, PenaltyBuffers
from .prefixes import Saved
from .request import Request
from .state import Array, DeviceState, Snapshot, State


@dataclass(frozen=True)
class ScoreKey:
    """The target's part of a round's key."""

    max_kv_len: int
    penalties: ActivePenalties
    keeps_logits: bool


class TargetRows(NamedTuple):
    """The target's rows in a round, for a request that `keeps_logits`."""

    logits: Tensor  # [B, rows, width], the model's own
    a: Tensor  # [B, rows, V]
    paths: Tensor  # [B, n]: the row behind each token of the winner's chunk


class Scored(NamedTuple):
    logits: Tensor  # processors and penalties may overwrite them
    kept: Tensor | None  # the same, but never overwritten; None unless the request `keeps_logits`

    def rows(self, a: Tensor, paths: Tensor) -> TargetRows | None:
        return None if self.kept is None else TargetRows(self.kept, a, paths)


class TargetRunner:
    """Gives `a`: the target's logits over real tokens, after its penalties."""

    def __init__(self, model: Target, head: Head, state: DeviceState, bucketed: bool) -> None:
        self.model, self._head, self._state, self._bucketed = model, head, state, bucketed
        self.kv_start = torch.zeros_like(state.length)  # the target sees all of a text
        self._penalties = PenaltyBuffers(head, state.device)
        self._active, self._keeps_logits = ActivePenalties(), False

    def begin(self, request: Request, saved: Sequence[Saved]) -> None:
        self._active, self._keeps_logits = self._penalties.load(request.penalties), request.keeps_logits
        if request.steps is None:
            with backends.on(self._state.device), record_function("poebridge.prefill"):
                self.model.prefill(self._state, list(map(len, request.prompts)), saved)

    def compile_prefill(self, request: Request) -> None:
        with backends.on(self._state.device):
            self.model.compile_prefill(self._state, request.longest_prompt, request.options.reuse_prefix)

    def key(self, length: int, rows: int) -> ScoreKey:
        """For a pass of this many rows after texts of at most this length."""
        max_kv_len = buckets.slots(length + rows) if self._bucketed else length + rows
        return ScoreKey(max_kv_len, self._active, self._keeps_logits)

    def score_windows(
        self, key: ScoreKey, drafts: Tensor, request: Request
    ) -> tuple[WindowLayout, Scored, Tensor]:
        """Read the last token and then drafts [B, K, W - 1]. The last result is `a` [B, K * W, V]."""
        state, candidates, window = self._state, drafts.shape[1], drafts.shape[2] + 1
        roots = state.last_tokens()[:, None].expand(-1, candidates, 1)
        ids = torch.cat([roots, drafts.clamp(min=0)], -1).flatten(1)
        rows = ids.shape[1]
        layout = WindowLayout(
            rows, self.kv_start, state.length - 1, state.active * rows, key.max_kv_len, window
        )
        scored = self.score(key, ids, layout, request)
        if request.processors is not None:
            paths = layout.paths(torch.arange(candidates, device=ids.device))
            needed = layout.split(layout.depths()) < state.draft_left[:, None, None]
            request.processors(state, ids, scored.logits, torch.where(needed, paths, -1), set())
        return layout, scored, self.penalise(key, ids, layout, scored.logits)

    def score(self, key: ScoreKey, ids: Tensor, layout: CausalLayout, request: Request) -> Scored:
        """The model's own logits; in float32, if processors follow."""
        with record_function("poebridge.score"):
            logits = (
                self.model.score(self._state, ids, layout) if request.steps is None else request.steps(ids)
            )
        kept = logits if key.keeps_logits else None
        if kept is not None and (key.penalties.repetition or request.processors is not None):
            kept = kept.clone()
        return Scored(logits if request.processors is None else logits.float(), kept)

    def penalise(self, key: ScoreKey, ids: Tensor, layout: CausalLayout, logits: Tensor) -> Tensor:
        with record_function("poebridge.penalise"):
            logits = self._penalties.apply(key.penalties, self._state, ids, layout, logits)
        return logits[..., : self._head.size]

    def accept(self, layout: CausalLayout, paths: Tensor) -> None:
        with record_function("poebridge.keep_path"):
            self.model.accept(self._state, layout, paths)


@dataclass(frozen=True)
class ProposalKey:
    """The drafter's part of a round's key."""

    positions: int  # that it proposes logits for
    inline: bool = False  # its head runs within the round; or else before it, as a step of its own
    plan: DraftPlan | None = None  # the pass, if that runs within the round too


class DraftRunner:
    """Gives `d`: it runs the drafter on its own device, and brings its logits to the target's.

    For each round, `prepare` launches what the round's step cannot hold, and `logits` within it the rest.
    """

    def __init__(
        self,
        model: Drafter,
        head: Head,
        state: DeviceState,
        max_positions: int,
        graphs: GraphFactory,
        canvas: Tensor | None = None,  # see `Drafter.run`; with one, every active sequence gets every pass
    ) -> None:
        self.model, self._head, self._new_graphs = model, head, graphs
        self.graphs = graphs(model.device, model.working_bytes)
        self.expanded, self.max_positions = None, max_positions
        if model.expanded is not None:
            self.expanded = Expanded._make(x.to(state.device) for x in model.expanded)
            self.max_positions = self.expanded.tokens.shape[1]
        self._brought: Tensor | None = None  # the logits, if they are made before the round
        self._state, self._own_state = state, state.on(model.device)
        self._canvas, self._own_canvas = canvas, None if canvas is None else canvas.to(model.device)

    def grow(self, capacity: int) -> None:
        """After the state has grown."""
        self.model.grow(capacity)
        self.graphs = self._new_graphs(self.model.device, self.model.working_bytes)
        self._own_state = self._state.on(self.model.device)

    def begin(self, request: Request, saved: Sequence[Saved]) -> None:
        self._share_state()
        with backends.on(self.model.device), record_function("poebridge.drafter_prefill"):
            self.model.prefill(self._own_state, list(map(len, request.prompts)), saved)

    def key(self, positions: int, length: int, round_is_capturable: bool) -> ProposalKey:
        """For texts of at most this length."""
        inline = self._own_state is self._state and self.model.capturable == round_is_capturable
        return ProposalKey(positions, inline, self.model.steady_plan(length) if inline else None)

    def capture_passes(self, request: Request, key: ProposalKey) -> None:
        """Those that rounds with keys like this one do not hold."""
        self._share_state()
        with backends.on(self.model.device):
            self.model.compile_prefill(self._own_state, request.longest_prompt, request.options.reuse_prefix)
        for plan in self.model.plans(request.max_length) if key.plan is None else ():
            self.graphs.run(self._pass, plan, self.model.capturable)

    def wanted(self, state: State[Array]) -> Array:
        """The sequences that need a new pass."""
        return state.needs_draft if self._canvas is None else state.active

    def prepare(self, key: ProposalKey, host: Snapshot) -> None:
        self._share_state()
        if key.plan is None and (wanted := self.wanted(host)).any():
            plan = self.model.plan(host, wanted)
            self.graphs.run(self._pass, plan, self.model.capturable and plan.recurs)
        if not key.inline:
            self._bring(self.graphs.run(self._propose, key, self.model.capturable))

    def logits(self, key: ProposalKey) -> Tensor:
        """[B, positions, V]."""
        if key.plan is not None:
            self._pass(key.plan)
        if key.inline:
            return self._propose(key).to(self.model.dtype)
        assert self._brought is not None
        return self._brought[:, : key.positions]

    def _bring(self, logits: Tensor) -> None:
        """Into buffers that the round's graph can hold."""
        if self._brought is None:
            size = self._head.size
            padded = (len(logits), self.max_positions, size + -size % 64)  # for wide loads
            self._brought = torch.zeros(padded, dtype=self.model.dtype, device=self._state.device)[..., :size]
        self._brought[:, : logits.shape[1]].copy_(logits)
        for ours, theirs in zip(self.expanded or (), self.model.expanded or (), strict=True):
            if ours is not theirs:
                ours.copy_(theirs)

    def _share_state(self) -> None:
        self._own_state.copy_from(self._state)
        if self._canvas is not None and self._own_canvas is not None:
            self._own_canvas.copy_(self._canvas)

    def _pass(self, plan: DraftPlan) -> None:
        with record_function("poebridge.drafter_pass"):
            self.model.run(plan, self._own_state, self.wanted(self._own_state), self._own_canvas)

    def _propose(self, key: ProposalKey) -> Tensor:
        with record_function("poebridge.drafter_head"):
            return self.model.propose(self._own_state, key.positions)
