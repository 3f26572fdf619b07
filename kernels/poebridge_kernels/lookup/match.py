"""match: index the tokens that each text has gained, and find what followed its end before."""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..sampling.rows import INF
from . import tables
from .tables import Match, TextIndex

LONGEST_MATCH, MULTIPLIER = tl.constexpr(tables.LONGEST_MATCH), tl.constexpr(tables.MULTIPLIER)
SURE_MATCH = tl.constexpr(tables.SURE_MATCH)
BLOCK = 128  # positions at a time


@triton.jit
def _extended(text_ptr: tl.tensor, hashes: tl.tensor, at: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The hashes of n-grams that begin one token earlier, `at` these positions."""
    return (hashes * MULTIPLIER + tl.load(text_ptr + at, mask=at >= 0, other=-1) + 1) & (size - 1)


@triton.jit(do_not_specialize=["text_stride", "size", "depth"])
def match_kernel(
    text_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    indexed_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    log_chances_ptr: tl.tensor,
    context_ptr: tl.tensor,
    text_stride: tl.tensor,
    size: tl.tensor,
    depth: tl.tensor,
    short: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    text_ptr += b * text_stride
    positions_ptr += b * size
    indexed = tl.load(indexed_ptr + b).to(tl.int32)
    length = tl.where(tl.load(limits_ptr + b) > 0, tl.load(lengths_ptr + b), 0).to(tl.int32)
    for start in range(indexed, length, BLOCK):
        at = tl.minimum(start + tl.arange(0, BLOCK), length)
        hashes = tl.zeros([BLOCK], tl.int64)
        for n in tl.static_range(1, LONGEST_MATCH + 1):
            hashes = _extended(text_ptr, hashes, at - n, size)
            if n & (n - 1) == 0:
                tl.atomic_max(positions_ptr + hashes, at, mask=at < length, sem="relaxed")
    tl.debug_barrier()
    tl.store(indexed_ptr + b, tl.maximum(indexed, length))

    back = tl.arange(0, LONGEST_MATCH)
    ending = tl.load(text_ptr + length - 1 - back, mask=back < length, other=-1)
    own, best = tl.zeros([], tl.int64), tl.zeros([], tl.int64)  # its length, and then its position
    for n in tl.static_range(1, LONGEST_MATCH + 1):
        own = _extended(text_ptr, own, length - n, size)
        if n & (n - 1) == 0:
            found = tl.where(length > 0, tl.load(positions_ptr + own, volatile=True), 0)
            earlier = tl.load(text_ptr + found - 1 - back, mask=back < found, other=-2)
            common = tl.min(tl.where(earlier == ending, LONGEST_MATCH, back))
            best = tl.maximum(best, (common.to(tl.int64) << 32) + found)

    steps, common, found = tl.arange(0, DEPTH), (best >> 32).to(tl.int32), (best & 0x7FFFFFFF).to(tl.int32)
    tokens = tl.where(common > 0, tl.load(text_ptr + found + steps % tl.maximum(length - found, 1)), -1)
    lengths = (common + steps).to(tl.float32)
    odds = lengths * short + (lengths / SURE_MATCH) * (lengths / SURE_MATCH)
    log_chances = tl.where(common > 0, tl.log(odds / (1 + odds)), -INF)
    tl.store(tokens_ptr + b * depth + steps, tokens, mask=steps < depth)
    tl.store(log_chances_ptr + b * depth + steps, log_chances, mask=steps < depth)
    tl.store(context_ptr + b * 2 + 1 - back, ending, mask=back < 2)


def match(
    token_ids: torch.Tensor,  # [B, capacity]
    lengths: torch.Tensor,  # [B]
    limits: torch.Tensor,  # [B]: a slot with 0 is left alone, and has no match
    index: TextIndex,
    depth: int,  # the tokens to return
    short: float,  # see `tables.match_odds`
) -> Match:
    batch = len(lengths)
    out = Match(
        lengths.new_empty(batch, depth),
        lengths.new_empty(batch, depth, dtype=torch.float32),
        lengths.new_empty(batch, 2),
    )
    match_kernel[(batch,)](
        token_ids,
        lengths,
        limits,
        *index,
        *out,
        token_ids.stride(0),
        index.positions.shape[1],
        depth,
        short,
        DEPTH=max(32, triton.next_power_of_2(depth)),
        BLOCK=BLOCK,
        **OPTIONS,
    )
    return out
