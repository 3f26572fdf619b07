"""The second half of verify: accept, correct and weigh. Only each candidate's rejected row is read again."""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import RowStats, SamplingParams
from ..outputs import Draft, Verdict
from . import rows
from .bridge import bridge, geometry
from .rows import BROKEN_DRAFTER, BROKEN_TARGET, SETTINGS, SOUND, STATS, TEMPERATURE, Row

RESIDUAL_TILE = 2048


@triton.jit
def _accept(
    tokens_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Return the chunk length of this program's candidate, and whether its last token needs correcting."""
    n = tl.program_id(0).to(tl.int64)
    first = n * window
    limit = tl.minimum(tl.maximum(tl.load(limits_ptr + n // candidates), 0), window).to(tl.int32)
    i = tl.arange(0, WINDOW)
    inside = i < limit
    tokens = tl.load(tokens_ptr + first + i, mask=inside, other=-1)
    log_q = tl.load(log_q_ptr + first + i, mask=inside, other=0.0)
    log_b = tl.load(scores_ptr + 2 * (first + i), mask=inside, other=0.0)
    u = tl.load(uniforms_ptr + first + i, mask=inside, other=0.0)
    kept = u < tl.exp(log_b - log_q)  # False if broken
    stops = tl.load(stops_ptr + tokens, mask=tokens >= 0, other=0) != 0
    # Events in order: a rejection at i is 2i, a kept stop id at i is 2i + 1, the limit comes last.
    event = tl.min(tl.where(kept, tl.where(stops, 2 * i + 1, 2 * limit - 1), 2 * i))
    return (event + 2) // 2, event % 2 == 0


@triton.jit
def _residual(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    q_stats: RowStats,
    b_stats: RowStats,
    temperature: tl.tensor,
    cols: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """Return max(0, b - q) and b."""
    d = rows.load_logits(d_ptr, cols, vocab, width)
    z = rows.load_row(Row(a_ptr, d_ptr, b_stats.draft_weight, vocab, width), cols, True)
    b = rows.probability(b_stats, z, cols, temperature)
    return tl.maximum(b - rows.probability(q_stats, d, cols, temperature), 0.0), b


@triton.jit(do_not_specialize=["candidates", "window", "vocab"])
def residual_kernel(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    accept_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    drafts_log_q_ptr: tl.tensor,
    q_stats_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_candidate_stride: tl.tensor,
    a_row_stride: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    n, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    b, k, first = n // candidates, n % candidates, n * window
    length, corrected = _accept(
        drafts_ptr,
        drafts_log_q_ptr,
        scores_ptr,
        accept_ptr,
        stops_ptr + b * vocab,
        limits_ptr,
        candidates,
        window,
        WINDOW,
    )
    if corrected:
        i = (length - 1).to(tl.int64)
        residual, whole = _residual(
            d_ptr + b * d_batch_stride + i * d_row_stride,
            a_ptr + b * a_batch_stride + k * a_candidate_stride + i * a_row_stride,
            rows.load_stats(q_stats_ptr + (first + i) * STATS),
            rows.load_stats(stats_ptr + (first + i) * (2 * STATS)),
            tl.load(temperatures_ptr + n),
            tile * TILE + tl.arange(0, TILE),
            vocab,
            width,
        )
        tl.store(sums_ptr + n * (2 * TILES) + tile, tl.sum(residual))
        tl.store(sums_ptr + n * (2 * TILES) + TILES + tile, tl.sum(whole))


@triton.jit(do_not_specialize=["candidates", "window", "vocab"])
def correct_kernel(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    accept_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    drafts_log_q_ptr: tl.tensor,
    q_stats_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    correct_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    corrected_ptr: tl.tensor,
    log_q_ptr: tl.tensor,
    log_b_ptr: tl.tensor,
    log_p_ptr: tl.tensor,
    log_weights_ptr: tl.tensor,
    broken_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_candidate_stride: tl.tensor,
    a_row_stride: tl.tensor,
    candidates: tl.tensor,
    window: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    b, k, first = n // candidates, n % candidates, n * window
    length, corrected = _accept(
        drafts_ptr,
        drafts_log_q_ptr,
        scores_ptr,
        accept_ptr,
        stops_ptr + b * vocab,
        limits_ptr,
        candidates,
        window,
        WINDOW,
    )
    places = tl.arange(0, WINDOW)
    chunk = places < length
    tokens = tl.load(drafts_ptr + first + places, mask=chunk, other=-1)
    log_q = tl.load(drafts_log_q_ptr + first + places, mask=chunk, other=0.0)
    log_b = tl.load(scores_ptr + 2 * (first + places), mask=chunk, other=0.0)
    log_p = tl.load(scores_ptr + 2 * (first + places) + 1, mask=chunk, other=0.0)
    broken = tl.full([], SOUND, tl.int32)

    if corrected:
        i = (length - 1).to(tl.int64)
        d_ptr += b * d_batch_stride + i * d_row_stride
        a_ptr += b * a_batch_stride + k * a_candidate_stride + i * a_row_stride
        temperature = tl.load(temperatures_ptr + n)
        q_stats = rows.load_stats(q_stats_ptr + (first + i) * STATS)
        b_stats = rows.load_stats(stats_ptr + (first + i) * (2 * STATS))
        p_stats = rows.load_stats(stats_ptr + (first + i) * (2 * STATS) + STATS)
        broken = tl.where(
            q_stats.sum_exp > 0, tl.where(b_stats.sum_exp > 0, SOUND, BROKEN_TARGET), BROKEN_DRAFTER
        )

        tiles = tl.arange(0, TILES)
        real = tiles * TILE < vocab
        residuals = tl.load(sums_ptr + n * (2 * TILES) + tiles, mask=real, other=0.0)
        wholes = tl.load(sums_ptr + n * (2 * TILES) + TILES + tiles, mask=real, other=0.0)
        u = tl.load(correct_ptr + n).to(tl.float64)
        tile, u = rows.pick(tl.where(tl.max(residuals) > 0, residuals, wholes), u)
        cols = tile * TILE + tl.arange(0, TILE)
        residual, whole = _residual(d_ptr, a_ptr, q_stats, b_stats, temperature, cols, vocab, width)
        token = tile * TILE + rows.pick(tl.where(tl.max(residual) > 0, residual, whole), u)[0]

        d = rows.load_logits(d_ptr, token, vocab, width)
        a = rows.load_logits(a_ptr, token, vocab, width)
        z = rows.load_row(Row(a_ptr, d_ptr, b_stats.draft_weight, vocab, width), token, True)
        here = places == length - 1
        tokens = tl.where(here, tl.where(broken != SOUND, -1, token).to(tl.int64), tokens)
        log_q = tl.where(here, rows.log_probability(q_stats, d, token, temperature), log_q)
        log_b = tl.where(here, rows.log_probability(b_stats, z, token, temperature), log_b)
        target_temperature = tl.load(settings_ptr + b * SETTINGS + TEMPERATURE)
        log_p = tl.where(here, rows.log_probability(p_stats, a, token, target_temperature), log_p)

    tl.store(tokens_ptr + first + places, tokens, mask=places < window)
    tl.store(log_q_ptr + first + places, log_q, mask=places < window)
    tl.store(log_b_ptr + first + places, log_b, mask=places < window)
    tl.store(log_p_ptr + first + places, log_p, mask=places < window)
    tl.store(lengths_ptr + n, length)
    tl.store(corrected_ptr + n, corrected)
    tl.store(log_weights_ptr + n, tl.where(broken != SOUND, float("nan"), tl.sum(log_p - log_b)))
    tl.store(broken_ptr + n, broken)


def verify(
    draft_logits: torch.Tensor,  # [B, W, V]
    target_logits: torch.Tensor,  # [B, K, W, V]
    drafted: Draft,
    accept_uniforms: torch.Tensor,  # [B, K, W]
    correct_uniforms: torch.Tensor,  # [B, K]
    limits: torch.Tensor,  # [B]
    stops: torch.Tensor,  # [B, V] bool
    params: SamplingParams,
) -> Verdict:
    temperatures, settings = params.temperatures, params.settings
    batch, candidates, window, vocab = target_logits.shape
    scored = bridge(draft_logits, target_logits, drafted.tokens, limits, params)
    whole = triton.next_power_of_2(max(vocab, 16))
    tile = min(whole, max(RESIDUAL_TILE, whole // rows.MAX_TILES))
    blocks = {"WINDOW": max(32, triton.next_power_of_2(window)), "TILE": tile, "TILES": whole // tile}
    sums = settings.new_empty(batch, candidates, 2, whole // tile)
    inputs = (
        draft_logits,
        target_logits,
        temperatures,
        limits,
        stops,
        accept_uniforms,
        *drafted,
        *scored,
        sums,
    )
    sizes = geometry(draft_logits, target_logits)
    outputs = Verdict(
        tokens=torch.empty_like(drafted.tokens),
        lengths=settings.new_empty(batch, candidates, dtype=torch.int64),
        corrected=settings.new_empty(batch, candidates, dtype=torch.bool),
        log_q=settings.new_empty(batch, candidates, window),
        log_b=settings.new_empty(batch, candidates, window),
        log_p=settings.new_empty(batch, candidates, window),
        log_weights=settings.new_empty(batch, candidates),
        broken=settings.new_empty(batch, candidates, dtype=torch.int64),
    )
    residual_kernel[(batch * candidates, triton.cdiv(vocab, tile))](*inputs, *sizes, **blocks, **OPTIONS)
    correct_kernel[(batch * candidates,)](
        *inputs, settings, correct_uniforms, *outputs, *sizes, **blocks, **OPTIONS
    )
    return outputs
