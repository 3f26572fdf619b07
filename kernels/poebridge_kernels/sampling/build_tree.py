"""build_tree: the likeliest prefixes under the drafter, laid out depth first.

A prefix's score is the sum of its tokens' log q. A node's children come from one row of offers: that of its
depth; or the node's own, if a conditional drafter has read it; or, for the lookup, the entry of its last two
tokens. Every node has one best child still to add, the next offer of that row, and the best of those is the
next node. A `Match` offers one more child, to the last node that has followed it: its tip.

One program holds a sequence's whole tree in registers, with lane n for the n-th node that was added.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..lookup.recycle import entry_after
from ..lookup.tables import Match, Successors
from ..outputs import Expanded, Tree
from .rows import INF
from .top_tokens import Offers, top_tokens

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


@triton.jit(do_not_specialize=["rows", "positions", "children", "reach"])
def build_tree_kernel(
    offers_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    expanded_tokens_ptr: tl.tensor,  # this and the next are None unless the drafter is conditional
    expanded_parents_ptr: tl.tensor,
    match_ptr: tl.tensor,  # this and the next two are None without a match
    match_log_chances_ptr: tl.tensor,
    context_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # None unless the offers are the lookup's
    tokens_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    draft_rows_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    children: tl.tensor,
    reach: tl.tensor,  # the match's tokens
    BRANCHES: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    offers_ptr += b * positions * children
    log_q_ptr += b * positions * children
    limit = tl.minimum(tl.maximum(tl.load(limits_ptr + b), 0), rows).to(tl.int32)
    lanes = tl.arange(0, NODES)
    if expanded_tokens_ptr is not None:
        listed, is_listed = b * positions + lanes, lanes < positions
        expanded_tokens = tl.load(expanded_tokens_ptr + listed, mask=is_listed, other=-1).to(tl.int32)
        expanded_parents = tl.load(expanded_parents_ptr + listed, mask=is_listed, other=-1).to(tl.int32)

    size = tl.minimum(limit, 1)
    score = tl.where(lanes < size, 0.0, -INF)  # a lane that holds no node yet can have no child
    depth = tl.zeros([NODES], tl.int32)
    draft_row = tl.zeros([NODES], tl.int32)
    taken = tl.zeros([NODES], tl.int32)  # how many of its row's offers it has had
    token = tl.full([NODES], -1, tl.int32)
    row = tl.zeros([NODES], tl.int32)  # its place in depth-first order
    end = tl.full([NODES], 1, tl.int32)  # the row after its last descendant
    parent_row = tl.full([NODES], -1, tl.int32)
    guess = tl.full([NODES], -1, tl.int32)  # the match's next token, for a node that has followed it
    tip, matched = tl.zeros([], tl.int32), tl.full([], -INF, tl.float32)  # the score of the tip's child
    if match_ptr is not None:
        match_ptr += b * reach
        match_log_chances_ptr += b * reach
        guess = tl.where(lanes == 0, tl.load(match_ptr).to(tl.int32), guess)
        matched = tl.load(match_log_chances_ptr, mask=limit > 1, other=-INF)
    if keys_ptr is not None:
        keys_ptr += b * (positions - 1)
        root = tl.load(context_ptr + b * 2 + 1).to(tl.int32)
        token = tl.where(lanes == 0, root, token)
        draft_row += entry_after(keys_ptr, tl.load(context_ptr + b * 2), root, positions - 1)

    best, parent = _best_offer(log_q_ptr, score, depth, draft_row, taken, limit, positions, children)
    while (size < rows) & (tl.maximum(best, matched) > -INF):
        follows = matched > best
        best, parent = tl.maximum(best, matched), tl.where(follows, tip, parent)
        offered_by, new_depth = _of(draft_row, parent), _of(depth, parent) + 1
        place = offered_by * children + _of(taken, parent)
        new_token = tl.load(offers_ptr + place, mask=~follows, other=-1)
        taken += (lanes == tl.where(follows, -1, parent)).to(tl.int32)
        is_guess = follows
        if match_ptr is not None:
            guessed = _of(guess, parent)
            new_token = tl.where(follows, guessed, new_token)
            is_guess = new_token == guessed

        if ~is_guess | (parent == tip):  # or else the match has added this node already
            # It goes after its parent's other descendants, and pushes all later rows down by one.
            new_row, under = _of(end, parent), _of(row, parent)
            is_ancestor = (row <= under) & (end >= new_row)
            is_later = row >= new_row
            is_new = lanes == size
            end = tl.where(is_new, new_row + 1, end + (is_ancestor | is_later).to(tl.int32))
            row = tl.where(is_new, new_row, row + is_later.to(tl.int32))
            parent_row = tl.where(is_new, under, parent_row + (parent_row >= new_row).to(tl.int32))
            if keys_ptr is not None:
                own_row = entry_after(keys_ptr, _of(token, parent), new_token, positions - 1)
            elif expanded_tokens_ptr is not None:
                is_same = (expanded_parents == offered_by) & (expanded_tokens == new_token)
                own_row = tl.min(tl.where(is_same, lanes, positions))
            else:
                own_row = tl.minimum(new_depth, positions)
            draft_row = tl.where(is_new, own_row, draft_row)
            token = tl.where(is_new, new_token, token)
            depth = tl.where(is_new, new_depth, depth)
            score = tl.where(is_new, best, score)
            if not BRANCHES:
                score = tl.where(is_new, score, -INF)
                matched = tl.full([], -INF, tl.float32)
            if match_ptr is not None:
                goes_on = is_guess & (new_depth < reach) & (new_depth + 1 < limit)
                next_guess = tl.load(match_ptr + new_depth, mask=goes_on, other=-1).to(tl.int32)
                chance = tl.load(match_log_chances_ptr + new_depth, mask=goes_on, other=-INF)
                guess = tl.where(is_new, next_guess, guess)
                tip, matched = tl.where(is_guess, size, tip), tl.where(is_guess, best + chance, matched)
            size += 1
        best, parent = _best_offer(log_q_ptr, score, depth, draft_row, taken, limit, positions, children)

    real = lanes < size
    places = b * rows + tl.where(real, row, lanes)  # idle lanes write the padding
    tl.store(tokens_ptr + places, tl.where(depth > 0, token, -1), mask=lanes < rows)
    tl.store(parents_ptr + places, parent_row, mask=lanes < rows)
    tl.store(depths_ptr + places, depth, mask=lanes < rows)
    tl.store(ends_ptr + places, tl.where(real, end, 0), mask=lanes < rows)
    tl.store(draft_rows_ptr + places, draft_row if keys_ptr is None else 0, mask=lanes < rows)
    tl.store(sizes_ptr + b, size)


def build_tree(
    logits: torch.Tensor,  # [B, R, V]
    rows: int,
    children: int,  # the most that the drafter offers to a node; 1 to V. With 1, the tree is one path
    limits: torch.Tensor,  # [B]: the most tokens in a chunk; 0 gives no tree at all
    stops: torch.Tensor,  # [B, V] bool
    expanded: Expanded | None = None,  # whose logits these are, with R <= rows; None: one row for each depth
    match: Match | None = None,
) -> Tree:
    return _grow(top_tokens(logits, children, stops), rows, children > 1, limits, expanded, match, None)


def lookup_tree(table: Successors, match: Match, rows: int, branches: bool, limits: torch.Tensor) -> Tree:
    """A tree with no drafter, and so with no rows of a drafter's."""
    offers = Offers(table.tokens, table.log_chances, limits.new_empty(len(limits), 0, dtype=torch.bool))
    return _grow(offers, rows, branches, limits, None, match, table.keys)


def _grow(
    offers: Offers,
    rows: int,
    branches: bool,
    limits: torch.Tensor,
    expanded: Expanded | None,
    match: Match | None,
    keys: torch.Tensor | None,
) -> Tree:
    batch, positions, children = offers.tokens.shape
    tokens, parents, depths, ends, draft_rows = (limits.new_empty(batch, rows) for _ in range(5))
    sizes = limits.new_empty(batch)
    nodes = max(32, triton.next_power_of_2(rows))
    build_tree_kernel[(batch,)](
        offers.tokens,
        offers.log_q,
        limits,
        *(expanded or (None, None)),
        *(match or (None, None, None)),
        keys,
        tokens,
        parents,
        depths,
        ends,
        draft_rows,
        sizes,
        rows,
        positions,
        children,
        0 if match is None else match.tokens.shape[1],
        BRANCHES=branches,
        NODES=nodes,
        num_warps=triton.cdiv(nodes, NODES_PER_WARP),
        **OPTIONS,
    )
    return Tree(tokens, parents, depths, ends, sizes, offers.broken, draft_rows)
