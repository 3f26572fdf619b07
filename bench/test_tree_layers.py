"""Microbenchmarks of what a tree adds to the target's pass, beside windows: attention, and the cache move.

Shapes are Qwen2.5-7B's, with 128 rows after a 400-token prefix. BENCH_TOY=1 shrinks them to a smoke test.
"""

import os
from functools import partial

import pytest
import torch

from poebridge_fast import backends, ops
from poebridge_kernels.layout import TreeLayout, WindowLayout

from . import timing
from .models import SHAPES
from .records import Records

SHAPE = SHAPES["toy" if os.environ.get("BENCH_TOY") else "7b"]
ROWS, PREFIX, CAPACITY = 128, 400, 1024
DTYPE = torch.bfloat16 if timing.ON_GPU else torch.float32
BACKEND = backends.choose("auto", timing.DEVICE)


@pytest.fixture(scope="module")
def records():
    return Records("layers", SHAPE is SHAPES["toy"])


@pytest.fixture
def cache():
    torch.manual_seed(0)
    head_size = SHAPE["hidden_size"] // SHAPE["num_attention_heads"]
    shape = (SHAPE["num_hidden_layers"], 2, 1, CAPACITY, SHAPE["num_key_value_heads"], head_size)
    return torch.randn(shape, dtype=DTYPE, device=timing.DEVICE)


def layout_of(kind):
    place = (ROWS, *torch.tensor([[0], [PREFIX], [ROWS]], device=timing.DEVICE), CAPACITY)
    if kind == "windows":
        return WindowLayout(*place, 32)
    tree = ops.build_tree(8 * torch.randn(1, 32, 100, device=timing.DEVICE), ROWS)
    return TreeLayout(*place, tree, ROWS - 1)


@pytest.fixture
def measure(benchmark, request):
    def run(case, calls):
        if benchmark.disabled:  # only compile
            return benchmark(calls[0])
        benchmark.pedantic(timing.replayer(calls), rounds=9 if timing.ON_GPU else 3, warmup_rounds=1)
        request.getfixturevalue("records").add(case=case, microseconds=1e6 * benchmark.stats["median"])
        return calls[0]()

    return run


@pytest.mark.parametrize("kind", ["windows", "tree"])
def test_attention(measure, cache, kind):
    q = torch.randn(1, ROWS, SHAPE["num_attention_heads"], cache.shape[-1]).to(cache)
    layout = layout_of(kind)
    out = measure(f"attention, {kind}", [partial(BACKEND.attend, q, layer, layout) for layer in cache])
    assert out.isfinite().all()


@pytest.mark.parametrize("kind", ["windows", "tree"])
def test_rotary(measure, cache, kind):
    q, k, v = (
        torch.randn(1, ROWS, n).to(cache) for n in (SHAPE["hidden_size"], *[cache[0, 0, 0, 0].numel()] * 2)
    )
    table, layout = torch.rand(CAPACITY, 2, cache.shape[-1] // 2, device=timing.DEVICE), layout_of(kind)
    calls = [partial(BACKEND.rotate_and_store, q, k, v, None, 0.0, table, layer, layout) for layer in cache]
    assert measure(f"rotary and cache write, {kind}", calls).isfinite().all()


def test_keep_path(measure, cache):
    path = torch.arange(0, 110, 11, device=timing.DEVICE)[None]
    prefix_len, length = torch.tensor([[PREFIX], [10]], device=timing.DEVICE)
    measure("keeping a scattered path of 10", [partial(BACKEND.keep_path, cache, prefix_len, path, length)])
    assert torch.equal(cache[:, :, 0, PREFIX + 9], cache[:, :, 0, PREFIX + 99])
