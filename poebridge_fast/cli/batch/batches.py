"""Sharing a prompt file out into batches, and answering one."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .. import settings
from ..completion import Completion
from ..encoder import Encoded, Encoder, TooLongError
from ..prompts import Prompt
from ..runner import Runner, Tally

Batch = list[tuple[int, dict[str, Any]]]  # each prompt's index and fields


class Outcome(NamedTuple):
    """Of plain values, since it travels between processes as JSON."""

    indices: list[int]
    answers: list[dict[str, Any]]
    tokens: int = 0
    rounds: int = 0
    failure: str | None = None  # why there are no answers


def split(prompts: Mapping[int, Prompt], size: int) -> list[Batch]:
    """One call has one set of decoding settings, so only prompts that agree on them share a batch."""
    groups: dict[frozenset, Batch] = defaultdict(list)
    for index, prompt in prompts.items():
        groups[frozenset(settings.decoding(prompt.settings).items())].append((index, vars(prompt)))
    batches = [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]
    return sorted(batches, key=lambda batch: batch[0][0])


def answer(runner: Runner, encoder: Encoder, batch: Batch) -> Iterator[Outcome]:
    """A batch that runs out of memory is halved, so that one long prompt costs only its own answer."""
    try:
        outcomes = _converse(runner, encoder, {index: Prompt(**fields) for index, fields in batch})
    except torch.OutOfMemoryError as error:
        failure = str(error)  # retry outside this block, whose traceback holds the memory
    else:
        yield from outcomes
        return
    if len(batch) == 1:
        ((index, fields),) = batch
        yield Outcome([index], [], failure=f"{fields['origin']}: {failure}")
        return
    warnings.warn("a batch ran out of memory and was split; a lower --batch-size avoids that", stacklevel=1)
    yield from answer(runner, encoder, batch[: len(batch) // 2])
    yield from answer(runner, encoder, batch[len(batch) // 2 :])


def _converse(runner: Runner, encoder: Encoder, prompts: dict[int, Prompt]) -> list[Outcome]:
    """Answer every first turn, then every second turn after its first answer, and so on."""
    answers: dict[int, dict[str, Any]] = {}
    failures, total = [], Tally()
    waiting = {index: encoder(prompt) for index, prompt in prompts.items()}
    turn = 0
    while waiting:
        # With one seed for all batches, a prompt that is listed twice could get one answer twice.
        seed = waiting[first := min(waiting)].settings.get("seed")
        seed = None if seed is None else (seed + first + turn * 2**32) % 2**64
        completions, tally = runner(list(waiting.values()), seed=seed)
        total += tally
        asked, waiting = waiting, {}
        for (index, encoded), completion in zip(asked.items(), completions, strict=True):
            prompt, fields = prompts[index], _fields(encoded, completion)
            if turn == 0:
                answers[index] = fields
            else:
                later = {"prompt": prompt.messages[-1]["content"], **fields}
                answers[index].setdefault("later_turns", []).append(later)
            if prompt.later_turns:
                prompts[index] = prompt.next_turn(completion.text)
                try:
                    waiting[index] = encoder(prompts[index])
                except TooLongError as error:
                    failures.append(Outcome([index], [], failure=f"in turn {turn + 2}, {error}"))
                    del answers[index]
        turn += 1
    return [Outcome(list(answers), list(answers.values()), total.tokens, total.rounds), *failures]


def _fields(encoded: Encoded, completion: Completion) -> dict[str, Any]:
    cut_off = not completion.stopped and completion.tokens == encoded.settings["max_new_tokens"]
    return {
        "completion": completion.text,
        "finish_reason": "length" if cut_off else "stop",
        "prompt_tokens": len(encoded.ids),
        "completion_tokens": completion.tokens,
    }
