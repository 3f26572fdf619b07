"""Holds the ops against the float64 reference. The test suite and `poebridge doctor` both use it.

Float32 cannot place a uniform or a cut exactly, so a result may differ from the reference's where one
lies within the tolerances below of a boundary. Everywhere else it must be the same.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import ops, reference
from ..reference import NO_CUTS, Cuts

CDF_TOLERANCE = 2e-5  # on a uniform's place in a CDF, and on the mass at a top-p cut
LOG_TOLERANCE = 1e-4  # on a log-probability
MIX_ROUNDING = 2**-22  # on the bridge's logit w*d + (1-w)*a, relative to the larger term


class Disagreement(AssertionError):
    pass


def _require(condition: bool | Tensor, what: str) -> None:
    if not condition:
        raise Disagreement(what)


def _variants(distribution: Callable[[Cuts], Tensor], cuts: Cuts, slack: float) -> list[Tensor]:
    """The distribution, and those that cuts within the tolerance would give."""
    found = [distribution(cuts)]
    for sign in (-1, 1) if cuts.top_p < 1 or cuts.min_p > 0 else ():
        top_p = cuts.top_p + sign * (CDF_TOLERANCE + slack) if cuts.top_p < 1 else 1
        min_p = min(1, cuts.min_p * (1 - sign * (LOG_TOLERANCE + slack)))
        found.append(distribution(replace(cuts, top_p=top_p, min_p=min_p)))
    if slack and cuts != NO_CUTS:  # rounding can tie, or swap, mixed logits that differ by a hair
        uncut = distribution(NO_CUTS)
        above_floor = (uncut / uncut[found[0] > 0].min()).log()
        if ((above_floor != 0) & (above_floor.abs() <= slack)).any():
            for kept in (above_floor >= -slack, above_floor > slack):
                found += [uncut * kept / (uncut * kept).sum()] if kept.any() else []
    return found


def _holds(weights: Tensor, token: int, u: float, tolerance: float) -> bool:
    """Whether the token's interval of the CDF holds u; `tolerance` is in units of the weights."""
    before, goal = weights[:token].sum(), u * weights.sum()
    return bool(before - tolerance <= goal <= before + weights[token] + tolerance)


def _between(value: float, options: Sequence[Tensor], token: int, slack: float) -> bool:
    logs = [float(p[token].log()) for p in options]
    if value < -700:  # float64 probabilities underflow here
        return min(logs) < -700
    margin = LOG_TOLERANCE + slack + 1e-6 * abs(value)
    return min(logs) - margin <= value <= max(logs) + margin


def check_round(
    d: Tensor,  # [B, W, V]
    a: Tensor,  # [B, K, W, V]
    temperatures: Sequence[float],
    *,
    w: float,
    backend: str,
    temperature: float | None = None,
    cuts: Cuts = NO_CUTS,
    limits: Sequence[int] | None = None,
    stop_ids: Sequence[int] = (),
    seed: int = 0,
) -> ops.Verdict:
    """Run draft, verify and select on these logits; raise `Disagreement` unless the reference agrees."""
    batch, candidates, window, vocab = a.shape
    device = d.device
    temperature = temperatures[0] if temperature is None else temperature
    limits = [window] * batch if limits is None else limits
    w = float(torch.tensor(w, dtype=torch.float32))
    u = torch.rand(
        4, batch, candidates, window, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    stops = torch.isin(torch.arange(vocab), torch.tensor(stop_ids, dtype=torch.int64))

    sampling = ops.Sampling(
        temperatures, temperature=temperature, mixture_weight=w, device=device, **vars(cuts)
    )
    there = u.to(device)
    drafted = ops.draft(d, there[0], sampling, backend=backend)
    verdict = ops.verify(
        d, a, drafted, there[1], there[2, :, :, 0], sampling,
        limits=torch.tensor(limits, device=device), stops=stops.to(device), backend=backend,
    )  # fmt: skip
    winners = ops.select(verdict.log_weights, there[3, :, 0, 0], backend=backend).tolist()
    d, a = d.cpu().double(), a.cpu().double()
    drafted, verdict = ops.Draft(*(x.cpu() for x in drafted)), ops.Verdict(*(x.cpu() for x in verdict))

    def check_position(b: int, k: int, i: int) -> None:
        where, t, x = (
            f"at sequence {b}, candidate {k}, position {i}",
            temperatures[k],
            int(drafted.tokens[b, k, i]),
        )
        qs = _variants(lambda c: reference.distribution(d[b, i], t, c), cuts, 0)
        _require(any(_holds(q, x, float(u[0, b, k, i]), CDF_TOLERANCE) for q in qs), f"wrong draft {where}")
        _require(_between(float(drafted.log_q[b, k, i]), qs, x, 0), f"wrong log q {where}")
        length = int(verdict.lengths[b, k])
        if i >= length:
            _require(verdict.tokens[b, k, i] == -1, f"a token after the chunk {where}")
            return

        terms = torch.cat([w * d[b, i], (1 - w) * a[b, k, i]]).nan_to_num(0, 0, 0)
        slack = MIX_ROUNDING * float(terms.abs().max()) / t if 0 < w < 1 and t > 0 else 0
        bs = _variants(lambda c: reference.bridge(d[b, i], a[b, k, i], w, t, c), cuts, slack)
        ps = _variants(lambda c: reference.distribution(a[b, k, i], temperature, c), cuts, 0)
        pairs, tolerance = list(itertools.product(bs, qs)), CDF_TOLERANCE + slack
        ratios = [float(bridge[x] / q[x]) for bridge, q in pairs if q[x] > 0]
        token, corrected = int(verdict.tokens[b, k, i]), i == length - 1 and bool(verdict.corrected[b, k])
        if corrected:
            _require(u[1, b, k, i] >= min(ratios) - tolerance, f"wrong rejection {where}")
            residuals = ((bridge - q).clamp(min=0) for bridge, q in pairs)
            _require(
                any(_holds(r, token, float(u[2, b, k, 0]), tolerance) for r in residuals),
                f"wrong correction {where}",
            )
        else:
            _require(token == x and u[1, b, k, i] < max(ratios) + tolerance, f"wrong acceptance {where}")
        ends = corrected or token in stop_ids or i + 1 == min(limits[b], window)
        _require(ends == (i == length - 1), f"wrong end of chunk {where}")
        _require(verdict.log_b[b, k, i] > -math.inf, f"a token outside the bridge {where}")
        for name, options, margin in (("log_q", qs, 0), ("log_b", bs, slack), ("log_p", ps, 0)):
            _require(
                _between(float(getattr(verdict, name)[b, k, i]), options, token, margin),
                f"wrong {name} {where}",
            )

    for place in itertools.product(range(batch), range(candidates), range(window)):
        check_position(*place)
    _require(not verdict.broken.any(), "sound logits were reported as broken")
    _require(((verdict.lengths > 0) == (torch.tensor(limits)[:, None] > 0)).all(), "wrong empty chunk")
    sums = (verdict.log_p.double() - verdict.log_b.double()).sum(-1)
    _require(
        torch.allclose(verdict.log_weights.double(), sums, rtol=1e-5, atol=LOG_TOLERANCE), "wrong weight"
    )
    for b, log_weights in enumerate(verdict.log_weights.double()):
        weights = log_weights.softmax(0)
        right = (
            winners[b] == 0
            if weights.isnan().all()
            else _holds(weights, winners[b], float(u[3, b, 0, 0]), CDF_TOLERANCE)
        )
        _require(right, f"wrong winner of sequence {b}")
    return verdict
