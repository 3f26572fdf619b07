"""The native backend's draws and commit, against the float64 reference and the PyTorch versions."""

import math

import pytest
import torch

from poebridge_fast import ops
from poebridge_fast.backends import native, pytorch
from poebridge_fast.backends.params import Sampling, sampling_params
from poebridge_fast.reference import Truncation
from poebridge_fast.selfcheck.tree import check_tree, check_walk
from poebridge_fast.selfcheck.windows import check_round
from poebridge_kernels.layout import Field
from poebridge_kernels.outputs import Chunks

TRUNCATIONS = [
    Truncation(),
    Truncation(top_p=0.9),
    Truncation(top_p=0.0),
    Truncation(top_k=5),
    Truncation(min_p=0.1),
    Truncation(20, 0.7, 0.05),
    Truncation(min_p=1),
]


def logits(*shape, ties=False):
    x = torch.randn(*shape, 300) * torch.rand(*shape, 1) * 4
    x[..., ::7] = -math.inf
    return x.round() if ties else x


@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
@pytest.mark.parametrize("t", [0, 0.05, 0.7, 3])
@pytest.mark.parametrize("ties", [False, True])
def test_they_equal_the_reference(monkeypatch, truncation, t, ties):
    for name in ("walk", "draft"):
        monkeypatch.delattr(pytorch, name)
    d = logits(16, 3, ties=ties)
    tree = check_tree(d, 8, limits=[4] * 15 + [0], backend="native")
    a = d[torch.arange(16)[:, None], tree.depths.clamp(max=2)] + torch.randn(16, 8, 300).mul(0.4).round()
    check_walk(d, a, tree, [t], w=0, truncation=truncation, stop_ids=[1, 2, 3], backend="native")
    check_round(d[:, :1], a[:, None, :1], [t], w=0, truncation=truncation, backend="native")


@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("t", [0, 1e-30, 1])
def test_broken_rows_and_extreme_uniforms_give_what_pytorch_gives(fault, t):
    d, a = logits(4, 2), logits(4, 3)
    a[1, 0, : 300 if fault < 0 else 1] = d[2, 0, : 300 if fault < 0 else 1] = fault
    u = torch.tensor([2.0**-53, 0.5, 0.5, 1 - 2.0**-53], dtype=torch.float64)[:, None, None].expand(-1, 1, 3)
    params, stops = (
        sampling_params([Sampling([t], 0, t, 0, 0.99, 0)] * 4, "cpu"),
        torch.zeros(4, 300, dtype=torch.bool),
    )
    tree = ops.build_tree(d, 3)
    found, wanted = (each.walk(d, a, tree, u, stops, params) for each in (native, pytorch))
    torch.testing.assert_close(found, wanted, equal_nan=True)
    assert found.broken[:, 0].tolist() == [0, 2, 1, 0]
    assert torch.equal(*(each.draft(a[:, :1], u[..., :1], params).tokens for each in (native, pytorch)))


@pytest.mark.parametrize("passes", [torch.tensor([-1, 2]), torch.tensor([3, 0])])
def test_uniforms_are_pytorchs_bit_for_bit(passes):
    arguments = (torch.tensor([-(2**63) + 5, 7]), passes, torch.tensor([0, 900]), 3, 5)
    assert all(map(torch.equal, native.uniforms(*arguments), pytorch.uniforms(*arguments)))


def test_commit_is_pytorchs():
    slots, candidates, window = 400, 2, 3
    table = torch.randint(1, 9, (Field.CHUNK + window, slots))
    table[Field.DRAFT_LEFT] = torch.randint(5, (slots,))
    table[Field.MAX_LENGTH] = table[Field.LENGTH] + torch.randint(window, window + 3, (slots,))
    each = (slots, candidates)
    chunks = Chunks(
        torch.randint(10, (*each, window)),
        torch.randint(window + 1, each),
        torch.rand(each) < 0.5,
        torch.rand(each).round().log(),
        torch.randint(1, 3, each) * (torch.rand(each) < 0.1),
    )
    arguments = (torch.randint(candidates, (slots,)), chunks, torch.rand(slots, 10) < 0.1, 4)
    found, wanted = ((torch.zeros(slots, 12, dtype=torch.int64), table.clone()) for _ in range(2))
    native.commit(*found, *arguments)
    pytorch.commit(*wanted, *arguments)
    assert all(map(torch.equal, found, wanted))


def test_keep_path_is_pytorchs_in_a_cache_of_padded_heads():
    cache = torch.randn(2, 2, 3, 4, 20, 32).bfloat16()[..., :24].transpose(-2, -3)
    paths = torch.tensor([[0, 2, 3, 4, 9], [0, 1, 5, 6, -1], [-1] * 5])
    arguments, wanted = (torch.tensor([3, 0, 5]), paths, torch.tensor([5, 3, 0])), cache.clone()
    native.keep_path(cache, *arguments)
    pytorch.keep_path(wanted, *arguments)
    assert torch.equal(cache, wanted)
