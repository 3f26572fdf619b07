"""The routing and the matmuls of a mixture of experts, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from poebridge_fast import backends
from poebridge_fast.backends import pytorch
from poebridge_fast.models.weights.formats import FP8
from poebridge_kernels import packed
from poebridge_kernels.experts import Routing, Stack
from poebridge_kernels.layout import Activation

from ..engine.test_graphs import require
from .test_packed_kernels import random_weight

FORMS = {"plain": None, "fp8": FP8} | {form.name: form for form in packed.PACKINGS}
# Of a row's length. Either matmul's result, the activation and the weights are each rounded once.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 2**-9, torch.bfloat16: 2**-6}
FP8_TOLERANCE = 2**-3.5  # its inputs keep 3 bits
slow = pytest.mark.slow


@pytest.fixture
def run(backend, device, bfloat16):
    return backends.choose(backend, device)


@pytest.mark.parametrize(("experts", "choices", "renormalises"), [(7, 3, False), (256, 8, True)])
def test_the_likeliest_experts_are_chosen(run, device, experts, choices, renormalises):
    logits = (torch.randn(2, 3, experts + 1, device=device) * 2).round().bfloat16()[..., :-1]  # with ties
    scales = torch.rand(experts, device=device) if renormalises else None
    query_len = torch.tensor([3, 1], device=device)
    found = run.choose_experts(logits, choices, renormalises, scales, query_len)
    chosen = logits.double().sort(descending=True, stable=True).indices[..., :choices]
    shares = logits.double().softmax(-1).gather(-1, chosen)
    if renormalises:
        shares = shares / shares.sum(-1, keepdim=True) * scales[chosen]
    chosen[1, 1:] = -1
    assert torch.equal(found.experts, chosen)
    torch.testing.assert_close(found.shares, shares.float())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_row_gets_real_experts_and_nan_shares(run, device, value):
    logits = torch.randn(1, 2, 5, device=device)
    logits[0, 0, 3] = value
    chosen, shares = run.choose_experts(logits, 3, True)
    assert len(set(chosen[0, 0].tolist()) & set(range(5))) == 3
    assert shares[0, 0].isnan().all() and shares[0, 1].isfinite().all()


@pytest.mark.kernels
@pytest.mark.parametrize(("pairs", "experts"), [(5, 9), (70, 4), pytest.param(2500, 6, marks=slow)])
def test_every_pair_is_in_one_tile_of_its_expert(device, pairs, experts):
    from poebridge_kernels.layers.routing import group

    for chosen in (torch.randint(-1, experts, (pairs,)), torch.zeros(pairs).long(), torch.full((pairs,), -1)):
        owners, members = (x.cpu() for x in group(chosen.to(device), experts, 16))
        assert ((owners >= -1) & (owners < experts)).all()
        for expert in range(experts):
            wanted = (chosen == expert).nonzero()[:, 0].tolist()
            assert members[owners == expert].flatten().tolist() == wanted + [-1] * (-len(wanted) % 16)


def random_stack(form, experts, outputs, inputs, device, dtype):
    """It comes with its weights [experts, outputs, inputs] in float64."""
    weight = torch.randn(experts * outputs, inputs).to(device) / inputs**0.5
    if form is None:
        stack, exact = Stack(weight.to(dtype), experts, outputs), weight.to(dtype).double()
    elif form is FP8:
        require(FP8, device)
        values, scales = pytorch.quantize(weight)
        stack, exact = Stack(values, experts, outputs, None, scales[:, 0]), values.double() * scales
    else:
        weight, exact = random_weight(form, experts * outputs, inputs, device)
        stack = Stack(weight, experts, outputs, form)
    return stack, exact.view(experts, outputs, inputs)


def check_experts(run, device, form, dtype, rows, sizes=(4, 2, 48, 24), activation=Activation.SILU):
    experts, choices, width, inner = sizes
    inner += -inner % 16 * (form is FP8)
    gate_up, first = random_stack(form, experts, 2 * inner, width, device, dtype)
    down, second = random_stack(form, experts, width, inner, device, dtype)
    x = torch.randn(rows, width).to(device, dtype) / first[0, 0].norm().item()
    chosen = torch.rand(rows, experts - 1).argsort()[:, :choices].contiguous().to(device)
    shares = torch.rand(rows, choices).to(device)
    chosen[1:2], shares[1:2], x[1:2] = -1, math.nan, math.nan  # a padding row
    for stack in (gate_up, down):  # no row chose the last expert, and these bytes are NaN in every format
        stack.expert(experts - 1).weight.view(torch.uint8).fill_(255)

    wanted = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(experts):
        own, ranks = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[own].double() @ first[expert].T).chunk(2, -1)
        gate = F.silu(gate) if activation == Activation.SILU else F.gelu(gate, approximate="tanh")
        wanted[own] += shares[own, ranks, None] * (gate * up @ second[expert].T)
    found = run.experts(x, Routing(chosen, shares), gate_up, down, activation)
    tolerance = FP8_TOLERANCE if form is FP8 else TOLERANCE[dtype]
    assert found.dtype == dtype and ((found - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("form", FORMS)
def test_every_format(run, device, form):
    check_experts(run, device, FORMS[form], torch.float16, 3)


def test_one_row(run, device):
    check_experts(run, device, None, torch.float32, 1, activation=Activation.GELU)


@slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "rows"), [(torch.bfloat16, 1), (torch.bfloat16, 110), (torch.float32, 9)], ids=str
)
def test_several_tiles_of_rows_outputs_and_inputs(run, device, form, dtype, rows):
    check_experts(run, device, FORMS[form], dtype, rows, (4, 2, 144, 40))


@pytest.mark.kernels
def test_a_rows_bits_do_not_depend_on_the_others_in_its_tiles(device):
    run = backends.choose("triton", device)
    stacks = [random_stack(None, 4, *shape, device, torch.float32)[0] for shape in ((32, 16), (16, 16))]
    x, logits = torch.randn(2, 1, 5, 16, device=device)

    def third_row():
        return run.experts(x, run.choose_experts(logits[..., :4], 3, True), *stacks, Activation.SILU)[0, 2]

    wanted = third_row()
    x[0, :2], logits[0, :2] = math.nan, -logits[0, :2]
    assert torch.equal(third_row(), wanted)


@pytest.mark.kernels
def test_a_models_own_forward_takes_the_kernels_on_a_gpu(device):
    from poebridge_fast.backends import pytorch_gpu

    assert pytorch_gpu.experts is not pytorch.experts
    check_experts(pytorch_gpu, device, packed.Format.INT4, torch.float16, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 64, 2048])
def test_at_full_size(device, form, rows):
    run = backends.choose("triton", device)
    check_experts(run, device, FORMS[form], torch.bfloat16, rows, (32, 8, 2816, 704))
