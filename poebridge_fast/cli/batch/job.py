"""`poebridge generate --input FILE --output FILE`, in one process or under `torchrun`."""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from .. import terminal
from ..encoder import Encoder, TooLongError
from ..plan import Plan
from ..prompts import Prompt
from ..runner import Runner, Tally
from .answers import Answers
from .batches import Batch, Outcome, answer
from .work_queue import WorkQueue


def lead(args: argparse.Namespace, prompts: list[Prompt], answers: Answers, queue: WorkQueue | None) -> None:
    """Answer, with the other processes' help, every prompt that the output lacks."""
    plan = Plan(args)
    work, failures = _encode(plan.encoder(), prompts, answers.done)
    if work:
        for failure in failures.values():
            terminal.note(f"warning: {failure}; it is left out")
        batches = [work[i : i + args.batch_size] for i in range(0, len(work), args.batch_size)]
        if queue is not None:
            queue.publish(plan.names, batches)
        failures |= _store(_outcomes(plan.load(), batches, queue), prompts, answers)
    if failures:
        raise ValueError(_explain(failures, len(prompts)))


def follow(args: argparse.Namespace, queue: WorkQueue) -> None:
    """Answer batches for the leader."""
    if (names := queue.plan()) is None:
        return
    try:
        runner = Plan(args, tuple(names)).load()
        for batch in queue.take():
            for outcome in answer(runner, batch):
                queue.send(outcome)
    except BaseException as error:
        queue.leave(str(error) or type(error).__name__)
        raise
    queue.leave()


def _encode(encoder: Encoder, prompts: list[Prompt], done: set[int]) -> tuple[Batch, dict[int, str]]:
    work, failures = [], {}
    for index, prompt in enumerate(prompts):
        if index not in done:
            try:
                work.append((index, encoder(prompt)))
            except TooLongError as error:
                failures[index] = str(error)
    return work, failures


def _outcomes(runner: Runner, batches: list[Batch], queue: WorkQueue | None) -> Iterator[Outcome]:
    for batch in batches if queue is None else queue.take():
        yield from answer(runner, batch)
        if queue is not None:
            yield from map(Outcome._make, queue.receive())
    if queue is not None:
        yield from map(Outcome._make, queue.receive(to_the_end=True))


def _store(outcomes: Iterable[Outcome], prompts: list[Prompt], answers: Answers) -> dict[int, str]:
    tally, earlier, began = Tally(), len(answers.done), time.perf_counter()
    failures: dict[int, str] = {}
    interval = 0.1 if sys.stderr.isatty() else 10  # a log needs few updates
    with tqdm(total=len(prompts), initial=earlier, unit="prompt", mininterval=interval) as bar:
        for outcome in outcomes:
            if outcome.failure is not None:
                failures |= {
                    index: f"{prompts[index].origin}: {outcome.failure}" for index in outcome.indices
                }
                continue
            answers.add(dict(zip(outcome.indices, outcome.completions, strict=True)))
            tally += Tally(outcome.tokens, outcome.rounds)
            bar.update(len(outcome.indices))
    terminal.note(f"{len(answers.done) - earlier} prompts, {tally.summary(time.perf_counter() - began)}")
    return failures


def _explain(failures: dict[int, str], total: int) -> str:
    first = failures[min(failures)]
    which = first if len(failures) == 1 else f"the first: {first}"
    return f"{len(failures)} of {total} prompts went unanswered; {which}"
