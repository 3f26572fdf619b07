"""walk: each candidate draws from the bridge at a node, and goes on for as long as the tree holds its draws.

b[n,k] = S(w*d[draft row of n] + (1-w)*a[n], t[k])      p[n] = S(a[n], temperature)

A uniform belongs to a candidate and a depth, so every node can draw at once, before any walk reaches it. A
walk then only follows pointers. Each node has K + 1 indices: one for each candidate's bridge, and one for p.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from ..layout import SamplingParams
from ..outputs import Tree, Walk
from . import rows, spread
from .finalize import draw, finalize_bridge, finalize_rows
from .rows import BROKEN_DRAFTER, BROKEN_TARGET, MIXTURE_WEIGHT, SETTINGS, SOUND, STATS, TEMPERATURE, Row

SWEEP_WARPS = 4


@triton.jit
def _target_index(settings_ptr: tl.tensor, temperatures_ptr: tl.tensor, candidates: tl.tensor) -> tl.tensor:
    """Where p is. In exact decoding it is the first candidate's bridge, and needs no work of its own."""
    is_exact = tl.load(settings_ptr + MIXTURE_WEIGHT) == 0
    is_as_warm = tl.load(temperatures_ptr) == tl.load(settings_ptr + TEMPERATURE)
    return tl.where(is_exact & is_as_warm, 0, candidates)


@triton.jit
def _draft_weight(
    settings_ptr: tl.tensor,
    drop_outs_ptr: tl.tensor,
    n: tl.tensor,
    draft_row: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    """0 where the drafter has no row, and where it drops out. Then no row of the drafter's is read."""
    weight = tl.where(draft_row < positions, tl.load(settings_ptr + MIXTURE_WEIGHT), 0.0)
    return tl.where(rows.drops_out(drop_outs_ptr, n), 0.0, weight)


@triton.jit(do_not_specialize=["nodes", "positions", "candidates", "vocab"])
def walk_sweep_kernel(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    drop_outs_ptr: tl.tensor,  # or None
    draft_rows_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_row_stride: tl.tensor,
    nodes: tl.tensor,
    positions: tl.tensor,
    candidates: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    b, node = n // nodes, n % nodes
    temperatures_ptr += b * candidates
    settings_ptr += b * SETTINGS
    if node >= tl.load(sizes_ptr + b):
        return
    draft_row = tl.load(draft_rows_ptr + n)
    weight = _draft_weight(settings_ptr, drop_outs_ptr, n, draft_row, positions)
    tiles, cols = rows.group_columns(tl.program_id(1), TILE, GROUP)
    a = rows.load_logits(a_ptr + b * a_batch_stride + node * a_row_stride, cols, vocab, width)
    share = rows.load_share(d_ptr + b * d_batch_stride + draft_row * d_row_stride, weight, cols, width)
    mixed = rows.mix(a, share, weight, False)

    tiles_ptr += n * (candidates + 1) * (2 * TILES)
    if _target_index(settings_ptr, temperatures_ptr, candidates) == candidates:
        scale = rows.sharpness(tl.load(settings_ptr + TEMPERATURE))
        rows.store_tiles(tiles_ptr + candidates * (2 * TILES), a, tiles, scale, TILES)
    for k in range(candidates):
        scale = rows.sharpness(tl.load(temperatures_ptr + k))
        rows.store_tiles(tiles_ptr + k * (2 * TILES), mixed, tiles, scale, TILES)


@triton.jit(do_not_specialize=["steps", "nodes", "positions", "candidates", "vocab", "resumes"])
def walk_draw_kernel(
    d_ptr: tl.tensor,
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    drop_outs_ptr: tl.tensor,  # or None
    draft_rows_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    draws_log_b_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    steps: tl.tensor,
    d_batch_stride: tl.tensor,
    d_row_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_row_stride: tl.tensor,
    nodes: tl.tensor,
    positions: tl.tensor,
    candidates: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    work: spread.Workspace,
    resumes: tl.tensor,
    TRUNCATES: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    index = spread.index_for(work, resumes)
    if index < 0:
        return
    n, k = index // (candidates + 1), index % (candidates + 1)
    b, node, depth = n // nodes, n % nodes, tl.load(depths_ptr + n)
    temperatures_ptr += b * candidates
    settings_ptr += b * SETTINGS
    is_bridge = k < candidates
    is_needed = is_bridge | (k == _target_index(settings_ptr, temperatures_ptr, candidates))
    if (node >= tl.load(sizes_ptr + b)) | (depth >= steps) | ~is_needed:
        return
    draft_row = tl.load(draft_rows_ptr + n)
    weight = tl.where(is_bridge, _draft_weight(settings_ptr, drop_outs_ptr, n, draft_row, positions), 0.0)
    own_temperature = tl.load(temperatures_ptr + k, mask=is_bridge, other=0.0)
    temperature = tl.where(is_bridge, own_temperature, tl.load(settings_ptr + TEMPERATURE))
    a_ptr += b * a_batch_stride + node * a_row_stride
    d_ptr += b * d_batch_stride + draft_row * d_row_stride

    stats, masses = finalize_bridge(
        Row(a_ptr, d_ptr, weight, vocab, width),
        tiles_ptr + index * (2 * TILES),
        temperature,
        settings_ptr,
        work,
        index,
        resumes,
        TRUNCATES,
        TILE,
        TILES,
        GATHER,
    )
    rows.store_stats(stats_ptr + index * STATS, stats)
    if is_bridge:
        row = Row(a_ptr, d_ptr, stats.draft_weight, vocab, width)
        u = tl.load(uniforms_ptr + (b * candidates + k) * steps + depth).to(tl.float64)
        token = draw(row, stats, masses, temperature, u, True, TILE)
        drawn = rows.load_row(row, token, True)
        tl.store(draws_log_b_ptr + index, rows.log_probability(stats, drawn, token, temperature))
        tl.store(draws_ptr + index, tl.where(stats.sum_exp > 0, token, -1))


@triton.jit(do_not_specialize=["steps", "nodes", "positions", "candidates", "vocab"])
def walk_follow_kernel(
    a_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    tree_tokens_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    broken_rows_ptr: tl.tensor,
    draft_rows_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    draws_log_b_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    log_b_ptr: tl.tensor,
    log_p_ptr: tl.tensor,
    log_weights_ptr: tl.tensor,
    broken_ptr: tl.tensor,
    a_batch_stride: tl.tensor,
    a_row_stride: tl.tensor,
    steps: tl.tensor,
    nodes: tl.tensor,
    positions: tl.tensor,
    candidates: tl.tensor,
    vocab: tl.tensor,
    NODES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    b, k = n // candidates, n % candidates
    temperatures_ptr += b * candidates
    settings_ptr += b * SETTINGS
    lanes, depths = tl.arange(0, NODES), tl.arange(0, STEPS)
    tree_tokens = tl.load(tree_tokens_ptr + b * nodes + lanes, mask=lanes < nodes, other=-1).to(tl.int32)
    parents = tl.load(parents_ptr + b * nodes + lanes, mask=lanes < nodes, other=-1).to(tl.int32)

    path = tl.full([STEPS], -1, tl.int32)
    tokens = tl.full([STEPS], -1, tl.int32)
    length = tl.zeros([], tl.int32)
    broken = tl.full([], SOUND, tl.int32)
    node = tl.where(tl.load(sizes_ptr + b) > 0, 0, -1)
    while node >= 0:
        token = tl.load(draws_ptr + (b * nodes + node) * (candidates + 1) + k)
        row = tl.load(draft_rows_ptr + b * nodes + node)
        drafter_broke = tl.load(broken_rows_ptr + b * positions + row, mask=row < positions, other=0) != 0
        broken = tl.where(drafter_broke, BROKEN_DRAFTER, tl.where(token < 0, BROKEN_TARGET, SOUND))
        token = tl.where(broken == SOUND, token, -1)
        path = tl.where(depths == length, node, path)
        tokens = tl.where(depths == length, token, tokens)
        length += 1
        stops = tl.load(stops_ptr + b * vocab + token, mask=token >= 0, other=1) != 0
        child = tl.max(tl.where((parents == node) & (tree_tokens == token), lanes, -1))
        node = tl.where(stops | (length == steps), -1, child)

    # Weigh. Lanes past the chunk load the root's numbers, whatever those are, and drop them.
    drawn, at, x = tokens >= 0, tl.maximum(path, 0).to(tl.int64), tl.maximum(tokens, 0)
    indices = (b * nodes + at) * (candidates + 1)
    p_stats = rows.load_stats(
        stats_ptr + (indices + _target_index(settings_ptr, temperatures_ptr, candidates)) * STATS
    )
    a = tl.load(a_ptr + b * a_batch_stride + at * a_row_stride + x).to(tl.float32)
    log_p = tl.where(drawn, rows.log_probability(p_stats, a, x, tl.load(settings_ptr + TEMPERATURE)), 0.0)
    log_b = tl.load(draws_log_b_ptr + indices + k, mask=drawn, other=0.0)

    places = n * steps + depths
    tl.store(tokens_ptr + places, tokens, mask=depths < steps)
    tl.store(paths_ptr + places, path, mask=depths < steps)
    tl.store(log_b_ptr + places, log_b, mask=depths < steps)
    tl.store(log_p_ptr + places, log_p, mask=depths < steps)
    tl.store(lengths_ptr + n, length)
    tl.store(log_weights_ptr + n, tl.where(broken == SOUND, tl.sum(log_p - log_b), float("nan")))
    tl.store(broken_ptr + n, broken)


def walk(
    draft_logits: torch.Tensor,  # [B, R, V]
    target_logits: torch.Tensor,  # [B, N, V]
    tree: Tree,
    uniforms: torch.Tensor,  # [B, K, the most tokens in a chunk]
    stops: torch.Tensor,  # [B, V] bool
    params: SamplingParams,
) -> Walk:
    temperatures, settings, truncates, *_ = params
    batch, nodes, vocab = target_logits.shape
    shape = _, candidates, steps = uniforms.shape
    indices, tiles = (batch, nodes, candidates + 1), rows.tiling(vocab, truncates)
    sizes = (nodes, draft_logits.shape[1], candidates)
    strides = (*draft_logits.stride()[:2], *target_logits.stride()[:2])
    geometry = (*strides, *sizes, vocab, rows.readable_width(draft_logits, target_logits))

    tile_stats = settings.new_empty(*indices, 2, tiles.tiles)
    sampling = (temperatures, settings, params.drop_outs(target_logits))
    inputs = (draft_logits, target_logits, *sampling, tree.draft_rows, tree.sizes, tile_stats)
    walk_sweep_kernel[(batch * nodes, tiles.programs)](
        *inputs,
        *geometry,
        TILE=tiles.tile,
        TILES=tiles.tiles,
        GROUP=tiles.group,
        num_warps=SWEEP_WARPS,
        **OPTIONS,
    )

    draws, log_b = settings.new_empty(indices, dtype=torch.int32), settings.new_empty(indices)
    stats = settings.new_empty(*indices, STATS.value)
    arguments = (*inputs, tree.depths, uniforms, draws, log_b, stats, steps, *geometry)
    launch = partial(walk_draw_kernel[(draws.numel(),)], *arguments)
    finalize_rows(launch, tile_stats, truncates, target_logits, draft_logits)

    out = Walk(
        tokens=settings.new_empty(shape, dtype=torch.int64),
        lengths=settings.new_empty(batch, candidates, dtype=torch.int64),
        paths=settings.new_empty(shape, dtype=torch.int64),
        log_b=settings.new_empty(shape),
        log_p=settings.new_empty(shape),
        log_weights=settings.new_empty(batch, candidates),
        broken=settings.new_empty(batch, candidates, dtype=torch.int64),
    )
    node_block, step_block = (max(32, triton.next_power_of_2(n)) for n in (nodes, steps))
    walk_follow_kernel[(batch * candidates,)](
        target_logits,
        temperatures,
        settings,
        stops,
        tree.tokens,
        tree.parents,
        tree.sizes,
        tree.broken,
        tree.draft_rows,
        draws,
        log_b,
        stats,
        *out,
        *target_logits.stride()[:2],
        steps,
        *sizes,
        vocab,
        NODES=node_block,
        STEPS=step_block,
        num_warps=max(triton.cdiv(node_block, 256), triton.cdiv(step_block, 128)),
        **OPTIONS,
    )
    return out
