"""`poebridge generate --input FILE --output FILE`, in one process or under `torchrun`."""

import argparse
import sys
import time
import warnings
from collections.abc import Collection, Iterable, Iterator

from tqdm import tqdm

from .. import terminal
from ..encoder import Encoder, TooLongError
from ..plan import Plan
from ..prompts import Prompt
from ..runner import Runner, Tally
from . import provenance
from .answers import Answers
from .batches import Batch, Outcome, answer, split
from .work_queue import WorkQueue


def lead(args: argparse.Namespace, prompts: list[Prompt], answers: Answers, queue: WorkQueue | None) -> None:
    """Answer, with the other processes' help, every prompt that the output lacks."""
    plan = Plan(args)
    work, failures = _vet(plan.encoder, prompts, answers.done)
    provenance.warn_of_changes(plan.provenance, prompts, answers)
    if work:
        provenance.warn_of_unknown(answers)
        _warn_of_fields(work.values())
        plan.encoder.warn_of_losses()
        for failure in failures.values():
            terminal.note(f"warning: {failure}; it is left out")
        batches = split(work, args.batch_size)
        if queue is not None:
            queue.publish(plan.names, batches)
        outcomes = _outcomes(plan.load(), plan.encoder, batches, queue)
        failures |= _store(outcomes, plan.provenance, prompts, answers)
    if failures:
        raise ValueError(_explain(failures, len(prompts)))


def follow(args: argparse.Namespace, queue: WorkQueue) -> None:
    """Answer batches for the leader."""
    if (names := queue.plan()) is None:
        return
    try:
        plan = Plan(args, tuple(names))
        runner = plan.load()
        for batch in queue.take():
            for outcome in answer(runner, plan.encoder, batch):
                queue.send(outcome)
    except BaseException as error:
        queue.leave(str(error) or type(error).__name__)
        raise
    queue.leave()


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


def _outcomes(
    runner: Runner, encoder: Encoder, batches: list[Batch], queue: WorkQueue | None
) -> Iterator[Outcome]:
    for batch in batches if queue is None else queue.take():
        yield from answer(runner, encoder, batch)
        if queue is not None:
            yield from map(Outcome._make, queue.receive())
    if queue is not None:
        yield from map(Outcome._make, queue.receive(to_the_end=True))


def _store(
    outcomes: Iterable[Outcome], run: provenance.Run, prompts: list[Prompt], answers: Answers
) -> dict[int, str]:
    tally, earlier, began = Tally(), len(answers.done), time.perf_counter()
    failures: dict[int, str] = {}
    interval = 0.1 if sys.stderr.isatty() else 10  # a log needs few updates
    with tqdm(total=len(prompts), initial=earlier, unit="prompt", mininterval=interval) as bar:
        for outcome in outcomes:
            if outcome.failure is not None:
                failures |= dict.fromkeys(outcome.indices, outcome.failure)
                continue
            made = zip(outcome.indices, outcome.answers, strict=True)
            answers.add({index: fields | provenance.fields(run, prompts[index]) for index, fields in made})
            tally += Tally(outcome.tokens, outcome.rounds)
            bar.update(len(outcome.indices))
    terminal.note(f"{len(answers.done) - earlier} prompts, {tally.summary(time.perf_counter() - began)}")
    return failures


def _explain(failures: dict[int, str], total: int) -> str:
    first = failures[min(failures)]
    which = first if len(failures) == 1 else f"the first: {first}"
    return f"{len(failures)} of {total} prompts went unanswered; {which}"
