"""Triton's matmul and embedding for packed weights, against `packed.unpack` in float64."""

import re

import numpy as np
import pytest
import torch

from poebridge_fast import backends
from poebridge_fast.models.weights import formats
from poebridge_fast.models.weights.formats import Linear
from poebridge_fast.selfcheck.tiny import random_packed
from poebridge_kernels import packed
from poebridge_kernels.packed import Format, Scales

pytestmark = pytest.mark.kernels
FORMS = pytest.mark.parametrize("form", packed.PACKINGS, ids=lambda form: form.name)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def run(device, bfloat16):
    return backends.choose("triton", device)


def random_weight(form, outputs, inputs, device):
    """Random levels with a scale of its own for each group, packed and as float64."""
    bits, group, kind = packed.PACKINGS[form]
    levels = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    peak = 448 if form == Format.E4M3_128 else 2**bits
    scales = ((0.5 + torch.rand(outputs, -(-inputs // group))) / peak).bfloat16()
    if kind not in (Scales.AFFINE, Scales.E4M3):
        weight = random_packed(outputs, inputs, form, 0.3)
    elif bits == 4:
        weight = packed.from_levels(levels, scales, torch.randint(16, scales.shape), form)
    else:  # with no NaN
        weight = packed.from_levels(levels.where(levels & 127 != 127, 0), scales, None, form)
    return weight.to(device), packed.unpack(weight, torch.arange(outputs), inputs, form).to(device).double()


def assert_product(found, x, weight, bias=None):
    """Each weight and each result is rounded once to x's dtype, and the sums are in float32."""
    x, rounded = x.double(), weight.to(x.dtype).double()
    wanted = x @ rounded.T + (0 if bias is None else bias.double())
    bound = torch.finfo(found.dtype).eps / 2 * wanted.abs() + 2**-20 * (x.abs() @ rounded.abs().T + 1)
    assert found.shape == wanted.shape and ((found.double() - wanted).abs() <= bound).all()


@FORMS
@DTYPES
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (17, 20, 530),
        *(
            pytest.param(*sizes, marks=pytest.mark.slow)
            for sizes in [(1, 7, 33), (16, 70, 512), (64, 130, 1100), (130, 40, 200)]
        ),
    ],
)
def test_matmul(run, device, form, dtype, rows, outputs, inputs):
    weight, exact = random_weight(form, outputs, inputs, device)
    x, bias = torch.randn(1, rows, inputs).to(device, dtype), torch.randn(outputs).to(device, dtype)
    bias = bias if rows % 2 else None
    found = run.matmul_packed(x, weight, form, outputs, bias)
    assert found.dtype == dtype
    assert_product(found, x, exact, bias)


@pytest.mark.gpu
@FORMS
@pytest.mark.parametrize("rows", [1, 16, 32, 64, 128, 1000])
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 4096), (4096, 12288), (24576, 4096)])
def test_matmul_at_true_sizes_is_right_and_repeats_itself(run, device, form, rows, outputs, inputs):
    weight, exact = random_weight(form, 1024, inputs, device)
    weight, exact = (each.repeat(outputs // 1024, 1) for each in (weight, exact))
    x = torch.randn(rows, inputs).to(device, torch.bfloat16)
    found = run.matmul_packed(x, weight, form, outputs, None)
    assert_product(found, x, exact)
    assert all(torch.equal(run.matmul_packed(x, weight, form, outputs, None), found) for _ in range(5))


def test_joined_maps_and_their_later_outputs_take_strided_rows(run, device):
    weight, exact = random_weight(Format.INT4, 96, 40, device)
    bias, x = torch.randn(96, device=device), torch.randn(2, 40, 3, device=device).mT
    parts = zip((64, 32), weight.split([4, 2]), bias.split([64, 32]), strict=True)
    whole = formats.INT4.join([Linear(formats.INT4, n, 40, x.dtype, w, b) for n, w, b in parts])
    assert_product(whole(x, run), x, exact, bias)
    assert_product(whole.from_output(64)(x, run), x, exact[64:], bias[64:])
    assert whole(x[:, :0], run).shape == (2, 0, 96)
    with pytest.raises(ValueError, match="does not take 20 inputs"):
        whole(x[..., :20], run)


def test_a_broken_row_spoils_no_other(run, device):
    weight, _ = random_weight(Format.INT8, 20, 40, device)
    x = torch.randn(3, 40, device=device)
    x[1, 0] = torch.nan
    assert run.matmul_packed(x, weight, Format.INT8, 20, None).isfinite().sum(1).tolist() == [20, 0, 20]


@pytest.mark.parametrize("outputs", [1024, 2048, 4096])
@pytest.mark.parametrize("rows", [1, 16, 32])
def test_few_outputs_still_fill_a_gpu(outputs, rows):
    from poebridge_kernels.layers.matmul_packed import splits_for, tile_for

    tile = tile_for(rows, torch.bfloat16, torch.device("cpu"))
    tiles = outputs // tile.outputs
    assert tiles * splits_for(tile, tiles, 4096) >= 256


@FORMS
def test_embedding(run, device, form):
    weight, exact = random_weight(form, 40, 600, device)
    ids = torch.tensor([[0, 39], [17, 17]], device=device).T
    assert torch.equal(run.embed_packed(ids, weight, form, 600).double(), exact[ids])
    assert run.embed_packed(ids.new_tensor([-1, 48]), weight, form, 600).isnan().all()


def test_a_models_own_forward_has_the_kernels(device):
    from poebridge_fast.backends import pytorch_gpu

    weight, exact = random_weight(Format.INT4, 20, 40, device)
    linear, x = Linear(formats.INT4, 20, 40, torch.float32, weight), torch.randn(2, 40, device=device)
    assert_product(linear(formats.INT4.inputs(pytorch_gpu).cast(x), pytorch_gpu), x, exact)
    assert torch.equal(linear.embed(torch.tensor([3], device=device), pytorch_gpu).double(), exact[3:4])


def run_ptx(code, registers):
    """The interpreter runs no PTX, so this follows NVIDIA's definitions. A register is its four bytes."""

    def prmt(a, b, choice):
        return sum(((a | b << 32) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i for i in range(4))

    steps = {"shr": np.right_shift, "and": np.bitwise_and, "or": np.bitwise_or, "prmt": prmt}
    steps["mul.lo"] = lambda a, b: a * b % 2**32
    registers = {name: sum(each[i] << 8 * i for i in range(4)) for name, each in registers.items()}
    for name, target, sources in re.findall(r"(\w[\w.]*)\.[bu]32 (\S+), ([^;]+);", code):
        values = [registers[each] if each in registers else int(each, 0) for each in sources.split(", ")]
        registers[target] = steps[name](*values)
    return registers


@pytest.mark.parametrize(("shift", "bits"), [(0, 8), (0, 6), (0, 5), (0, 4), (4, 4)])
def test_the_ptx_puts_each_level_under_the_top_byte(shift, bits):
    from poebridge_kernels.layers.unpack import _widening_ptx

    levels = np.random.default_rng(0).integers(256, size=(4, 1000))
    registers = run_ptx(_widening_ptx(shift, bits, 0x43), {"$2": levels})
    found = [registers[name] >> place & 0xFFFF for name in ("$0", "$1") for place in (0, 16)]
    assert np.array_equal(found, 0x4300 | levels >> shift & 2**bits - 1)


@pytest.mark.parametrize("shift", [0, 4])
@pytest.mark.parametrize("high", [1, 2])
def test_the_ptx_joins_each_nibble_to_its_high_bits(shift, high):
    from poebridge_kernels.layers.unpack import _joining_ptx

    nibbles, highs, lines = np.random.default_rng(0).integers(256, size=(3, 4, 1000))
    bit = lines % 4 // high * high
    registers = {"$1": nibbles, "$2": highs, "$3": 2**high - 1 << bit}
    joined = run_ptx(_joining_ptx(shift, 4 + high), registers)["$0"]
    wanted = nibbles >> shift & 15 | (highs >> shift + bit & 2**high - 1) << 4
    assert np.array_equal([joined >> 8 * i & 255 for i in range(4)], wanted)
