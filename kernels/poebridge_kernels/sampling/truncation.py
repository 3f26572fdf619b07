"""Top-k, top-p and min-p as one threshold per row, found without sorting.

Each of them keeps the logits at or above some value. Tile statistics give a lower bound on that value,
which rules out most tiles unread. A bisection over the remaining (live) tiles then finds it exactly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..layout import Setting
from .rows import INF, Row, load_row, mass, sharpness

TOP_K = tl.constexpr(Setting.TOP_K.value)
TOP_P = tl.constexpr(Setting.TOP_P.value)
MIN_P = tl.constexpr(Setting.MIN_P.value)
LOWEST = tl.constexpr(-3.4028234663852886e38)
GATHER_BLOCK = 4096  # logits that one step of the bisection loads at a time


class LiveTiles(NamedTuple):
    """The tiles that can hold a kept token, listed in ascending order."""

    ptr: tl.tensor
    number: tl.tensor
    nowhere: tl.tensor  # a tile past the row, which loads as -inf


@triton.jit
def _bound(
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
        threshold = _bound(tile_max, masses, row_max, scale, lowest_max, top_k, TILE, True)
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
    slots = start + tl.arange(0, GATHER)
    tiles = tl.load(live.ptr + slots, mask=slots < live.number, other=live.nowhere)
    return load_row(row, tiles[:, None] * TILE + tl.arange(0, TILE)[None, :], MIXED), tiles


@triton.jit
def search(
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
    high = row_max
    while low < high:
        pivot = 0.5 * low + 0.5 * high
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
def _kept_masses(
    row: Row,
    live: LiveTiles,
    kept_ptr: tl.tensor,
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
        sums = tl.sum(tl.where(x >= threshold, mass(x, row_max, scale), 0.0), 1)
        tl.store(kept_ptr + tiles, sums, mask=tiles < live.nowhere)
    tl.debug_barrier()
    return tl.load(kept_ptr + tl.arange(0, tile_max.shape[0]), mask=tile_max >= threshold, other=0.0)


@triton.jit
def truncate(
    row: Row,
    tile_max: tl.tensor,
    masses: tl.tensor,
    row_max: tl.tensor,
    sum_exp: tl.tensor,
    temperature: tl.tensor,
    settings_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    MIXED: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tuple:
    """Return the row's threshold and each tile's kept mass. `scratch_ptr` is int32 [2, TILES]."""
    TILES: tl.constexpr = tile_max.shape[0]
    top_k = tl.load(settings_ptr + TOP_K)
    top_p = tl.load(settings_ptr + TOP_P)
    min_p = tl.load(settings_ptr + MIN_P)
    scale = sharpness(temperature)
    min_p_threshold = tl.maximum(row_max + temperature * tl.log(min_p), LOWEST)

    threshold = min_p_threshold
    if top_k > 0:
        threshold = top_k_bound(tile_max, masses, row_max, scale, top_k, TILE)
    elif top_p < 1:
        negligible = tl.maximum(row_max - 40 * temperature, LOWEST)  # under 1e-10 of the mass lies below
        threshold = _bound(tile_max, masses, row_max, scale, negligible, top_p * sum_exp, TILE, False)

    live = list_live(tile_max, threshold, scratch_ptr)
    kept_ptr = (scratch_ptr + TILES).to(tl.pointer_type(tl.float32))

    if top_k > 0:
        threshold = search(row, live, row_max, scale, threshold, top_k, MIXED, TILE, GATHER, True)
        if top_p < 1:
            sum_exp = tl.sum(
                _kept_masses(row, live, kept_ptr, tile_max, row_max, scale, threshold, MIXED, TILE, GATHER)
            )
    if top_p < 1:
        threshold = search(row, live, row_max, scale, threshold, top_p * sum_exp, MIXED, TILE, GATHER, False)
    threshold = tl.maximum(threshold, min_p_threshold)
    return threshold, _kept_masses(
        row, live, kept_ptr, tile_max, row_max, scale, threshold, MIXED, TILE, GATHER
    )
