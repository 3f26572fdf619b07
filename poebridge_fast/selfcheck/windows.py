"""Holds `ops.draft`, `ops.verify` and `ops.select` against the float64 reference."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..reference import NO_TRUNCATION, Truncation
from .tolerance import (
    CDF_TOLERANCE,
    between,
    bridge_variants,
    check_weights,
    distribution_variants,
    holds,
    require,
    stop_mask,
)


def check_round(
    d: Tensor,  # [B, W, V]
    a: Tensor,  # [B, K, W, V]
    temperatures: Sequence[float],
    *,
    w: float,
    backend: str,
    temperature: float | None = None,
    truncation: Truncation = NO_TRUNCATION,
    limits: Sequence[int] | None = None,
    stop_ids: Sequence[int] = (),
    lacking: Sequence[int] = (),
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
    stops = stop_mask(stop_ids, vocab, device)

    sampling = ops.Sampling(
        temperatures,
        temperature=temperature,
        mixture_weight=w,
        device=device,
        lacking=lacking,
        **vars(truncation),
    )
    there = u.to(device)
    drafted = ops.draft(d, there[0], sampling, backend=backend)
    verdict = ops.verify(
        d,
        a,
        drafted,
        there[1],
        there[2, :, :, 0],
        sampling,
        limits=torch.tensor(limits, device=device),
        stops=stops,
        backend=backend,
    )
    winners = ops.select(verdict.log_weights, there[3, :, 0, 0], backend=backend).tolist()
    d, a = d.cpu().double(), a.cpu().double()
    drafted, verdict = ops.Draft(*(x.cpu() for x in drafted)), ops.Verdict(*(x.cpu() for x in verdict))

    def check_position(b: int, k: int, i: int) -> None:
        where, t, x = (
            f"at sequence {b}, candidate {k}, position {i}",
            temperatures[k],
            int(drafted.tokens[b, k, i]),
        )
        qs = distribution_variants(d[b, i], t, truncation)
        require(any(holds(q, x, float(u[0, b, k, i]), CDF_TOLERANCE) for q in qs), f"wrong draft {where}")
        require(between(float(drafted.log_q[b, k, i]), qs, x, 0), f"wrong log q {where}")
        length = int(verdict.lengths[b, k])
        if i >= length:
            require(verdict.tokens[b, k, i] == -1, f"a token after the chunk {where}")
            return

        bs, slack = bridge_variants(d[b, i], a[b, k, i], w, t, truncation, lacking)
        ps = distribution_variants(a[b, k, i], temperature, truncation)
        pairs, tolerance = list(itertools.product(bs, qs)), CDF_TOLERANCE + slack
        ratios = [float(bridge[x] / q[x]) for bridge, q in pairs if q[x] > 0]
        token, corrected = int(verdict.tokens[b, k, i]), i == length - 1 and bool(verdict.corrected[b, k])
        if corrected:
            require(u[1, b, k, i] >= min(ratios) - tolerance, f"wrong rejection {where}")
            residuals = ((bridge - q).clamp(min=0) for bridge, q in pairs)
            require(
                any(holds(r, token, float(u[2, b, k, 0]), tolerance) for r in residuals),
                f"wrong correction {where}",
            )
        else:
            require(token == x and u[1, b, k, i] < max(ratios) + tolerance, f"wrong acceptance {where}")
        ends = corrected or token in stop_ids or i + 1 == min(limits[b], window)
        require(ends == (i == length - 1), f"wrong end of chunk {where}")
        require(verdict.log_b[b, k, i] > -math.inf, f"a token outside the bridge {where}")
        for name, options, margin in (("log_q", qs, 0), ("log_b", bs, slack), ("log_p", ps, 0)):
            require(
                between(float(getattr(verdict, name)[b, k, i]), options, token, margin),
                f"wrong {name} {where}",
            )

    for place in itertools.product(range(batch), range(candidates), range(window)):
        check_position(*place)
    require(not verdict.broken.any(), "sound logits were reported as broken")
    require(((verdict.lengths > 0) == (torch.tensor(limits)[:, None] > 0)).all(), "wrong empty chunk")
    check_weights(verdict, winners, u[3, :, 0, 0])
    return verdict
