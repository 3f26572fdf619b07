"""Microbenchmarks of a round's sampling: `pytest bench`. BENCH_TOY=1 shrinks them to a smoke test.

On a GPU each is timed as graph replays over rotated inputs, which together are several times the L2 cache.

A figure is the median of nine replays over 400 MB of inputs. Logits follow Zipf's law over shuffled tokens,
with exponents from 1.2 to 3. "Flat" logits are standard normal, where top-p keeps much of the vocabulary.
On an H100, the aims for windows are 60 us with no truncation, 150 us with top-p or top-k, and 300 us with
top-p on flat rows. `build_tree` and `walk` aim for 200 us at 128 rows, K=4 and top-p. All aim to beat
torch.compile and the samplers of vLLM and SGLang; the last two are not measured.
"""

import os
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from . import timing
from .records import Records
from .sampling_cases import Case, make_inputs, our_round, plain_round

CASES = {
    "no truncation": Case(),
    "top_p 0.95": Case(top_p=0.95),
    "top_k 50": Case(top_k=50),
    "top_p 0.95, flat logits": Case(top_p=0.95, flat=True),
    "tree of 128": Case(tree_size=128),
    "tree of 128, top_p 0.95": Case(tree_size=128, top_p=0.95),
    "tree of 128, top_p 0.95, flat logits": Case(tree_size=128, top_p=0.95, flat=True),
    "tree of 64, K 1": Case(tree_size=64, candidates=1),
    "tree of 1,024": Case(tree_size=1024),
    "K 1": Case(candidates=1),
    "K 16": Case(candidates=16),
    "W 8": Case(window=8),
    "W 128": Case(window=128),
    "batch 8": Case(batch=8),
    "vocabulary 32,000": Case(vocab=32_000),
    "float32": Case(dtype="float32"),
    "float16": Case(dtype="float16"),
}
SMOKE_TEST = ("no truncation", "top_p 0.95", "tree of 128, top_p 0.95")
if os.environ.get("BENCH_TOY"):
    CASES = {name: replace(case, vocab=700, window=4) for name, case in CASES.items() if name in SMOKE_TEST}
elif not timing.ON_GPU:
    CASES = dict(list(CASES.items())[:7])
WINDOWS = [name for name in CASES if not CASES[name].tree_size]


@pytest.fixture(scope="session")
def records():
    return Records("sampling", bool(os.environ.get("BENCH_TOY")))


@pytest.fixture
def measure(benchmark, request):
    def run(name, implementation, call, repeats):
        torch.manual_seed(0)
        case = CASES[name]
        inputs = [make_inputs(case)]
        size = inputs[0].a.nbytes + inputs[0].d.nbytes
        if benchmark.disabled:  # only compile, which several processes can do side by side
            return benchmark(call, inputs[0])
        inputs += [make_inputs(case) for _ in range(min(4 * 10**8 // size, 40) if timing.ON_GPU else 1)]
        calls = [partial(call, x) for x in inputs] * (repeats if timing.ON_GPU else 1)
        benchmark.group = name
        benchmark.pedantic(timing.replayer(calls), rounds=9 if timing.ON_GPU else 3, warmup_rounds=1)
        seconds, records = benchmark.stats["median"] / len(calls), request.getfixturevalue("records")
        share = size / seconds / records.ceilings["copy_bytes_per_second"]
        records.add(
            case=name,
            implementation=implementation,
            microseconds=seconds * 1e6,
            share_of_copy_bandwidth=share,
            **asdict(case),
        )
        return call(inputs[0])

    return run


@pytest.mark.parametrize("name", CASES)
def test_ours(measure, name):
    _, lengths, _ = measure(name, "poebridge_fast", partial(our_round, sampling=CASES[name].sampling()), 8)
    assert lengths.min() >= 1


@pytest.mark.parametrize("implementation", ["eager PyTorch", "torch.compile"])
@pytest.mark.parametrize("name", WINDOWS[:4])
def test_pytorch(measure, name, implementation):
    case, function = CASES[name], plain_round
    if implementation == "torch.compile":
        if not timing.ON_GPU:
            pytest.skip("compared on a GPU only")
        torch.compiler.reset()
        function = torch.compile(plain_round, dynamic=False, fullgraph=True)
    temperatures = torch.tensor(case.temperatures, device=timing.DEVICE)
    _, lengths, _ = measure(
        name, implementation, lambda x: function(x, temperatures, case.top_k, case.top_p), 1
    )

    torch.manual_seed(0)  # it does the same work: chunks agree, but for the odd uniform on a boundary
    ours = our_round(make_inputs(case), case.sampling())[1]
    assert (ours == lengths).float().mean() >= 0.75


@pytest.mark.skipif(not timing.ON_GPU, reason="needs a CUDA device")
@pytest.mark.parametrize("name", [name for name in WINDOWS if not CASES[name].flat])
def test_verify_sweep(measure, name):
    from poebridge_kernels.sampling.bridge import sweep

    params = CASES[name].sampling()._params_for(CASES[name].batch, CASES[name].vocab)
    stats = measure(name, "verify's sweep alone", lambda x: sweep(x.d, x.a, params), 16)
    assert (stats[..., 1, 0] >= 1).all()  # a tile's sum holds its own peak
