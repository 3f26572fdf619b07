"""The AVX2 product against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from poebridge_kernels.cpu import linear as cpu

from .. import factory

pytestmark = pytest.mark.skipif(not cpu.IS_LOADED, reason="needs the extension, on an AVX2 CPU")
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@pytest.fixture
def kernel_only(monkeypatch):
    monkeypatch.setattr(cpu, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(cpu, "F", None)


@DTYPES
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("rows", "width"), [(1, 16), (2, 48), (291, 80), (202, 1024)])
def test_every_size_of_tile_is_exact_on_integers(kernel_only, monkeypatch, dtype, threads, rows, width):
    """Their sums have no rounding in float32, so this also checks the rounding to bfloat16."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight, bias, x = (
        torch.randint(-20, 21, shape).to(dtype) for shape in ((rows, width), (rows,), (39, width))
    )
    for tokens in (*range(1, 10), 16, 17, 39):
        for b in (None, bias):
            expected = F.linear(x[:tokens].double(), weight.double(), None if b is None else b.double())
            assert torch.equal(cpu.linear(x[:tokens], weight, b), expected.to(dtype))


@DTYPES
def test_a_token_is_unmoved_by_its_neighbours_even_broken_ones(kernel_only, dtype):
    weight, x = torch.randn(50, 64).to(dtype), torch.randn(2, 5, 128).to(dtype)[..., ::2]
    x[0, 1, 3], x[1, 2, 7] = math.nan, math.inf
    out = cpu.linear(x, weight)
    assert out[0, 1].isnan().all() and out[1, 2].isinf().all()
    assert torch.equal(out[1, 3], cpu.linear(x[1, 3], weight))
    torch.testing.assert_close(out[1, 3], F.linear(x[1, 3].double(), weight.double()).to(dtype))


def test_what_the_kernel_does_not_cover_goes_to_pytorch():
    weight, x = torch.randn(512, 256), torch.randn(65, 256)
    for arguments in (
        (x, weight),
        (x[:0], weight),
        (x[:2, :250], weight[:, :250].contiguous()),
        (x[:2], weight.T.contiguous().T),
        (x[:2].half(), weight.half()),
        (x[:2], weight, torch.randn(1024)[::2]),
    ):
        assert torch.equal(cpu.linear(*arguments), F.linear(*arguments))
    for wrong in (x[:2, :128], x[:2].bfloat16()):
        with pytest.raises(RuntimeError):
            cpu.linear(wrong, weight)


@pytest.mark.parametrize("family", factory.FAMILIES)
def test_the_decoder_on_it_equals_generate(kernel_only, family):
    inputs = factory.random_prompts(9, 2) | {"max_new_tokens": 8}
    with factory.warns_once(None):
        factory.assert_same_as_generate(factory.full_target(family), factory.full_drafter(), **inputs)
