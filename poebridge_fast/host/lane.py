"""The host's loop on one engine: step it, deliver the round, trace it, and end what the caller stops."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..engine import trace as tracing
from ..engine.engine import Engine
from ..engine.rounds import Step
from ..engine.scheduler import Scheduler
from ..engine.sequence import Sequence
from ..results import Round
from .engine_cache import EngineCache
from .planning import Plan

Trace = Callable[[Round], Any]


class Delivered(NamedTuple):
    """What the caller made of a round."""

    made: np.ndarray  # by slot, the new tokens that it has kept so far
    stopped: Iterable[Sequence] = ()


class Lane:
    """The sequences of one plan. It borrows their engine when that is first needed, and `close` returns it.

    An engine that raises is dropped. A fault in the caller's own code leaves the engine and its graphs sound.
    """

    def __init__(
        self,
        cache: EngineCache,
        plan: Plan,
        block: int | None = None,  # as for a `Scheduler`
        trace: Trace | None = None,
        stops_rows: bool = False,  # the caller may stop part of a fixed batch
        reuses: bool = False,  # a fixed batch starts from the prefixes that the cache has kept
    ) -> None:
        self.plan, self._cache, self._block, self._trace = plan, cache, block, trace
        self._stops_rows, self._reuses = stops_rows, reuses
        self._scheduler: Scheduler | None = None
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # those that have no slot yet, in order
        self._rounds, self._runs_ahead = 0, False

    @property
    def busy(self) -> bool:
        return bool(self.waiting) if self._scheduler is None else self._scheduler.busy

    @property
    def engine(self) -> Engine:
        return self._begun().engine

    def submit(self, sequence: Sequence) -> None:
        """One that has begun to answer goes before those that have not."""
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not sequence.resumed)

    def abort(self, sequence: Sequence) -> None:
        """One that has left is ignored."""
        self.waiting.pop(sequence, None)
        if self._scheduler is not None:
            with self._using() as scheduler:
                scheduler.abort(sequence)

    def warm_up(self, sequences: list[Sequence], constraints: bool = False) -> None:
        """As `Engine.warm_up`, before any sequence is submitted."""
        with self._using() as scheduler:
            scheduler.engine.warm_up(sequences, scheduler.engine.method.device.type == "cuda", constraints)

    def prefill(self) -> None:
        """Read all the prompts that find a slot, and wait for the device. Steps would read them in pieces."""
        with self._using() as scheduler:
            scheduler.fill()
            scheduler.engine.prefill()
            scheduler.engine.method.wait()

    def step(self, deliver: Callable[[Step], Delivered]) -> None:
        with self._using() as scheduler:
            step = scheduler.step(self._runs_ahead)
        made, stopped = deliver(step)
        if self._trace is not None and step.outcome is not None:
            for record in tracing.rounds(self._rounds, step, made):
                self._trace(record)
            self._rounds += 1
        for sequence in stopped:
            self.abort(sequence)

    def close(self, keeps_engine: bool = True) -> None:
        """The sequences in its slots end here. Those that wait would get another engine."""
        if (engine := self._let_go()) is not None:
            with self._cache.devices():
                engine.drain()
            if keeps_engine:
                self._cache.take_back(engine, self.plan)

    def _let_go(self) -> Engine | None:
        """Its engine, unless that holds a fault."""
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is None:
            return None
        # A fault's traceback refers to the engine. That cycle would keep memory that the next one needs.
        fault, scheduler.engine.fault = scheduler.engine.fault, None
        return scheduler.engine if fault is None else None

    def _begun(self) -> Scheduler:
        if self._scheduler is None:
            engine, kept = self._cache.borrow(self.plan), self._cache.prefixes if self._reuses else []
            self._scheduler = Scheduler(engine, self._block, kept, self.waiting)
            # A GPU runs the next round meanwhile, unless the host needs this one's tensors, or a stop could
            # change that round's sizes, and with them the other sequences' tokens.
            needs_tensors = self._trace is not None or self.plan.workload.keeps_logits
            self._runs_ahead = not needs_tensors and (engine.method.looks_ahead or not self._stops_rows)
        return self._scheduler

    @contextlib.contextmanager
    def _using(self) -> Iterator[Scheduler]:
        try:
            with self._cache.devices():
                yield self._begun()
        except BaseException:
            self._let_go()
            raise
