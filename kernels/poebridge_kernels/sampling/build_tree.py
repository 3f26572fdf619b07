"""build_tree: the likeliest prefixes under the drafter, laid out depth first.

A prefix's score is the sum of its tokens' log q. A node's children come from one row of the drafter's logits:
that of its depth, or, for a causal drafter, the node's own if the drafter has read it. Every node has one
best child still to add, the next offer of that row, and the best of those is the next node.
One program holds a sequence's whole tree in registers, with lane n for the n-th node that was added.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..outputs import Expanded, Tree
from .rows import INF
from .top_tokens import top_tokens

NODES_PER_WARP = 256  # up to here, a step needs no barrier


@triton.jit
def _best_offer(
    log_q_ptr: tl.tensor,
    score: tl.tensor,
    depth: tl.tensor,
    draft_row: tl.tensor,
    taken: tl.tensor,
    limit: tl.tensor,
    positions: tl.tensor,
    children: tl.tensor,
) -> tl.tuple:
    """The score of the best node still to add, and its parent's lane. Of equals, the oldest parent wins."""
    can_grow = (depth + 1 < limit) & (draft_row < positions) & (taken < children)
    offers = score + tl.load(log_q_ptr + draft_row * children + taken, mask=can_grow, other=-INF)
    best = tl.max(offers)
    lanes = tl.arange(0, score.shape[0])
    return best, tl.min(tl.where(offers == best, lanes, score.shape[0]))


@triton.jit
def _of(x: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == lane, x, 0))


@triton.jit(do_not_specialize=["rows", "positions", "children"])
def build_tree_kernel(
    offers_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    expanded_tokens_ptr: tl.tensor,  # this and the next are None where rows go by depth
    expanded_parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    draft_rows_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    children: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    offers_ptr += b * positions * children
    log_q_ptr += b * positions * children
    limit = tl.minimum(tl.maximum(tl.load(limits_ptr + b), 0), positions + 1).to(tl.int32)
    lanes = tl.arange(0, NODES)
    if expanded_tokens_ptr is not None:
        listed, is_listed = b * positions + lanes, lanes < positions
        expanded_tokens = tl.load(expanded_tokens_ptr + listed, mask=is_listed, other=-1).to(tl.int32)
        expanded_parents = tl.load(expanded_parents_ptr + listed, mask=is_listed, other=-1).to(tl.int32)

    size = tl.minimum(limit, 1)
    score = tl.where(lanes < size, 0.0, -INF)  # a lane that holds no node yet can have no child
    depth = tl.zeros([NODES], tl.int32)
    draft_row = tl.zeros([NODES], tl.int32)
    taken = tl.zeros([NODES], tl.int32)  # how many children it has
    offer = tl.zeros([NODES], tl.int32)  # where its token is listed
    row = tl.zeros([NODES], tl.int32)  # its place in depth-first order
    end = tl.full([NODES], 1, tl.int32)  # the row after its last descendant
    parent_row = tl.full([NODES], -1, tl.int32)

    best, parent = _best_offer(log_q_ptr, score, depth, draft_row, taken, limit, positions, children)
    while (size < rows) & (best > -INF):
        # The new node goes after its parent's other descendants, and pushes all later rows down by one.
        new_row, under = _of(end, parent), _of(row, parent)
        is_ancestor = (row <= under) & (end >= new_row)
        is_later = row >= new_row
        is_new = lanes == size
        end = tl.where(is_new, new_row + 1, end + (is_ancestor | is_later).to(tl.int32))
        row = tl.where(is_new, new_row, row + is_later.to(tl.int32))
        parent_row = tl.where(is_new, under, parent_row + (parent_row >= new_row).to(tl.int32))
        offered_by = _of(draft_row, parent)
        new_offer = offered_by * children + _of(taken, parent)
        offer = tl.where(is_new, new_offer, offer)
        if expanded_tokens_ptr is None:
            depth = tl.where(is_new, offered_by + 1, depth)
            draft_row = depth
        else:
            depth = tl.where(is_new, _of(depth, parent) + 1, depth)
            is_same = (expanded_parents == offered_by) & (expanded_tokens == tl.load(offers_ptr + new_offer))
            draft_row = tl.where(is_new, tl.min(tl.where(is_same, lanes, positions)), draft_row)
        score = tl.where(is_new, best, score)
        taken += (lanes == parent).to(tl.int32)
        size += 1
        best, parent = _best_offer(log_q_ptr, score, depth, draft_row, taken, limit, positions, children)

    real = lanes < size
    places = b * rows + tl.where(real, row, lanes)  # idle lanes write the padding
    tl.store(tokens_ptr + places, tl.load(offers_ptr + offer, mask=depth > 0, other=-1), mask=lanes < rows)
    tl.store(parents_ptr + places, parent_row, mask=lanes < rows)
    tl.store(depths_ptr + places, depth, mask=lanes < rows)
    tl.store(ends_ptr + places, tl.where(real, end, 0), mask=lanes < rows)
    tl.store(draft_rows_ptr + places, draft_row, mask=lanes < rows)
    tl.store(sizes_ptr + b, size)


def build_tree(
    logits: torch.Tensor,  # [B, R, V]
    rows: int,
    children: int,  # the most that a node may have; 1 to V
    limits: torch.Tensor,  # [B]: the most tokens in a chunk; 0 gives no tree at all
    stops: torch.Tensor,  # [B, V] bool
    expanded: Expanded | None = None,  # whose logits these are, with R <= rows; None: one row for each depth
) -> Tree:
    batch, positions, _ = logits.shape
    offers = top_tokens(logits, children, stops)
    tokens, parents, depths, ends, draft_rows = (limits.new_empty(batch, rows) for _ in range(5))
    sizes = limits.new_empty(batch)
    nodes = max(32, triton.next_power_of_2(rows))
    build_tree_kernel[(batch,)](
        offers.tokens,
        offers.log_q,
        limits,
        *(expanded or (None, None)),
        tokens,
        parents,
        depths,
        ends,
        draft_rows,
        sizes,
        rows,
        positions,
        children,
        NODES=nodes,
        num_warps=triton.cdiv(nodes, NODES_PER_WARP),
        **OPTIONS,
    )
    return Tree(tokens, parents, depths, ends, sizes, offers.broken, draft_rows)
