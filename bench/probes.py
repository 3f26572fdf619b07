"""A graph runner and a backend that watch an engine's rounds. They reach it as its `Runtime`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from poebridge_fast.backends import Backend
from poebridge_fast.engine.graphs import Graphs

from . import timing

SAMPLING_STEPS = (
    "draft",
    "verify",
    "build_tree",
    "walk",
    "select",
    "match",
    "lookup_tree",
    "likeliest",
    "recycle",
)


class Mark:
    """A point in the device's time."""

    def __init__(self) -> None:
        self._time = time.perf_counter()
        if timing.ON_GPU:
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def ms_until(self, later: "Mark") -> float:
        return self._event.elapsed_time(later._event) if timing.ON_GPU else 1e3 * (later._time - self._time)


class TimedGraphs:
    """Puts marks around each step, while `spans` is a list."""

    def __init__(self) -> None:
        self.spans: list[tuple[Any, Mark, Mark]] | None = None  # a step's key, its start and its end
        self._ballast = torch.empty(2**28 if timing.ON_GPU else 1, device=timing.DEVICE)

    def hold_up(self) -> None:
        """Keep the device busy while a graph is launched, so that no span holds the host's time."""
        self._ballast.add_(1).add_(1)

    def __call__(self, device: torch.device, reserve: int) -> "_TimedRunner":
        return _TimedRunner(self, Graphs(device, reserve))


class _TimedRunner:
    def __init__(self, owner: TimedGraphs, graphs: Graphs) -> None:
        self._owner, self._graphs = owner, graphs

    def run(self, step: Callable[[Any], Any], key: Any, capturable: bool) -> Any:
        if self._owner.spans is None:
            return self._graphs.run(step, key, capturable)
        self._owner.hold_up()
        start, result = Mark(), self._graphs.run(step, key, capturable)
        self._owner.spans.append((key, start, Mark()))
        return result


class SamplingTap:
    """A backend that keeps the last call of each sampling step while it is `on`, to be timed alone."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.on = backend, True
        self.calls: dict[str, Callable[[], Any]] = {}

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._backend, name)

        def states(*arguments: Any) -> Any:
            if self.on:
                self.calls[name] = partial(function, *arguments)
            return function(*arguments)

        return states if name in SAMPLING_STEPS else function
