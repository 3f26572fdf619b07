"""Timing on the device, and the two ceilings that floors are computed from."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def replayer(calls: Sequence[Callable[[], Any]]) -> Callable[[], None]:
    """One function that makes all the calls and waits for them: on a GPU, as one graph replay."""

    def run() -> None:
        for call in calls:
            call()

    run()
    if not ON_GPU:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay() -> None:
        graph.replay()
        synchronize()

    return replay


def median_seconds(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        synchronize()
        began = time.perf_counter()
        run()
        synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def seconds_per_call(calls: Sequence[Callable[[], Any]], repeats: int = 9) -> float:
    return median_seconds(replayer(calls), repeats) / len(calls)


def ceilings() -> dict[str, float]:
    """Bytes per second of a large copy (read plus written), and FLOP/s of a large matmul on random data."""
    source = torch.randn(2**28 if ON_GPU else 2**24, device=DEVICE)
    copy = torch.empty_like(source)
    n = 8192 if ON_GPU else 512
    a, b = torch.randn(2, n, n, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    copy.copy_(source)
    return {
        "copy_bytes_per_second": 20
        * source.nbytes
        / median_seconds(lambda: [copy.copy_(source) for _ in range(10)], 3),
        "flops": 2 * n**3 / seconds_per_call([lambda: a @ b.T] * 5, 3),
    }
