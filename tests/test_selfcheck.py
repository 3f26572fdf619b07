"""The checks behind `poebridge doctor` pass on sound backends, and catch planted faults."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from poebridge_fast import backends
from poebridge_fast.backends import pytorch
from poebridge_fast.engine import graphs
from poebridge_fast.engine.constraints import Masks
from poebridge_fast.models.drafters.loading import SPECS
from poebridge_fast.models.weights import formats, ggml
from poebridge_fast.models.weights.formats import FP8, Quantized
from poebridge_fast.selfcheck import machine, rounds
from poebridge_fast.selfcheck.machine import ATTENTION, CASES
from poebridge_fast.selfcheck.tolerance import Disagreement
from poebridge_kernels.layout import Layout, WindowLayout

from . import engines

CPU = torch.device("cpu")
ALL_CASES = CASES | {"attention": ATTENTION}


def test_every_kind_of_drafter_and_every_format_has_a_check():
    assert {case.kind for case in CASES.values()} == {"lookup", *(spec.kind for spec in SPECS)}
    known = {each for each in vars(formats).values() if isinstance(each, Quantized)}
    assert {case.form for case in CASES.values()} == {None, *known, *ggml.FORMATS.values()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ALL_CASES)
def test_rounding_alone_stays_below_half_the_tolerance(monkeypatch, name, dtype):
    monkeypatch.setattr(rounds, "half_precision", lambda *_: dtype)
    monkeypatch.setattr(rounds, "TOLERANCE", rounds.TOLERANCE / 2)
    monkeypatch.setattr(rounds, "FP8_TOLERANCE", rounds.FP8_TOLERANCE / 2)
    rounds.check(replace(ALL_CASES[name], rounds=12), CPU, "torch")


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (machine.sampling, ("draft", lambda d, *rest, sound=pytorch.draft: sound(d * 1.1, *rest))),
        (machine.trees, ("walk", lambda d, a, *rest, sound=pytorch.walk: sound(d, a * 1.1, *rest))),
        (machine.greedy, ("swiglu", lambda gate, up, gelu: gate * up)),
    ],
    ids=["sampling", "trees", "greedy"],
)
def test_a_fault_in_the_pytorch_path_is_caught(monkeypatch, check, fault):
    monkeypatch.setattr(pytorch, *fault)
    with pytest.raises(Disagreement):
        check(CPU, "torch")


def ignoring_the_tree(true, q, cache, layout, *rest):
    if hasattr(layout, "tree"):
        ends = layout.tree.ends.clamp(max=1) * layout.tree.sizes[:, None]
        layout = replace(layout, tree=layout.tree._replace(ends=ends))
    return true(q, cache, layout, *rest)


def as_one_path(true, x, b, a, weights, recurrence, layout, settles):
    extent = layout.rows, layout.kv_start, layout.prefix_len, layout.query_len, layout.max_kv_len
    return true(x, b, a, weights, recurrence, WindowLayout(*extent, layout.rows), settles)


def mixing_up_shares(true, x, routing, *rest):
    return true(x, routing._replace(shares=routing.shares.flip(-1)), *rest)


def losing_early_keys(true, q, cache, layout, *rest):
    return true(q, cache, replace(layout, kv_start=(layout.prefix_len > 256) * 256), *rest)


def losing_late_keys(true, q, cache, layout, *rest):
    if type(layout) is Layout:  # a bidirectional pass
        layout = replace(layout, query_len=(layout.query_len + 1) // 2)
    return true(q, cache, layout, *rest)


def always_causal(true, q, cache, layout, *rest):
    return true(q, cache, getattr(layout, "causal", layout), *rest)


def swapping_nibbles(true, x, weight, form, *rest):
    weight = weight.clone()
    weight[:, :64] = weight[:, :64] << 4 | weight[:, :64] >> 4
    return true(x, weight, form, *rest)


SKIPPED_MOVE = {"keep_path": lambda *_: None}
FAULTS = [
    ("attention", {"attend": losing_early_keys}, "target's logits are"),
    ("lookup", {"attend": ignoring_the_tree}, "target's logits are"),
    ("lookup", {"recycle": lambda *_: None}, "lookup_tree makes other choices"),
    ("masked drafter, on a tree", {"attend": losing_late_keys}, "drafter's logits are"),
    ("block drafter (DFlash)", {"attend": always_causal}, "drafter's logits are"),
    ("causal drafter", {"attend": ignoring_the_tree}, "drafter's logits are"),
    ("EAGLE-3 drafter", {"attend": ignoring_the_tree}, "drafter's logits are"),
    ("DSpark drafter", {"build_tree": lambda true, d, *rest: true(-d, *rest)}, "build_tree makes other"),
    ("DFlash 2 drafter", {"walk": lambda true, d, a, *rest: true(d, -a, *rest)}, "walk makes other"),
    ("recurrent layers and experts", {"delta_rule": as_one_path}, "target's logits are"),
    ("recurrent layers and experts", {"experts": mixing_up_shares}, "logits are"),
    ("Gemma 4's layers", {"attend": ignoring_the_tree}, "target's logits are"),
    ("fp8 weights", {"matmul_fp8": lambda true, x, w, s, *rest: true(x, w, s * 2, *rest)}, "logits are"),
    *(
        (name, {"matmul_packed": swapping_nibbles}, "logits")
        for name, case in CASES.items()
        if case.form not in (None, FP8)
    ),
    # These show that each case with drafts keeps some that lie off the tree's first path.
    *((name, SKIPPED_MOVE, "logits are") for name, case in CASES.items() if case.tree_size != 1),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fault", "finding"), FAULTS, ids=[f"{n}, {min(f)}" for n, f, _ in FAULTS])
def test_a_fault_in_a_round_is_caught(monkeypatch, name, fault, finding):
    faulty = engines.backend_with("torch", "cpu", **fault)
    monkeypatch.setattr(backends, "choose", lambda *_: faulty)
    with pytest.raises(Disagreement, match=finding):
        rounds.check(ALL_CASES[name], CPU, "torch")


@pytest.mark.parametrize(("capability", "dtype"), [(7, "float16"), (8, "bfloat16")])
def test_a_gpu_without_bfloat16_is_checked_in_float16(monkeypatch, capability, dtype):
    monkeypatch.setattr(backends, "on", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=capability))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert f"{dtype} attention" in dict(machine.checks(torch.device("cuda:0"), "triton"))


def test_a_constraint_that_both_paths_ignore_is_caught(monkeypatch):
    monkeypatch.setattr(Masks, "apply", lambda *_: None)
    with pytest.raises(Disagreement, match="constraint bans"):
        rounds.check(CASES["constrained round"], CPU, "torch")


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize(
    "name", ["lookup", "masked drafter, on windows", "EAGLE-3 drafter", "recurrent layers and experts"]
)
def test_the_triton_kernels_pass(device, name):
    case = CASES[name]
    rounds.check(replace(case, tree_size=min(case.tree_size, 6), prompts=(9,), rounds=2), device, "triton")


def with_graphs(monkeypatch, replay):
    """PyTorch's steps stand in for Triton's. `replay` gets the first run's step and key, and its result."""

    class Graphs(dict):
        def __init__(self, *_):
            pass

        def run(self, step, key, capturable):
            if key in self:
                return replay(*self[key])
            result = step(key)
            if capturable:
                self[key] = step, key, result
            return result

    backend = engines.backend_with("torch", "cpu")
    backend.capturable = True
    monkeypatch.setattr(backends, "choose", lambda *_: backend)
    monkeypatch.setattr(rounds, "_captures", lambda *_: True)
    monkeypatch.setattr(graphs, "Graphs", Graphs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_CASES)
def test_each_case_replays_its_graphs(monkeypatch, name):
    with_graphs(monkeypatch, lambda step, key, _: step(key))
    found = rounds.check(ALL_CASES[name], CPU, "torch")
    assert int(found.split("; ")[1].split()[0]) >= (15 if name == "constrained round" else 5)


def test_a_replay_that_does_nothing_is_caught(monkeypatch):
    with_graphs(monkeypatch, lambda step, key, result: result)
    with pytest.raises(Disagreement, match="its graphs give other tokens"):
        rounds.check(CASES["block drafter (DFlash)"], CPU, "torch")


def test_rounds_that_are_never_captured_are_caught(monkeypatch):
    monkeypatch.setattr(rounds, "_captures", lambda *_: True)
    with pytest.raises(Disagreement, match="0 of a round's 3 graphs were replayed"):
        rounds.check(CASES["constrained round"], CPU, "torch")
