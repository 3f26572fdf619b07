"""Each row's experts, and the reverse: each expert's rows, in tiles whose number depends on no choice."""

import torch
import triton
import triton.language as tl

from ..experts import Routing
from ..launch import OPTIONS

GROUP_BLOCK = 1024  # of the choices, in one step


@triton.jit(do_not_specialize=["tokens"])
def choose_experts_kernel(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # or None
    query_len_ptr: tl.tensor,  # or None
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    row_stride: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    RENORMALISES: tl.constexpr,
) -> None:
    row, ids, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    logits = tl.load(logits_ptr + row * row_stride + ids, mask=ids < EXPERTS, other=-float("inf"))
    masses = tl.exp(logits.to(tl.float32) - tl.max(logits.to(tl.float32)))
    total = tl.sum(masses)  # at least 1, or NaN
    masses = tl.where(total > 0, masses, 0.0)
    chosen, shares = tl.zeros([CHOICE_BLOCK], tl.int32), tl.zeros([CHOICE_BLOCK], tl.float32)
    for rank in tl.static_range(CHOICES):
        most = tl.max(masses)
        best = tl.min(tl.where(masses == most, ids, EXPERT_BLOCK))
        chosen, shares = tl.where(ranks == rank, best, chosen), tl.where(ranks == rank, most, shares)
        masses = tl.where(ids == best, -1.0, masses)
    shares /= total
    if RENORMALISES:
        shares /= tl.sum(shares)
    if scales_ptr is not None:
        shares *= tl.load(scales_ptr + chosen).to(tl.float32)
    if query_len_ptr is not None:
        chosen = tl.where(row % tokens < tl.load(query_len_ptr + row // tokens), chosen, -1)
    tl.store(chosen_ptr + row * CHOICES + ranks, chosen, mask=ranks < CHOICES)
    tl.store(shares_ptr + row * CHOICES + ranks, shares, mask=ranks < CHOICES)


def choose_experts(
    logits: torch.Tensor,  # [B, T, experts], rows evenly spaced
    choices: int,
    renormalises: bool,
    scales: torch.Tensor | None = None,  # of each expert's share
    query_len: torch.Tensor | None = None,  # [B]: the real rows; by default all
) -> Routing:
    """The likeliest by softmax; the lowest id wins a tie. A row with a NaN gets NaN shares."""
    batch, tokens, experts = logits.shape
    rows, shape = logits.view(-1, experts), (batch, tokens, choices)
    found = Routing(rows.new_empty(shape, dtype=torch.int64), rows.new_empty(shape, dtype=torch.float32))
    choose_experts_kernel[(len(rows),)](
        rows,
        scales,
        query_len,
        *found,
        rows.stride(0),
        tokens,
        EXPERTS=experts,
        CHOICES=choices,
        EXPERT_BLOCK=triton.next_power_of_2(experts),
        CHOICE_BLOCK=triton.next_power_of_2(choices),
        RENORMALISES=renormalises,
        num_warps=1,
        **OPTIONS,
    )
    return found


@triton.jit(do_not_specialize=["pairs", "tiles", "size"])
def group_kernel(
    chosen_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    members_ptr: tl.tensor,
    pairs: tl.tensor,
    tiles: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each expert. The pairs of lower experts tell it a tile that those cannot reach."""
    expert, steps = tl.program_id(0), tl.arange(0, BLOCK)
    below, count = 0, 0
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(chosen_ptr + start + steps, mask=start + steps < pairs, other=-1)
        below += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32))
        count += tl.sum((chosen == expert).to(tl.int32))
    first = below // size + tl.minimum(expert, below)
    end = (below + count) // size + tl.minimum(expert + 1, below + count)
    end = tl.where(expert == tl.num_programs(0) - 1, tiles, end)
    used = first + tl.cdiv(count, size)
    for start in range(first, end, BLOCK):
        owners = tl.where(start + steps < used, expert, -1)
        tl.store(owners_ptr + start + steps, owners, mask=start + steps < end)

    place = first * size
    for start in range(0, tl.where(count > 0, pairs, 0), BLOCK):
        is_own = tl.load(chosen_ptr + start + steps, mask=start + steps < pairs, other=-1) == expert
        tl.store(members_ptr + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + steps, mask=is_own)
        place += tl.sum(is_own.to(tl.int32))
    tl.store(members_ptr + place + steps, -1, mask=place + steps < used * size)


def group(chosen: torch.Tensor, experts: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort pairs of a row and an expert, which are the places in `chosen`, into tiles of this size.

    Return each tile's expert [tiles], which is -1 for an unused one, and its pairs [tiles, size], then -1s.
    """
    pairs = chosen.numel()
    tiles = pairs // size + min(experts, pairs)
    owners, members = chosen.new_empty(tiles), chosen.new_empty(tiles, size, dtype=torch.int32)
    group_kernel[(experts,)](chosen, owners, members, pairs, tiles, size, BLOCK=GROUP_BLOCK, **OPTIONS)
    return owners, members
