"""y = activation(gate) * up"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import Activation
from ..outputs import Quantized
from .quantize import empty_for, scale_for

GELU, SIGMOID = tl.constexpr(Activation.GELU.value), tl.constexpr(Activation.SIGMOID.value)
BLOCK = 1024
FP8_BLOCK, FP8_WARPS = 4096, 8


@triton.jit
def _gated(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, cols: tl.tensor, size: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    gate = tl.load(gate_ptr + cols, mask=cols < size, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + cols, mask=cols < size, other=0.0)
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the first factor is 2 sqrt(2 / pi).
    inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if ACTIVATION == GELU else gate
    activated = (1.0 if ACTIVATION == SIGMOID else gate) * tl.sigmoid(inner)
    activated = activated.to(up.dtype)  # rounded here, as in transformers
    return (activated.to(tl.float32) * up.to(tl.float32)).to(up.dtype)


@triton.jit
def swiglu_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_row_stride: tl.tensor,
    up_row_stride: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    y = _gated(gate_ptr + row * gate_row_stride, up_ptr + row * up_row_stride, cols, size, ACTIVATION)
    tl.store(y_ptr + row * size + cols, y, mask=cols < size)


@triton.jit
def swiglu_fp8_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    gate_row_stride: tl.tensor,
    up_row_stride: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The scale needs the whole row, which waits in registers meanwhile."""
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    blocks: tl.tuple = ()
    peaks = tl.zeros([BLOCK], tl.float32)
    for i in tl.static_range(BLOCKS):
        y = _gated(
            gate_ptr + row * gate_row_stride, up_ptr + row * up_row_stride, i * BLOCK + cols, SIZE, ACTIVATION
        )
        blocks += (y,)
        peaks = tl.maximum(peaks, tl.abs(y.to(tl.float32)))
    scale = scale_for(tl.max(peaks))
    tl.store(scales_ptr + row, scale)
    for i in tl.static_range(BLOCKS):
        values = (blocks[i].to(tl.float32) * (1 / scale)).to(tl.float8e4nv)
        tl.store(y_ptr + row * SIZE + i * BLOCK + cols, values, mask=i * BLOCK + cols < SIZE)


def swiglu(gate: torch.Tensor, up: torch.Tensor, activation: Activation = Activation.SILU) -> torch.Tensor:
    """Both [B, T, size], with evenly spaced rows: they may be halves of one matmul."""
    batch, tokens, size = gate.shape
    gate, up = gate.view(-1, size), up.view(-1, size)
    y = gate.new_empty(batch, tokens, size)
    blocks = triton.cdiv(size, BLOCK)
    swiglu_kernel[(batch * tokens * blocks,)](
        gate,
        up,
        y,
        gate.stride(0),
        up.stride(0),
        size,
        blocks,
        BLOCK=BLOCK,
        ACTIVATION=int(activation),
        **OPTIONS,
    )
    return y


def swiglu_fp8(gate: torch.Tensor, up: torch.Tensor, activation: Activation = Activation.SILU) -> Quantized:
    y, size = empty_for(gate), gate.shape[-1]
    gate, up, block = gate.view(-1, size), up.view(-1, size), min(FP8_BLOCK, triton.next_power_of_2(size))
    swiglu_fp8_kernel[(len(gate),)](
        gate,
        up,
        *y,
        gate.stride(0),
        up.stride(0),
        SIZE=size,
        BLOCK=block,
        BLOCKS=triton.cdiv(size, block),
        ACTIVATION=int(activation),
        num_warps=max(1, FP8_WARPS * block // FP8_BLOCK),
        **OPTIONS,
    )
    return y
