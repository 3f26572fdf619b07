"""Each model's share of an engine: the model, and the buffers and graphs that go with it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import CausalLayout, WindowLayout

from .. import backends
from . import buckets
from .graphs import GraphFactory
from .interfaces import Drafter, DraftPlan, Head, Target
from .penalties import ActivePenalties, PenaltyBuffers
from .request import Penalties, Processors
from .state import DeviceState, Snapshot


@dataclass(frozen=True)
class ScoreKey:
    """The target's part of a round's key."""

    max_kv_len: int
    penalties: ActivePenalties


class TargetRunner:
    """Gives `a`: the target's logits over real tokens, after its penalties."""

    def __init__(self, model: Target, head: Head, state: DeviceState, bucketed: bool) -> None:
        self.model, self._head, self._state, self._bucketed = model, head, state, bucketed
        self.kv_start = torch.zeros_like(state.length)  # the target sees all of a text
        self._penalties = PenaltyBuffers(head, state.device)
        self._active = ActivePenalties()

    def begin(self, penalties: Penalties, host: Snapshot) -> None:
        self._active = self._penalties.load(penalties)
        with backends.on(self._state.device), record_function("poebridge.prefill"):
            self.model.prefill(self._state, int(host.length.max()))

    def compile_prefill(self, host: Snapshot) -> None:
        with backends.on(self._state.device):
            self.model.compile_prefill(self._state, int(host.length.max()))

    def key(self, length: int, rows: int) -> ScoreKey:
        """For a pass of this many rows after texts of at most this length."""
        return ScoreKey(buckets.slots(length + rows) if self._bucketed else length + rows, self._active)

    def score_windows(
        self, key: ScoreKey, drafts: Tensor, processors: Processors | None
    ) -> tuple[WindowLayout, Tensor]:
        """Read the last token and then drafts [B, K, W - 1]. Return the layout, and `a` [B, K * W, V]."""
        state, candidates, window = self._state, drafts.shape[1], drafts.shape[2] + 1
        roots = state.last_tokens()[:, None].expand(-1, candidates, 1)
        ids = torch.cat([roots, drafts.clamp(min=0)], -1).flatten(1)
        rows = ids.shape[1]
        layout = WindowLayout(
            rows, self.kv_start, state.length - 1, state.active * rows, key.max_kv_len, window
        )
        logits = self.score(ids, layout)
        if processors is not None:
            logits = logits.float()
            paths = layout.paths(torch.arange(candidates, device=ids.device))
            needed = layout.split(layout.depths()) < state.draft_left[:, None, None]
            processors(state, ids, logits, torch.where(needed, paths, -1), set())
        return layout, self.penalise(key, ids, layout, logits)

    def score(self, ids: Tensor, layout: CausalLayout) -> Tensor:
        """The model's own logits."""
        with record_function("poebridge.score"):
            return self.model.score(self._state, ids, layout)

    def penalise(self, key: ScoreKey, ids: Tensor, layout: CausalLayout, logits: Tensor) -> Tensor:
        with record_function("poebridge.penalise"):
            logits = self._penalties.apply(key.penalties, self._state, ids, layout, logits)
        return logits[..., : self._head.size]

    def accept(self, layout: CausalLayout, paths: Tensor) -> None:
        with record_function("poebridge.keep_path"):
            self.model.accept(self._state, layout, paths)


@dataclass(frozen=True)
class ProposalKey:
    positions: int


class DraftRunner:
    """Gives `d`: it runs the drafter on its own device, and brings its logits to the target's."""

    def __init__(
        self,
        model: Drafter,
        head: Head,
        state: DeviceState,
        max_positions: int,
        graphs: GraphFactory,
        canvas: Tensor | None = None,  # see `Drafter.run`; with one, every active sequence gets every pass
    ) -> None:
        self.model = model
        self.graphs = graphs(model.device, model.working_bytes)
        self.passes = 0  # since `begin`
        padded = (len(state.length), max_positions, head.size + -head.size % 64)  # for wide loads
        self.logits = torch.zeros(padded, dtype=model.dtype, device=state.device)[..., : head.size]
        self._state, self._own_state = state, state.on(model.device)
        self._canvas, self._own_canvas = canvas, None if canvas is None else canvas.to(model.device)

    def begin(self) -> None:
        self.passes = 0
        self.model.reset()

    def capture_passes(self, max_length: int) -> None:
        self._share_state()
        for plan in self.model.plans(max_length):
            self.graphs.run(self._pass, plan, self.model.capturable)

    def update(self, host: Snapshot) -> None:
        """Make a new pass, if some sequence needs one."""
        self._share_state()
        wanted = host.needs_draft if self._canvas is None else host.active
        if wanted.any():
            self.graphs.run(self._pass, self.model.plan(host, wanted), self.model.capturable)
            self.passes += 1

    def propose(self, positions: int) -> None:
        """Fill the first `positions` rows of `logits`."""
        found = self.graphs.run(self._propose, ProposalKey(positions), self.model.capturable)
        self.logits[:, :positions].copy_(found)

    def _share_state(self) -> None:
        self._own_state.copy_from(self._state)
        if self._canvas is not None and self._own_canvas is not None:
            self._own_canvas.copy_(self._canvas)

    def _pass(self, plan: DraftPlan) -> None:
        state = self._own_state
        with record_function("poebridge.drafter_pass"):
            wanted = state.needs_draft if self._canvas is None else state.active
            self.model.run(plan, state, wanted, self._own_canvas)

    def _propose(self, key: ProposalKey) -> Tensor:
        with record_function("poebridge.drafter_head"):
            return self.model.propose(self._own_state, key.positions)
