"""From a row's tile statistics to its `RowStats`, and from those to a token."""

import torch
import triton
import triton.language as tl

from ..layout import RowStats
from . import rows, truncation
from .rows import INF, Row, Tiling, load_row, mass, sharpness

TRUNCATED_WARPS, PLAIN_WARPS = 8, 4


def launch_options(tiles: Tiling, truncates: bool) -> dict[str, int]:
    """Compile-time arguments of a kernel that calls `finalize_row`."""
    return {"TRUNCATES": truncates, **search_options(tiles, truncates)}


def search_options(tiles: Tiling, truncates: bool) -> dict[str, int]:
    """Those of any kernel that holds a row's tile statistics, and reads some tiles again."""
    return {
        "TILE": tiles.tile,
        "TILES": tiles.tiles,
        "GATHER": max(1, min(tiles.tiles, truncation.GATHER_BLOCK // tiles.tile)),
        "num_warps": TRUNCATED_WARPS if truncates else PLAIN_WARPS,
        "maxnreg": 128,  # two programs fit on an SM; left to choose, ptxas takes fewer registers and spills
    }


def scratch_for(stats: torch.Tensor, truncates: bool) -> torch.Tensor:
    return stats.new_empty(stats.shape if truncates else 1, dtype=torch.int32)


@triton.jit
def finalize_row(
    row: Row,
    tile_max: tl.tensor,
    sums: tl.tensor,
    temperature: tl.tensor,
    settings_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    MIXED: tl.constexpr,
    TRUNCATES: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tuple:
    """Return the row's `RowStats` and each tile's kept mass. A greedy row's token is its `last_token`."""
    vocab = row.vocab
    row_max = tl.max(tile_max)
    masses = rows.tile_masses(tile_max, sums, row_max, sharpness(temperature))
    sum_exp = tl.sum(masses)
    threshold = tl.full([], -INF, tl.float32)
    last_token = vocab - 1
    if sum_exp > 0:
        if temperature == 0:
            tile = tl.min(tl.where(tile_max == row_max, tl.arange(0, tile_max.shape[0]), tile_max.shape[0]))
            cols = tile * TILE + tl.arange(0, TILE)
            last_token = tl.min(tl.where(load_row(row, cols, MIXED) == row_max, cols, vocab))
            threshold = row_max
            sum_exp = tl.full([], 1.0, tl.float32)
        elif TRUNCATES:
            threshold, masses = truncation.truncate(
                row,
                tile_max,
                masses,
                row_max,
                sum_exp,
                temperature,
                settings_ptr,
                scratch_ptr,
                MIXED,
                TILE,
                GATHER,
            )
            sum_exp = tl.sum(masses)
    else:
        sum_exp = tl.full([], float("nan"), tl.float32)
    return RowStats(row_max, sum_exp, threshold, last_token.to(tl.float32), row.weight), masses


@triton.jit
def finalize_bridge(
    row: Row,
    tiles_ptr: tl.tensor,
    temperature: tl.tensor,
    settings_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    TRUNCATES: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tuple:
    """`finalize_row` for a MIXED row. An empty bridge becomes the target's row: its `draft_weight` is 0."""
    weight = row.weight
    tile_max, sums = rows.load_tiles(tiles_ptr, row.vocab, TILE, TILES)
    if (tl.sum(sums) == 0) & (weight > 0):
        weight = tl.zeros([], tl.float32)
        tl.debug_barrier()
        for group in range(tl.cdiv(row.vocab, TILE * GATHER)):
            tiles, cols = rows.group_columns(group, TILE, GATHER)
            a = rows.load_logits(row.ptr, cols, row.vocab, row.width)
            rows.store_tiles(tiles_ptr, a, tiles, sharpness(temperature), TILES)
        tl.debug_barrier()
        tile_max, sums = rows.load_tiles(tiles_ptr, row.vocab, TILE, TILES)
    mixed = Row(row.ptr, row.d_ptr, weight, row.vocab, row.width)
    return finalize_row(
        mixed, tile_max, sums, temperature, settings_ptr, scratch_ptr, True, TRUNCATES, TILE, GATHER
    )


@triton.jit
def draw(
    row: Row,
    stats: RowStats,
    masses: tl.tensor,
    temperature: tl.tensor,
    u: tl.tensor,
    MIXED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Inverse CDF with one uniform: first a tile by its kept mass, and then a token within it."""
    token = stats.last_token.to(tl.int32)
    if temperature > 0:
        tile, within = rows.pick(masses, u)
        x = load_row(row, tile * TILE + tl.arange(0, TILE), MIXED)
        kept = tl.where(x >= stats.threshold, mass(x, stats.row_max, sharpness(temperature)), 0.0)
        token = tile * TILE + rows.pick(kept, within)[0]
    return token
