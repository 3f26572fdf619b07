"""`poebridge generate --input FILE --output FILE`, in one process or under `torchrun`."""

import logging
import sys
import time
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from tqdm import tqdm

from ..answering.encoder import Encoded, Encoder, SchemaError, TooLongError
from ..answering.loaded_pair import LoadedPair, Tally
from ..answering.plan import Plan
from ..answering.settings import Settings
from ..host.batcher import Sizes
from . import provenance
from .answering import Answerer, Chat, Outcome
from .answers import Answers
from .prompts import FilePrompt
from .work_queue import WorkQueue

log = logging.getLogger(__name__)
# Makes a plan from what earlier answers, or the leader, add to this process's flags.
Planner = Callable[[provenance.Inherited], Plan]


def lead(
    planner: Planner, prompts: list[FilePrompt], answers: Answers, batch_size: int, queue: WorkQueue | None
) -> None:
    """Answer, with the other processes' help, every prompt that the output lacks."""
    history = provenance.History(prompts, answers)
    plan = planner(inherited := history.inherited())
    work, failures = _vet(plan.encoder, prompts, answers.done)
    run = history.continued(plan)
    if len(answers.done) == len(prompts):
        log.info("%s already answers all %d prompts", answers.name, len(prompts))
    if work:
        _warn_of_fields([prompts[index] for index in work])
        plan.encoder.warn_of_losses()
        for failure in failures.values():
            log.warning("%s; it is left out", failure)
        hottest = max(each.settings.temperature or 0 for each in work.values())
        budget = max(each.budget for each in work.values())
        sizes = Sizes(min(batch_size, len(work)), budget, hottest, block=1)
        if queue is not None:
            names = {"draft": plan.draft.name, "target": plan.target.name}
            shared = inherited._replace(flags=inherited.flags | names, thinks=plan.thinks)
            queue.publish([shared, sizes], [(index, asdict(prompts[index])) for index in work])
        pair = plan.load()
        with _Store(run, prompts, answers, list(work) if queue is None else []) as store:
            if queue is None:
                _answer(plan, pair, sizes, (Chat(i, prompts[i], work[i]) for i in work), store.add)
            else:
                chats = (Chat(i, prompts[i], work[i]) for i, _ in queue.take())
                _answer(
                    plan, pair, sizes, chats, lambda own: store.add(own, *map(Outcome._make, queue.receive()))
                )
                for outcome in queue.receive(to_the_end=True):
                    store.add(Outcome._make(outcome))
        failures |= store.failures
    if failures:
        first = failures[min(failures)]
        which = first if len(failures) == 1 else f"the first: {first}"
        raise ValueError(f"{len(failures)} of {len(prompts)} prompts went unanswered; {which}")


def follow(planner: Planner, queue: WorkQueue) -> None:
    """Answer prompts for the leader."""
    if (published := queue.plan()) is None:
        return
    try:
        inherited, sizes = published
        plan = planner(provenance.Inherited(*inherited))
        chats = (Chat(i, FilePrompt(**x | {"settings": Settings(**x["settings"])})) for i, x in queue.take())
        _answer(plan, plan.load(), Sizes(*sizes), chats, queue.send)
    except BaseException as error:
        queue.leave(str(error) or type(error).__name__)
        raise
    queue.leave()


def _answer(
    plan: Plan, pair: LoadedPair, sizes: Sizes, chats: Iterator[Chat], deliver: Callable[[Outcome], None]
) -> None:
    Answerer(pair, plan.encoder, pair.options(plan.options), deliver).answer(chats, sizes)


def _vet(
    encoder: Encoder, prompts: list[FilePrompt], done: set[int]
) -> tuple[dict[int, Encoded], dict[int, str]]:
    """The prompts to answer, and why others are left out. Any other fault raises, before weights load."""
    work, failures = {}, {}
    for index, prompt in enumerate(prompts):
        if index not in done:
            try:
                encoded = prompt.encoded(encoder)
                work[index] = replace(encoded, ids=array("i", encoded.ids))  # a tenth of a list's memory
            except (TooLongError, SchemaError) as error:
                failures[index] = str(error)
    return work, failures


def _warn_of_fields(prompts: Collection[FilePrompt]) -> None:
    """Name every field that has no effect: only the user can tell which of them matter."""
    for problem, names in [
        ("these fields of the input are not used", [name for p in prompts for name in p.unused]),
        ("flags override these fields of the input", [name for p in prompts for name in p.overridden]),
    ]:
        if names:
            warnings.warn(f"{problem}: {', '.join(dict.fromkeys(names))}", stacklevel=1)


class _Store:
    """Writes answers in the given `order`. If the run is cut short, those that wait are written too."""

    def __init__(
        self, run: provenance.Run, prompts: list[FilePrompt], answers: Answers, order: list[int]
    ) -> None:
        self._run, self._prompts, self._answers, self._order = run, prompts, answers, deque(order)
        self._waiting: dict[int, dict[str, Any]] = {}
        self.failures: dict[int, str] = {}
        self._tally, self._earlier, self._began = Tally(), len(answers.done), time.perf_counter()
        interval = 0.1 if sys.stderr.isatty() else 10  # a log needs few updates
        self._bar = tqdm(total=len(prompts), initial=self._earlier, unit="prompt", mininterval=interval)

    def __enter__(self) -> "_Store":
        return self

    def __exit__(self, fault: type[BaseException] | None, *_: Any) -> None:
        self._bar.close()
        if fault is None:
            summary = self._tally.summary(time.perf_counter() - self._began)
            log.info("%d prompts, %s", len(self._answers.done) - self._earlier, summary)
        elif not issubclass(fault, OSError):  # a write may have left half a line, which must stay the last
            self._write(self._waiting)

    def add(self, *outcomes: Outcome) -> None:
        for number, answer, tokens, rounds, failure in outcomes:
            if failure is None:
                self._waiting[number] = answer | self._run.fields(self._prompts[number])
                self._tally += Tally(tokens, rounds)
                self._bar.update()
            else:
                self.failures[number] = failure
        while self._order and (self._order[0] in self._waiting or self._order[0] in self.failures):
            self._order.popleft()
        self._write([number for number in self._waiting if not self._order or number < self._order[0]])

    def _write(self, numbers: Iterable[int]) -> None:
        if ready := {number: self._waiting.pop(number) for number in sorted(numbers)}:
            self._answers.add(ready)
