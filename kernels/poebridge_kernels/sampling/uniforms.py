"""Counter-based uniforms: SplitMix64, keyed by seed, row, drafter pass, purpose, candidate and position."""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import Purpose
from ..outputs import Uniforms

PURPOSES = tl.constexpr(len(Purpose))
DRAFT = tl.constexpr(Purpose.DRAFT.value)
ACCEPT = tl.constexpr(Purpose.ACCEPT.value)
CORRECT = tl.constexpr(Purpose.CORRECT.value)
SELECT = tl.constexpr(Purpose.SELECT.value)


@triton.jit
def _fold(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Output number `counter` of the SplitMix64 generator whose state is `key`."""
    z = key + (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _uniform(stream: tl.tensor, purpose: tl.tensor, k: tl.tensor, position: tl.tensor) -> tl.tensor:
    bits = _fold(stream, (position << 16) + k * PURPOSES + purpose) >> 12
    return (bits.to(tl.float64) + 0.5) * 2.0**-52  # never 0, never 1


@triton.jit(do_not_specialize=["candidates", "window"])
def uniforms_kernel(
    seed_ptr: tl.tensor,
    passes_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    draft_ptr: tl.tensor,
    accept_ptr: tl.tensor,
    correct_ptr: tl.tensor,
    select_ptr: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    WINDOW: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    b, k = n // candidates, n % candidates
    key = _fold(_fold(tl.zeros([], tl.uint64), tl.load(seed_ptr)), b)
    position = tl.load(positions_ptr + b)
    i = tl.arange(0, WINDOW)
    if passes_ptr is None:
        stream, streams = _fold(key, position), _fold(key, position + i)
    else:
        stream = _fold(key, tl.load(passes_ptr + b))
        streams = stream
    tl.store(draft_ptr + n * window + i, _uniform(streams, DRAFT, k, position + i), mask=i < window)
    tl.store(accept_ptr + n * window + i, _uniform(streams, ACCEPT, k, position + i), mask=i < window)
    tl.store(correct_ptr + n, _uniform(stream, CORRECT, k, position))
    tl.store(select_ptr + b, _uniform(stream, SELECT, k, position), mask=k == 0)


def uniforms(
    seed: torch.Tensor, passes: torch.Tensor | None, positions: torch.Tensor, candidates: int, window: int
) -> Uniforms:
    """For the `window` positions from positions [B] on.

    With no `passes` [B], each position counts as a pass of its own, so that its uniforms do not depend on
    where the round began.
    """
    shape = (len(positions), candidates, window)
    out = Uniforms._make(seed.new_empty(shape[:rank], dtype=torch.float64) for rank in (3, 3, 2, 1))
    block = max(32, triton.next_power_of_2(window))
    uniforms_kernel[(shape[0] * candidates,)](
        seed, passes, positions, *out, candidates, window, WINDOW=block, num_warps=1, **OPTIONS
    )
    return out
