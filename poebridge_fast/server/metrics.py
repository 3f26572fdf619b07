"""What /metrics reports. Nothing here holds a prompt or an answer."""

import time
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from ..host.batcher import Batcher

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_TOKENS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="poebridge", registry=registry)
        gauge = partial(Gauge, namespace="poebridge", registry=registry)
        histogram = partial(Histogram, namespace="poebridge", registry=registry)
        self.responses = counter("responses", "To requests on the APIs' routes, by HTTP status.", ["status"])
        self.abandoned = counter("abandoned_sequences", "Ended because their client left.")
        self._prompt_tokens = counter("prompt_tokens", "Of the sequences that have begun to answer.")
        self._cached_tokens = counter("cached_prompt_tokens", "Of those, the ones that a cache held.")
        self._new_tokens = counter("completion_tokens", "New tokens.")
        self._running = gauge("running_sequences", "Those that have a slot.")
        self._waiting = gauge("waiting_sequences", "Those that wait for one.")
        self._round = histogram("tokens_per_round", "That a round makes for one sequence.", buckets=_TOKENS)
        self._wait = histogram("time_to_first_token_seconds", "With the time in the queue.", buckets=_SECONDS)

    def count_start(self, prompt_tokens: int, cached_tokens: int, began: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(cached_tokens)
        self._wait.observe(time.perf_counter() - began)

    def count_round(self, tokens: int) -> None:
        self._new_tokens.inc(tokens)
        self._round.observe(tokens)

    def show_load(self, batcher: Batcher) -> None:
        self._running.set(running := batcher.running)
        self._waiting.set(len(batcher) - running)

    def text(self) -> bytes:
        return generate_latest(self._registry)
