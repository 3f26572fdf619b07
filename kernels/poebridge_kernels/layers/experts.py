"""A mixture of experts whose launches do not depend on the routing, so that a graph can hold them.

A pair is a row and one of its experts. The pairs are sorted into tiles of one expert each, and both matmuls
take a tile at a time. An expert that no row chose is never read. Every pair has its own output, and a last
kernel adds a row's in the order of its choices.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..experts import Routing, Stack
from ..launch import OPTIONS, register_limit
from ..layout import Activation
from .matmul_packed import WARPS, packed_product, tile_for
from .quantize import quantize
from .routing import group
from .swiglu import swiglu, swiglu_fp8
from .unpack import format_options

FEW_ROWS, MANY_ROWS = 16, 64  # of a tile. The first is for passes that on average fill at most half of it
MIX_BLOCK = 1024
_UNPACKED = dict.fromkeys(("BITS", "GROUP", "SCALES", "GROUP_BYTES", "PTX"))


@triton.jit(do_not_specialize=["pairs_a_row"])
def expert_matmul_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,  # None, unless both are FP8
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    members_ptr: tl.tensor,  # or None, if each pair is a tile
    y_ptr: tl.tensor,
    pairs_a_row: tl.tensor,  # of x
    outputs: tl.tensor,
    width: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    BITS: tl.constexpr,  # None, like the rest, unless the weight is packed
    GROUP: tl.constexpr,
    SCALES: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    # An expert's tiles follow each other, so that all but one find its weights in the L2 cache.
    parts = tl.cdiv(outputs, OUTPUTS)
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    expert = tl.load(owners_ptr + tile).to(tl.int64)
    if expert < 0:
        return
    if members_ptr is None:
        pairs = tl.where(tl.arange(0, ROWS) == 0, tile, -1)
    else:
        pairs = tl.load(members_ptr + tile * ROWS + tl.arange(0, ROWS))
    rows, real = (pairs // pairs_a_row).to(tl.int64), pairs >= 0
    columns = (part * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    x_ptr += rows[:, None] * width
    weight_ptr += expert * expert_stride

    steps = tl.cdiv(width, INPUTS)
    if BITS is None:
        y = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for step in tl.range(steps, num_stages=STAGES):
            inputs = (step * INPUTS + tl.arange(0, INPUTS))[None, :]
            stored = (columns < outputs) & (inputs < width)
            weight = tl.load(weight_ptr + columns * weight_stride + inputs, mask=stored, other=0.0)
            x = tl.load(x_ptr + inputs, mask=real[:, None] & (inputs < width), other=0.0)
            y = tl.dot(weight, tl.trans(x), y, input_precision="ieee")
    else:
        given = (x_ptr, real[:, None], weight_ptr, weight_stride, outputs, width)
        y = packed_product(
            given, part, 0, steps, OUTPUTS, INPUTS, STAGES, BITS, GROUP, SCALES, GROUP_BYTES, PTX
        )
    if scales_ptr is not None:
        y *= tl.load(scales_ptr + expert * outputs + columns, mask=columns < outputs, other=0.0)
        y *= tl.load(x_scales_ptr + rows, mask=real, other=0.0)[None, :]
    cells = pairs[None, :].to(tl.int64) * outputs + columns
    tl.store(y_ptr + cells, y, mask=real[None, :] & (columns < outputs))


@triton.jit
def mix_kernel(
    outputs_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    y_ptr: tl.tensor,
    width: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(CHOICES):
        pair = row * CHOICES + rank
        is_real = tl.load(chosen_ptr + pair) >= 0
        output = tl.load(
            outputs_ptr + pair * width + cols, mask=cols < tl.where(is_real, width, 0), other=0.0
        )
        y += output.to(tl.float32) * tl.where(is_real, tl.load(shares_ptr + pair), 0.0)
    tl.store(y_ptr + row * width + cols, y, mask=cols < width)


def experts(
    x: torch.Tensor,  # [..., width], contiguous, like the routing
    routing: Routing,
    gate_up: Stack,
    down: Stack,
    activation: Activation,
) -> torch.Tensor:
    """Each row's sum of share * down(activation(gate) * up). FP8 rounds both inputs, row by row."""
    pairs, choices = routing.experts.numel(), routing.experts.shape[-1]
    y = x.new_empty(*x.shape[:-1], down.outputs)
    if not pairs:
        return y
    tile = tile_for(FEW_ROWS if 2 * pairs <= FEW_ROWS * down.experts else MANY_ROWS, x.dtype, x.device)
    # One row's experts all differ, so there is nothing to sort.
    owners, members = (
        (routing.experts, None) if pairs == choices else group(routing.experts, down.experts, tile.rows)
    )

    def multiply(given: Any, stack: Stack, pairs_a_row: int) -> torch.Tensor:
        values, scales = (given, None) if stack.scale is None else given
        product, stride = x.new_empty(1, pairs, stack.outputs), stack.weight.stride(0)
        expert_matmul_kernel[(owners.numel() * triton.cdiv(stack.outputs, tile.outputs),)](
            values,
            scales,
            stack.weight,
            stack.scale,
            owners,
            members,
            product,
            pairs_a_row,
            stack.outputs,
            values.shape[-1],
            len(stack.weight) // stack.experts * stride,
            stride,
            ROWS=tile.rows,
            OUTPUTS=tile.outputs,
            INPUTS=tile.inputs,
            STAGES=tile.stages,
            num_warps=WARPS,
            **(_UNPACKED if stack.form is None else format_options(stack.form, x.device)),
            **register_limit(x.device, 255),
            **OPTIONS,
        )
        return product

    gate, up = multiply(x if gate_up.scale is None else quantize(x), gate_up, choices).chunk(2, -1)
    outputs = multiply((swiglu if down.scale is None else swiglu_fp8)(gate, up, activation), down, 1)
    mix_kernel[(pairs // choices, triton.cdiv(down.outputs, MIX_BLOCK))](
        outputs, *routing, y, down.outputs, CHOICES=choices, BLOCK=MIX_BLOCK, **OPTIONS
    )
    return y
