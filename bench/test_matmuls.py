"""The packed matmul beside cuBLAS on float weights. The target is 80% of the copy bandwidth at 16 rows.

BENCH_TOY=1 shrinks it to a smoke test.
"""

import os

import pytest
import torch

from poebridge_fast import backends
from poebridge_kernels import packed
from poebridge_kernels.packed import Format

from . import matmuls, timing
from .records import Records

TOY = bool(os.environ.get("BENCH_TOY")) or not timing.ON_GPU
SIZES = matmuls.TOY_SIZES if TOY else matmuls.SIZES
BACKEND = backends.choose("auto", timing.DEVICE) if timing.ON_GPU else backends.pytorch
CASES = [(form, 16) for form in packed.PACKINGS]
CASES += [(form, rows) for form in (Format.INT8, Format.INT4) for rows in (1, 64, 2048)]


@pytest.fixture(scope="module")
def records():
    return Records("matmuls", TOY)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(("form", "rows"), CASES, ids=[f"{form.name}-{rows}" for form, rows in CASES])
def test_matmul(benchmark, request, form, rows, name):
    torch.manual_seed(0)
    outputs, inputs = SIZES[name]
    x = torch.randn(rows, inputs, dtype=matmuls.DTYPE, device=timing.DEVICE)
    weight = matmuls.random_packed(form, outputs, inputs)
    calls, wanted = (
        matmuls.packed_calls(BACKEND, x, weight, form),
        backends.pytorch.matmul_packed(x, weight, form, outputs, None).float(),
    )
    assert (calls[0]() - wanted).norm() < 0.01 * wanted.norm()
    if benchmark.disabled:  # only compile
        benchmark(calls[0])
        return
    benchmark.pedantic(timing.replayer(calls), rounds=9 if timing.ON_GPU else 3, warmup_rounds=1)
    records, seconds = request.getfixturevalue("records"), benchmark.stats["median"] / len(calls)
    records.add(
        weight=name,
        format=form.name.lower(),
        rows=rows,
        microseconds=1e6 * seconds,
        cublas_microseconds=1e6 * timing.seconds_per_call(matmuls.cublas_calls(x, outputs)),
        share_of_copy_bandwidth=weight.nbytes / seconds / records.ceilings["copy_bytes_per_second"],
    )
