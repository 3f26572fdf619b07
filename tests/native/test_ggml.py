"""GGUF's weight types, from random blocks to the native kernels, against the `gguf` package."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

from poebridge_fast.models.weights import ggml
from poebridge_fast.selfcheck import tiny
from poebridge_kernels import packed
from poebridge_kernels.cpu import ops
from poebridge_kernels.cpu.program import Op, Program

from .models import DOT_WHOLE_BYTES

gguf = pytest.importorskip("gguf")
KINDS = pytest.mark.parametrize("kind", ggml.FORMATS)
NATIVE_KINDS = pytest.mark.parametrize(
    "kind", [kind for kind in ggml.FORMATS if kind not in ("IQ4_NL", "Q3_K")]
)
FLOATS_AT = {"Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}  # the others begin with theirs
ODD_SCALES = [0.0, -0.0, 2**-24, -1023 * 2**-24, 2**-14, 65504, -65504]


def sizes(kind):
    """A block's weights and bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def set_floats(blocks, kind, values):
    """`values` broadcasts to [rows, blocks, a block's floats]."""
    places = FLOATS_AT.get(kind, [0])
    words = blocks.view(torch.float16).unflatten(1, (-1, sizes(kind)[1] // 2))
    words[..., [place // 2 for place in places]] = torch.as_tensor(values).half()
    return blocks


def random_blocks(kind, rows, inputs):
    """The first rows have nothing but odd scales."""
    count = inputs // sizes(kind)[0]
    blocks = torch.randint(256, (rows, count * sizes(kind)[1]), dtype=torch.uint8)
    values = torch.randn(rows, count, len(FLOATS_AT.get(kind, [0]))) * 0.01
    values[: len(ODD_SCALES)] = torch.tensor(ODD_SCALES)[:rows, None, None]
    return set_floats(blocks, kind, values)


def dequantized(blocks, kind):
    return torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))


def input_limit(kind, instruction_set):
    return 32767 if kind == "Q8_0" and instruction_set not in DOT_WHOLE_BYTES else 127


def assert_product(x, blocks, kind):
    """x must lose nothing by rounding. A minimum cancels with its levels, so errors go by a run's peak."""
    exact = dequantized(blocks, kind).double()
    found = ops.matmul_packed(x, ggml.repack(blocks, kind), ggml.FORMATS[kind].form, len(blocks), None)
    terms = exact.abs()
    if kind in ("Q4_K", "Q5_K"):
        terms = terms.unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)
    assert ((found - x.double() @ exact.T).abs() <= 1e-6 * (x.double().abs() @ terms.T)).all()


@KINDS
@pytest.mark.parametrize("rows", [1, 32, 37])
def test_every_weight_is_the_files_own(kind, rows):
    blocks, form = random_blocks(kind, 37, 768)[-rows:], ggml.FORMATS[kind].form
    before, weight = blocks.clone(), ggml.repack(blocks, kind)
    assert weight.shape == packed.shape(rows, 768, form) and weight.dtype == torch.uint8
    assert torch.equal(packed.unpack(weight, torch.arange(rows), 768, form), dequantized(before, kind))
    assert torch.equal(blocks, before)
    assert torch.equal(torch.cat([ggml.repack(piece, kind) for piece in blocks.split(16)]), weight)


@NATIVE_KINDS
def test_embedding_rows_are_the_files_own(instruction_set, kind):
    blocks, ids = random_blocks(kind, 37, 512), torch.randperm(37)[None]
    found = ops.embed_packed(ids, ggml.repack(blocks, kind), ggml.FORMATS[kind].form, 512)
    assert torch.equal(found, dequantized(blocks, kind)[ids])


@NATIVE_KINDS
def test_a_matmul_is_that_of_the_rounded_input_and_the_files_weights(instruction_set, kind):
    inputs, limit = 3 * sizes(kind)[0], input_limit(kind, instruction_set)
    blocks = random_blocks(kind, 70, inputs)
    for tokens in (*range(1, 14), 37):
        levels = torch.randint(-limit, limit + 1, (tokens, inputs // 32, 32))
        levels[..., 0] = limit
        assert_product(
            (levels * 2.0 ** torch.randint(-12, 0, (tokens, inputs // 32, 1))).flatten(1), blocks, kind
        )


@NATIVE_KINDS
def test_the_greatest_sums_do_not_overflow(instruction_set, kind):
    """Each row is one byte over and over, so the lowest and the highest level each fill some row."""
    blocks = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, sizes(kind)[1])
    if kind in ("Q4_K", "Q5_K", "Q6_K"):  # no run's scale is 0
        blocks[:, slice(192, 208) if kind == "Q6_K" else slice(4, 16)] = 0x7F
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    x = signs.repeat(2, sizes(kind)[0] // 4) * float(input_limit(kind, instruction_set))
    for rows in (x[:4], x):  # vectors take the few, and AMX the many
        assert_product(rows, set_floats(blocks, kind, 0.5), kind)


@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), ("Q5_K", "Q5_0"), ("Q4_0", "Q8_0")], ids="-".join)
@pytest.mark.parametrize("rows", [1, 20])
def test_the_two_matrices_of_experts_may_differ_in_format(instruction_set, kinds, rows):
    """Against single matmuls, which round their inputs in the same way."""
    x, logits, choices, out = (
        torch.randn(rows, 256),
        torch.randn(rows, 3),
        torch.empty(rows, 2),
        torch.empty(rows, 256),
    )
    forms, heights = [ggml.FORMATS[kind].form for kind in kinds], (512, 256)
    weights = [tiny.random_packed(3 * n, 256, form, 1 / 16) for form, n in zip(forms, heights, strict=True)]
    steps = Program()
    traits = {"y": steps.operand(choices), "experts": 3, "choices": 1}
    steps.add(Op.TOP, 3, 1, x=steps.operand(logits), out=traits["y"])
    for op, weight, form, n in zip((Op.EXPERTS_IN, Op.EXPERTS_OUT), weights, forms, heights, strict=True):
        steps.add(op, 256, n, x=steps.operand(x), weight=steps.operand(weight, form), **traits)
    steps.add(Op.MIX, 256, out=steps.operand(out), renormalises=True, **traits)
    steps.run(rows)

    for row, expert in enumerate(logits.argmax(1)):
        gate_up, down = (weight.chunk(3)[expert] for weight in weights)
        inner, steps = ops.matmul_packed(x[row, None], gate_up, forms[0], 512, None), Program()
        steps.add(Op.GATE, 256, x=steps.operand(inner), y=steps.operand(inner).at(256))
        steps.run(1)
        assert torch.equal(out[row], ops.matmul_packed(inner[0, :256], down, forms[1], 256, None))


@KINDS
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_extremes_show_any_scale_that_is_not_finite(kind, value):
    blocks = random_blocks(kind, 9, 512)
    assert ggml.scale_extremes(blocks, kind).tolist() == [-65504, 65504]
    values = torch.ones(9, 512 // sizes(kind)[0], len(FLOATS_AT.get(kind, [0])))
    values[8, -1, -1] = value
    found = ggml.scale_extremes(set_floats(blocks, kind, values), kind)
    np.testing.assert_array_equal(found, [values.min(), values.max()])


def test_formats_take_few_bits_and_keep_their_identity():
    bits = {"Q8_0": 8.5, "Q4_0": 4.5, "Q5_0": 5.5, "Q4_K": 4.625, "Q5_K": 5.625, "Q6_K": 6.625}
    assert {kind: form.bits for kind, form in ggml.FORMATS.items()} == bits | {"IQ4_NL": 8.5, "Q3_K": 6.625}
    for form in ggml.FORMATS.values():
        assert copy.deepcopy(form) is form and pickle.loads(pickle.dumps(form)) is form


def test_a_row_of_broken_blocks_is_refused():
    with pytest.raises(ValueError, match="a row of 150 bytes is not made of Q4_K's blocks of 144"):
        ggml.repack(torch.zeros(16, 150, dtype=torch.uint8), "Q4_K")
