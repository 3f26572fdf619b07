"""Answering one batch of a prompt file."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..runner import Runner

Batch = list[tuple[int, list[int]]]  # each prompt's index and ids


class Outcome(NamedTuple):
    """Of plain values, since it travels between processes as JSON."""

    indices: list[int]
    completions: list[str]
    tokens: int = 0
    rounds: int = 0
    failure: str | None = None  # why there are no completions


def answer(runner: Runner, batch: Batch) -> Iterator[Outcome]:
    """A batch that runs out of memory is halved, so that one long prompt costs only its own answer."""
    indices, seed = [index for index, _ in batch], runner.settings.get("seed")
    try:
        # With one seed for all batches, a prompt that is listed twice could get one answer twice.
        texts, tally = runner(
            [ids for _, ids in batch], seed=None if seed is None else (seed + indices[0]) % 2**64
        )
    except torch.OutOfMemoryError as error:
        failure = str(error)  # retry outside this block, whose traceback holds the memory
    else:
        yield Outcome(indices, texts, tally.tokens, tally.rounds)
        return
    if len(batch) == 1:
        yield Outcome(indices, [], failure=failure)
        return
    warnings.warn("a batch ran out of memory and was split; a lower --batch-size avoids that", stacklevel=1)
    yield from answer(runner, batch[: len(batch) // 2])
    yield from answer(runner, batch[len(batch) // 2 :])
