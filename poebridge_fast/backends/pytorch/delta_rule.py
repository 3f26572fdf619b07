"""The gated delta rule in PyTorch. `poebridge_kernels.recurrence` has the arithmetic.

Many rows are one triangular system, in which each depends on its ancestors. So a tree needs no copy of a
state.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.layout import CausalLayout
from poebridge_kernels.recurrence import NORM_EPS, DeltaWeights, Recurrence

CHUNK = 64  # tokens of one path in a system


def delta_rule(
    x: Tensor,  # [B, T, channels], rows evenly spaced; b and a [B, T, value heads] likewise
    b: Tensor,
    a: Tensor,
    weights: DeltaWeights,
    recurrence: Recurrence,
    layout: CausalLayout,
    settles: bool,
) -> Tensor:
    """Return [B, T, value heads * value size], with zeros for padding. The real rows enter the journal.

    The state of each sequence that has rows first takes in the journal, up to the layout's prefix. If the
    pass `settles`, its rows are one path, of any length, and the state takes in all but the last of those
    too. A row with a NaN or an infinity gives NaN, and spoils no row that is not below it.
    """
    inputs, out = torch.cat([x, b, a], -1), x.new_zeros(*b.shape, weights.value_size)
    length, taps = recurrence.journal.shape[1], weights.convolution.shape[1]
    slots = range(len(x)) if layout.slots is None else layout.slots.tolist()
    extents = zip(slots, layout.prefix_len.tolist(), layout.query_len.tolist(), strict=True)
    for i, (slot, prefix, count) in enumerate(extents):
        if count == 0:
            continue
        state, journal = recurrence.states[slot], recurrence.journal[slot]
        waiting = min(prefix - int(recurrence.settled[slot]), length - taps)
        places = torch.arange(prefix - waiting - taps + 1, prefix + count, device=x.device)
        earlier = journal[places[:-count] % length].where(places[:-count, None] >= 0, 0)
        parents = torch.arange(len(places), device=x.device) - 1
        parents[-count:] = layout.parents().expand(len(x), -1)[i, :count] + len(earlier)
        tokens = _tokens(torch.cat([earlier, inputs[i, :count]]).float(), parents, weights)

        path, outputs = waiting + (count - 1) * settles, []
        for first in range(0, path, CHUNK):
            chunk = [each[:, first : min(first + CHUNK, path)] for each in tokens]
            sees = torch.ones(2 * chunk[0].shape[1:2], dtype=torch.bool, device=x.device).tril()
            outputs.append(_solve(state, chunk, sees, updates=True))
        rows = torch.arange(count, device=x.device)
        sees = (
            rows.new_ones(1, 1) > 0
            if settles
            else layout.sees(rows[None, None]).expand(len(x), -1, -1)[i, :count]
        )
        outputs.append(_solve(state, [each[:, path:] for each in tokens], sees, updates=False))
        out[i, :count] = torch.cat(outputs, 1)[:, waiting:].transpose(0, 1)
        journal[places[-count:][-length:] % length] = inputs[i, :count][-length:]
    return out.flatten(2)


def _tokens(inputs: Tensor, parents: Tensor, weights: DeltaWeights) -> list[Tensor]:
    """q, k, v, beta and the log decay [value heads, n, size], for all but the first `taps - 1` inputs."""
    (channels, taps), heads = weights.convolution.shape, len(weights.log_rates)
    rows = torch.arange(taps - 1, len(inputs), device=inputs.device)
    b, a = inputs[rows, channels:, None].chunk(2, 1)
    convolved = torch.zeros_like(inputs[rows, :channels])
    for tap in weights.convolution.float().flip(1).T:
        convolved, rows = convolved + inputs[rows, :channels] * tap, parents[rows]
    keys, v = F.silu(convolved).tensor_split([2 * weights.key_heads * weights.key_size], 1)
    keys = keys.unflatten(1, (-1, weights.key_size))
    keys = keys * torch.rsqrt(keys.square().sum(-1, keepdim=True) + NORM_EPS)
    q, k = keys.repeat_interleave(heads // weights.key_heads, 1).chunk(2, 1)
    log_decay = -weights.log_rates.float().exp()[:, None] * F.softplus(a + weights.time_biases[:, None])
    parts = (q * weights.key_size**-0.5, k, v.unflatten(1, (heads, -1)), b.sigmoid(), log_decay)
    return [each.transpose(0, 1) for each in parts]


def _solve(state: Tensor, tokens: list[Tensor], sees: Tensor, updates: bool) -> Tensor:
    """The outputs of tokens that follow the state. If it `updates` that, they are one path."""
    is_sound = torch.cat(tokens, -1).isfinite().all(-1, keepdim=True)
    q, k, v, beta, log_decay = tokens if updates else (each.where(is_sound, 0) for each in tokens)
    # Differences of long sums would lose the small terms in float32.
    since_state = sees.double() @ log_decay.double()
    between = (since_state - since_state.mT).where(sees, -math.inf).exp().float()
    kept = since_state.exp().float()
    system, wanted = beta * between * (k @ k.mT), beta * (v - kept * (k @ state))
    u = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    out = kept * (q @ state) + (between * (q @ k.mT)) @ u
    if updates:
        state.mul_(kept[:, -1:]).add_((k * between[:, -1, :, None]).mT @ u)
    return out.where(is_sound, math.nan)
