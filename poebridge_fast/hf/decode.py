"""The host's loop: step the engine, and deliver each round's tokens."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.generation import GenerateDecoderOnlyOutput

from ..engine import trace as tracing
from ..engine.scheduler import Scheduler
from ..host.engine_cache import EngineCache
from ..host.planning import Plan
from ..results import Round, Stats
from .delivery import Delivery
from .inputs import Inputs


class BrokenLogitsError(RuntimeError):
    """A sequence needed a row of logits that held NaN, +inf or nothing finite."""


@dataclass
class GenerateOutput(GenerateDecoderOnlyOutput):
    """`sequences`, `scores` and `logits`, as from generate(), and `stats`."""

    stats: Stats | None = None


def decode(
    cache: EngineCache, plan: Plan, inputs: Inputs, streamer: Any, trace: Callable[[Round], Any] | None
) -> GenerateOutput:
    """Row b of the batch gets slot b, and all are read before the first round."""
    workload, sequences, delivery = plan.workload, inputs.sequences, Delivery(inputs, streamer)
    if workload.options.tree_rows > 1 and (reason := cache.pair.target_route.best_path):
        cache.warn_once(f"the target scores only the tree's best path, which gives shorter chunks: {reason}")
    reuses = workload.options.reuse_prefix and cache.kept(plan.models) is not None
    starts: list[np.ndarray] = []  # for each round, where each sequence's chunk began
    zero_weight = []

    with cache.lend(plan) as engine:
        with cache.devices():
            began, scheduler = time.perf_counter(), Scheduler(engine, cache.prefixes if reuses else ())
            for sequence in sequences:
                scheduler.submit(sequence)
            scheduler.fill()
            engine.prefill()
            engine.method.wait()  # so that the clock can tell the prefill from the rounds
        prefilled = time.perf_counter()
        # The GPU runs the next round meanwhile, unless the host needs this one's tensors, or a stop could
        # change that round's sizes, and with them the other sequences' tokens.
        stops_matter = bool(inputs.criteria) and len(sequences) > 1 and not engine.method.looks_ahead
        run_ahead = trace is None and not workload.keeps_logits and not stops_matter

        while scheduler.busy:
            with cache.devices():
                step = scheduler.step(run_ahead)
            with cache.sparing(engine, plan):  # a criterion, the streamer or the trace may raise too
                if broken := np.flatnonzero(step.after.broken).tolist():
                    raise BrokenLogitsError(f"in sequence {broken[0]}, {step.error(broken[0])}")
                stopped = delivery.add(step)
                if trace is not None:
                    temperatures = sequences[0].sampling.temperatures
                    for record in tracing.rounds(len(starts), temperatures, step, delivery.made):
                        trace(record)
            for row in stopped:
                scheduler.abort(sequences[row])
            starts.append(np.where(step.before.active, step.before.new_tokens, workload.max_new_tokens))
            zero_weight.append(step.after.zero_weight > 0)

        if reuses:
            cache.keep_prefixes(engine)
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
