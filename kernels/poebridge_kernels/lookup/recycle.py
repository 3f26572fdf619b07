"""recycle: enter the likeliest tokens of a scored tree's rows, the rejected ones too, into `Successors`.

Rows that want the same entry claim it by an atomic maximum, so the result does not depend on timing. A kept
row goes before a rejected one, and an earlier row before a later one.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS, register_limit
from ..outputs import Tree
from ..sampling.rows import INF
from . import tables
from .tables import Successors

MULTIPLIER, FLATTENING = tl.constexpr(tables.MULTIPLIER), tl.constexpr(tables.FLATTENING)
TOKEN_BITS, KEY_BITS = tl.constexpr(tables.TOKEN_BITS), tl.constexpr(tables.KEY_BITS)
TOKEN_MASK, KEY_MASK = tl.constexpr(2**tables.TOKEN_BITS - 1), tl.constexpr(2**tables.KEY_BITS - 1)
AFTER_PAIR, AFTER_TOKEN = tl.constexpr(tables.AFTER_PAIR), tl.constexpr(tables.AFTER_TOKEN)


@triton.jit
def _place(previous: tl.tensor, token: tl.tensor, entries: tl.tensor) -> tl.tuple:
    """`tables.key_of` and `tables.entry_of`."""
    shifted = previous.to(tl.int64) + 1
    return (shifted << TOKEN_BITS) + token + 1, (shifted * MULTIPLIER + token) & (entries - 1)


@triton.jit
def entry_after(keys_ptr: tl.tensor, previous: tl.tensor, token: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """The pair's entry, or else the token's, or else the last."""
    pair_key, pair = _place(previous, token, entries)
    own_key, own = _place(tl.full([], -1, tl.int64), token, entries)
    has_pair = tl.load(keys_ptr + pair) & KEY_MASK == pair_key
    has_own = tl.load(keys_ptr + own) & KEY_MASK == own_key
    return tl.where(has_pair, pair, tl.where(has_own, own, entries)).to(tl.int32)


@triton.jit
def _ranked(counts_ptr: tl.tensor, tokens: tl.tensor, real: tl.tensor) -> tl.tensor:
    counts = tl.load(counts_ptr + tokens, mask=real, other=0, volatile=True).to(tl.int64)
    return tl.where(real, (counts << TOKEN_BITS) + tokens, -1)


@triton.jit(do_not_specialize=["nodes", "steps", "children", "entries", "vocab"])
def recycle_kernel(
    keys_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    log_chances_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    offers_ptr: tl.tensor,
    log_p_ptr: tl.tensor,
    tree_tokens_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    context_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    nodes: tl.tensor,
    steps: tl.tensor,
    children: tl.tensor,
    entries: tl.tensor,
    vocab: tl.tensor,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    CHILDREN: tl.constexpr,
) -> None:
    """Each row has two lanes: an even one for its pair of tokens, and an odd one for its own token."""
    b = tl.program_id(0).to(tl.int64)
    keys_ptr += b * entries
    tokens_ptr += b * (entries + 1) * children
    log_chances_ptr += b * (entries + 1) * children
    counts_ptr += b * vocab
    lanes, ranks, depths = tl.arange(0, LANES), tl.arange(0, CHILDREN), tl.arange(0, STEPS)
    row, is_pair = lanes // 2, lanes % 2 == 0
    n = b * nodes + row
    end = tl.load(ends_ptr + n, mask=row < nodes, other=0)
    real = (end > 0) & (tl.load(log_p_ptr + n * children, mask=end > 0, other=-INF) > -INF)

    root = tl.load(context_ptr + b * 2 + 1)
    parent = tl.load(parents_ptr + n, mask=real, other=-1)
    token = tl.where(row == 0, root, tl.load(tree_tokens_ptr + n, mask=real, other=0))
    previous = tl.load(tree_tokens_ptr + b * nodes + parent, mask=parent > 0, other=0)
    previous = tl.where(row == 0, tl.load(context_ptr + b * 2), tl.where(parent == 0, root, previous))
    key, entry = _place(tl.where(is_pair, previous, -1), token, entries)
    last = tl.max(tl.load(paths_ptr + b * steps + depths, mask=depths < steps, other=-1))
    priority = tl.where((row <= last) & (last < end), 511, 255) - lanes
    claim = (priority.to(tl.int64) << KEY_BITS) + key

    listed = real[:, None] & (ranks < children)[None, :]
    log_p = tl.load(log_p_ptr + n[:, None] * children + ranks[None, :], mask=listed, other=-INF)
    offers = tl.load(offers_ptr + n[:, None] * children + ranks[None, :], mask=log_p > -INF, other=0)
    likeliest = tl.load(offers_ptr + n * children, mask=real, other=0)
    common = tl.load(tokens_ptr + entries * children + ranks, mask=ranks < children, other=0)
    tl.store(keys_ptr + entry, 0, mask=real)
    tl.atomic_add(counts_ptr + likeliest, 1, mask=real & is_pair, sem="relaxed")
    tl.debug_barrier()
    tl.atomic_max(keys_ptr + entry, claim, mask=real, sem="relaxed")
    tl.debug_barrier()
    wins = tl.load(keys_ptr + entry, mask=real, other=0, volatile=True) == claim

    shares = tl.exp(log_p * FLATTENING)
    shares *= (tl.where(is_pair, AFTER_PAIR, AFTER_TOKEN) / tl.sum(shares, 1))[:, None]
    places = entry[:, None] * children + ranks[None, :]
    tl.store(tokens_ptr + places, offers, mask=listed & wins[:, None])
    tl.store(log_chances_ptr + places, tl.log(shares), mask=listed & wins[:, None])

    # Counts only rise, so the commonest tokens are among the old ones and those just counted.
    old, new = _ranked(counts_ptr, common, ranks < children), _ranked(counts_ptr, likeliest, real)
    for rank in range(tl.max(real.to(tl.int32)) * children):
        best = tl.maximum(tl.max(old), tl.max(new))
        tl.store(tokens_ptr + entries * children + rank, best & TOKEN_MASK)
        old, new = tl.where(old == best, -1, old), tl.where(new == best, -1, new)


def recycle(
    table: Successors,
    offers: torch.Tensor,  # [B * N, children]: from `likeliest`, like the next
    log_p: torch.Tensor,
    tree: Tree,
    context: torch.Tensor,  # the round's `Match`'s
    paths: torch.Tensor,  # [B, n]: the kept rows, then -1
) -> None:
    (batch, nodes), children = tree.tokens.shape, offers.shape[1]
    recycle_kernel[(batch,)](
        *table,
        offers,
        log_p,
        tree.tokens,
        tree.parents,
        tree.ends,
        context,
        paths,
        nodes,
        paths.shape[1],
        children,
        table.keys.shape[1],
        table.counts.shape[1],
        LANES=2 * min(max(16, triton.next_power_of_2(nodes)), tables.RECYCLED_ROWS),
        STEPS=max(32, triton.next_power_of_2(paths.shape[1])),
        CHILDREN=triton.next_power_of_2(children),
        **register_limit(paths.device, 255),
        **OPTIONS,
    )
