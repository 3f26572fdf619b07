"""select: draw one candidate in proportion to its weight; candidate 0 if every weight is zero."""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from .rows import INF, LOG2E, mass, pick


@triton.jit(do_not_specialize=["candidates"])
def select_kernel(
    log_weights_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    candidates: tl.tensor,
    CANDIDATES: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, CANDIDATES)
    log_weights = tl.load(log_weights_ptr + b * candidates + k, mask=k < candidates, other=-INF)
    log_weights = tl.where(log_weights > -INF, log_weights, -INF)  # a broken candidate's NaN weighs nothing
    weights = mass(log_weights, tl.max(log_weights), LOG2E)
    tl.store(winners_ptr + b, pick(weights, tl.load(uniforms_ptr + b).to(tl.float64))[0])


def select(log_weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """[B, K] float32 and [B] -> winners [B]."""
    batch, candidates = log_weights.shape
    winners = log_weights.new_empty(batch, dtype=torch.int64)
    block = max(32, triton.next_power_of_2(candidates))
    select_kernel[(batch,)](
        log_weights, uniforms, winners, candidates, CANDIDATES=block, num_warps=1, **OPTIONS
    )
    return winners
