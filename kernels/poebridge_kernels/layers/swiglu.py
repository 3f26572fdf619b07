"""y = silu(gate) * up"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS

BLOCK = 1024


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
) -> None:
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + row * gate_row_stride + cols, mask=cols < size).to(tl.float32)
    up = tl.load(up_ptr + row * up_row_stride + cols, mask=cols < size)
    silu = (gate * tl.sigmoid(gate)).to(up.dtype)  # rounded here, as in transformers
    tl.store(y_ptr + row * size + cols, silu.to(tl.float32) * up.to(tl.float32), mask=cols < size)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Both [B, T, size], with evenly spaced rows: they may be halves of one product."""
    batch, tokens, size = gate.shape
    gate, up = gate.view(-1, size), up.view(-1, size)
    y = gate.new_empty(batch, tokens, size)
    blocks = triton.cdiv(size, BLOCK)
    swiglu_kernel[(batch * tokens * blocks,)](
        gate, up, y, gate.stride(0), up.stride(0), size, blocks, BLOCK=BLOCK, **OPTIONS
    )
    return y
