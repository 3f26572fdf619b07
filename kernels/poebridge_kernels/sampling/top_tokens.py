"""The first half of build_tree: each position's likeliest tokens, in order, without sorting its row.

Top-k's search finds the logit of the last token to take. Only the tokens at or above it are ranked.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from . import draft, rows, search
from .finalize import search_options
from .rows import INF, LOG2E, Row
from .search import LiveTiles

RANK_BLOCK = 4096  # comparisons at a time


class Offers(NamedTuple):
    """The tokens that each position offers to the tree, likeliest first."""

    tokens: torch.Tensor  # int32 [B, R, children]
    log_q: torch.Tensor  # log softmax(d); -inf once the position has no more to offer
    broken: torch.Tensor  # [B, R] bool


class Shortlist(NamedTuple):
    """Token ids [2, CHILDREN]: those above the threshold, and those at it. Each half ascends."""

    ptr: tl.tensor
    above: tl.tensor  # how many lie above
    length: tl.tensor  # how many to take in all, so that ties go to the lowest ids


@triton.jit
def _shortlist(
    row: Row,
    live: LiveTiles,
    threshold: tl.tensor,
    ptr: tl.tensor,
    children: tl.tensor,
    CHILDREN: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
) -> Shortlist:
    above, tied = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, live.number, GATHER):
        x, tiles = search.load_live(row, live, start, False, TILE, GATHER)
        x = tl.reshape(x, [GATHER * TILE])
        tokens = tl.reshape(tiles[:, None] * TILE + tl.arange(0, TILE)[None, :], [GATHER * TILE])
        # One scan counts both kinds: those above in its low 16 bits, and ties in its high ones.
        kinds = (x > threshold).to(tl.int32) + ((x == threshold).to(tl.int32) << 16)
        before = tl.cumsum(kinds, 0) - kinds
        place = tl.where(x > threshold, above + (before & 0xFFFF), CHILDREN + tied + (before >> 16))
        tl.store(ptr + place, tokens, mask=(x >= threshold) & (place < 2 * CHILDREN))
        found = tl.sum(kinds)
        above += found & 0xFFFF
        tied += found >> 16
    tl.debug_barrier()
    return Shortlist(ptr, above, tl.minimum(above + tied, children))


@triton.jit
def _load_listed(
    row: Row, listed: Shortlist, stops_ptr: tl.tensor, places: tl.tensor, CHILDREN: tl.constexpr
) -> tl.tuple:
    """The tokens at these places, and their logits; -inf past the end, and for a stop id."""
    inside = places < listed.length
    halves = tl.where(places < listed.above, places, CHILDREN + places - listed.above)
    tokens = tl.load(listed.ptr + halves, mask=inside, other=0)
    offered = inside if stops_ptr is None else inside & (tl.load(stops_ptr + tokens) == 0)
    return tokens, tl.where(offered, tl.load(row.ptr + tokens).to(tl.float32), -INF)


@triton.jit(do_not_specialize=["positions", "children", "vocab"])
def top_tokens_kernel(
    d_ptr: tl.tensor,
    stops_ptr: tl.tensor,  # or None
    tiles_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    broken_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    positions: tl.tensor,
    children: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    CHILDREN: tl.constexpr,
    RIVALS: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    d_ptr += n // positions * d_batch_stride + n % positions * d_row_stride
    if stops_ptr is not None:
        stops_ptr += n // positions * vocab
    scratch_ptr += n * (TILES + 2 * CHILDREN)
    tokens_ptr += n * children
    log_q_ptr += n * children
    places = tl.arange(0, CHILDREN)
    row = Row(d_ptr, d_ptr, tl.full([], 1.0, tl.float32), vocab, width)
    tile_max, sums = rows.load_tiles(tiles_ptr + n * (2 * TILES), vocab, TILE, TILES)
    row_max = tl.max(tile_max)
    masses = rows.tile_masses(tile_max, sums, row_max, LOG2E)
    sum_exp = tl.sum(masses)
    sound = sum_exp > 0
    tl.store(broken_ptr + n, ~sound)

    if sound:
        goal = children.to(tl.float32)
        threshold = search.top_k_bound(tile_max, masses, row_max, LOG2E, goal, TILE)
        live = search.list_live(tile_max, threshold, scratch_ptr)
        threshold = search.bisect(row, live, row_max, LOG2E, threshold, goal, False, TILE, GATHER, True)
        listed = _shortlist(row, live, threshold, scratch_ptr + TILES, children, CHILDREN, TILE, GATHER)

        # A token's rank is the number of its rivals that beat it. Equal logits are listed by id.
        tokens, x = _load_listed(row, listed, stops_ptr, places, CHILDREN)
        ranks = tl.zeros([CHILDREN], tl.int32)
        for start in range(0, children, RIVALS):
            rivals = start + tl.arange(0, RIVALS)
            _, rival_x = _load_listed(row, listed, stops_ptr, rivals, CHILDREN)
            wins_tie = (rival_x[None, :] == x[:, None]) & (rivals[None, :] < places[:, None])
            ranks += tl.sum(((rival_x[None, :] > x[:, None]) | wins_tie).to(tl.int32), 1)
        tl.store(tokens_ptr + ranks, tokens, mask=places < children)
        tl.store(log_q_ptr + ranks, x - row_max - tl.log(sum_exp), mask=places < children)
    else:
        tl.store(log_q_ptr + places, -INF, mask=places < children)


def top_tokens(logits: torch.Tensor, children: int, stops: torch.Tensor | None) -> Offers:
    """The `children` likeliest tokens in each row of logits [B, R, V], less those in stops [B, V]."""
    batch, positions, vocab = logits.shape
    tiles = rows.tiling(vocab, True)
    tile_stats = draft.sweep(logits, logits.new_ones(batch, 1, dtype=torch.float32), tiles)
    block = max(32, triton.next_power_of_2(children))
    scratch = logits.new_empty(batch, positions, tiles.tiles + 2 * block, dtype=torch.int32)
    offers = Offers(
        tokens=logits.new_empty(batch, positions, children, dtype=torch.int32),
        log_q=logits.new_empty(batch, positions, children, dtype=torch.float32),
        broken=logits.new_empty(batch, positions, dtype=torch.bool),
    )
    top_tokens_kernel[(batch * positions,)](
        logits,
        stops,
        tile_stats,
        scratch,
        *offers,
        *logits.stride()[:2],
        positions,
        children,
        vocab,
        rows.readable_width(logits),
        CHILDREN=block,
        RIVALS=min(block, RANK_BLOCK // block),
        **search_options(tiles, True, logits.device, 255),  # its few programs need not share an SM
        **OPTIONS,
    )
    return offers


def likeliest(logits: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For rows [R, V]: the n likeliest tokens and their log-probabilities. A broken row's are not finite."""
    tokens, log_q, _ = top_tokens(logits[None], n, None)
    return tokens[0], log_q[0]
