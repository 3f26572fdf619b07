"""Continuous batching for calls that come one by one: from a prompt file, a server or a chat."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..engine.scheduler import Scheduler
from ..engine.sequence import Delta, Sequence, Workload
from ..models.drafters.base import DraftModel
from . import planning
from .engine_cache import EngineCache
from .inputs import Inputs
from .planning import Plan


class Sizes(NamedTuple):
    """What the engines must be ready for. Longer texts are served too."""

    slots: int
    max_new_tokens: int
    temperature: float  # the highest


@dataclass(eq=False)
class _Lane:
    """An engine, and the calls that wait for it or run on it."""

    plan: Plan
    is_shared: bool
    scheduler: Scheduler | None = None  # until its first turn
    inputs: dict[Sequence, Inputs] = field(default_factory=dict)


def later_slots(slots: int) -> int:
    """The engine that was warmed up may take most of the memory, so any later one gets few slots."""
    return max(1, slots // 4)


class Batcher:
    """Each call gets the engine that `fast_generate` would plan for it, and so the same tokens.

    Exact calls share one engine, and calls on the bridge another. A call that needs generate()'s own steps or
    processors gets an engine to itself, and those calls run one at a time. The engines take turns.
    """

    def __init__(self, model: Any, draft: DraftModel | None, cache: EngineCache, sizes: Sizes) -> None:
        self._model, self._draft, self._cache, self._sizes = model, draft, cache, sizes
        self._shared: dict[Hashable, _Lane] = {}
        self._lanes: dict[Sequence, _Lane] = {}  # in the order of submission
        self._turns: OrderedDict[_Lane, None] = OrderedDict()  # the busy ones, the next first
        self._made: dict[Sequence, list[int]] = {}  # of those that have stopping criteria

    def __len__(self) -> int:
        return len(self._lanes)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lanes

    @property
    def running(self) -> int:
        """Of its sequences, those that have a slot."""
        return sum(len(x.inputs) - x.scheduler.waiting for x in self._turns if x.scheduler)

    def warm_up(self, calls: list[Inputs], length: int) -> None:
        """Give such calls an engine with room for texts of this length, and on a GPU capture their graphs."""
        if (lane := self._lane_for(calls[0])).is_shared and lane.scheduler is None:
            options = replace(lane.plan.workload.options, reuse_prefix=True)
            workload = replace(
                lane.plan.workload, options=options, longest_prompt=length - 1, max_new_tokens=1
            )
            lane.plan = lane.plan._replace(workload=workload)
            with self._cache.devices():
                engine = self._cache.borrow(lane.plan)
                for inputs in calls if engine.method.device.type == "cuda" else ():
                    engine.warm_up(inputs.sequences)
            lane.scheduler = Scheduler(engine)
            self._sizes = self._sizes._replace(slots=later_slots(self._sizes.slots))

    def submit(self, inputs: Inputs) -> Sequence:
        """For a call with one prompt."""
        (sequence,), lane = inputs.sequences, self._lane_for(inputs)
        self._lanes[sequence], lane.inputs[sequence] = lane, inputs
        self._turns.setdefault(lane)
        if lane.scheduler is not None:
            lane.scheduler.submit(sequence)
        if inputs.criteria:
            self._made[sequence] = []
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """One that has left is ignored."""
        if (lane := self._lanes.get(sequence)) is not None:
            if lane.scheduler is not None:
                with self._cache.devices():
                    lane.scheduler.abort(sequence)
            self._forget(sequence)
            if not lane.is_shared:
                self._give_back(lane)

    def step(self) -> list[Delta]:
        """One step of one engine. If that raises, it is dropped with its sequences, and the others go on."""
        alone = next((lane for lane in self._lanes.values() if not lane.is_shared), None)
        lane = next(lane for lane in self._turns if lane.is_shared or lane is alone)
        self._turns.move_to_end(lane)
        try:
            with self._cache.devices():
                deltas = (lane.scheduler or self._begin(lane)).step(run_ahead=True).deltas()
        except BaseException:
            lane.scheduler = None
            for sequence in list(lane.inputs):
                self._forget(sequence)
            raise
        deltas = [self._judged(each) if each.sequence in self._made else each for each in deltas]
        for delta in deltas:
            if delta.finished:
                self.abort(delta.sequence)
        return deltas

    def close(self) -> None:
        for sequence in list(self._lanes):
            self.abort(sequence)
        for lane in self._shared.values():
            self._give_back(lane)

    def _lane_for(self, inputs: Inputs) -> _Lane:
        own = planning.plan_call(self._model, self._cache.pair, self._draft, inputs)
        pair, options = self._cache.kept(own.models), inputs.workload.options
        end = inputs.workload.max_length
        if pair is None or own.workload.processors or any(end > x.length for x in pair.target_route.switches):
            if own.why_slow is not None:
                self._cache.warn_slow(own.why_slow)
            return _Lane(own, is_shared=False)
        if (key := (pair, options.mixture_weight > 0)) not in self._shared:
            slots, budget, temperature = self._sizes
            workload = Workload(options, slots, len(options.temperatures(temperature)), 1, budget)
            self._shared[key] = _Lane(planning.plan(pair, self._draft, workload), is_shared=True)
        return self._shared[key]

    def _begin(self, lane: _Lane) -> Scheduler:
        lane.scheduler = scheduler = Scheduler(self._cache.borrow(lane.plan))
        for sequence in lane.inputs:
            scheduler.submit(sequence)
        return scheduler

    def _judged(self, delta: Delta) -> Delta:
        """Cut where a stopping criterion from the target's generation config ends it."""
        sequence, made = delta.sequence, self._made[delta.sequence]
        inputs = self._lanes[sequence].inputs[sequence]
        for kept, token in enumerate(delta.tokens, 1):
            made.append(token)
            if inputs.criteria(torch.tensor([sequence.prompt + made]), None).any():
                return delta._replace(tokens=delta.tokens[:kept], finished=True)
        return delta

    def _forget(self, sequence: Sequence) -> None:
        lane = self._lanes.pop(sequence)
        del lane.inputs[sequence]
        self._made.pop(sequence, None)
        if not lane.inputs:
            del self._turns[lane]

    def _give_back(self, lane: _Lane) -> None:
        if lane.scheduler is not None:
            self._cache.take_back(lane.scheduler.engine, lane.plan)
            lane.scheduler = None
