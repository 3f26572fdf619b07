"""Turning packed bytes into weights, and the embedding that does so. `packed.py` defines the layout."""

from typing import Any

import torch
import triton
import triton.language as tl

from .. import packed
from ..launch import OPTIONS, gpu_of
from ..packed import Format

PANEL, RUN, LINE = tl.constexpr(packed.PANEL), tl.constexpr(packed.RUN), tl.constexpr(packed.LINE)
EMBED_BLOCK = 512


def format_options(form: Format, device: torch.device) -> dict[str, Any]:
    """What a kernel needs to know to call `dequantize`."""
    bits, group, scale_bytes = packed.PACKINGS[form]
    return {"BITS": bits, "GROUP": group, "SCALE_BYTES": scale_bytes, "PTX": gpu_of(device).backend == "cuda"}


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


@triton.jit
def load_scales(ptr: tl.tensor, outputs: tl.tensor, mask: tl.tensor, SCALE_BYTES: tl.constexpr) -> tl.tensor:
    """`ptr` is at the end of a group's levels, and `outputs` count from the start of its panel."""
    kind: tl.constexpr = tl.bfloat16 if SCALE_BYTES == 2 else tl.int32
    return tl.load(ptr.to(tl.pointer_type(kind)) + outputs, mask=mask, other=0.0)


@triton.jit
def dequantize(
    levels: tl.tensor,  # uint8
    scales: tl.tensor,  # from `load_scales`, one for each byte
    SHIFT: tl.constexpr,  # 4 for the high nibbles
    BITS: tl.constexpr,
    dtype: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The weights in `dtype`. Beside 4-bit levels the scales are rounded to it first, for half the work."""
    narrow: tl.constexpr = dtype if BITS == 4 and dtype != tl.float32 else tl.float16
    BASE: tl.constexpr = 128 if narrow == tl.bfloat16 else 1024
    if scales.dtype == tl.bfloat16:
        values = _widened(levels, SHIFT, BITS, narrow, PTX) - (BASE + 2.0 ** (BITS - 1))
        factors = scales.to(tl.float32)
    elif BITS == 4:
        values = _widened(levels, SHIFT, BITS, narrow, PTX) - ((scales & 15) + BASE).to(tl.float32).to(narrow)
        factors = (scales & -16).to(tl.float32, bitcast=True)
    else:
        # An e4m3's sign, exponent and mantissa, moved to their places in a float16, are 1/256 of its value.
        bits = levels.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        values, factors = bits.to(tl.float16, bitcast=True), scales.to(tl.float32, bitcast=True) * 256
    if BITS == 4 and dtype != tl.float32:
        return values * factors.to(dtype)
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
    SCALE_BYTES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    LEVEL_BYTES: tl.constexpr = PANEL * GROUP * BITS // 8
    row, inputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(ids_ptr + row).to(tl.int64)
    is_known = (token >= 0) & (token < panels * PANEL)
    inside, output = inputs < tl.where(is_known, width, 0), token % PANEL
    groups = weight_ptr + token // PANEL * panel_bytes + inputs // GROUP * (LEVEL_BYTES + PANEL * SCALE_BYTES)
    lines = inputs % GROUP // RUN * BITS + inputs // 4 % BITS  # a run has as many lines as a level has bits
    levels = tl.load(groups + lines * LINE + output * 4 + inputs % 4, mask=inside, other=0)
    if BITS == 4:
        levels = tl.where(inputs % RUN < RUN // 2, levels, levels >> 4)
    scales = load_scales(groups + LEVEL_BYTES, output, inside, SCALE_BYTES)
    y = dequantize(levels, scales, 0, BITS, tl.float32, PTX)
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
