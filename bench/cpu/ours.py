"""Timing our own side of a contest."""

import time
from collections.abc import Callable
from typing import Any

import torch

from poebridge_fast.baselines import autoregressive_generate


class _Clock:
    """A streamer. It notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing waits for it."""


def decoded(
    generate: Callable[..., Any], model: Any, inputs: Any, tokens: int, **arguments: Any
) -> tuple[tuple[int, float], int]:
    """The tokens after the first with their seconds, and the rounds. It is greedy by default."""
    own = {"max_new_tokens": tokens, "streamer": (clock := _Clock()), "return_dict_in_generate": True}
    stats = generate(model, **inputs, **own, **{"do_sample": False} | arguments).stats
    return (stats.new_tokens - 1, clock.times[-1] - clock.times[1]), stats.rounds - 1


def prefilled(model: Any, tokens: int) -> float:
    """The seconds of a call that reads so many random tokens, and makes one."""
    ids, began = torch.randint(100, 10000, (1, tokens)), time.perf_counter()
    autoregressive_generate(model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    return time.perf_counter() - began
