"""Attention over one cache per sequence, with every length read from device memory.

The pass's `Layout` says what a query sees, and all candidates share one copy of the prefix. A tree is one
causal window in which a row is hidden from the queries past its subtree's end. That takes one number for
each key, and no mask in memory. A sliding window counts positions, so it needs the rows' depths too.

A query tile packs tokens, candidates and the heads of one group, which all read the same keys. When tiles are
too few to fill the GPU, the keys are split among several programs and a second kernel merges their results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS, Gpu, gpu_of
from ..layout import CausalLayout, Layout, TreeLayout, WindowLayout
from ..sampling.rows import INF, LOG2E, mass


class Plan(NamedTuple):
    queries: int  # rows in a query tile
    keys: int  # keys in one step
    splits: int
    warps: int
    stages: int


BUSY = 264  # programs that keep an H100 busy: two on each SM
QUERIES, STAGES = 64, 2
HOPPER_KEYS, KEYS = 64, 32  # other tensor cores take their operands from registers, which would spill
SPLIT_KEYS = 256  # the fewest that are worth a program of their own


def plan(
    rows: int, groups: int, max_kv_len: int, head_size: int, itemsize: int, slides: bool, gpu: Gpu
) -> Plan:
    """Tile sizes for `groups` (sequence, key head) pairs with `rows` query rows each."""
    head_block = _head_block(head_size)
    if head_block >= 256:  # Gemma's and Qwen3.5's heads, which are so few that the keys must be split
        shared_kilobytes = 64 if gpu.arch == 75 or gpu.backend == "hip" else 99
        size = 32 if 2 * 32 * head_block * itemsize < shared_kilobytes * 1024 else 16  # queries and keys
        return Plan(size, size, _splits(triton.cdiv(rows, size) * groups, max_kv_len), 8, 1)
    if head_block * itemsize > 256:  # float32: stay within any GPU's shared memory
        return Plan(32, 32, 1, 8, 1)
    keys = HOPPER_KEYS if gpu.arch == 90 else KEYS
    most, warps, stages = (
        (32, 8, 1) if gpu.arch == 75 else (QUERIES, 4, STAGES)
    )  # a T4 has 64 KB, and no async copy
    would_spill = gpu.arch in (75, 120) or (slides and head_size < head_block and gpu.arch != 90)
    if rows * groups >= 128 * BUSY and not would_spill:
        return Plan(128, keys, 1, 8, stages)
    queries = 16 if rows <= 16 else most
    return Plan(queries, keys, _splits(triton.cdiv(rows, queries) * groups, max_kv_len), warps, stages)


def _head_block(head_size: int) -> int:
    return max(16, triton.next_power_of_2(head_size))


def _splits(tiles: int, max_kv_len: int) -> int:
    splits = min(BUSY // tiles, max_kv_len // SPLIT_KEYS, 16)
    return 1 << (max(splits, 1).bit_length() - 1)


@triton.jit
def _step(
    state: tl.tuple,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
) -> tl.tuple:
    """One step of the online softmax. `seen` is None where every query sees every key."""
    row_max, sum_exp, out = state
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
    if seen is not None:
        scores = tl.where(seen, scores, -INF)
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - tl.where(new_max == -INF, 0.0, new_max)[:, None])
    decay = mass(row_max, new_max, 1.0)
    out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
    return new_max, sum_exp * decay + tl.sum(weights, 1), out


@triton.jit
def _depths(
    depths_ptr: tl.tensor, first: tl.tensor, rows: tl.tensor, mask: tl.tensor, window: tl.tensor
) -> tl.tensor:
    return rows % window if depths_ptr is None else tl.load(depths_ptr + first + rows, mask, 0).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "window"])
def attention_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    kv_start_ptr: tl.tensor,
    prefix_len_ptr: tl.tensor,
    query_len_ptr: tl.tensor,
    slots_ptr: tl.tensor,  # or None
    ends_ptr: tl.tensor,  # a tree's, or None
    depths_ptr: tl.tensor,  # a tree's under a sliding window, or None
    out_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    cache_row_stride: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,  # or None
) -> None:
    tiles = tl.cdiv(tokens * GROUP, QUERIES)
    tile, pair, split = tl.program_id(0) % tiles, tl.program_id(0) // tiles, tl.program_id(1)
    b, head = (pair // KEY_HEADS).to(tl.int64), pair % KEY_HEADS
    kv_start = tl.load(kv_start_ptr + b).to(tl.int32)
    prefix_len = tl.load(prefix_len_ptr + b).to(tl.int32)
    query_len = tl.load(query_len_ptr + b).to(tl.int32)

    packed = tile * QUERIES + tl.arange(0, QUERIES)
    token = packed // GROUP
    places = ((b * tokens + token) * KEY_HEADS + head) * GROUP + packed % GROUP
    cols = tl.arange(0, HEAD_BLOCK)[None, :]
    real = (token < tokens)[:, None] & (cols < HEAD)
    q = tl.load(q_ptr + places[:, None] * HEAD + cols, mask=real, other=0.0)
    slot = b if slots_ptr is None else tl.load(slots_ptr + b)
    keys_ptr += slot * cache_row_stride + head * HEAD
    values_ptr += slot * cache_row_stride + head * HEAD

    if CAUSAL:  # jump over the windows of earlier candidates
        skipped = tile * QUERIES // GROUP // window * window
        shared = prefix_len
        end = prefix_len + tl.minimum(query_len, (tile * QUERIES + QUERIES - 1) // GROUP + 1) - skipped
    else:
        shared = prefix_len + query_len
        end = shared
    if SLIDING_WINDOW is not None:
        # Each query's earliest position. No key is cached before its position, so earlier blocks are skipped.
        earliest = (
            prefix_len + _depths(depths_ptr, b * tokens, token, token < tokens, window) - (SLIDING_WINDOW - 1)
        )
        shared = tl.where(tl.max(earliest) > kv_start, 0, shared)
        kv_start = tl.maximum(kv_start, tl.min(tl.where(token < tokens, earliest, end)))
    steps = tl.where(query_len > 0, tl.cdiv(tl.maximum(end - kv_start, 0), KEYS), 0)
    begin = split * tl.cdiv(steps, SPLITS)
    finish = tl.minimum(begin + tl.cdiv(steps, SPLITS), steps)
    unmasked = tl.maximum(shared - kv_start, 0) // KEYS

    state = (
        tl.full([QUERIES], -INF, tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES, HEAD_BLOCK], tl.float32),
    )
    for step in range(begin, tl.minimum(finish, unmasked)):
        offsets = (kv_start + step * KEYS + tl.arange(0, KEYS))[:, None] * (KEY_HEADS * HEAD) + cols
        keys = tl.load(keys_ptr + offsets, mask=cols < HEAD, other=0.0)
        values = tl.load(values_ptr + offsets, mask=cols < HEAD, other=0.0)
        state = _step(state, q, keys, values, None, scale * LOG2E)
    for step in range(tl.maximum(begin, unmasked), finish):
        cached = kv_start + step * KEYS + tl.arange(0, KEYS)
        inside = cached < end
        seen = inside[None, :]
        if CAUSAL:
            if ends_ptr is None:
                cached = tl.where(cached < prefix_len, cached, cached + skipped)
                new = cached - prefix_len  # as rows of this pass; the prefix is negative
                on_path = new[None, :] >= (token // window * window)[:, None]
                seen &= (new < 0)[None, :] | (on_path & (new[None, :] <= token[:, None]))
            else:
                # Each key is seen by one range of queries: the prefix by all, and a key past the end by none.
                new = cached - prefix_len
                ends = tl.load(ends_ptr + b * tokens + new, mask=inside & (new >= 0), other=0).to(tl.int32)
                ends = tl.where(inside & (new < 0), tokens, ends)
                seen = (new[None, :] <= token[:, None]) & (token[:, None] < ends[None, :])
        if SLIDING_WINDOW is not None:
            is_new = inside & (cached >= prefix_len)
            depths = _depths(depths_ptr, b * tokens, cached - prefix_len, is_new, window)
            seen &= tl.where(is_new, prefix_len + depths, cached)[None, :] >= earliest[:, None]
        offsets = cached[:, None] * (KEY_HEADS * HEAD) + cols
        keys = tl.load(keys_ptr + offsets, mask=inside[:, None] & (cols < HEAD), other=0.0)
        values = tl.load(values_ptr + offsets, mask=inside[:, None] & (cols < HEAD), other=0.0)
        state = _step(state, q, keys, values, seen, scale * LOG2E)

    row_max, sum_exp, out = state
    places = places * SPLITS + split
    out *= (1 / tl.where(sum_exp == 0, 1.0, sum_exp))[:, None]
    tl.store(out_ptr + places[:, None] * HEAD + cols, out, mask=real)
    if SPLITS > 1:
        tl.store(log_sums_ptr + places, row_max + tl.log2(sum_exp), mask=token < tokens)


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    parts_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, HEAD_BLOCK)[None, :]
    real = (row < rows) & (cols < HEAD)
    row_max = tl.full([ROWS, 1], -INF, tl.float32)
    for split in tl.static_range(SPLITS):
        row_max = tl.maximum(
            row_max, tl.load(log_sums_ptr + row * SPLITS + split, mask=row < rows, other=0.0)
        )
    sum_exp = tl.zeros([ROWS, 1], tl.float32)
    out = tl.zeros([ROWS, HEAD_BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        share = mass(tl.load(log_sums_ptr + row * SPLITS + split, mask=row < rows, other=0.0), row_max, 1.0)
        sum_exp += share
        out += share * tl.load(parts_ptr + (row * SPLITS + split) * HEAD + cols, mask=real, other=0.0)
    tl.store(out_ptr + row * HEAD + cols, out / tl.where(sum_exp == 0, 1.0, sum_exp), mask=real)


def attend(
    q: torch.Tensor,  # [B, T, heads, head size], contiguous
    cache: torch.Tensor,  # [2, slots, capacity, key heads, head size]
    layout: Layout,
    sliding_window: int | None = None,  # a row sees only keys that lie fewer positions before it
    scale: float | None = None,  # of the scores; by default 1 / sqrt(head size)
) -> torch.Tensor:
    """Return [B, T, heads, head size]. A query that sees nothing gives zeros."""
    batch, tokens, heads, head_size = q.shape
    window = layout.window if isinstance(layout, WindowLayout) else tokens
    key_heads = cache.shape[-2]
    group = heads // key_heads
    head_block = _head_block(head_size)
    how = plan(
        tokens * group,
        batch * key_heads,
        layout.max_kv_len if sliding_window is None else min(layout.max_kv_len, sliding_window + tokens),
        head_size,
        q.element_size(),
        sliding_window is not None,
        gpu_of(q.device),
    )
    slots, slot_stride = layout.addressing(cache)
    out = parts = torch.empty_like(q)
    log_sums = None
    if how.splits > 1:
        parts = q.new_empty(batch, tokens, heads, how.splits, head_size, dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:-1])
    attention_kernel[(triton.cdiv(tokens * group, how.queries) * batch * key_heads, how.splits)](
        q,
        cache[0],
        cache[1],
        layout.kv_start,
        layout.prefix_len,
        layout.query_len,
        slots,
        layout.tree.ends if isinstance(layout, TreeLayout) else None,
        layout.tree.depths if isinstance(layout, TreeLayout) and sliding_window is not None else None,
        parts,
        log_sums,
        slot_stride,
        tokens,
        window,
        head_size**-0.5 if scale is None else scale,
        KEY_HEADS=key_heads,
        GROUP=group,
        HEAD=head_size,
        HEAD_BLOCK=head_block,
        CAUSAL=isinstance(layout, CausalLayout),
        QUERIES=how.queries,
        KEYS=how.keys,
        SPLITS=how.splits,
        SLIDING_WINDOW=sliding_window,
        num_warps=how.warps,
        num_stages=how.stages,
        **OPTIONS,
    )
    if how.splits > 1:
        rows = batch * tokens * heads
        merge_kernel[(triton.cdiv(rows, 8),)](
            parts,
            log_sums,
            out,
            rows,
            HEAD=head_size,
            HEAD_BLOCK=head_block,
            SPLITS=how.splits,
            ROWS=8,
            **OPTIONS,
        )
    return out
