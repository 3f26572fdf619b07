"""The bridge b and the target p on chosen rows, for windows and trees alike."""

from collections.abc import Iterable

import torch
from torch import Tensor

from poebridge_kernels.layout import SamplingParams, Setting

from .rows import Truncation, fields, finalize_rows, log_probability, rows_at_a_time, tiled


def gather(logits: Tensor, index: Tensor) -> Tensor:
    """logits[index[:, 0], index[:, 1], ...]. A few long rows are far quicker to copy than to index."""
    return copy_rows(logits, index.tolist()) if len(index) <= 16 else logits[index.unbind(1)]


def copy_rows(logits: Tensor, places: Iterable[Iterable[int]]) -> Tensor:
    """A CPU's autocast to one half dtype refuses to stack rows of the other."""
    with torch.autocast("cpu", enabled=False):
        return torch.stack([logits[tuple(place)] for place in places])


def mix(d: Tensor, a: Tensor, weight: Tensor) -> Tensor:
    z = ((1 - weight) * a).addcmul_(weight, d)
    if z.amax().isnan():  # 0 * -inf, or a broken row
        z = torch.where((weight == 0) | a.isneginf(), a, z)
    return z


def finalize_bridge(
    d: Tensor | None, a: Tensor, t: Tensor, params: SamplingParams, positions: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For rows d and a [R, V] at temperatures t [R]: the tiled mixture, its stats and its kept masses.

    Without d, the drafter drops out of every row. A window's rows come with their `positions` [R].
    """
    truncation, weight = Truncation.of(params), params.settings[Setting.MIXTURE_WEIGHT] * (d is not None)
    if (drop_outs := params.drop_outs(a, positions)) is not None:
        weight = (weight * ~drop_outs)[:, None, None]
    z = a = tiled(a)
    if d is not None and weight.any():
        z = mix(tiled(d), a, weight)
    stats, masses = (x[:, 0] for x in finalize_rows(z, t[:, None], truncation))
    fields(stats).draft_weight.copy_(weight.flatten())
    if fields(stats).sum_exp.isnan().any() and (empty := z.amax((1, 2)).isneginf()).any():
        z[empty] = a[empty]
        stats[empty], masses[empty] = (x[:, 0] for x in finalize_rows(a[empty], t[empty, None], truncation))
        fields(stats).draft_weight[empty] = 0
    return z, stats, masses


def target_log_probabilities(
    target_logits: Tensor, index: Tensor, tokens: Tensor, log_b: Tensor, params: SamplingParams
) -> Tensor:
    """log p of tokens [n], whose log b is known, in the rows that `gather` finds at index [n, ...]."""
    temperature = params.settings[Setting.TEMPERATURE]
    bridge_is_target = (
        params.settings[Setting.MIXTURE_WEIGHT] == 0 and (params.temperatures == temperature).all()
    )
    if bridge_is_target or len(tokens) == 0:
        return log_b
    parts, step = [], rows_at_a_time(target_logits, 1)
    for rows, x in zip(index.split(step), tokens.split(step), strict=True):
        a = tiled(gather(target_logits, rows))
        stats = finalize_rows(a, temperature.expand(len(a), 1), Truncation.of(params))[0][:, 0]
        parts.append(log_probability(stats, a.flatten(1).gather(1, x[:, None])[:, 0], x, temperature))
    return torch.cat(parts)
