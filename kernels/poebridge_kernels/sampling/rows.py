"""How every sampling kernel reads a row of logits and describes its distribution.

A row is cut into tiles. A sweep stores each tile's highest logit and its sum of exp((x - highest) / t).
From those, `finalize_row` reduces the row to its `RowStats`, and a draw needs to read only one tile again.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..layout import Broken, RowStats, Setting

STATS = tl.constexpr(len(RowStats._fields))
SETTINGS = tl.constexpr(len(Setting))
MIXTURE_WEIGHT = tl.constexpr(Setting.MIXTURE_WEIGHT.value)
TEMPERATURE = tl.constexpr(Setting.TEMPERATURE.value)
SOUND = tl.constexpr(Broken.NEITHER.value)
BROKEN_DRAFTER = tl.constexpr(Broken.DRAFTER.value)
BROKEN_TARGET = tl.constexpr(Broken.TARGET.value)
LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))

MAX_TILES = 2048  # one program holds a whole row's tile statistics in registers
TRUNCATED_TILE, PLAIN_TILE = 128, 1024  # small tiles let truncation skip most of the row
SWEEP_BLOCK = 4096


class Row(NamedTuple):
    """Where a kernel finds a row of logits. Only a MIXED row, w*d + (1-w)*a, uses `d_ptr` and `weight`."""

    ptr: tl.tensor
    d_ptr: tl.tensor
    weight: tl.tensor
    vocab: tl.tensor
    width: tl.tensor  # see `readable_width`


class Tiling(NamedTuple):
    tile: int  # tokens in a tile
    tiles: int  # tiles in a row, rounded up to a power of two
    group: int  # tiles that one program of a sweep covers
    programs: int  # programs that sweep a row


def tiling(vocab: int, truncates: bool) -> Tiling:
    whole = triton.next_power_of_2(max(vocab, 16))
    tile = min(whole, max(TRUNCATED_TILE if truncates else PLAIN_TILE, whole // MAX_TILES))
    group = max(1, min(whole, SWEEP_BLOCK) // tile)
    return Tiling(tile, whole // tile, group, triton.cdiv(vocab, tile * group))


def readable_width(*logits: torch.Tensor) -> int:
    """How far rows may be loaded. Only a multiple of 16 gives 16-byte loads, so use padding if it exists."""
    vocab = logits[0].shape[-1]
    width = triton.cdiv(vocab, 16) * 16
    for x in logits:
        last_row = x.storage_offset() + sum(
            (n - 1) * stride for n, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)
        )
        if (last_row + width) * x.element_size() > x.untyped_storage().nbytes():
            return vocab
    return width


@triton.jit
def load_logits(ptr: tl.tensor, cols: tl.tensor, vocab: tl.tensor, width: tl.tensor) -> tl.tensor:
    x = tl.load(ptr + cols, mask=cols < width).to(tl.float32)
    return tl.where(cols < vocab, x, -INF)


@triton.jit
def drops_out(drop_outs_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    """An entry of `SamplingParams.drop_outs`. Where that is None, this compiles to a constant."""
    dropped = tl.zeros([], tl.int1)
    if drop_outs_ptr is not None:
        dropped = tl.load(drop_outs_ptr + row) != 0
    return dropped


@triton.jit
def load_share(d_ptr: tl.tensor, weight: tl.tensor, cols: tl.tensor, width: tl.tensor) -> tl.tensor:
    """w*d. At w=0 the drafter is not read, so that its -inf drops out too."""
    return weight * tl.load(d_ptr + cols, mask=cols < tl.where(weight > 0, width, 0), other=0.0).to(
        tl.float32
    )


@triton.jit
def mix(a: tl.tensor, share: tl.tensor, weight: tl.tensor, BELOW_ONE: tl.constexpr) -> tl.tensor:
    """w*d + (1-w)*a. The explicit fma gives the same bits in every kernel, which a threshold relies on."""
    z = tl.fma(1 - weight, a, share)
    if not BELOW_ONE:  # the target's -inf holds at w=1 too
        z = tl.where(a == -INF, -INF, z)
    return z


@triton.jit
def load_row(row: Row, cols: tl.tensor, MIXED: tl.constexpr) -> tl.tensor:
    x = load_logits(row.ptr, cols, row.vocab, row.width)
    if MIXED:
        x = mix(x, load_share(row.d_ptr, row.weight, cols, row.width), row.weight, False)
    return x


@triton.jit
def sharpness(temperature: tl.tensor) -> tl.tensor:
    """The factor from logits to base-2 exponents. A greedy row only needs it finite."""
    return LOG2E / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def mass(x: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """exp((x - row_max) / t): 0 where all is -inf, NaN where x is NaN or +inf."""
    return tl.exp2((x - tl.where(row_max == -INF, 0.0, row_max)) * scale)


@triton.jit
def group_columns(group: tl.tensor, TILE: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """The tiles [GROUP] of a group, and their columns [4 * GROUP, TILE / 4]: all first quarters, and so on.

    In that order a thread holds four pieces of one tile, not one piece of four, so most of a tile's
    reduction needs no shuffles.
    """
    pieces = tl.arange(0, 4 * GROUP)
    starts = (group * GROUP + pieces % GROUP) * TILE + pieces // GROUP * (TILE // 4)
    return group * GROUP + tl.arange(0, GROUP), starts[:, None] + tl.arange(0, TILE // 4)[None, :]


@triton.jit
def store_tiles(
    tiles_ptr: tl.tensor, x: tl.tensor, tiles: tl.tensor, scale: tl.tensor, TILES: tl.constexpr
) -> None:
    """Store the maxima and sums of a group x in its row's statistics [2, TILES]."""
    x = tl.reshape(x, [4, tiles.shape[0], x.shape[1]])
    tile_max = tl.max(tl.max(x, 0), 1)
    sums = tl.sum(tl.sum(mass(x, tile_max[None, :, None], scale), 0), 1)
    tl.store(tiles_ptr + tiles, tile_max)
    tl.store(tiles_ptr + TILES + tiles, sums)


@triton.jit
def load_tiles(tiles_ptr: tl.tensor, vocab: tl.tensor, TILE: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    tiles = tl.arange(0, TILES)
    real = tiles * TILE < vocab
    tile_max = tl.load(tiles_ptr + tiles, mask=real, other=-INF)
    return tile_max, tl.load(tiles_ptr + TILES + tiles, mask=real, other=0.0)


@triton.jit
def tile_masses(tile_max: tl.tensor, sums: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Each tile's sum of exp((x - row_max) / t)."""
    # The select keeps the product from fusing into a later sum, where lanes would round it differently and
    # then disagree about branches that hold barriers.
    return tl.where(sums == 0, 0.0, sums * mass(tile_max, row_max, scale))


@triton.jit
def store_stats(ptr: tl.tensor, stats: RowStats) -> None:
    for i in tl.static_range(STATS):
        tl.store(ptr + i, stats[i])


@triton.jit
def load_stats(ptr: tl.tensor) -> RowStats:
    return RowStats(tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4))


@triton.jit
def holds(stats: RowStats, x: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return (x >= stats.threshold) & (tokens <= stats.last_token.to(tl.int32))


@triton.jit
def probability(stats: RowStats, x: tl.tensor, tokens: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    kept = tl.where(holds(stats, x, tokens), mass(x, stats.row_max, sharpness(temperature)), 0.0)
    return kept * (1 / stats.sum_exp)


@triton.jit
def log_probability(stats: RowStats, x: tl.tensor, token: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """NaN for a broken row, whatever the token."""
    tempered = (x - stats.row_max) / tl.where(temperature > 0, temperature, 1.0)
    return tl.where(holds(stats, x, token), tempered, -INF) - tl.log(stats.sum_exp)


@triton.jit
def pick(masses: tl.tensor, u: tl.tensor) -> tl.tuple:
    """Inverse CDF: the entry whose interval holds u, and how far into that interval u lies.

    The sums are float64, so that a long tail keeps its share. An entry of zero is never picked.
    """
    index = tl.arange(0, masses.shape[0])
    sizes = masses.to(tl.float64)
    ends = tl.cumsum(sizes, 0)
    goal = u * tl.max(ends)
    # One reduction finds the first entry past the goal or, should rounding leave none, the last entry.
    rank = tl.where(ends > goal, index, 2 * masses.shape[0] - index)
    rank = tl.min(tl.where(masses > 0, rank, 2 * masses.shape[0]))
    chosen = tl.where(rank < masses.shape[0], rank, 2 * masses.shape[0] - rank)
    here = index == chosen
    size = tl.sum(tl.where(here, sizes, 0.0))
    return chosen, (goal - tl.sum(tl.where(here, ends - sizes, 0.0))) / size
