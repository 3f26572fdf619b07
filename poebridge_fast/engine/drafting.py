"""The drafter's part of a round, on a device that may not be the target's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from poebridge_kernels.outputs import Expanded

from . import buckets
from .busy import Bucket
from .graphs import GraphFactory
from .interfaces import Drafter, DraftPlan, LookaheadDrafter
from .profiling import record_function
from .state import Array, DeviceState, Snapshot, State
from .tree_builder import Drafted, TreeBuilder


@dataclass(frozen=True)
class ProposalKey:
    """The drafter's part of a round's key."""

    bucket: Bucket
    positions: int  # that it proposes logits for
    inline: bool = False  # it runs within the round; or else before it, as a step of its own
    max_kv_len: int = 0
    is_outgrown: bool = False  # some text may be longer than the drafter can read
    max_gain: int | None = None  # the state's, if the drafter `reads_gains` and there are several buckets


class Proposer:
    """Gives `d`: it runs the drafter on its own device, and brings its logits to the target's.

    For each round, `prepare` launches what the round's step cannot hold, and `drafted` within it the rest.
    """

    def __init__(
        self,
        model: Drafter,
        builder: TreeBuilder,
        state: DeviceState,
        max_positions: int,
        graphs: GraphFactory,
        canvas: Tensor | None = None,  # see `LookaheadDrafter.run`; with one, every round makes a pass
    ) -> None:
        self.model, self.builder, self.max_positions = model, builder, max_positions
        self.lookahead = model if isinstance(model, LookaheadDrafter) else None
        self._state, self._new_graphs = state, graphs
        self._brought: dict[Bucket, Drafted] = {}  # if they are made before the round
        self._canvas, self._own_canvas = canvas, None if canvas is None else canvas.to(model.device)
        self.follow_growth()

    def follow_growth(self) -> None:
        """After the state and the model have grown."""
        self.graphs = self._new_graphs(
            self.model.device, self.lookahead.working_bytes if self.lookahead else 0
        )
        self._own_state = self._state.on(self.model.device)

    def shared_state(self) -> DeviceState:
        """The state, up to date, on the drafter's device."""
        self._own_state.copy_from(self._state)
        if self._canvas is not None and self._own_canvas is not None:
            self._own_canvas.copy_(self._canvas)
        return self._own_state

    def key(self, bucket: Bucket, positions: int, length: int, round_is_capturable: bool) -> ProposalKey:
        """For texts of at most this length."""
        model = self.model
        inline = self._own_state is self._state and model.capturable == round_is_capturable
        if self.lookahead is not None:
            return ProposalKey(bucket, positions, inline)
        end = length + (model.positions or self.builder.sizes(bucket.rows)[-1])
        is_outgrown = model.max_length is not None and length > model.max_length
        if model.capturable or round_is_capturable:  # this key is part of the round's
            end = buckets.kv_bound(end)
        return ProposalKey(bucket, positions, inline, end, is_outgrown)

    def capture_passes(self, max_length: int) -> None:
        for plan in self.lookahead.plans(max_length) if self.lookahead else ():
            self.graphs.run(self._pass, plan, self.model.capturable)

    def wanted(self, state: State[Array], is_outgrown: bool = True) -> Array:
        """The sequences that need a new pass."""
        wanted = state.needs_draft if self._canvas is None else state.active
        most = self.model.max_length
        return wanted & (state.length <= most) if is_outgrown and most is not None else wanted

    def prepare(self, key: ProposalKey, host: Snapshot) -> None:
        self.shared_state()
        if self.lookahead is not None and (wanted := self.wanted(host)).any():
            plan = self.lookahead.plan(host, wanted)
            self.graphs.run(self._pass, plan, self.model.capturable and plan.recurs)
        if not key.inline:
            self._bring(key.bucket, self.graphs.run(self._draft, key, self.model.capturable))

    def drafted(self, key: ProposalKey) -> Drafted:
        if key.inline:
            d, expanded = self._draft(key)
            return Drafted(d.to(self.model.dtype), expanded)
        d, expanded = self._brought[key.bucket]
        return Drafted(d if expanded else d[:, : key.positions], expanded)

    def _bring(self, bucket: Bucket, drafted: Drafted) -> None:
        """Into buffers that the round's graph can hold."""
        (slots, rows, size), device = drafted.d.shape, self._state.device
        if bucket not in self._brought:
            shape = (
                slots,
                rows if drafted.expanded else self.max_positions,
                size + -size % 64,
            )  # for wide loads
            nodes = drafted.expanded and Expanded._make(x.to(device, copy=True) for x in drafted.expanded)
            self._brought[bucket] = Drafted(
                torch.zeros(shape, dtype=self.model.dtype, device=device)[..., :size], nodes
            )
        brought = self._brought[bucket]
        brought.d[:, :rows].copy_(drafted.d)
        for ours, theirs in zip(brought.expanded or (), drafted.expanded or (), strict=True):
            ours.copy_(theirs)

    def _pass(self, plan: DraftPlan) -> None:
        assert self.lookahead is not None
        with record_function("poebridge.drafter_pass"):
            self.lookahead.run(plan, self._own_state, self.wanted(self._own_state), self._own_canvas)

    def _draft(self, key: ProposalKey) -> Drafted:
        state = self._own_state.busiest(key.bucket.slots)
        if key.max_gain is not None:
            state = state.but(max_gain=key.max_gain)
        wanted = state.active if self.lookahead else self.wanted(state, key.is_outgrown)
        with record_function("poebridge.drafter"):
            return self.builder.draft(state, wanted, key.positions, key.max_kv_len, key.bucket.rows)
