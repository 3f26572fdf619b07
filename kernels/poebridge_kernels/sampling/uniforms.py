"""Counter-based uniforms: SplitMix64, keyed by sequence, drafter pass, purpose, candidate and position.

Position alone would reuse uniforms that have already shaped a choice. Only a lone candidate on a tree, whose
draws are all kept, does without the count of passes. All backends draw the same uniforms.
"""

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
    keys_ptr: tl.tensor,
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
    key = tl.load(keys_ptr + b).to(tl.uint64)
    position = tl.load(positions_ptr + b)
    i = tl.arange(0, WINDOW)
    passes = tl.load(passes_ptr + b)
    is_lone = passes < 0
    stream = _fold(key, tl.where(is_lone, position, passes))
    streams = _fold(key, tl.where(is_lone, position + i, passes))
    own = tl.where(is_lone, 0, k)
    tl.store(draft_ptr + n * window + i, _uniform(streams, DRAFT, own, position + i), mask=i < window)
    tl.store(accept_ptr + n * window + i, _uniform(streams, ACCEPT, own, position + i), mask=i < window)
    tl.store(correct_ptr + n, _uniform(stream, CORRECT, own, position))
    tl.store(select_ptr + b, _uniform(stream, SELECT, k, position), mask=k == 0)


def uniforms(
    keys: torch.Tensor, passes: torch.Tensor, positions: torch.Tensor, candidates: int, window: int
) -> Uniforms:
    """For the `window` positions from positions [B] on. Each of keys [B] stands for a sequence's seed.

    A sequence whose entry in passes [B] is -1 has a lone candidate. Each of its positions counts as a pass of
    its own, so that its uniforms do not depend on where the round began, and all K get the same ones.
    """
    shape = (len(positions), candidates, window)
    out = Uniforms._make(keys.new_empty(shape[:rank], dtype=torch.float64) for rank in (3, 3, 2, 1))
    block = max(32, triton.next_power_of_2(window))
    uniforms_kernel[(shape[0] * candidates,)](
        keys, passes, positions, *out, candidates, window, WINDOW=block, num_warps=1, **OPTIONS
    )
    return out
