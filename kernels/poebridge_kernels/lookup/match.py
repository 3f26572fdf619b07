"""match: index the tokens that each text has gained, and find what followed its end before."""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..sampling.rows import INF
from . import tables
from .tables import Match, TextIndex

LONGEST_MATCH, MULTIPLIER = tl.constexpr(tables.LONGEST_MATCH), tl.constexpr(tables.MULTIPLIER)
SURE_MATCH, WEIGHTS = tl.constexpr(tables.SURE_MATCH), tl.constexpr(tables.WEIGHTS)
BLOCK = 32  # positions at a time


@triton.jit
def _hashes(before: tl.tensor, size: tl.tensor) -> tl.tensor:
    """For [positions, the tokens before each, the nearest first]: the hashes of its n-grams."""
    n = tl.arange(1, LONGEST_MATCH + 1).to(tl.int64)[None, :]
    return tl.cumsum((before + 1) * (n * n * n * MULTIPLIER % WEIGHTS * 2 + 1), 1) & (size - 1)


@triton.jit(do_not_specialize=["text_stride", "size", "depth"])
def match_kernel(
    text_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    indexed_ptr: tl.tensor,
    distance_ptr: tl.tensor,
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
    distance = tl.load(distance_ptr + b).to(tl.int32)
    length = tl.where(tl.load(limits_ptr + b) > 0, tl.load(lengths_ptr + b), 0).to(tl.int32)
    back = tl.arange(0, LONGEST_MATCH)[None, :]
    is_indexed = back & (back + 1) == 0  # the n-grams whose length is a power of 2
    for start in range(indexed, length, BLOCK):
        at = start + tl.arange(0, BLOCK)[:, None]
        before = tl.load(text_ptr + at - 1 - back, mask=(back < at) & (at < length), other=-1)
        places = positions_ptr + _hashes(before, size)
        tl.atomic_max(places, at + 0 * back, mask=is_indexed & (at < length), sem="relaxed")
    tl.debug_barrier()
    tl.store(indexed_ptr + b, tl.maximum(indexed, length))

    ending = tl.load(text_ptr + length - 1 - back, mask=back < length, other=-1)
    places = positions_ptr + _hashes(ending, size)
    starts = tl.load(places, mask=is_indexed & (back < length), other=0, volatile=True)
    again = tl.where((distance > 0) & (length > 0), length - distance, 0)
    starts = tl.trans(tl.where(is_indexed, starts, again))
    earlier = tl.load(text_ptr + starts - 1 - back, mask=back < starts, other=-2)
    commons = tl.min(tl.where(earlier == ending, LONGEST_MATCH, back), 1, keep_dims=True)
    beyond = tl.sum((earlier == ending).to(tl.int32), 1, keep_dims=True) - commons
    commons += tl.where(beyond >= LONGEST_MATCH // 2, beyond // 4, 0)  # `tables.match_length`
    common = tl.max(commons)
    found = tl.max(tl.where(commons == common, starts, 0))
    tl.store(distance_ptr + b, length - found, mask=common > 0)

    steps = tl.arange(0, DEPTH)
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
