"""From a row's tile statistics to its `RowStats`, and from those to a token."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS, register_limit
from ..layout import RowStats
from . import rows, search, spread, truncation
from .rows import INF, Row, Tiling, load_row, mass, sharpness
from .spread import Workspace

TRUNCATED_WARPS, PLAIN_WARPS = 8, 4


def search_options(
    tiles: Tiling, truncates: bool, device: torch.device, registers: int = 128
) -> dict[str, int]:
    """Compile-time arguments of any kernel that holds a row's tile statistics, and reads some tiles again.

    With 128 registers, two programs fit on an SM.
    """
    return {
        "TILE": tiles.tile,
        "TILES": tiles.tiles,
        "GATHER": search.gather(tiles),
        "num_warps": TRUNCATED_WARPS if truncates else PLAIN_WARPS,
        **register_limit(device, registers),
    }


def finalize_rows(
    launch: Callable[..., Any],
    tile_stats: torch.Tensor,
    truncates: bool,
    logits: torch.Tensor,
    d: torch.Tensor | None = None,  # if the rows are mixed
) -> None:
    """Launch a kernel that calls `finalize_row`; then again, for the rows whose search had to be spread."""
    tiles = rows.tiling(logits.shape[-1], truncates)
    work = spread.workspace(tile_stats, tiles, truncates)
    options = {"TRUNCATES": truncates, **search_options(tiles, truncates, logits.device), **OPTIONS}
    launch(work=work, resumes=0, **options)
    if spread.has_jobs(tiles, truncates):
        spread.run(work, tiles, rows.readable_width(logits, logits if d is None else d), logits, d)
        launch(work=work, resumes=1, **options)


@triton.jit
def finalize_row(
    row: Row,
    tile_max: tl.tensor,
    sums: tl.tensor,
    temperature: tl.tensor,
    settings_ptr: tl.tensor,
    work: Workspace,
    index: tl.tensor,
    resumes: tl.tensor,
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
            if resumes:
                threshold = spread.finished(work)[0]
                masses = search.load_kept(work.lists + index * (2 * tile_max.shape[0]), tile_max, threshold)
            else:
                threshold, masses = truncation.truncate(
                    row,
                    tile_max,
                    masses,
                    row_max,
                    sum_exp,
                    temperature,
                    settings_ptr,
                    work,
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
    work: Workspace,
    index: tl.tensor,
    resumes: tl.tensor,
    TRUNCATES: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tuple:
    """`finalize_row` for a MIXED row. An empty bridge becomes the target's row: its `draft_weight` is 0."""
    weight = row.weight
    if resumes:
        weight = spread.finished(work)[1]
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
        mixed, tile_max, sums, temperature, settings_ptr, work, index, resumes, True, TRUNCATES, TILE, GATHER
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
