"""Time the candidates for each tile size, for attention and for the default tree: `python -m bench.tune`.

One constant changes at a time, on the work that it bears on. Nothing in the package is rewritten.
"""

import argparse
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch

from poebridge_fast import backends, ops
from poebridge_fast.engine.method import Runtime
from poebridge_fast.models.weights.formats import PLAIN, QUANTIZED, WeightFormat
from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from . import matmuls, timing
from .records import Records
from .report import listed
from .rounds import at_toy_size, round_ms
from .sampling_cases import Case, make_inputs, our_round
from .workloads import TOKENS_A_ROUND, Setting, engine_for, quantized_models, random_models

Calls = Sequence[Callable[[], Any]]
SECONDS = 280  # no timing begins after these
MARGIN = 0.97  # a candidate must take less than this share of the present value's time
TREE_SIZES = (16, 32, 64, 128, 256)
CASES = {
    "windows": Case(),
    "top-p": Case(top_p=0.95),
    "flat top-p": Case(top_p=0.95, flat=True),
    "tree": Case(tree_size=128, top_p=0.95),
}


@dataclass(frozen=True)
class Knob:
    name: str  # a constant in `poebridge_kernels`
    others: tuple[int, ...]  # the candidates besides its present value
    work: str

    @property
    def place(self) -> tuple[Any, str]:
        module, _, constant = self.name.rpartition(".")
        return import_module(f"poebridge_kernels.{module}"), constant

    @property
    def values(self) -> list[int]:
        return list(dict.fromkeys([getattr(*self.place), *self.others]))


KNOBS = (
    Knob("layers.attention.QUERIES", (32, 64, 128), "attention"),
    Knob("layers.attention.HOPPER_KEYS", (32, 64, 128), "attention"),
    Knob("layers.attention.KEYS", (32, 64), "attention"),
    Knob("layers.attention.STAGES", (1, 2, 3), "attention"),
    Knob("layers.attention.SPLIT_KEYS", (64, 128, 256, 512), "attention"),
    Knob("layers.matmul_packed.OUTPUTS", (64, 128), "16 packed rows"),
    Knob("layers.matmul_packed.INPUTS", (128, 256), "16 packed rows"),
    Knob("layers.matmul_packed.STAGES", (3, 4, 5, 6), "16 packed rows"),
    Knob("layers.matmul_packed.PROGRAMS", (128, 256, 384, 528, 768), "16 packed rows"),
    Knob("layers.matmul_packed.LEAST_SHARE", (256, 512, 1024), "16 packed rows"),
    Knob("layers.matmul_packed.WIDE_INPUTS", (64, 128), "64 packed rows"),
    Knob("layers.matmul_packed.WIDE_STAGES", (2, 3, 4), "64 packed rows"),
    Knob("layers.swiglu.BLOCK", (512, 1024, 2048), "swiglu"),
    Knob("sampling.rows.SWEEP_BLOCK", (2048, 4096, 8192), "windows"),
    Knob("sampling.rows.PLAIN_TILE", (512, 1024, 2048), "windows"),
    Knob("sampling.bridge.SWEEP_WARPS", (4, 8), "windows"),
    Knob("sampling.draft.SWEEP_WARPS", (4, 8), "windows"),
    Knob("sampling.verify.RESIDUAL_TILE", (1024, 2048, 4096), "windows"),
    Knob("sampling.rows.TRUNCATED_TILE", (128, 256), "top-p"),
    Knob("sampling.search.GATHER_BLOCK", (2048, 4096, 8192), "top-p"),
    Knob("sampling.finalize.TRUNCATED_WARPS", (4, 8, 16), "top-p"),
    Knob("sampling.spread.PROGRAMS", (264, 528, 1056, 2112), "flat top-p"),
    Knob("sampling.spread.WARPS", (4, 8), "flat top-p"),
    Knob("sampling.walk.SWEEP_WARPS", (4, 8), "tree"),
    Knob("state.keep_path.COLUMNS", (128, 256, 512), "keep_path"),
)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16 if timing.ON_GPU else torch.float32, device=timing.DEVICE)


def _layouts(prefix: int, capacity: int, rows: int) -> Iterator[Layout]:
    """Plain decoding, a block drafter's pass, and a tree."""

    def extent(rows: int) -> tuple[int, torch.Tensor, torch.Tensor, torch.Tensor, int]:
        start, prefix_len, query_len = (torch.tensor([n], device=timing.DEVICE) for n in (0, prefix, rows))
        return rows, start, prefix_len, query_len, capacity

    yield WindowLayout(*extent(1), 1)
    yield Layout(*extent(rows // 4))
    yield TreeLayout(*extent(rows), ops.build_tree(8 * _random(1, 15, 100), rows), rows - 1)


@cache
def calls_of(work: str, toy: bool, attention: str = "triton") -> Calls:
    """Layers have Qwen3-8B's shapes, after 400 and 1,900 tokens."""
    torch.manual_seed(0)
    backend = backends.choose("triton", timing.DEVICE)
    layers, heads, size, rows = (1, 1, 16, 8) if toy else (12, 8, 128, 64)
    if work in CASES:
        case = replace(CASES[work], vocab=300, window=1, candidates=1) if toy else CASES[work]
        case = replace(case, tree_size=min(case.tree_size, 2)) if toy else case
        return [
            partial(our_round, make_inputs(case), case.sampling(), "triton") for _ in range(1 if toy else 4)
        ] * (1 if toy else 4)
    if work.endswith("packed rows"):
        return matmuls.layer_calls(backend, int(work.split()[0]), toy)
    if work == "swiglu":
        return [partial(backend.swiglu, *_random(2, 1, n, 12 * heads * size)) for n in (1, rows)] * layers
    if work == "keep_path":
        entries, path = (
            _random(3 * layers, 2, 1, 512, heads, size),
            torch.arange(0, 60, 6, device=timing.DEVICE),
        )
        return [
            partial(backend.keep_path, entries, path.new_tensor([400]), path[None], path.new_tensor([10]))
        ] * layers
    attend, calls = backends.choose_attention(attention, backend, timing.DEVICE).candidates, []
    for prefix, capacity in [(20, 32)] if toy else [(400, 512), (1900, 2048)]:
        for layout in _layouts(prefix, capacity, rows):
            q = _random(1, layout.rows, 4 * heads, size)
            calls += [
                partial(attend, q, layer, layout) for layer in _random(layers, 2, 1, capacity, heads, size)
            ]
    return calls


def microseconds(knob: Knob, value: int, toy: bool) -> float | None:
    """A call's mean time; None if this candidate does not fit the GPU."""
    from triton.runtime.errors import OutOfResources

    calls = calls_of(knob.work, toy)
    try:
        with mock.patch.object(*knob.place, value):
            return 1e6 * timing.seconds_per_call(calls, 1 if toy else 9)
    except OutOfResources:
        return None


def compile_side_by_side(toy: bool) -> None:
    """Other processes try every candidate first, which leaves its kernels in Triton's cache."""
    tries = [(knob, value, toy) for knob in KNOBS for value in knob.values]
    workers = min(os.cpu_count() or 1, 12, int(torch.cuda.mem_get_info()[0] // 3e9))
    with multiprocessing.get_context("spawn").Pool(max(1, workers)) as pool:
        pool.starmap_async(microseconds, tries, 1).wait(SECONDS / 2)


def tokens_a_round(size: int) -> float:
    """Between and past the published figures, each doubling is taken to add as much."""
    (small, few), (large, many) = TOKENS_A_ROUND.items()
    return few + (many - few) * math.log(size / small, large / small)


@torch.no_grad()
def tree_costs(toy: bool, form: WeightFormat = PLAIN) -> dict[Any, float | None]:
    """Microseconds a token, which is a projection: the round's time over `tokens_a_round`."""
    make = partial(random_models, "block") if form is PLAIN else partial(quantized_models, form.name)
    models, costs = make(toy, timing.DEVICE), {}
    for size in dict.fromkeys([min(models.draft.spec.trees[1].rows, form.free_rows), *TREE_SIZES]):
        setting = at_toy_size(Setting(tree_size=size)) if toy else Setting(tree_size=size)
        engine, sequences = engine_for(models, setting, Runtime())
        costs[size] = (
            1e3 * min(round_ms(engine, sequences, 2 if toy else 20) for _ in range(2)) / tokens_a_round(size)
        )
        engine.reset(engine.method.workload)
    return dict(costs)


def attention_costs(toy: bool) -> dict[Any, float | None]:
    """flash-attn cannot score a tree, so it is no candidate for the default."""
    return {
        name: 1e6 * timing.seconds_per_call(calls_of("attention", toy, name), 3)
        for name in ("triton", "sdpa")
    }


def winner(costs: dict[Any, float | None]) -> Any:
    """The present value comes first, and stays unless another is clearly faster."""
    times = {value: math.inf if cost is None else cost for value, cost in costs.items()}
    present, best = next(iter(times)), min(times, key=times.__getitem__)
    return best if times[best] < MARGIN * times[present] else present


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes; without a GPU, set TRITON_INTERPRET=1"
    )
    toy, began = parser.parse_args().toy, time.monotonic()
    if not (timing.ON_GPU or (toy and os.environ.get("TRITON_INTERPRET") == "1")):
        parser.error("tuning needs a CUDA device, or TRITON_INTERPRET=1 and --toy (TOY=1 for make)")
    if timing.ON_GPU:
        compile_side_by_side(toy)
    trials = {
        "attention": partial(attention_costs, toy),
        "tree_size (a projection, a token)": partial(tree_costs, toy),
    }
    for knob in KNOBS:
        trials[knob.name] = partial(
            lambda k: {value: microseconds(k, value, toy) for value in k.values}, knob
        )
    for form in () if toy else QUANTIZED.values():
        trials[f"tree_size in {form.name} (a projection, a token)"] = partial(tree_costs, toy, form)

    records, lines = Records("tune", toy), []
    for name, trial in trials.items():
        if time.monotonic() - began > SECONDS:
            lines.append(f"{name}: out of time; run again, now that Triton's cache is warm")
            continue
        with records.unless_refused(choice=name):
            costs = trial()
            present, best = next(iter(costs)), winner(costs)
            records.add(choice=name, present=present, winner=best, microseconds=costs)
            lines.append(f"{name} = {best}{'' if best == present else ' (a change)'}   [{listed(costs)} us]")
    print("\nWinners, with the present value first in each list", *lines, sep="\n")
    if toy or records.throttled:
        print(f"This {'was a smoke test' if toy else 'GPU was throttled'}, so these say nothing of the code.")
    raise SystemExit(records.failed)


if __name__ == "__main__":
    main()
