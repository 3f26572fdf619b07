"""The engine's thread: it takes the HTTP thread's jobs, steps the batcher, and sends back the text."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..chat.events import Parts
from ..chat.reply import Reply
from ..config import Options
from ..engine.sequence import Delta, Logprobs, Sequence
from ..host.batcher import Batcher
from . import errors
from .errors import ApiError
from .metrics import Metrics

log = logging.getLogger(__name__)
IDLE_SECONDS = 0.2  # the longest that `turn` waits for work


class Choice(NamedTuple):
    """One of a request's answers."""

    number: int
    sequence: Sequence
    options: Options
    reply: Reply


class Update(NamedTuple):
    number: int  # the choice's
    parts: Parts
    finish_reason: str | None = None
    tokens: int = 0  # so far
    thought_tokens: int = 0  # of those
    reused: int = 0  # of its prompt
    stop: str | None = None  # the stop string that has ended it
    prompt_logprobs: tuple[Logprobs, ...] = ()  # in its first update


@dataclass(eq=False)
class Job:
    """One request. The worker calls `deliver` with each round's updates, or once with an error."""

    choices: list[Choice]
    deliver: Callable[[list[Update] | ApiError], object]
    began: float = field(default_factory=time.perf_counter)


class Worker:
    """Any thread may `submit` and `cancel`. All else is for the thread that has the batcher."""

    def __init__(self, batcher: Batcher, metrics: Metrics, most_held: int) -> None:
        self._batcher, self._metrics, self._most_held = batcher, metrics, most_held
        # Each job, and if it is new. In Python 3.11, a SimpleQueue's timed wait can last for ever.
        self._inbox: queue.Queue[tuple[Job, bool]] = queue.Queue()
        self._running: dict[Sequence, tuple[Job, Choice]] = {}
        self._held, self._lock = 0, threading.Lock()  # the choices that run or wait
        self.is_closed = False  # it ends every job with an error

    def submit(self, job: Job) -> None:
        if len(job.choices) > self._most_held:
            raise ApiError(
                400, f"the request has more answers than the queue holds, which is {self._most_held}"
            )
        with self._lock:
            if self._held + len(job.choices) > self._most_held:
                raise errors.busy()
            self._held += len(job.choices)
        self._inbox.put((job, True))

    def cancel(self, job: Job) -> None:
        """Its slots are free before the next step. One that has ended is ignored."""
        self._inbox.put((job, False))

    def turn(self) -> None:
        """Take in what has come, or wait a little for something. Then run one step."""
        with contextlib.suppress(queue.Empty):
            while True:
                job, is_new = self._inbox.get(block=not self._batcher, timeout=IDLE_SECONDS)
                (self._begin if is_new else self._abandon)(job)
                self._metrics.show_load(self._batcher)
        if self.is_closed:
            for job in {job for job, _ in self._running.values()}:
                self._fail(job, errors.stopping())
        if self._batcher:
            self._step()
        self._metrics.show_load(self._batcher)

    def _begin(self, job: Job) -> None:
        self._running |= {choice.sequence: (job, choice) for choice in job.choices}
        try:
            for choice in job.choices:
                self._batcher.submit(choice.sequence, choice.options)
        except ValueError as error:  # no method can serve it
            self._fail(job, ApiError(400, str(error)))
        except Exception as fault:
            self._fail(job, errors.of(fault))

    def _abandon(self, job: Job) -> None:
        self._metrics.abandoned.inc(self._drop(job))

    def _step(self) -> None:
        try:
            deltas = self._batcher.step()
        except Exception as error:
            log.error("the engine failed, and is rebuilt: %s: %s", type(error).__name__, error)
            failure = ApiError(500, f"the engine failed with {type(error).__name__}; see the server's log")
            for job in {job for sequence, (job, _) in self._running.items() if sequence not in self._batcher}:
                self._fail(job, failure)
            return self._batcher.check_devices()
        updates: dict[Job, list[Update]] = {}
        for delta in deltas:
            if delta.sequence in self._running:  # or else another of its job has failed
                job, choice = self._running[delta.sequence]
                try:
                    updates.setdefault(job, []).append(self._follow(job, choice, delta))
                except Exception as fault:
                    self._fail(job, errors.of(fault))
                    updates.pop(job, None)
        for job, own in updates.items():
            job.deliver(own)

    def _follow(self, job: Job, choice: Choice, delta: Delta) -> Update:
        if delta.error is not None:
            constraint = delta.sequence.constraint
            raise ApiError(400 if constraint and constraint.error else 500, delta.error)
        reply, completion = choice.reply, choice.reply.completion
        before, parts = completion.tokens, reply.add(delta)
        if delta.tokens:
            self._metrics.count_round(completion.tokens - before)
            if not before:
                self._metrics.count_start(len(delta.sequence.prompt), delta.reused, job.began)
        if reply.finish_reason is not None:
            self._free(delta.sequence)
        counts = (completion.tokens, reply.thought_tokens, delta.reused)
        return Update(
            choice.number, parts, reply.finish_reason, *counts, completion.stop, delta.prompt_logprobs
        )

    def _fail(self, job: Job, error: ApiError) -> None:
        self._drop(job)
        job.deliver(error)

    def _drop(self, job: Job) -> int:
        """Return how many of its choices had not ended."""
        left = [each for choice in job.choices if (each := choice.sequence) in self._running]
        for sequence in left:
            self._free(sequence)
        return len(left)

    def _free(self, sequence: Sequence) -> None:
        self._batcher.abort(sequence)
        del self._running[sequence]
        self._metrics.show_load(self._batcher)
        with self._lock:
            self._held -= 1
