"""How far the ops may differ from the float64 reference.

Float32 cannot place a uniform or a cut exactly, so a result may differ from the reference's where one
lies within the tolerances below of a boundary. Everywhere else it must be the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import ops, reference
from ..reference import NO_TRUNCATION, Truncation

CDF_TOLERANCE = 2e-5  # on a uniform's place in a CDF, and on the mass at a top-p cut
LOG_TOLERANCE = 1e-4  # on a log-probability
MIX_ROUNDING = 2**-22  # on the bridge's logit w*d + (1-w)*a, relative to the larger term


class Disagreement(AssertionError):
    pass


class Skipped(Exception):
    """A check cannot run on this machine. The message says why."""


def require(condition: bool | Tensor, what: str) -> None:
    if not condition:
        raise Disagreement(what)


def _variants(
    distribution: Callable[[Truncation], Tensor], truncation: Truncation, slack: float
) -> list[Tensor]:
    """The distribution, and those that truncation within the tolerance would give."""
    found = [distribution(truncation)]
    for sign in (-1, 1) if truncation.top_p < 1 or truncation.min_p > 0 else ():
        top_p = truncation.top_p + sign * (CDF_TOLERANCE + slack) if truncation.top_p < 1 else 1
        min_p = min(1, truncation.min_p * (1 - sign * (LOG_TOLERANCE + slack)))
        found.append(distribution(replace(truncation, top_p=top_p, min_p=min_p)))
    if slack and truncation != NO_TRUNCATION:  # rounding can tie, or swap, mixed logits that differ by a hair
        uncut = distribution(NO_TRUNCATION)
        above_floor = (uncut / uncut[found[0] > 0].min()).log()
        if ((above_floor != 0) & (above_floor.abs() <= slack)).any():
            for kept in (above_floor >= -slack, above_floor > slack):
                found += [uncut * kept / (uncut * kept).sum()] if kept.any() else []
    return found


def holds(weights: Tensor, token: int, u: float, tolerance: float) -> bool:
    """Whether the token's interval of the CDF holds u; `tolerance` is in units of the weights."""
    before, goal = weights[:token].sum(), u * weights.sum()
    return bool(before - tolerance <= goal <= before + weights[token] + tolerance)


def between(value: float, options: Sequence[Tensor], token: int, slack: float) -> bool:
    logs = [float(p[token].log()) for p in options]
    if value < -700:  # float64 probabilities underflow here
        return min(logs) < -700
    margin = LOG_TOLERANCE + slack + 1e-6 * abs(value)
    return min(logs) - margin <= value <= max(logs) + margin


def bridge_variants(
    d: Tensor, a: Tensor, w: float, t: float, truncation: Truncation, lacking: Sequence[int]
) -> tuple[list[Tensor], float]:
    """`_variants` of the bridge, and the slack in a log-probability that rounding its logits leaves."""
    terms = torch.cat([w * d, (1 - w) * a]).nan_to_num(0, 0, 0)
    slack = MIX_ROUNDING * float(terms.abs().max()) / t if 0 < w < 1 and t > 0 else 0
    return _variants(lambda c: reference.bridge(d, a, w, t, c, lacking), truncation, slack), slack


def distribution_variants(logits: Tensor, t: float, truncation: Truncation) -> list[Tensor]:
    return _variants(lambda c: reference.distribution(logits, t, c), truncation, 0)


def stop_mask(stop_ids: Sequence[int], vocab: int, device: torch.device) -> Tensor:
    return torch.isin(torch.arange(vocab), torch.tensor(stop_ids, dtype=torch.int64)).to(device)


def check_weights(chunks: ops.Verdict | ops.Walk, winners: Sequence[int], uniforms: Tensor) -> None:
    """The weigh and select steps, given the chunks' own log-probabilities."""
    sums = (chunks.log_p.double() - chunks.log_b.double()).sum(-1)
    require(torch.allclose(chunks.log_weights.double(), sums, rtol=1e-5, atol=LOG_TOLERANCE), "wrong weight")
    for b, log_weights in enumerate(chunks.log_weights.double()):
        weights = log_weights.softmax(0)
        right = (
            winners[b] == 0
            if weights.isnan().all()
            else holds(weights, winners[b], float(uniforms[b]), CDF_TOLERANCE)
        )
        require(right, f"wrong winner of sequence {b}")
