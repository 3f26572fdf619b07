"""Turning packed bytes into weights, and the embedding that does so. `packed.py` defines the layout."""

from typing import Any

import torch
import triton
import triton.language as tl

from .. import packed
from ..launch import OPTIONS, gpu_of
from ..packed import Format, Scales

PANEL, RUN, LINE = tl.constexpr(packed.PANEL), tl.constexpr(packed.RUN), tl.constexpr(packed.LINE)
BFLOAT16, FLOAT16, AFFINE, E4M3, MINIMA, HALVES = (tl.constexpr(each.value) for each in Scales)
EMBED_BLOCK = 512


def format_options(form: Format, device: torch.device) -> dict[str, Any]:
    """What a kernel needs to know to call `dequantize`."""
    packing = packed.PACKINGS[form]
    return {
        "BITS": packing.bits,
        "GROUP": packing.group,
        "SCALES": packing.scales.value,
        "GROUP_BYTES": packing.group_bytes,
        "PTX": gpu_of(device).backend == "cuda",
    }


@triton.constexpr_function
def _widening_ptx(shift: int, bits: int, top: int) -> str:
    """`_widened` for the four bytes in $2. Each digit of a `prmt` picks a byte, and 4 picks `top`."""
    return (
        f"{{ .reg .b32 t; shr.b32 t, $2, {shift}; and.b32 t, t, {(2**bits - 1) * 0x01010101}; "
        f"prmt.b32 $0, t, {top}, 0x4140; prmt.b32 $1, t, {top}, 0x4342; }}"
    )


@triton.jit
def _widened(
    levels: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Each level plus 128 in bfloat16, or plus 1,024 in float16.

    A GPU converts integers to floats too slowly. But the last bit of those two floats is worth 1, so writing
    a level into their low byte adds it. Left to itself, Triton would do that a byte at a time.
    """
    TOP: tl.constexpr = 0x43 if dtype == tl.bfloat16 else 0x64
    if PTX:
        return tl.inline_asm_elementwise(
            _widening_ptx(SHIFT, BITS, TOP), "=r,=r,r", [levels], dtype=dtype.value, is_pure=True, pack=4
        )
    else:
        return (levels.to(tl.uint16) >> SHIFT & (2**BITS - 1) | TOP << 8).to(dtype, bitcast=True)


@triton.constexpr_function
def _copier(bits: int) -> int:
    """A factor that copies high bits to bit 4, from wherever they lie in a nibble. None leaves its byte."""
    return sum(16 >> place for place in range(0, 4, bits - 4))


@triton.constexpr_function
def _joining_ptx(shift: int, bits: int) -> str:
    """`joined` for the four bytes in each of $1, $2 and $3."""
    return (
        f"{{ .reg .b32 s, t; shr.b32 s, $1, {shift}; and.b32 s, s, 0x0F0F0F0F; shr.b32 t, $2, {shift}; "
        f"and.b32 t, t, $3; mul.lo.u32 t, t, {_copier(bits)}; and.b32 t, t, {(2**bits - 16) * 0x01010101}; "
        "or.b32 $0, s, t; }"
    )


@triton.jit
def picks_of(lines: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For levels in these of a run's first four lines, a mask of their high bits within a nibble."""
    return ((2 ** (BITS - 4) - 1) << (lines - lines % (BITS - 4))).to(tl.uint8)


@triton.jit
def joined(
    nibbles: tl.tensor,  # uint8, from a run's first four lines
    highs: tl.tensor,  # uint8, from its later ones
    picks: tl.tensor,  # from `picks_of`
    SHIFT: tl.constexpr,  # 4 for a run's second half
    BITS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Levels of 5 or 6 bits, as bytes.

    Where a level's high bits lie depends on its line, and a GPU cannot shift the four bytes of a register by
    different amounts. So a mask picks the bits, and a product moves them to their place.
    """
    if PTX:
        return tl.inline_asm_elementwise(
            _joining_ptx(SHIFT, BITS), "=r,r,r,r", [nibbles, highs, picks], tl.uint8, is_pure=True, pack=4
        )
    else:
        return nibbles >> SHIFT & 15 | (highs >> SHIFT & picks) * _copier(BITS) & (2**BITS - 16)


@triton.jit
def load_scales(
    ptr: tl.tensor,  # the end of a group's levels
    runs: tl.tensor,  # in that group
    outputs: tl.tensor,  # in its panel
    mask: tl.tensor,
    GROUP: tl.constexpr,
    SCALES: tl.constexpr,
) -> tl.tuple:
    """A scale as it is stored; or a pair, as an int16, and its two units."""
    if SCALES == MINIMA or SCALES == HALVES:
        pairs = tl.load(ptr.to(tl.pointer_type(tl.int16)) + runs * PANEL + outputs, mask=mask, other=0)
        units = ptr.to(tl.pointer_type(tl.float16)) + GROUP // RUN * PANEL + outputs
        return pairs, tl.load(units, mask=mask, other=0.0), tl.load(units + PANEL, mask=mask, other=0.0)
    else:
        kind: tl.constexpr = (
            tl.bfloat16 if SCALES == BFLOAT16 else tl.float16 if SCALES == FLOAT16 else tl.int32
        )
        return (tl.load(ptr.to(tl.pointer_type(kind)) + outputs, mask=mask, other=0.0),)


@triton.jit
def dequantize(
    levels: tl.tensor,  # uint8: as they are stored, or `joined`
    stored: tl.tuple,  # from `load_scales`, one for each byte
    is_later: tl.tensor,  # whether each is in its run's second half
    SHIFT: tl.constexpr,  # 4 for the high nibbles of 4-bit levels
    BITS: tl.constexpr,
    SCALES: tl.constexpr,
    dtype: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The weights in `dtype`. Beside 4-bit levels the scales are rounded to it first, for half the work.

    GGUF's are not: those weights are exact in float32, and are rounded once.
    """
    ROUNDS: tl.constexpr = BITS == 4 and dtype != tl.float32 and (SCALES == BFLOAT16 or SCALES == AFFINE)
    narrow: tl.constexpr = dtype if ROUNDS else tl.float16
    BASE: tl.constexpr = 128 if narrow == tl.bfloat16 else 1024
    scales = stored[0]
    if SCALES == E4M3:
        # An e4m3's sign, exponent and mantissa, moved to their places in a float16, are 1/256 of its value.
        bits = levels.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        values, factors = bits.to(tl.float16, bitcast=True), scales.to(tl.float32, bitcast=True) * 256
    elif SCALES == AFFINE:
        values = _widened(levels, SHIFT, BITS, narrow, PTX) - ((scales & 15) + BASE).to(tl.float32).to(narrow)
        factors = (scales & -16).to(tl.float32, bitcast=True)
    else:
        ZERO: tl.constexpr = 0.0 if SCALES == MINIMA else 2.0 ** (BITS - 1)
        values = _widened(levels, SHIFT, BITS, narrow, PTX) - (BASE + ZERO)
        if SCALES == MINIMA or SCALES == HALVES:
            first = scales.to(tl.int8).to(tl.float32) * stored[1].to(tl.float32)
            second = (scales >> 8).to(tl.float32) * stored[2].to(tl.float32)
            factors = first if SCALES == MINIMA else tl.where(is_later, second, first)
        else:
            factors = scales.to(tl.float32)
    if ROUNDS:
        return values * factors.to(dtype)
    elif SCALES == MINIMA:
        return tl.fma(values.to(tl.float32), factors, second).to(dtype)
    else:
        return (values.to(tl.float32) * factors).to(dtype)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def embed_packed_kernel(
    ids_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    panels: tl.tensor,
    panel_bytes: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALES: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    LEVEL_BYTES: tl.constexpr = PANEL * GROUP * BITS // 8
    row, inputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(ids_ptr + row).to(tl.int64)
    is_known = (token >= 0) & (token < panels * PANEL)
    inside, output = inputs < tl.where(is_known, width, 0), token % PANEL
    groups = weight_ptr + token // PANEL * panel_bytes + inputs // GROUP * GROUP_BYTES
    runs, is_later = inputs % GROUP // RUN, inputs % RUN >= RUN // 2
    lines = inputs // 4 % (8 if BITS == 8 else 4)
    firsts = groups + runs * BITS * LINE + output * 4 + inputs % 4  # a run has a line for each bit
    levels = tl.load(firsts + lines * LINE, mask=inside, other=0)
    if BITS < 8:
        levels = tl.where(is_later, levels >> 4, levels)
    if BITS % 4:
        highs = tl.load(firsts + (4 + lines % (BITS - 4)) * LINE, mask=inside, other=0)
        levels = joined(levels, tl.where(is_later, highs >> 4, highs), picks_of(lines, BITS), 0, BITS, PTX)
    scales = load_scales(groups + LEVEL_BYTES, runs, output, inside, GROUP, SCALES)
    y = dequantize(levels, scales, is_later, 0, BITS, SCALES, tl.float32, PTX)
    tl.store(y_ptr + row * width + inputs, tl.where(inside, y, float("nan")), mask=inputs < width)


def embed_packed(ids: torch.Tensor, weight: torch.Tensor, form: Format, inputs: int) -> torch.Tensor:
    """The weight's rows `ids`, in float32. An id outside its panels gives NaN."""
    y = weight.new_empty(*ids.shape, inputs, dtype=torch.float32)
    embed_packed_kernel[(ids.numel(), triton.cdiv(inputs, EMBED_BLOCK))](
        ids.contiguous(),
        weight,
        y,
        *weight.shape,
        inputs,
        BLOCK=EMBED_BLOCK,
        **format_options(form, weight.device),
        **OPTIONS,
    )
    return y
