"""Single native steps, on every instruction set, against float64."""

import math

import pytest
import torch

from poebridge_fast.backends import pytorch
from poebridge_fast.selfcheck import tiny
from poebridge_kernels import packed
from poebridge_kernels.cpu import fetching, ops, program
from poebridge_kernels.cpu.program import Op, Program, rows_of
from poebridge_kernels.packed import Format

from .models import DOT_WHOLE_BYTES

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PACKED = [Format.INT8, Format.INT4]
AFFINE = [Format.AFFINE4_32, Format.AFFINE4_128]
GGUF = [Format.Q8_0, Format.Q4_0, Format.Q5_0, Format.Q4_K, Format.Q5_K, Format.Q6_K]
SHAPES = [
    (1, 1),
    (7, 24),
    (70, 96),
    (131, 1100),
]  # outputs, inputs: with and without tails, and several blocks
TOKENS = [*range(1, 14), 16, 17, 37]


def llama_cpps_rounding(weight, bits):
    """Q8_0 or Q4_0: one float16 scale for each 32 weights, set by the one of the greatest size."""
    groups = weight.unflatten(1, (-1, 32))
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scale, top = (extreme.abs() / 127, 127) if bits == 8 else (extreme / -8, 7)
    return ((groups / scale).nan_to_num(0).round().clamp(max=top) * scale.half()).flatten(1)


def unpacked(weight, shape, form):
    return packed.unpack(weight, torch.arange(shape[0]), shape[1], form)


def random_packed(shape, form):
    sizes = torch.logspace(-2, 2, shape[0])[:, None]
    if form in PACKED:
        return ops.pack(torch.randn(shape) * sizes, form)
    if form in GGUF:
        return tiny.random_packed(*shape, form, 1)
    groups = (shape[0], -(-shape[1] // packed.PACKINGS[form].group))
    levels, zeros = (torch.randint(16, each, dtype=torch.uint8) for each in (shape, groups))
    return packed.from_levels(levels, (torch.randn(groups) * sizes).half(), zeros, form)


def multiplier(weight, kind):
    if kind in DTYPES:
        return lambda x: ops.matmul(x, weight.to(kind))
    stored = random_packed(weight.shape, kind)
    return lambda x: ops.matmul_packed(x, stored, kind, len(weight), None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_integers_multiply_exactly(instruction_set, dtype):
    for outputs, inputs in SHAPES:
        weight, bias = (
            torch.randint(-8, 9, (outputs, inputs)).to(dtype),
            torch.randint(9, (outputs,)).to(dtype),
        )
        for tokens in (*TOKENS, 300):
            x = torch.randint(-8, 9, (tokens, inputs)).float()
            assert torch.equal(ops.matmul(x, weight, bias), x @ weight.float().T + bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_float_matmul_errs_only_by_float32s_rounding(instruction_set, dtype):
    weight, x = torch.randn(50, 700).to(dtype), torch.randn(5, 700)
    read = x.bfloat16() if instruction_set in ("amx", "avx512_bf16") and dtype == torch.bfloat16 else x
    assert (ops.matmul(x, weight) - read.double() @ weight.double().T).abs().max() < 1e-4


@pytest.mark.parametrize("form", [*PACKED, *AFFINE], ids=lambda form: form.name)
def test_a_packed_matmul_is_that_of_the_rounded_input_and_weight(instruction_set, form):
    takes_bytes = form == Format.INT4 or (form == Format.INT8 and instruction_set in DOT_WHOLE_BYTES)
    limit = 127 if takes_bytes else 32767
    for shape in SHAPES:
        weight = random_packed(shape, form)
        exact = unpacked(weight, shape, form).double()
        for tokens in (*TOKENS, 300):
            # Whole levels, with the highest in each group, so that rounding the input changes nothing.
            levels = torch.randint(-limit, limit + 1, (tokens, -(-shape[1] // 32), 32))
            levels[..., 0] = limit
            x = (levels * 2.0 ** torch.randint(-12, 0, (*levels.shape[:2], 1))).flatten(1)[:, : shape[1]]
            error = ops.matmul_packed(x, weight, form, shape[0], None) - x.double() @ exact.T
            assert (error.abs() <= 1e-6 * (x.double().abs() @ exact.abs().T)).all()


@pytest.mark.parametrize("form", PACKED, ids=lambda form: form.name)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_greatest_sums_do_not_overflow(instruction_set, form, sign):
    weight = torch.ones(16, 64)
    weight[:, ::32] = -1.02  # takes the lowest level, and leaves the highest to all the others
    stored, x = ops.pack(weight, form), torch.full((8, 64), 3.0 * sign)
    for rows in (x[:2], x):  # vectors take the few, and AMX the many
        wanted = rows @ unpacked(stored, weight.shape, form).T
        torch.testing.assert_close(ops.matmul_packed(rows, stored, form, 16, None), wanted)


@pytest.mark.parametrize("form", AFFINE, ids=lambda form: form.name)
def test_every_level_meets_every_zero_point_exactly(instruction_set, form):
    levels, zeros = torch.cartesian_prod(*[torch.arange(16, dtype=torch.uint8)] * 2).T[..., None]
    groups = 256 // packed.PACKINGS[form].group
    stored = packed.from_levels(levels.repeat(1, 256), torch.ones(256, groups), zeros.repeat(1, groups), form)
    for pairs in (1, 4):
        x = torch.tensor([[32767.0], [-32767.0]]).repeat(pairs, 256)  # the greatest sums
        wanted = x[:, :1] * 256 * (levels.float() - zeros).T
        assert torch.equal(ops.matmul_packed(x, stored, form, 256, None), wanted)


def test_a_copy_can_gather_its_columns(instruction_set):
    x, out, order, steps = torch.randn(5, 37), torch.empty(5, 37), torch.randperm(37).int(), Program()
    steps.add(Op.COPY, 37, x=steps.operand(x), out=steps.operand(out), weight=steps.operand(order))
    steps.run(5)
    assert torch.equal(out, x[:, order])


@pytest.mark.parametrize("form", [*AFFINE, *GGUF], ids=lambda form: form.name)
def test_stored_rows_are_read_back(instruction_set, form):
    stored, ids = random_packed((37, 300), form), torch.tensor([[36, 0, 17]])
    assert torch.equal(ops.embed_packed(ids, stored, form, 300), unpacked(stored, (37, 300), form)[ids])


@pytest.mark.parametrize("kind", [*DTYPES, *PACKED, *AFFINE, *GGUF], ids=str)
def test_a_row_depends_on_no_other_row_and_no_number_of_threads(instruction_set, kind):
    weight, x = torch.randn(131, 1100), torch.randn(270, 1100)
    x[3, 5], x[4, 1099] = math.nan, math.inf
    multiply = multiplier(weight, kind)
    whole = multiply(x)
    assert not whole[3:5].isfinite().any() and whole[:3].isfinite().all() and whole[5:].isfinite().all()
    torch.testing.assert_close(multiply(x[3:5]), whole[3:5], rtol=0, atol=0, equal_nan=True)
    for tokens in TOKENS:
        torch.set_num_threads(1 + tokens % 3)
        assert torch.equal(multiply(x[-tokens:]), whole[-tokens:])


@pytest.mark.parametrize(
    "kind", [*DTYPES[:2], *PACKED, Format.AFFINE4_128, Format.Q4_K, Format.Q6_K], ids=str
)
def test_no_way_of_fetching_changes_a_bit(instruction_set, kind, monkeypatch):
    multiply, x = multiplier(torch.randn(211, 600), kind), torch.randn(29, 600)
    guessed = multiply(x)
    for how in fetching.CHOICES:
        monkeypatch.setattr(ops, "fastest", lambda _, how=how: (how, how))
        for tokens in (1, 4, 11, 29):
            assert torch.equal(multiply(x[:tokens]), guessed[:tokens])


@pytest.mark.parametrize("kind", [torch.bfloat16, *PACKED, *AFFINE, Format.Q5_K, Format.Q6_K], ids=str)
def test_wide_rows_give_the_same_in_any_batch(instruction_set, kind):
    """AMX takes only 32 tokens at a time of rows so wide."""
    weight, x = torch.randn(40, 8300), torch.randn(50, 8300)
    multiply = multiplier(weight, kind)
    assert torch.equal(multiply(x), torch.cat([multiply(rows) for rows in x.split([1, 6, 7, 16, 20])]))


@pytest.mark.parametrize("form", PACKED, ids=lambda form: form.name)
def test_packing_errs_less_than_llama_cpps_rounding(instruction_set, form):
    weight = torch.distributions.StudentT(6.0).sample((64, 512)) * 0.02
    ours = unpacked(ops.pack(weight, form), weight.shape, form)
    ours, theirs = ours - weight, llama_cpps_rounding(weight, 8 if form == Format.INT8 else 4) - weight
    emphasis = weight.abs() if form == Format.INT4 else 1  # int4 spares the large weights
    assert (ours * emphasis).norm() < 0.98 * (theirs * emphasis).norm()


@pytest.mark.parametrize("form", PACKED, ids=lambda form: form.name)
def test_packing_gives_the_same_bytes_everywhere_and_keeps_zeros_and_any_size(instruction_set, form):
    weight = torch.randn(37, 70).bfloat16() * torch.logspace(-15, 15, 37)[:, None].bfloat16()
    weight[5] = weight[6, :32] = 0
    stored = ops.pack(weight, form)
    found = unpacked(stored, weight.shape, form)
    assert (
        (found - weight).abs() <= weight.abs().amax(1, keepdim=True) * (0.02 if form == Format.INT8 else 0.2)
    ).all()
    ids = torch.tensor([[36, 0, 17]])
    assert torch.equal(ops.embed_packed(ids, stored, form, 70), found[ids])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "execute", NATIVELY)
        patch.setenv(program.FORCING_VARIABLE, "portable")
        assert torch.equal(ops.pack(weight, form), stored)


NATIVELY = program.execute


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision_converts_as_in_pytorch(instruction_set, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    widened, steps = torch.zeros(1, len(every)), Program()
    steps.add(Op.BIAS, len(every), x=steps.operand(widened), weight=steps.operand(every))
    steps.run(1)
    torch.testing.assert_close(widened[0], every.float(), rtol=0, atol=0, equal_nan=True)

    ties = (every[1:].double() + every[:-1].double()).float() / 2
    x = torch.cat([widened[0], ties, ties * (1 + 2**-20), torch.tensor([65519.9, 65520, 1e-9, 3.4e38])])[None]
    cache, steps = torch.zeros_like(x, dtype=dtype), Program()
    steps.add(Op.STORE, x.shape[1], x=steps.operand(x), out=steps.operand(cache), key_heads=1, capacity=1)
    steps.run(rows_of(token=[0]))
    torch.testing.assert_close(cache, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_swiglu_over_the_whole_range(instruction_set):
    gate = torch.cat([torch.linspace(-120, 120, 1001), torch.tensor([math.inf, math.nan, 1e30])])[None]
    out, steps = gate.clone(), Program()
    steps.add(Op.GATE, gate.shape[1], x=steps.operand(out), y=steps.operand(gate * 0 + 2))
    steps.run(1)
    wanted = torch.nn.functional.silu(gate.double()) * (gate * 0 + 2)
    torch.testing.assert_close(out, wanted.float(), rtol=1e-6, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize(("size", "n"), [(3, 3), (130, 1), (1001, 7)])
def test_the_likeliest_tokens_are_pytorchs(instruction_set, size, n):
    logits = torch.randint(-20, 20, (6, size)) / 2  # with ties
    logits[1, 1:] = logits[2] = -math.inf
    logits[3, -1], logits[4, 0] = math.nan, math.inf
    (tokens, log_q), wanted = ops.likeliest(logits, n), pytorch.likeliest(logits, n)
    torch.testing.assert_close(log_q, wanted[1], equal_nan=True)
    assert log_q[2:5].isnan().all() and torch.equal(tokens[log_q.isfinite()], wanted[0][log_q.isfinite()])


def test_float64_is_left_to_pytorch():
    x, weight = torch.randn(2, 3, 8, dtype=torch.float64)
    assert torch.equal(ops.matmul(x, weight), torch.nn.functional.linear(x, weight))


def test_bad_calls_name_their_cause(monkeypatch):
    stored = ops.pack(torch.randn(16, 32), Format.INT8)
    with pytest.raises(ValueError, match="does not take 64 inputs"):
        ops.matmul_packed(torch.zeros(1, 64), stored, Format.INT8, 16, None)
    with pytest.raises(ValueError, match="a weight of 8 inputs was given 9"):
        ops.matmul(torch.zeros(1, 9), torch.zeros(4, 8))
    with pytest.raises(IndexError, match="outside the embedding"):
        ops.embed_packed(torch.tensor([16]), stored, Format.INT8, 32)
    monkeypatch.setenv(program.FORCING_VARIABLE, "sse")
    with pytest.raises(ValueError, match=r"POEBRIDGE_CPU is 'sse', but this CPU has .*portable"):
        ops.matmul(torch.zeros(1, 8), torch.zeros(4, 8))
