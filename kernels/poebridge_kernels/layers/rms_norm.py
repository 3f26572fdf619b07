"""residual += x;  y = weight * residual / sqrt(mean(residual^2) + eps)

Gemma's weights are zero-centred, so they scale by 1 + weight. It also normalises x itself, by `x_weight`.
Granite multiplies x by `x_factor`, and Gemma 4 multiplies the new residual by a `scalar`.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..outputs import Quantized
from .quantize import empty_for, row_options, store_row


@triton.jit
def normalise(x: tl.tensor, weight: tl.tensor, inverse_rms: tl.tensor, CENTRED: tl.constexpr) -> tl.tensor:
    """Round as transformers does: once after scaling, and but for Gemma also once after normalising."""
    if CENTRED:
        y = x * inverse_rms * (1 + weight.to(tl.float32))
    else:
        y = (x * inverse_rms).to(weight.dtype).to(tl.float32) * weight.to(tl.float32)
    return y.to(weight.dtype)


@triton.jit
def rms_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # None, unless y is quantised
    x_weight_ptr: tl.tensor,  # or None
    scalar_ptr: tl.tensor,  # or None
    eps: tl.tensor,
    X_FACTOR: tl.constexpr,
    CENTRED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cols = tl.arange(0, BLOCK)
    inside = cols < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + cols
    weight = tl.load(weight_ptr + cols, mask=inside, other=0.0)
    total = tl.load(residual_ptr + places, mask=inside, other=0.0)
    if x_ptr is not None:
        x = tl.load(x_ptr + places, mask=inside, other=0.0)
        if x_weight_ptr is not None:
            x, x_weight = x.to(tl.float32), tl.load(x_weight_ptr + cols, mask=inside, other=0.0)
            x = normalise(x, x_weight, tl.rsqrt(tl.sum(x * x) / SIZE + eps), CENTRED)
        if X_FACTOR != 1:
            x = (x.to(tl.float32) * X_FACTOR).to(weight.dtype)
        total = (total.to(tl.float32) + x.to(tl.float32)).to(weight.dtype)
        if scalar_ptr is not None:
            total = (total.to(tl.float32) * tl.load(scalar_ptr).to(tl.float32)).to(weight.dtype)
        tl.store(residual_ptr + places, total, mask=inside)
    total = total.to(tl.float32)
    y = normalise(total, weight, tl.rsqrt(tl.sum(total * total) / SIZE + eps), CENTRED)
    if scales_ptr is None:
        tl.store(y_ptr + places, y, mask=inside)
    else:
        store_row(y_ptr + places, scales_ptr + tl.program_id(0), y, inside)


def add_rms_norm(
    x: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    centred: bool = False,
    x_weight: torch.Tensor | None = None,
    x_factor: float = 1,
    scalar: torch.Tensor | None = None,
) -> torch.Tensor:
    """Add x [..., H], if given, to `residual` in place, and return the normalised sum. All contiguous."""
    y, size = torch.empty_like(residual), residual.shape[-1]
    rms_norm_kernel[(y.numel() // size,)](
        x, residual, weight, y, None, x_weight, scalar, eps, x_factor, centred, **row_options(size), **OPTIONS
    )
    return y


def add_rms_norm_fp8(
    x: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    centred: bool = False,
    x_weight: torch.Tensor | None = None,
    x_factor: float = 1,
    scalar: torch.Tensor | None = None,
) -> Quantized:
    y, size = empty_for(residual), residual.shape[-1]
    rms_norm_kernel[(y.scales.numel(),)](
        x, residual, weight, *y, x_weight, scalar, eps, x_factor, centred, **row_options(size), **OPTIONS
    )
    return y
