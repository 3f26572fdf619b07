"""Activations in FP8, for a scaled matmul: each row is divided by a scale that takes its peak to FP8's."""

import torch
import triton
import triton.language as tl

from .. import layout
from ..launch import OPTIONS
from ..outputs import Quantized

FP8_MAX, LEAST_PEAK = tl.constexpr(layout.FP8_MAX), tl.constexpr(layout.LEAST_PEAK)


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, LEAST_PEAK) * (1 / FP8_MAX)


@triton.jit
def store_row(y_ptr: tl.tensor, scale_ptr: tl.tensor, y: tl.tensor, inside: tl.tensor) -> None:
    """Quantise a whole row, whose padding is zero."""
    y = y.to(tl.float32)
    scale = scale_for(tl.max(tl.abs(y)))
    tl.store(scale_ptr, scale)
    tl.store(y_ptr, (y * (1 / scale)).to(tl.float8e4nv), mask=inside)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, scales_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * SIZE + cols, mask=cols < SIZE, other=0.0)
    store_row(y_ptr + row * SIZE + cols, scales_ptr + row, x, cols < SIZE)


def empty_for(x: torch.Tensor) -> Quantized:
    return Quantized(
        x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    )


def row_options(size: int) -> dict[str, int]:
    """For a kernel whose program holds one row."""
    block = triton.next_power_of_2(size)
    return {"SIZE": size, "BLOCK": block, "num_warps": max(1, min(8, block // 512))}


def quantize(x: torch.Tensor) -> Quantized:
    """x [..., size] is contiguous."""
    out = empty_for(x)
    quantize_kernel[(out.scales.numel(),)](x, *out, **row_options(x.shape[-1]), **OPTIONS)
    return out
