"""CUDA streams, made once for each device: the allocator caches memory for each stream separately."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_side_streams: dict[torch.device, list[torch.cuda.Stream]] = {}


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_streams(device: torch.device, at_least: int = 0) -> list[torch.cuda.Stream]:
    """All that `side_by_side` has used on this device."""
    made = _side_streams.setdefault(device, [])
    made.extend(torch.cuda.Stream(device) for _ in range(at_least - len(made)))
    return made


@functools.cache
def _urgent_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def overtaking(device: torch.device) -> Iterator[None]:
    """Work in here, and a wait for it, need not wait for what is queued already."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":  # a new thread's current device is the first GPU, which may be another's
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(_urgent_stream(device)))
        yield


def side_by_side(device: torch.device, jobs: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """Run independent jobs at once; in a graph they become parallel branches.

    No `record_stream` is needed: a side stream works only between a fork from this stream and the join.
    """
    main = torch.cuda.current_stream(device)
    sides = side_streams(device, len(jobs) - 1)[: len(jobs) - 1]
    for side in sides:
        side.wait_stream(main)
    try:
        results = [jobs[0]()]
        for side, job in zip(sides, jobs[1:], strict=True):
            with torch.cuda.stream(side):
                results.append(job())
    finally:
        for side in sides:
            main.wait_stream(side)
    return results
