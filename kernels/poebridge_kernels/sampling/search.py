"""A threshold's search within one program, for rows whose kept tokens lie in few tiles.

Tile statistics give a lower bound on the threshold, which rules out most tiles unread. A bisection over the
remaining (live) tiles then finds it exactly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import INF, Row, Tiling, load_row, mass

LOWEST = tl.constexpr(-3.4028234663852886e38)
GATHER_BLOCK = 4096  # logits that one step over the live tiles loads
VALUE_PASSES = tl.constexpr(12)  # later passes halve the number of floats instead, so at most 32 follow


class LiveTiles(NamedTuple):
    """The tiles that can hold a kept token, listed in ascending order."""

    ptr: tl.tensor
    number: tl.tensor
    nowhere: tl.tensor  # a tile past the row, which loads as -inf


def gather(tiles: Tiling) -> int:
    """The tiles in one step."""
    return max(1, min(tiles.tiles, GATHER_BLOCK // tiles.tile))


@triton.jit
def rank_of(x: tl.tensor) -> tl.tensor:
    """A float32's place among all floats, as an int32. Both zeros have rank 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def float_at(rank: tl.tensor) -> tl.tensor:
    size = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def lower_bound(
    tile_max: tl.tensor,
    masses: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    TILE: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Raise `low` as far as tile statistics prove that `goal` tokens (or mass) lie at or above it."""
    max_masses = mass(tile_max, row_max, scale)
    high = row_max
    for _ in range(10):
        pivot = 0.5 * low + 0.5 * high
        if COUNT:
            surely = tl.full(tile_max.shape, 1.0, tl.float32)
        else:  # a tile's other tokens can hide at most TILE - 1 pivots' worth below the pivot
            surely = tl.maximum(max_masses, masses - (TILE - 1) * mass(pivot, row_max, scale))
        enough = tl.sum(tl.where(tile_max >= pivot, surely, 0.0)) >= goal
        low = tl.where(enough, pivot, low)
        high = tl.where(enough, high, pivot)
    return low


@triton.jit
def top_k_bound(
    tile_max: tl.tensor,
    masses: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A value that is no higher than the row's k-th highest logit."""
    finite = tile_max > -INF
    threshold = tl.full([], LOWEST, tl.float32)
    if tl.sum(finite.to(tl.float32)) >= top_k:
        lowest_max = tl.min(tl.where(finite, tile_max, INF))
        threshold = lower_bound(tile_max, masses, row_max, scale, lowest_max, top_k, TILE, True)
    return threshold


@triton.jit
def list_live(tile_max: tl.tensor, threshold: tl.tensor, ptr: tl.tensor) -> LiveTiles:
    """List the tiles that reach the threshold, in int32 [TILES] at `ptr`."""
    TILES: tl.constexpr = tile_max.shape[0]
    alive = (tile_max >= threshold).to(tl.int32)
    tl.store(ptr + tl.cumsum(alive, 0) - 1, tl.arange(0, TILES), mask=alive > 0)
    live = LiveTiles(ptr, tl.sum(alive), TILES)
    tl.debug_barrier()
    return live


@triton.jit
def load_live(
    row: Row,
    live: LiveTiles,
    start: tl.tensor,
    MIXED: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tuple:
    indices = start + tl.arange(0, GATHER)
    tiles = tl.load(live.ptr + indices, mask=indices < live.number, other=live.nowhere)
    return load_row(row, tiles[:, None] * TILE + tl.arange(0, TILE)[None, :], MIXED), tiles


@triton.jit
def bisect(
    row: Row,
    live: LiveTiles,
    row_max: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    MIXED: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The highest logit with `goal` tokens (or mass) at or above it; `low` if there is none.

    Both ends snap to logits of the row, so the search ends exactly, and ties stay in.
    """
    high, passes = row_max, tl.zeros([], tl.int32)
    while low < high:
        median = float_at((rank_of(low).to(tl.int64) + rank_of(high) + 1) >> 1)
        pivot = tl.where(passes < VALUE_PASSES, 0.5 * low + 0.5 * high, median)
        passes += 1
        pivot = tl.where((low < pivot) & (pivot < high), pivot, high)
        reached = tl.zeros([], tl.float32)
        above = high
        below = tl.full([], -INF, tl.float32)
        for start in range(0, live.number, GATHER):
            x, _ = load_live(row, live, start, MIXED, TILE, GATHER)
            kept = x >= pivot
            if COUNT:
                reached += tl.sum(kept.to(tl.float32))
            else:
                reached += tl.sum(tl.where(kept, mass(x, row_max, scale), 0.0))
            above = tl.minimum(above, tl.min(tl.where(kept, x, INF)))
            below = tl.maximum(below, tl.max(tl.where(kept, -INF, x)))
        low = tl.where(reached >= goal, above, low)
        high = tl.where(reached >= goal, high, below)
    return low


@triton.jit
def store_kept(
    live: LiveTiles,
    x: tl.tensor,
    tiles: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
) -> None:
    """Store the kept mass of some tiles, in the float32 [TILES] after the list."""
    sums = tl.sum(tl.where(x >= threshold, mass(x, row_max, scale), 0.0), 1)
    kept_ptr = (live.ptr + live.nowhere).to(tl.pointer_type(tl.float32))
    tl.store(kept_ptr + tiles, sums, mask=tiles < live.nowhere)


@triton.jit
def load_kept(list_ptr: tl.tensor, tile_max: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    TILES: tl.constexpr = tile_max.shape[0]
    kept_ptr = (list_ptr + TILES).to(tl.pointer_type(tl.float32))
    return tl.load(kept_ptr + tl.arange(0, TILES), mask=tile_max >= threshold, other=0.0)


@triton.jit
def kept_masses(
    row: Row,
    live: LiveTiles,
    tile_max: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
    MIXED: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tensor:
    """Every tile's mass at or above `threshold`."""
    tl.debug_barrier()  # an earlier call's loads come before these stores
    for start in range(0, live.number, GATHER):
        x, tiles = load_live(row, live, start, MIXED, TILE, GATHER)
        store_kept(live, x, tiles, row_max, scale, threshold)
    tl.debug_barrier()
    return load_kept(live.ptr, tile_max, threshold)
