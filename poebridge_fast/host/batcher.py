"""Continuous batching for sequences that come one by one: from a prompt file, a server or a chat.

Exact sequences share one engine, and those on the bridge another. One that needs generate()'s own steps or
processors gets an engine to itself, and such sequences run one at a time. The engines take turns.

A sequence can move to another engine, which reads its text again and goes on with the same random numbers:

- It moves when its text reaches a length at which the target's rotary scaling changes. So a large budget
  costs nothing until it is used.
- It pauses for its `interjection`, and then goes on in its own slot.
- Where the slots share a pool, it claims room an instalment at a time, so a large budget holds no memory. It
  waits at the head of the queue while the next does not fit, and reads its text again if that was dropped.
- It moves when its engine raises. The sequences that had slots are split between two new engines, which take
  no others, and so on. Only a sequence that makes an engine raise by itself fails.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ..config import Options
from ..engine.prefixes import BLOCK
from ..engine.rounds import Step
from ..engine.sequence import Delta, Sequence, Workload
from ..models.drafters.base import DraftModel
from ..models.pair import Pair
from . import planning
from .engine_cache import EngineCache
from .lane import Delivered, Lane, Trace
from .planning import Plan

INSTALMENT = 512  # new tokens


class Sizes(NamedTuple):
    """What the engines must be ready for. Longer texts are served too."""

    slots: int
    max_new_tokens: int
    temperature: float  # the highest
    block: int = BLOCK  # the unit in which prefixes are shared; 1 suits prompts that are all one user's
    pool: int | None = None  # tokens, if the slots share their caches' memory

    @property
    def later(self) -> "Sizes":
        """The engine that was warmed up may take most of the memory, so the other kind gets few slots."""
        slots = later_slots(self.slots)
        return self._replace(slots=slots, pool=self.pool and self.pool * slots // self.slots)


class Prepared(NamedTuple):
    """What a sequence needs beyond its own fields."""

    sequence: Sequence  # for the engine to run in its place
    plan: Plan | None = None  # if it needs an engine to itself
    stops: Callable[[list[int]], bool] | None = None  # whether it ends after these new tokens


# Its flags say whether the sequence is traced, and whether no shared engine can serve its length.
Prepare = Callable[[Sequence, Options, bool, bool], Prepared]


@dataclass(eq=False)
class _Entry:
    submitted: Sequence
    options: Options
    lane: Lane
    running: Sequence  # the part of it that this lane runs
    stops: Callable[[list[int]], bool] | None
    trace: Trace | None = None
    pause: int | None = None  # its interjection is asked for after so many new tokens
    made: list[int] = field(default_factory=list)
    reused: int | None = None  # in its first lane


def later_slots(slots: int) -> int:
    return max(1, slots // 4)


class Batcher:
    """At w=0 on a tree, each sequence gets the tokens that `fast_generate` would give it."""

    def __init__(self, draft: DraftModel, cache: EngineCache, sizes: Sizes, prepare: Prepare) -> None:
        self._draft, self._cache, self._sizes, self._prepare = draft, cache, sizes, prepare
        self._entries: dict[Sequence, _Entry] = {}
        self._shared: dict[Hashable, Lane] = {}
        self._private: list[Lane] = []  # the others, in the order in which they may begin
        self._alone: set[Lane] = set()  # of those, the ones that run one at a time
        # The busy lanes, the next first, each with its entries by what it runs.
        self._turns: OrderedDict[Lane, dict[Sequence, _Entry]] = OrderedDict()
        self._warmed: bool | None = None  # whether the kind that was warmed up is the bridge

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._entries

    @property
    def running(self) -> int:
        """Of its sequences, those that have a slot."""
        return len(self) - sum(len(lane.waiting) for lane in self._turns)

    def warm_up(self, sequences: list[Sequence], options: Options, length: int) -> None:
        """Give such sequences an engine with room for this length, and on a GPU capture their graphs.

        That includes the graphs that they would need with a constraint.
        """
        if (lane := self._place(sequences[0], options)[0]) in self._shared.values():
            length = min(length, planning.stretch(self._cache.pair, 1, length).end)
            resuming = replace(lane.plan.workload.options, reuse_prefix=True)
            workload = replace(
                lane.plan.workload, options=resuming, longest_prompt=length - 1, max_new_tokens=1
            )
            lane.plan, self._warmed = lane.plan._replace(workload=workload), options.mixture_weight > 0
            for sequence in sequences if lane.engine.method.device.type == "cuda" else ():
                lane.warm_up([sequence], constraints=True)

    def submit(self, sequence: Sequence, options: Options, trace: Trace | None = None) -> Sequence:
        """Return the sequence, which names its deltas. With a `trace`, it gets an engine to itself."""
        pause = None if sequence.interjection is None else sequence.interjection.after
        place = self._place(sequence, options, trace, pause)
        entry = self._entries[sequence] = _Entry(sequence, options, *place, trace, pause)
        self._join(entry)
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """One that has left is ignored."""
        if (entry := self._entries.pop(sequence, None)) is not None:
            self._leave(entry)

    def step(self) -> list[Delta]:
        """One step of one engine. If that raises, any sequence that is to blame has left. The rest go on."""
        lane = self._next()
        self._turns.move_to_end(lane)
        judged: list[tuple[_Entry, Delta, bool]] = []
        try:
            lane.step(partial(_judge, self._turns[lane], judged))
        except BaseException:
            self._rescue(lane)
            raise
        return [self._follow(*each) for each in judged]

    def check_devices(self) -> None:
        """Raise if a fault has cost the process its GPU. Only a new process can get that back."""
        with self._cache.devices():
            for device in (self._cache.pair.device, self._cache.pair.draft_device):
                torch.ones(1, device=device).item()

    def close(self) -> None:
        for sequence in list(self._entries):
            self.abort(sequence)
        for lane in self._shared.values():
            lane.close()

    def _place(
        self, sequence: Sequence, options: Options, trace: Trace | None = None, pause: int | None = None
    ) -> tuple[Lane, Sequence, Callable[[list[int]], bool] | None]:
        """Its lane, what that runs, and its stopping criteria."""
        if pause is not None:
            sequence = _cut(sequence, pause - sequence.resumed)
        length, is_traced = len(sequence.prompt), trace is not None
        pair, end = planning.stretch(self._cache.pair, length, whole := sequence.max_length)
        is_unserved = pair is None or (is_traced and end < whole)
        running, own, stops = self._prepare(sequence, options, is_traced, is_unserved)
        if own is None:
            assert pair is not None
            if not is_traced:
                lane = self._shared_lane(pair, options)
                return lane, _instalment(_cut(running, end - length), lane.plan.workload), stops
            own = planning.plan(pair, self._draft, Workload.of([running], options), is_traced)
        if own.why_slow is not None:
            self._cache.warn_slow(own.why_slow)
        return Lane(self._cache, own, self._sizes.block, trace), running, stops

    def _shared_lane(self, pair: Pair, options: Options) -> Lane:
        if (key := (pair, is_bridge := options.mixture_weight > 0)) not in self._shared:
            sizes = self._sizes if self._warmed in (None, is_bridge) else self._sizes.later
            slots, budget, temperature, block, pool = sizes
            workload = Workload(options, slots, len(options.temperatures(temperature)), 1, budget, pool=pool)
            self._shared[key] = Lane(self._cache, planning.plan(pair, self._draft, workload), block)
        return self._shared[key]

    def _join(self, entry: _Entry) -> None:
        if (lane := entry.lane) not in self._shared.values() and lane not in self._private:
            self._private.append(lane)
            self._alone.add(lane)
        self._turns.setdefault(lane, {})[entry.running] = entry
        lane.submit(entry.running)

    def _leave(self, entry: _Entry) -> None:
        entries = self._turns[lane := entry.lane]
        del entries[entry.running]
        lane.abort(entry.running)
        if not entries:
            del self._turns[lane]
            if lane in self._private:
                self._private.remove(lane)
                lane.close(keeps_engine=lane in self._alone)
                self._alone.discard(lane)

    def _next(self) -> Lane:
        """The private lanes that run together hold no more sequences than a shared one."""
        room, held_back = self._sizes.slots, set()
        for lane in self._private:
            room -= self._sizes.slots if lane in self._alone else len(self._turns[lane])
            if room < 0:
                held_back.add(lane)
        return next(lane for lane in self._turns if lane not in held_back)

    def _follow(self, entry: _Entry, delta: Delta, is_stopped: bool) -> Delta:
        """The delta of the sequence as it was submitted. One that is finished in its lane ends or moves."""
        sequence, made = entry.submitted, entry.made
        made += delta.tokens
        entry.reused = delta.reused if entry.reused is None else entry.reused
        delta = delta._replace(sequence=sequence, reused=entry.reused)
        if not delta.finished:
            return delta
        goes_on = not (is_stopped or delta.error or made[-1] in sequence.stop_ids)
        if goes_on and len(made) == entry.pause:
            delta = delta._replace(tokens=delta.tokens + _interject(entry))
        if not goes_on or len(made) == sequence.max_new_tokens:
            self.abort(sequence)
            return delta
        try:
            lane, running, _ = self._place(_rest(sequence, made), entry.options, entry.trace, entry.pause)
        except ValueError as error:  # no method serves it past the switch
            self.abort(sequence)
            return delta._replace(error=str(error))
        self._leave(entry)
        entry.lane, entry.running = lane, running
        self._join(entry)
        return delta._replace(finished=False)

    def _rescue(self, lane: Lane) -> None:
        """After a fault, move the lane's sequences that may have caused it. One that ran alone fails."""
        lane.close(keeps_engine=False)
        entries, is_private = list(self._turns[lane].values()), lane in self._private
        if is_private and len(entries) == 1:
            return self.abort(entries[0].submitted)
        place = self._private.index(lane) if is_private else len(self._private)
        suspects = [x for x in entries if is_private or x.running not in lane.waiting] or entries[:1]
        for entry in suspects:
            self._leave(entry)
        # The likeliest cause is a sequence that has yet to make a token.
        new, old = [x for x in suspects if not x.made], [x for x in suspects if x.made]
        half = len(suspects) // 2
        for group in filter(None, (old, new) if old and new else (suspects[:half], suspects[half:])):
            for entry in group:
                entry.running = _rest(entry.running, entry.made)
            old_sizes = lane.plan.workload
            sizes = Workload.of([entry.running for entry in group], old_sizes.options)
            sizes = replace(sizes, candidates=old_sizes.candidates, shared_rows=old_sizes.shared_rows)
            if old_sizes.pool is not None:
                sizes = replace(sizes, pool=sum(entry.running.max_length for entry in group))
            plan = lane.plan._replace(workload=sizes)
            self._private.insert(place, own := Lane(self._cache, plan, self._sizes.block))
            for entry in group:
                entry.lane = own
                self._join(entry)


def _judge(
    entries: dict[Sequence, _Entry], judged: list[tuple[_Entry, Delta, bool]], step: Step
) -> Delivered:
    """Add the step's deltas to `judged`, each cut where a criterion stops it, and whether one did."""
    made = step.after.new_tokens
    for delta in step.deltas():
        entry, kept = entries[delta.sequence], None
        if (stops := entry.stops) is not None:
            sizes = range(1, len(delta.tokens) + 1)
            kept = next((n for n in sizes if stops(entry.made + delta.tokens[:n])), None)
        if kept is not None:
            delta = delta._replace(tokens=delta.tokens[:kept], logprobs=delta.logprobs[:kept], finished=True)
            made[step.sequences.index(delta.sequence)] = len(entry.made) + kept
        judged.append((entry, delta, kept is not None))
    return Delivered(made)


def _interject(entry: _Entry) -> list[int]:
    """Add the interjection's tokens, and return them; or put the pause off by a token."""
    sequence, made = entry.submitted, entry.made
    assert sequence.interjection is not None
    if (tokens := sequence.interjection(made)) is None:
        entry.pause = len(made) + 1
        return []
    entry.pause, tokens = None, tokens[: sequence.max_new_tokens - len(made)]
    made += tokens
    if sequence.constraint is not None:
        sequence.constraint.advance(tokens)
    return tokens


def _cut(sequence: Sequence, budget: int) -> Sequence:
    return sequence if sequence.max_new_tokens <= budget else replace(sequence, max_new_tokens=budget)


def _instalment(sequence: Sequence, workload: Workload) -> Sequence:
    """A pause changes the bridge's draws, so a sequence on it first gets a slot's whole share of the pool."""
    if (pool := workload.pool) is None:
        return sequence
    if pool < sequence.max_length:
        raise ValueError(f"the prompt and its budget pass the {pool} tokens that the caches hold")
    share = pool // workload.slots * (workload.options.mixture_weight > 0)
    return _cut(sequence, max(INSTALMENT, share - len(sequence.prompt)))


def _rest(sequence: Sequence, made: list[int]) -> Sequence:
    """What is left of it, once it has these new tokens in all."""
    fresh = made[sequence.resumed :]
    budget = sequence.max_new_tokens - len(fresh)
    changes: dict[str, Any] = {"resumed": len(made), "scores_prompt": sequence.scores_prompt and not made}
    return replace(sequence, prompt=sequence.prompt + fresh, max_new_tokens=budget, **changes)
