"""`poebridge generate --input FILE --output FILE`, in one process or under `torchrun`."""

import argparse
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from ..answering import settings
from ..answering.encoder import Encoder, TooLongError
from ..answering.loaded_pair import LoadedPair, Tally
from ..cli import arguments, terminal
from ..cli.plan import Plan
from ..host.batcher import Sizes
from . import provenance
from .answering import Answerer, Chat, Outcome
from .answers import Answers
from .prompts import Prompt
from .work_queue import WorkQueue


def lead(args: argparse.Namespace, prompts: list[Prompt], answers: Answers, queue: WorkQueue | None) -> None:
    """Answer, with the other processes' help, every prompt that the output lacks."""
    flags, defaults = provenance.inherited(args, prompts, answers)
    args = argparse.Namespace(**vars(args) | flags)
    plan, overriding = Plan(args, defaults=defaults), arguments.given(args, settings.OWN)
    prompts = [replace(each, settings=settings.overlaid(each.settings, overriding)) for each in prompts]
    work, failures = _vet(plan.encoder, prompts, answers.done)
    run = provenance.checked(plan, overriding, prompts, answers)
    if len(answers.done) == len(prompts):
        terminal.note(f"{args.output} already answers all {len(prompts)} prompts")
    if work:
        _warn_of_fields(work.values())
        plan.encoder.warn_of_losses()
        for failure in failures.values():
            terminal.note(f"warning: {failure}; it is left out")
        merged = [plan.settings | prompt.settings for prompt in work.values()]
        highest = (max(each[name] for each in merged) for name in ("max_new_tokens", "temperature"))
        sizes, items = (
            Sizes(min(args.batch_size, len(work)), *highest),
            [(i, vars(p)) for i, p in work.items()],
        )
        if queue is not None:
            queue.publish(
                [flags | {"keeps_thinking": plan.keeps_thinking}, plan.names, defaults, sizes], items
            )
        pair = plan.load()
        with _Store(run, prompts, answers, list(work) if queue is None else []) as store:
            if queue is None:
                _answer(plan, pair, sizes, items, store.add)
            else:
                _answer(
                    plan,
                    pair,
                    sizes,
                    queue.take(),
                    lambda own: store.add(own, *map(Outcome._make, queue.receive())),
                )
                for outcome in queue.receive(to_the_end=True):
                    store.add(Outcome._make(outcome))
        failures |= store.failures
    if failures:
        first = failures[min(failures)]
        which = first if len(failures) == 1 else f"the first: {first}"
        raise ValueError(f"{len(failures)} of {len(prompts)} prompts went unanswered; {which}")


def follow(args: argparse.Namespace, queue: WorkQueue) -> None:
    """Answer prompts for the leader."""
    if (published := queue.plan()) is None:
        return
    try:
        flags, names, defaults, sizes = published
        plan = Plan(argparse.Namespace(**vars(args) | flags), tuple(names), defaults)
        _answer(plan, plan.load(), Sizes(*sizes), queue.take(), queue.send)
    except BaseException as error:
        queue.leave(str(error) or type(error).__name__)
        raise
    queue.leave()


def _answer(
    plan: Plan, pair: LoadedPair, sizes: Sizes, items: Iterable[Any], deliver: Callable[[Outcome], None]
) -> None:
    chats = (Chat(i, Prompt(**fields)) for i, fields in items)
    Answerer(pair, plan.encoder, plan.settings, deliver).answer(chats, sizes)


def _vet(encoder: Encoder, prompts: list[Prompt], done: set[int]) -> tuple[dict[int, Prompt], dict[int, str]]:
    """The prompts to answer, and why others are left out. Any other fault raises, before weights load."""
    work, failures = {}, {}
    for index, prompt in enumerate(prompts):
        if index not in done:
            try:
                encoder(prompt)
                work[index] = prompt
            except TooLongError as error:
                failures[index] = str(error)
    return work, failures


def _warn_of_fields(prompts: Collection[Prompt]) -> None:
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
        self, run: provenance.Run, prompts: list[Prompt], answers: Answers, order: list[int]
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
            terminal.note(f"{len(self._answers.done) - self._earlier} prompts, {summary}")
        elif not issubclass(fault, OSError):  # a write may have left half a line, which must stay the last
            self._write(self._waiting)

    def add(self, *outcomes: Outcome) -> None:
        for number, answer, tokens, rounds, failure in outcomes:
            if failure is None:
                self._waiting[number] = answer | provenance.fields(self._run, self._prompts[number])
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
