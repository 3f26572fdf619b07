"""Tempered, truncated distributions over rows of logits in PyTorch, without sorting a row.

As in the kernels, a row is described by its `RowStats`, here the final axis of a tensor. Rows are cut into
tiles, whose maxima tell which few tiles truncation must read.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import RowStats, SamplingParams, Setting

CPU_BLOCK, GPU_BLOCK = 2**21, 2**25  # logits at a time
TILE = 64
HEAD = 128  # top-p looks among this many of the highest logits first
BINS, BINS_PER_NAT = 2560, 64  # then in a histogram that spans 40 nats
NEGLIGIBLE = 30  # nats below the maximum; a million tokens down there hold 1e-7 of the mass


class Truncation(NamedTuple):
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, params: SamplingParams) -> "Truncation":
        return cls.in_row(params.settings.tolist())

    @classmethod
    def in_row(cls, settings: list[float]) -> "Truncation":
        return cls(int(settings[Setting.TOP_K]), settings[Setting.TOP_P], settings[Setting.MIN_P])


def fields(stats: Tensor) -> RowStats:
    """Views of stats [..., 5]."""
    return RowStats(*stats.unbind(-1))


def tiled(x: Tensor) -> Tensor:
    """[R, V] -> float32 [R, tiles, tile], padded with -inf."""
    tile = min(TILE, x.shape[1])
    out = x.new_empty(len(x), x.shape[1] + -x.shape[1] % tile, dtype=torch.float32)
    out[:, : x.shape[1]], out[:, x.shape[1] :] = x, -math.inf
    return out.unflatten(1, (-1, tile))


def _mass(below_max: Tensor, temperature: Tensor) -> Tensor:
    return (below_max * (math.log2(math.e) / torch.where(temperature > 0, temperature, 1.0))).exp2_()


def _truncate(masses: Tensor, x: Tensor, threshold: Tensor) -> Tensor:
    """Zero the masses below the threshold. A CPU vectorises comparing into floats, but not into bools."""
    return masses.mul_(torch.ge(x.expand_as(masses), threshold, out=torch.empty_like(masses)))


def finalize_rows(x: Tensor, temperatures: Tensor, truncation: Truncation) -> tuple[Tensor, Tensor]:
    """For tiled rows x at temperatures [R, K]: stats [R, K, 5] and the tiles' kept mass [R, K, tiles]."""
    tile_max = x.amax(-1)
    row_max = tile_max.amax(-1, keepdim=True)
    sound = row_max.isfinite()
    if not sound.all():  # work on zeros in place of broken rows, and mark them at the end
        x = torch.where(sound[..., None], x, 0.0)
        tile_max, row_max = x.amax(-1), torch.where(sound, row_max, 0.0)
    greedy = temperatures == 0

    def masses_from(threshold: Tensor, exact: bool) -> Tensor:
        """Each tile's mass at or above the threshold; unless `exact`, mass below it may count too."""
        live = tile_max[:, None] >= threshold[..., None]
        if live.sum() * 2 > live.numel():
            each = _mass((x - row_max[..., None])[:, None], temperatures[..., None, None])
            return (_truncate(each, x[:, None], threshold[..., None, None]) if exact else each).sum(-1)
        r, k, tile = live.nonzero(as_tuple=True)
        part = x.flatten(0, 1).index_select(0, r * x.shape[1] + tile)
        kept = _truncate(_mass(part - row_max[r], temperatures[r, k, None]), part, threshold[r, k, None])
        return x.new_zeros(live.shape).index_put_((r, k, tile), kept.sum(-1))

    threshold = torch.where(greedy, row_max, -math.inf)
    if 0 < truncation.top_k < x[0].numel():
        head = _highest(x, tile_max, truncation.top_k)
        threshold = torch.maximum(threshold, head[:, -1:])
    if truncation.top_p < 1 and not greedy.all():
        counted = torch.maximum(threshold, row_max - NEGLIGIBLE * temperatures)
        goal = truncation.top_p * masses_from(counted, truncation.top_k > 0).sum(-1, dtype=torch.float64)
        threshold = torch.maximum(threshold, _nucleus(x, tile_max, temperatures, goal))
    if truncation.min_p > 0:
        threshold = torch.maximum(threshold, row_max + temperatures * math.log(truncation.min_p))
    masses = masses_from(threshold, truncation != (0, 1, 0))

    sum_exp, last_token = masses.sum(-1), torch.full_like(threshold, x[0].numel())
    if greedy.any():
        tile = tile_max.argmax(-1)
        first = tile * x.shape[-1] + x[torch.arange(len(x), device=x.device), tile].argmax(-1)
        sum_exp, last_token = sum_exp.masked_fill(greedy, 1), torch.where(greedy, first[:, None], last_token)
    sum_exp = torch.where(sound, sum_exp, math.nan)
    stats = RowStats(row_max.expand_as(sum_exp), sum_exp, threshold, last_token, torch.ones_like(sum_exp))
    return torch.stack(stats, -1), masses


def _highest(x: Tensor, tile_max: Tensor, n: int) -> Tensor:
    """The n highest logits of each row, descending. They lie in the n tiles with the highest maxima."""
    if n < x.shape[1]:
        tiles = (
            tile_max.topk(n, sorted=False).indices
            + torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
        )
        x = x.flatten(0, 1).index_select(0, tiles.flatten()).unflatten(0, tiles.shape)
    return x.flatten(1).topk(min(n, x[0].numel())).values


def _reaching(ranked: Tensor, masses: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The first of the ranked logits at which the running mass reaches `goal`, and whether one does."""
    short = (masses.cumsum(-1, dtype=torch.float64) < goal[..., None]).sum(-1, keepdim=True)
    found = ranked.expand_as(masses).gather(-1, short.clamp(max=masses.shape[-1] - 1))
    return found[..., 0], short[..., 0] < masses.shape[-1]


def _nucleus(x: Tensor, tile_max: Tensor, temperatures: Tensor, goal: Tensor) -> Tensor:
    """The highest logit with a mass of `goal` [R, K] at or above it."""
    if goal.max() <= 1:  # the likeliest token alone is enough
        return tile_max.amax(-1, keepdim=True)
    head = _highest(x, tile_max, HEAD)[:, None]
    threshold, found = _reaching(head, _mass(head - head[..., :1], temperatures[..., None]), goal)
    r, k = (~found & (temperatures > 0)).nonzero(as_tuple=True)
    if len(r) == 0 or x[0].numel() <= HEAD:
        return threshold
    rows, row_max, t, goal = (
        x.flatten(1).index_select(0, r),
        head[r, 0, :1],
        temperatures[r, k, None],
        goal[r, k],
    )
    below_max = rows - row_max
    bins = (below_max * (-BINS_PER_NAT / t)).clamp_(max=BINS - 1).long()
    sizes = goal.new_zeros(len(r), BINS).scatter_add_(1, bins, _mass(below_max, t).double())
    ends = sizes.cumsum(1)
    boundary = (ends < goal[:, None]).sum(1, keepdim=True).clamp_(max=BINS - 1)

    # Only the boundary bin is ranked.
    row, col = (bins == boundary).nonzero(as_tuple=True)
    members = torch.bincount(row, minlength=len(r))
    ranked = rows.new_full((len(r), int(members.max()) + 1), -math.inf)
    ranked[row, torch.arange(len(row), device=x.device) - (members.cumsum(0) - members)[row]] = rows[row, col]
    ranked = ranked.sort(descending=True).values
    left = goal - (ends - sizes).gather(1, boundary)[:, 0]
    exact, found = _reaching(ranked, _mass(ranked - row_max, t), left)
    lowest = ranked.gather(1, (members[:, None] - 1).clamp(min=0))[:, 0]
    return threshold.index_put_((r, k), torch.where(found, exact, lowest))


def _holds(row: RowStats, x: Tensor, tokens: Tensor) -> Tensor:
    return (x >= row.threshold) & (tokens <= row.last_token)


def probability(stats: Tensor, x: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    row = fields(stats)
    return torch.where(_holds(row, x, tokens), _mass(x - row.row_max, temperature), 0) / row.sum_exp


def log_probability(stats: Tensor, x: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    row = fields(stats)
    tempered = (x - row.row_max) / torch.where(temperature > 0, temperature, 1.0)
    return torch.where(_holds(row, x, tokens), tempered, -math.inf) - row.sum_exp.log()


def pick(masses: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Inverse CDF along the final axis: the entry whose interval holds u, and how far into it u lies."""
    ends = masses.cumsum(-1, dtype=torch.float64)
    goal = u[..., None] * ends[..., -1:]
    index, n = torch.arange(masses.shape[-1], device=u.device), masses.shape[-1]
    rank = torch.where(masses > 0, torch.where(ends > goal, index, 2 * n - index), 2 * n).amin(
        -1, keepdim=True
    )
    chosen = torch.where(rank < n, rank, 2 * n - rank)
    size = masses.gather(-1, chosen)
    return chosen[..., 0], ((goal - ends.gather(-1, chosen) + size) / size)[..., 0]


def draw(x: Tensor, stats: Tensor, masses: Tensor, temperatures: Tensor, u: Tensor) -> Tensor:
    """Tokens [R, K] from tiled rows x, given what `finalize_rows` returned: first a tile, then within it."""
    tile, u = pick(masses, u)
    rows, cols = (torch.arange(n, device=x.device) for n in (len(x), x.shape[-1]))
    first = tile * len(cols)
    inside = probability(
        stats[:, :, None], x[rows[:, None], tile], first[..., None] + cols, temperatures[..., None]
    )
    return torch.where(temperatures > 0, first + pick(inside, u)[0], fields(stats).last_token.long())


def rows_at_a_time(logits: Tensor, copies: int) -> int:
    return max(1, (GPU_BLOCK if logits.is_cuda else CPU_BLOCK) // (copies * logits.shape[-1]))
