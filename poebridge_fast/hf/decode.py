"""The host's loop: step the engine, and deliver each round's tokens."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.generation import GenerateDecoderOnlyOutput

from ..engine import trace as tracing
from ..engine.engine import Engine
from ..results import Round, Stats
from .delivery import Delivery
from .engine_cache import EngineCache
from .inputs import Inputs
from .processors import PaddedProcessors


@dataclass
class GenerateOutput(GenerateDecoderOnlyOutput):
    """`sequences`, `scores` and `logits`, as from generate(), and `stats`."""

    stats: Stats | None = None


def decode(
    cache: EngineCache,
    kind: type[Engine],
    inputs: Inputs,
    streamer: Any,
    trace: Callable[[Round], Any] | None,
) -> GenerateOutput:
    request, delivery = inputs.request, Delivery(inputs, streamer)
    if request.options.tree_rows > 1 and (reason := cache.pair.target_route.best_path):
        cache.warn_once(f"the target scores only the tree's best path, which gives shorter chunks: {reason}")
    reuses = request.options.reuse_prefix and request.steps is None
    starts: list[np.ndarray] = []  # for each round, where each sequence's chunk began
    zero_weight = []

    with cache.lend(kind, request) as engine:
        if isinstance(request.processors, PaddedProcessors):
            request.processors.in_order = engine.config.max_rows == 1
        with cache.devices():
            began = time.perf_counter()
            engine.begin(request, cache.prefixes if reuses else ())
        prefilled = time.perf_counter()
        # The GPU runs the next round meanwhile, unless the host needs this one's tensors, or a stop could
        # change that round's sizes, and with them the other sequences' tokens.
        stops_matter = bool(inputs.criteria) and engine.config.batch > 1 and not engine.looks_ahead
        run_ahead = trace is None and not request.keeps_logits and not stops_matter

        while not delivery.finished.all():
            with cache.devices():
                step = engine.step(run_ahead)
            with cache.sparing(engine):  # a criterion, the streamer or the trace may raise
                stopped = delivery.add(step)
                if trace is not None:
                    for record in tracing.rounds(len(starts), request.temperatures, step, delivery.made):
                        trace(record)
            if stopped:
                engine.halt(stopped)
            starts.append(np.where(step.before.active, step.before.new_tokens, request.max_new_tokens))
            zero_weight.append(step.after.zero_weight > 0)

        if reuses:
            cache.prefixes = []  # free the old before making the new
            cache.prefixes = engine.save()
            if not any(prefix.target.length for prefix in cache.prefixes):
                cache.warn_once("reuse_prefix has no effect: the target has no cache that can be rolled back")
        counted, scores, count = np.array(starts) < delivery.made, delivery.scores, int(delivery.made.max())
        return GenerateOutput(
            sequences=delivery.sequences(),
            scores=scores and scores.scores(count),
            logits=scores and scores.logits(count),
            stats=Stats(
                new_tokens=int(delivery.made.sum()),
                rounds=len(starts),
                draft_passes=engine.draft_passes,
                zero_weight_rounds=int((counted & np.array(zero_weight)).sum()),
                sequence_rounds=int(counted.sum()),
                prefill_seconds=prefilled - began,
                decode_seconds=time.perf_counter() - prefilled,
                reused_tokens=engine.reused_tokens,
            ),
        )
