"""The host's loop: step the engine, and deliver each round's tokens."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..engine import trace as tracing
from ..engine.engine import Engine
from ..results import Round, Stats
from .delivery import Delivery
from .inputs import Inputs


def decode(
    engine: Engine, inputs: Inputs, streamer: Any, trace: Callable[[Round], Any] | None
) -> tuple[Tensor, Stats]:
    began = time.perf_counter()
    request, delivery = inputs.request, Delivery(inputs, streamer)
    engine.begin(request)
    prefilled = time.perf_counter()
    starts: list[np.ndarray] = []  # for each round, where each sequence's chunk began
    zero_weight = []

    while not delivery.finished.all():
        # Where nothing on the host decides the next round, the GPU runs it while this one is delivered.
        step = engine.step(run_ahead=not inputs.criteria and trace is None)
        if stopped := delivery.add(step.after):
            engine.halt(stopped)
        if trace is not None:
            for record in tracing.rounds(len(starts), request.temperatures, step, delivery.made):
                trace(record)
        starts.append(np.where(step.before.active, step.before.new_tokens, request.max_new_tokens))
        zero_weight.append(step.after.zero_weight > 0)

    counted = np.array(starts) < delivery.made
    return delivery.sequences(), Stats(
        new_tokens=int(delivery.made.sum()),
        rounds=len(starts),
        draft_passes=engine.draft_passes,
        zero_weight_rounds=int((counted & np.array(zero_weight)).sum()),
        sequence_rounds=int(counted.sum()),
        prefill_seconds=prefilled - began,
        decode_seconds=time.perf_counter() - prefilled,
    )
