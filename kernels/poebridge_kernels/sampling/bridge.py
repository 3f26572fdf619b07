"""The first half of verify: one sweep gives every row's bridge b and target p, and writes no probability.

b[k,i] = S(w*d[i] + (1-w)*a[k,i], t[k])      p[k,i] = S(a[k,i], temperature)
"""

from functools import partial

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import SamplingParams
from . import rows, spread
from .finalize import finalize_bridge, finalize_rows
from .rows import MIXTURE_WEIGHT, SETTINGS, STATS, TEMPERATURE, Row

SWEEP_WARPS = 4


@triton.jit
def _sweep_candidates(
    a_ptr: tl.tensor,
    share: tl.tensor,
    weight: tl.tensor,
    drop_outs_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    p_scale: tl.tensor,
    tiles_ptr: tl.tensor,
    tiles: tl.tensor,
    cols: tl.tensor,
    sizes: tl.tuple,
    TILES: tl.constexpr,
    COMMON: tl.constexpr,
) -> None:
    """A COMMON group has no padding and w < 1. It needs no selects, which keeps it bound by memory."""
    a_candidate_stride, first_row, candidates, window, vocab, width = sizes
    for k in tl.range(candidates, num_stages=3):  # the next two are in flight while this one is reduced
        row_ptr = a_ptr + k * tl.cast(a_candidate_stride, tl.int64)
        a = tl.load(row_ptr + cols, mask=None if COMMON else cols < width).to(tl.float32)
        b_scale = rows.sharpness(tl.load(temperatures_ptr + k))
        if not COMMON:
            a = tl.where(cols < vocab, a, -rows.INF)
        mixed = rows.mix(a, share, weight, COMMON)
        mixed = tl.where(rows.drops_out(drop_outs_ptr, first_row + k * window), a, mixed)
        place = tiles_ptr + (k * window).to(tl.int64) * (4 * TILES)
        rows.store_tiles(place, mixed, tiles, b_scale, TILES)
        rows.store_tiles(place + 2 * TILES, a, tiles, p_scale, TILES)


@triton.jit(do_not_specialize=["candidates", "window", "vocab"])
def bridge_sweep_kernel(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    drop_outs_ptr: tl.tensor,  # or None
    tiles_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_candidate_stride: tl.tensor,
    a_row_stride: tl.tensor,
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
    temperatures_ptr += b * candidates
    settings_ptr += b * SETTINGS
    weight, p_scale = (
        tl.load(settings_ptr + MIXTURE_WEIGHT),
        rows.sharpness(tl.load(settings_ptr + TEMPERATURE)),
    )
    share = rows.load_share(d_ptr + b * d_batch_stride + i * d_row_stride, weight, cols, width)
    a_ptr += b * a_batch_stride + i * a_row_stride
    first_row = b * candidates * window + i
    tiles_ptr += first_row * (4 * TILES)
    sizes = (a_candidate_stride, first_row, candidates, window, vocab, width)
    if ((tl.program_id(1) + 1) * (GROUP * TILE) <= vocab) & (weight < 1):
        _sweep_candidates(
            a_ptr,
            share,
            weight,
            drop_outs_ptr,
            temperatures_ptr,
            p_scale,
            tiles_ptr,
            tiles,
            cols,
            sizes,
            TILES,
            True,
        )
    else:
        _sweep_candidates(
            a_ptr,
            share,
            weight,
            drop_outs_ptr,
            temperatures_ptr,
            p_scale,
            tiles_ptr,
            tiles,
            cols,
            sizes,
            TILES,
            False,
        )


@triton.jit(do_not_specialize=["candidates", "window", "vocab", "resumes"])
def bridge_finalize_kernel(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    drop_outs_ptr: tl.tensor,  # or None
    limits_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_candidate_stride: tl.tensor,
    a_row_stride: tl.tensor,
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
    index = spread.index_for(work, resumes)  # even: a bridge; odd: the target at the same place
    if index < 0:
        return
    n = index // 2
    b, k, i = n // (candidates * window), n // window % candidates, n % window
    if i >= tl.load(limits_ptr + b):
        return
    d_ptr += b * d_batch_stride + i * d_row_stride
    a_ptr += b * a_batch_stride + k * a_candidate_stride + i * a_row_stride
    temperatures_ptr += b * candidates
    settings_ptr += b * SETTINGS
    tiles_ptr += index * (2 * TILES)
    weight = tl.where(index % 2 == 0, tl.load(settings_ptr + MIXTURE_WEIGHT), 0.0)
    weight = tl.where(rows.drops_out(drop_outs_ptr, n), 0.0, weight)
    temperature = tl.where(index % 2 == 0, tl.load(temperatures_ptr + k), tl.load(settings_ptr + TEMPERATURE))
    token = tl.maximum(tl.load(tokens_ptr + n), 0).to(tl.int32)

    stats, _ = finalize_bridge(
        Row(a_ptr, d_ptr, weight, vocab, width),
        tiles_ptr,
        temperature,
        settings_ptr,
        work,
        index,
        resumes,
        TRUNCATES,
        TILE,
        TILES,
        GATHER,
    )
    drafted = rows.load_row(Row(a_ptr, d_ptr, stats.draft_weight, vocab, width), token, True)
    tl.store(scores_ptr + index, rows.log_probability(stats, drafted, token, temperature))
    rows.store_stats(stats_ptr + index * STATS, stats)


def geometry(draft_logits: torch.Tensor, target_logits: torch.Tensor) -> tuple[int, ...]:
    """The strides and sizes that end the argument list of every verify kernel."""
    width = rows.readable_width(draft_logits, target_logits)
    return (*draft_logits.stride()[:2], *target_logits.stride()[:3], *target_logits.shape[1:], width)


def sweep(
    draft_logits: torch.Tensor,  # [B, W, V]
    target_logits: torch.Tensor,  # [B, K, W, V]
    params: SamplingParams,
    drop_outs: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return tile statistics [B, K, W, (b, p), (max, sum), tiles]."""
    temperatures, settings, truncates, *_ = params
    batch, candidates, window, vocab = target_logits.shape
    tiles = rows.tiling(vocab, truncates)
    tile_stats = settings.new_empty(batch, candidates, window, 2, 2, tiles.tiles)
    bridge_sweep_kernel[(batch * window, tiles.programs)](
        draft_logits,
        target_logits,
        temperatures,
        settings,
        drop_outs,
        tile_stats,
        *geometry(draft_logits, target_logits),
        TILE=tiles.tile,
        TILES=tiles.tiles,
        GROUP=tiles.group,
        num_warps=SWEEP_WARPS,
        **OPTIONS,
    )
    return tile_stats


def bridge(
    draft_logits: torch.Tensor,
    target_logits: torch.Tensor,
    tokens: torch.Tensor,  # [B, K, W]
    limits: torch.Tensor,
    params: SamplingParams,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the drafts' (log b, log p) [B, K, W, 2] and the `RowStats` of b and p [B, K, W, 2, 5]."""
    temperatures, settings, truncates, *_ = params
    drop_outs = params.drop_outs(target_logits)
    tile_stats = sweep(draft_logits, target_logits, params, drop_outs)
    scores = settings.new_empty(*tokens.shape, 2)
    stats = settings.new_empty(*tokens.shape, 2, STATS.value)
    launch = partial(
        bridge_finalize_kernel[(scores.numel(),)],
        draft_logits,
        target_logits,
        temperatures,
        settings,
        drop_outs,
        limits,
        tokens,
        tile_stats,
        scores,
        stats,
        *geometry(draft_logits, target_logits),
    )
    finalize_rows(launch, tile_stats, truncates, target_logits, draft_logits)
    return scores, stats
