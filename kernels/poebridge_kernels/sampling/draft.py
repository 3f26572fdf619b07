"""draft: x[k,i] ~ q[k,i] = S(d[i], t[k]), for K temperatures from one read of the drafter's logits."""

from functools import partial

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import SamplingParams
from ..outputs import Draft
from . import rows, spread
from .finalize import draw, finalize_row, finalize_rows
from .rows import SETTINGS, STATS, Row, Tiling

SWEEP_WARPS = 4


@triton.jit(do_not_specialize=["candidates", "window", "vocab"])
def draft_sweep_kernel(
    d_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    b, i = (tl.program_id(0) // window).to(tl.int64), (tl.program_id(0) % window).to(tl.int64)
    tiles, cols = rows.group_columns(tl.program_id(1), TILE, GROUP)
    d = rows.load_logits(d_ptr + b * d_batch_stride + i * d_row_stride, cols, vocab, width)
    for k in range(candidates):
        place = tiles_ptr + ((b * candidates + k) * window + i) * (2 * TILES)
        rows.store_tiles(
            place, d, tiles, rows.sharpness(tl.load(temperatures_ptr + b * candidates + k)), TILES
        )


@triton.jit(do_not_specialize=["candidates", "window", "vocab", "resumes"])
def draft_draw_kernel(
    d_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    work: spread.Workspace,
    resumes: tl.tensor,
    TRUNCATES: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    n = spread.index_for(work, resumes)
    if n < 0:
        return
    b = n // (candidates * window)
    d_ptr += b * d_batch_stride + n % window * d_row_stride
    settings_ptr += b * SETTINGS
    temperature = tl.load(temperatures_ptr + n // window)
    u = tl.load(uniforms_ptr + n).to(tl.float64)
    row = Row(d_ptr, d_ptr, tl.full([], 1.0, tl.float32), vocab, width)
    tile_max, sums = rows.load_tiles(tiles_ptr + n * (2 * TILES), vocab, TILE, TILES)
    stats, masses = finalize_row(
        row,
        tile_max,
        sums,
        temperature,
        settings_ptr,
        work,
        n,
        resumes,
        False,
        TRUNCATES,
        TILE,
        GATHER,
    )
    token = draw(row, stats, masses, temperature, u, False, TILE)
    drawn = tl.load(d_ptr + token).to(tl.float32)
    tl.store(log_q_ptr + n, rows.log_probability(stats, drawn, token, temperature))
    tl.store(tokens_ptr + n, tl.where(stats.sum_exp > 0, token, -1))
    rows.store_stats(stats_ptr + n * STATS, stats)


def _geometry(logits: torch.Tensor, temperatures: torch.Tensor) -> tuple[int, ...]:
    return (*logits.stride()[:2], temperatures.shape[1], *logits.shape[1:], rows.readable_width(logits))


def sweep(logits: torch.Tensor, temperatures: torch.Tensor, tiles: Tiling) -> torch.Tensor:
    """Return tile statistics [B, K, W, (max, sum), tiles] of logits [B, W, V] at temperatures [B, K]."""
    batch, window, _ = logits.shape
    tile_stats = temperatures.new_empty(batch, temperatures.shape[1], window, 2, tiles.tiles)
    draft_sweep_kernel[(batch * window, tiles.programs)](
        logits,
        temperatures,
        tile_stats,
        *_geometry(logits, temperatures),
        TILE=tiles.tile,
        TILES=tiles.tiles,
        GROUP=tiles.group,
        num_warps=SWEEP_WARPS,
        **OPTIONS,
    )
    return tile_stats


def draft(
    logits: torch.Tensor,  # [B, W, V]
    uniforms: torch.Tensor,  # [B, K, W]
    params: SamplingParams,
) -> Draft:
    temperatures, settings, truncates, *_ = params
    shape, vocab = uniforms.shape, logits.shape[-1]
    tiles = rows.tiling(vocab, truncates)
    tile_stats = sweep(logits, temperatures, tiles)
    tokens = settings.new_empty(shape, dtype=torch.int64)
    log_q = settings.new_empty(shape)
    stats = settings.new_empty(*shape, STATS.value)
    arguments = (logits, temperatures, settings, uniforms, tile_stats, tokens, log_q, stats)
    launch = partial(draft_draw_kernel[(tokens.numel(),)], *arguments, *_geometry(logits, temperatures))
    finalize_rows(launch, tile_stats, truncates, logits)
    return Draft(tokens, log_q, stats)
