"""residual += x;  y = weight * residual / sqrt(mean(residual^2) + eps)"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS


@triton.jit
def normalise(x: tl.tensor, weight: tl.tensor, inverse_rms: tl.tensor) -> tl.tensor:
    """Round as transformers does: once after normalising, once after scaling."""
    normed = (x * inverse_rms).to(weight.dtype).to(tl.float32)
    return (normed * weight.to(tl.float32)).to(weight.dtype)


@triton.jit
def rms_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.tensor,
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
        total = (total.to(tl.float32) + x.to(tl.float32)).to(weight.dtype)
        tl.store(residual_ptr + places, total, mask=inside)
    total = total.to(tl.float32)
    y = normalise(total, weight, tl.rsqrt(tl.sum(total * total) / SIZE + eps))
    tl.store(y_ptr + places, y, mask=inside)


def add_rms_norm(
    x: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add x [..., H], if given, to `residual` in place, and return the normalised sum. All contiguous."""
    size = residual.shape[-1]
    block = triton.next_power_of_2(size)
    y = torch.empty_like(residual)
    rms_norm_kernel[(residual.numel() // size,)](
        x, residual, weight, y, eps, SIZE=size, BLOCK=block, num_warps=max(1, min(8, block // 512)), **OPTIONS
    )
    return y
