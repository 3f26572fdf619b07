"""draft, verify and select in PyTorch. Rows go through in blocks that stay in a CPU's cache."""

import math

import torch
from torch import Tensor

from poebridge_kernels.layout import Broken, RowStats, SamplingParams
from poebridge_kernels.outputs import Draft, Verdict

from ..params import by_settings
from .bridge import finalize_bridge, gather, mix, target_log_probabilities
from .rows import (
    Truncation,
    draw,
    fields,
    finalize_rows,
    log_probability,
    pick,
    probability,
    rows_at_a_time,
    tiled,
)


@by_settings
def draft(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Draft:
    batch, candidates, window = uniforms.shape
    truncation, step = Truncation.of(params), rows_at_a_time(logits, candidates)
    blocks = zip(
        logits.flatten(0, 1).split(step), uniforms.transpose(1, 2).flatten(0, 1).split(step), strict=True
    )
    parts = zip(*(_draft_rows(tiled(d), u, params.temperatures, truncation) for d, u in blocks), strict=True)
    return Draft._make(
        torch.cat(part).unflatten(0, (batch, window)).transpose(1, 2).contiguous() for part in parts
    )


def _draft_rows(d: Tensor, u: Tensor, t: Tensor, truncation: Truncation) -> tuple[Tensor, Tensor, Tensor]:
    stats, masses = finalize_rows(d, t.expand_as(u), truncation)
    tokens = draw(d, stats, masses, t, u)
    log_q = log_probability(stats, d.flatten(1).gather(1, tokens), tokens, t)
    return torch.where(fields(stats).sum_exp > 0, tokens, -1), log_q, stats


@by_settings
def verify(
    draft_logits: Tensor,
    target_logits: Tensor,
    drafted: Draft,
    accept_uniforms: Tensor,
    correct_uniforms: Tensor,
    limits: Tensor,
    stops: Tensor,
    params: SamplingParams,
) -> Verdict:
    batch, candidates, window, vocab = target_logits.shape
    temperatures, settings, device = params.temperatures, params.settings, params.settings.device
    tokens, log_q, q_stats = drafted.tokens.clone(), drafted.log_q.clone(), drafted.rows
    log_b, log_p = torch.zeros_like(log_q), torch.zeros_like(log_q)
    stats = settings.new_zeros(batch, candidates, window, len(RowStats._fields))  # the bridge's
    lengths = tokens.new_zeros(batch, candidates)
    corrected = torch.zeros_like(lengths, dtype=torch.bool)
    limits = limits.clamp(0, window)

    def score(b: Tensor, k: Tensor, i: Tensor) -> None:
        x, row = tokens[b, k, i].clamp(min=0), stats[b, k, i]
        z = mix(draft_logits[b, i, x].float(), target_logits[b, k, i, x].float(), fields(row).draft_weight)
        log_b[b, k, i] = log_probability(row, z, x, temperatures[k])

    # Accept. Candidates drop out as their chunks end, so that long rows past a rejection are never read.
    blocks = [(alive, 0) for alive in _in_blocks((limits > 0)[:, None].expand_as(lengths), target_logits)]
    while blocks:
        alive, start = blocks.pop()
        stop = min(window, start + rows_at_a_time(target_logits, 8 * len(alive)))
        places = torch.arange(start, stop, device=device)
        b, k, i = torch.broadcast_tensors(alive[:, :1], alive[:, 1:], places)
        d = gather(draft_logits[:, start:stop], alive[:, :1])
        a = gather(target_logits[:, :, start:stop], alive)
        t = temperatures[k].flatten()
        _, found, _ = finalize_bridge(d.flatten(0, 1), a.flatten(0, 1), t, params, i.flatten())
        stats[b, k, i] = found.unflatten(0, b.shape)
        score(b, k, i)
        kept = accept_uniforms[b, k, i] < (log_b[b, k, i] - log_q[b, k, i]).exp()
        ends = ~kept | stops[b, tokens[b, k, i]] | (i + 1 >= limits[b])
        first = ends.byte().argmax(1, keepdim=True)
        lengths[b[:, 0], k[:, 0]] = start + first[:, 0] + 1
        corrected[b[:, 0], k[:, 0]] = ~kept.gather(1, first)[:, 0]
        if len(alive := alive[~ends.any(1)]):
            blocks.append((alive, stop))

    # Correct.
    broken = torch.zeros_like(lengths)
    for block in _in_blocks(corrected, target_logits):
        b, k = block.unbind(1)
        i, t = lengths[b, k] - 1, temperatures[k]
        d, a = tiled(draft_logits[b, i]), tiled(target_logits[b, k, i])
        q_row, b_row = q_stats[b, k, i, None, None], stats[b, k, i, None, None]
        ids = torch.arange(d[0].numel(), device=device, dtype=torch.float32).view_as(d[0])
        whole = probability(b_row, mix(d, a, fields(b_row).draft_weight), ids, t[:, None, None])
        residual = (whole - probability(q_row, d, ids, t[:, None, None])).clamp_(min=0)
        empty = residual.amax((1, 2)) == 0
        residual[empty] = whole[empty]
        tile, u = pick(residual.sum(-1), correct_uniforms[b, k])
        x = tile * d.shape[-1] + pick(residual[torch.arange(len(b), device=device), tile], u)[0]
        tokens[b, k, i] = x = x.clamp(max=vocab - 1)
        score(b, k, i)
        log_q[b, k, i] = log_probability(q_stats[b, k, i], draft_logits[b, i, x].float(), x, t)
        sound_q, sound_b = (fields(x[b, k, i]).sum_exp > 0 for x in (q_stats, stats))
        broken[b, k] = torch.where(
            sound_q, torch.where(sound_b, Broken.NEITHER, Broken.TARGET), Broken.DRAFTER
        )
        tokens[b, k, i] = torch.where(sound_q & sound_b, x, -1)

    # Weigh.
    outside = torch.arange(window, device=device) >= lengths[..., None]
    chunks = (~outside).nonzero()
    inside = chunks.unbind(1)
    log_p[inside] = target_log_probabilities(
        target_logits, chunks, tokens[inside].clamp(min=0), log_b[inside], params
    )
    log_q, log_b, log_p = (x.masked_fill_(outside, 0) for x in (log_q, log_b, log_p))
    log_weights = (log_p - log_b).sum(-1).masked_fill_(broken != Broken.NEITHER, math.nan)
    tokens.masked_fill_(outside, -1)
    return Verdict(tokens, lengths, corrected, log_q, log_b, log_p, log_weights, broken)


def _in_blocks(chosen: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    """The places [n, 2] that chosen [B, K] marks, in blocks that can hold a row of logits for each."""
    places = chosen.nonzero()
    return places.split(rows_at_a_time(logits, 1)) if len(places) else ()


def select(log_weights: Tensor, uniforms: Tensor) -> Tensor:
    log_weights = log_weights.masked_fill(log_weights.isnan(), -math.inf)
    return pick((log_weights - log_weights.amax(1, keepdim=True)).exp(), uniforms)[0]
