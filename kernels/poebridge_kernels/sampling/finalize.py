"""From a row's tile statistics to its `RowStats`."""

import torch
import triton
import triton.language as tl

from ..layout import RowStats
from . import truncation
from .rows import INF, Row, Tiling, load_row, mass, sharpness

TRUNCATED_WARPS, PLAIN_WARPS = 8, 4


def launch_options(tiles: Tiling, truncates: bool) -> dict[str, int]:
    """Compile-time arguments of a kernel that calls `finalize_row`."""
    return {
        "TRUNCATES": truncates,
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
    # The select keeps the product from fusing into the sum, where lanes would round it differently and
    # then disagree about branches that hold barriers.
    masses = tl.where(sums == 0, 0.0, sums * mass(tile_max, row_max, sharpness(temperature)))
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
