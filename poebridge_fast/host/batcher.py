"""Continuous batching for calls that come one by one: from a prompt file, a server or a chat."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..config import Options
from ..engine import trace as tracing
from ..engine.scheduler import Scheduler
from ..engine.sequence import Delta, Sequence, Workload
from ..models.drafters.base import DraftModel
from ..results import Round
from . import planning
from .engine_cache import EngineCache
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
    entries: dict[Sequence, "_Entry"] = field(default_factory=dict)  # by what the engine runs
    trace: Callable[[Round], Any] | None = None
    rounds: int = 0


class Prepared(NamedTuple):
    """What a sequence needs beyond its own fields."""

    sequence: Sequence  # for the engine to run in its place
    plan: Plan | None = None  # if it needs an engine to itself
    stops: Callable[[list[int]], bool] | None = None  # whether it ends after these new tokens


@dataclass
class _Entry:
    submitted: Sequence
    prepared: Prepared
    lane: _Lane
    made: list[int] = field(default_factory=list)


def later_slots(slots: int) -> int:
    """The engine that was warmed up may take most of the memory, so any later one gets few slots."""
    return max(1, slots // 4)


class Batcher:
    """Each call gets the engine that `fast_generate` would plan for it, and so the same tokens.

    Exact calls share one engine, and calls on the bridge another. A call that needs generate()'s own steps or
    processors gets an engine to itself, and those calls run one at a time. The engines take turns.
    """

    def __init__(
        self,
        draft: DraftModel | None,
        cache: EngineCache,
        sizes: Sizes,
        prepare: Callable[[Sequence, Options, bool], Prepared | None],
    ) -> None:
        self._draft, self._cache, self._sizes, self._prepare = draft, cache, sizes, prepare
        self._shared: dict[Hashable, _Lane] = {}
        self._entries: dict[Sequence, _Entry] = {}  # in the order of submission
        self._turns: OrderedDict[_Lane, None] = OrderedDict()  # the busy ones, the next first

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._entries

    @property
    def running(self) -> int:
        """Of its sequences, those that have a slot."""
        return sum(len(x.entries) - x.scheduler.waiting for x in self._turns if x.scheduler)

    def warm_up(self, sequences: list[Sequence], options: Options, length: int) -> None:
        """Give such sequences an engine with room for this length, and on a GPU capture their graphs."""
        if (lane := self._entry_for(sequences[0], options).lane).is_shared and lane.scheduler is None:
            options = replace(lane.plan.workload.options, reuse_prefix=True)
            workload = replace(
                lane.plan.workload, options=options, longest_prompt=length - 1, max_new_tokens=1
            )
            lane.plan = lane.plan._replace(workload=workload)
            with self._cache.devices():
                engine = self._cache.borrow(lane.plan)
                for sequence in sequences if engine.method.device.type == "cuda" else ():
                    engine.warm_up([sequence])
            lane.scheduler = Scheduler(engine)
            self._sizes = self._sizes._replace(slots=later_slots(self._sizes.slots))

    def submit(
        self, sequence: Sequence, options: Options, trace: Callable[[Round], Any] | None = None
    ) -> Sequence:
        """Return the sequence, which names its deltas. With a `trace`, it gets an engine to itself."""
        entry = self._entries[sequence] = self._entry_for(sequence, options, trace)
        entry.lane.entries[entry.prepared.sequence] = entry
        self._turns.setdefault(entry.lane)
        if entry.lane.scheduler is not None:
            entry.lane.scheduler.submit(entry.prepared.sequence)
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """One that has left is ignored."""
        if (entry := self._entries.get(sequence)) is not None:
            if entry.lane.scheduler is not None:
                with self._cache.devices():
                    entry.lane.scheduler.abort(entry.prepared.sequence)
            self._forget(entry)
            if not entry.lane.is_shared:
                self._give_back(entry.lane)

    def step(self) -> list[Delta]:
        """One step of one engine. If that raises, it is dropped with its sequences, and the others go on."""
        alone = next((x.lane for x in self._entries.values() if not x.lane.is_shared), None)
        lane = next(lane for lane in self._turns if lane.is_shared or lane is alone)
        self._turns.move_to_end(lane)
        try:
            with self._cache.devices():
                step = (lane.scheduler or self._begin(lane)).step(run_ahead=lane.trace is None)
        except BaseException:
            lane.scheduler = None
            for entry in list(lane.entries.values()):
                self._forget(entry)
            raise
        deltas = [self._judged(lane.entries[each.sequence], each) for each in step.deltas()]
        if lane.trace is not None and deltas:
            (entry,) = lane.entries.values()
            temperatures, made = entry.submitted.sampling.temperatures, np.array([len(entry.made)])
            for record in tracing.rounds(lane.rounds, temperatures, step, made):
                lane.trace(record)
            lane.rounds += 1
        for delta in deltas:
            if delta.finished:
                self.abort(delta.sequence)
        return deltas

    def close(self) -> None:
        for sequence in list(self._entries):
            self.abort(sequence)
        for lane in self._shared.values():
            self._give_back(lane)

    def _entry_for(
        self, sequence: Sequence, options: Options, trace: Callable[[Round], Any] | None = None
    ) -> _Entry:
        is_traced, pair = trace is not None, self._cache.pair
        prepared = self._prepare(sequence, options, is_traced) or Prepared(sequence)
        if (own := prepared.plan) is not None and own.why_slow is not None:
            self._cache.warn_slow(own.why_slow)
        if own is None and is_traced:
            own = planning.plan(pair, self._draft, Workload.of([sequence], options), is_traced)
        if own is not None:
            return _Entry(sequence, prepared, _Lane(own, is_shared=False, trace=trace))
        if (key := options.mixture_weight > 0) not in self._shared:
            slots, budget, temperature = self._sizes
            workload = Workload(options, slots, len(options.temperatures(temperature)), 1, budget)
            self._shared[key] = _Lane(planning.plan(pair, self._draft, workload), is_shared=True)
        return _Entry(sequence, prepared, self._shared[key])

    def _begin(self, lane: _Lane) -> Scheduler:
        lane.scheduler = scheduler = Scheduler(self._cache.borrow(lane.plan))
        for sequence in lane.entries:
            scheduler.submit(sequence)
        return scheduler

    def _judged(self, entry: _Entry, delta: Delta) -> Delta:
        """For the sequence as it was submitted, and cut where that stops."""
        delta, stops = delta._replace(sequence=entry.submitted), entry.prepared.stops
        for kept, token in enumerate(delta.tokens, 1):
            entry.made.append(token)
            if stops is not None and stops(entry.made):
                return delta._replace(tokens=delta.tokens[:kept], finished=True)
        return delta

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry.submitted], entry.lane.entries[entry.prepared.sequence]
        if not entry.lane.entries:
            del self._turns[entry.lane]

    def _give_back(self, lane: _Lane) -> None:
        if lane.scheduler is not None:
            self._cache.take_back(lane.scheduler.engine, lane.plan)
            lane.scheduler = None
