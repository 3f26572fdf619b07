"""One candidate's draws for a few sequences, in numpy, a row at a time. All else goes to PyTorch.

A pass leaves the CPU's caches cold, and PyTorch's hundred small operators for a draw then take milliseconds.
"""

import math

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Broken, RowStats, SamplingParams, Setting
from poebridge_kernels.outputs import Draft, Tree, Uniforms, Walk

from .. import pytorch
from ..pytorch.random import uniform_values
from ..pytorch.rows import Truncation

MOST_SEQUENCES = 256


def uniforms(keys: Tensor, passes: Tensor, positions: Tensor, candidates: int, window: int) -> Uniforms:
    values = uniform_values(np.arange, keys.numpy(), passes.numpy(), positions.numpy(), candidates, window)
    return Uniforms._make(torch.from_numpy((each + 0.5) * 2.0**-52) for each in values)


def draw(x: np.ndarray, t: float, truncation: Truncation, u: float) -> tuple[int, float, RowStats]:
    """A token from S(x, t) by inverse CDF, its log-probability, and the row's stats. -1 for a broken row."""
    first = int(x.argmax())  # of a NaN, if there is one
    top = float(x[first])
    if not math.isfinite(top):
        return -1, math.nan, RowStats(0, math.nan, 0, len(x), 1)
    if t == 0:
        return first, 0.0, RowStats(top, 1, top, first, 1)
    with np.errstate(over="ignore", under="ignore"):
        masses = np.exp((x - top) / t)
    threshold = (
        float(np.partition(x, -truncation.top_k)[-truncation.top_k])
        if 0 < truncation.top_k < len(x)
        else -math.inf
    )
    if truncation.top_p < 1:
        total = (masses if threshold == -math.inf else masses[x >= threshold]).sum(dtype=float)
        # Tokens below this mass hold less than 1 - p between them, so the cut lies among the others.
        likely = np.flatnonzero(
            (masses >= min(1, (1 - truncation.top_p) * total / len(x))) & (x >= threshold)
        )
        ranked = likely[np.argsort(-x[likely])]
        short = masses[ranked[:-1]].cumsum(dtype=float) < truncation.top_p * total
        threshold = float(x[ranked[short.sum()]])
    if truncation.min_p > 0:
        threshold = max(threshold, top + t * math.log(truncation.min_p))
    kept = np.flatnonzero((x >= threshold) & (masses > 0))
    ends = masses[kept].cumsum(dtype=float)
    token = int(kept[min(ends.searchsorted(u * ends[-1], "right"), len(kept) - 1)])
    return (
        token,
        (float(x[token]) - top) / t - math.log(ends[-1]),
        RowStats(top, ends[-1], threshold, len(x), 1),
    )


def draft(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Draft:
    if uniforms.shape[1:] != (1, 1) or not _is_small(logits):
        return pytorch.draft(logits, uniforms, params)
    settings = params.temperatures[:, 0].tolist(), map(Truncation.in_row, params.settings.tolist())
    draws = map(draw, logits.detach().numpy()[:, 0], *settings, uniforms.numpy()[:, 0, 0])
    tokens, log_q, stats = zip(*draws, strict=True)
    arrays = np.array(tokens), np.array(log_q, np.float32), np.array(stats, np.float32)
    return Draft._make(torch.from_numpy(each[:, None, None]) for each in arrays)


def walk(
    draft_logits: Tensor,
    target_logits: Tensor,
    tree: Tree,
    uniforms: Tensor,
    stops: Tensor,
    params: SamplingParams,
) -> Walk:
    settings, temperatures = params.settings.tolist(), params.temperatures.tolist()
    are_exact = (
        own[Setting.MIXTURE_WEIGHT] == 0 and ladder == [own[Setting.TEMPERATURE]]
        for own, ladder in zip(settings, temperatures, strict=True)
    )
    if not (_is_small(target_logits) and all(are_exact)):
        return pytorch.walk(draft_logits, target_logits, tree, uniforms, stops, params)
    a, u, ends = target_logits.detach().numpy(), uniforms.numpy(), stops.numpy()
    tokens, paths = np.full((2, *u.shape), -1)
    log_p, broken = np.zeros(u.shape, np.float32), np.zeros(u.shape[:2], np.int64)
    fields = (tree.sizes, tree.parents, tree.tokens, tree.draft_rows, tree.broken)
    for b, (size, parents, held, draft_rows, unsound) in enumerate(
        zip(*(x.tolist() for x in fields), strict=True)
    ):
        children = {edge: row for row, edge in enumerate(zip(parents, held, strict=True))}
        node, truncation = 0 if size else None, Truncation.in_row(settings[b])
        for depth in range(u.shape[-1]):
            if node is None:
                break
            paths[b, 0, depth] = node
            token, log_probability, _ = draw(a[b, node], temperatures[b][0], truncation, u[b, 0, depth])
            drafter_is_broken = draft_rows[node] < draft_logits.shape[1] and unsound[draft_rows[node]]
            if drafter_is_broken or token < 0:
                broken[b] = Broken.DRAFTER if drafter_is_broken else Broken.TARGET
                break
            tokens[b, 0, depth], log_p[b, 0, depth] = token, log_probability
            node = None if ends[b, token] else children.get((node, token))
    log_weights = np.where(broken, np.float32(math.nan), np.float32(0))
    arrays = (tokens, (paths >= 0).sum(-1), paths, log_p, log_p.copy(), log_weights, broken)
    return Walk._make(map(torch.from_numpy, arrays))


def select(log_weights: Tensor, uniforms: Tensor) -> Tensor:
    if log_weights.shape[1] > 1:
        return pytorch.select(log_weights, uniforms)
    return log_weights.new_zeros(len(log_weights), dtype=torch.int64)


def _is_small(logits: Tensor) -> bool:
    return logits.dtype == torch.float32 and 0 < len(logits) <= MOST_SEQUENCES
