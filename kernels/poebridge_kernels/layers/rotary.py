"""Rotary embedding of queries and keys, Qwen3's per-head norms before it, and the cache write after it.

The pass's `Layout` gives each row its position and its cache position.

A head is read as pairs of a low and a high value. The first TURNED pairs are rotated: all of them, unless the
rotary embedding is partial or the layer has none.
"""

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS, register_limit
from ..layout import Layout, TreeLayout, WindowLayout
from .rms_norm import normalise


@triton.jit
def _rotate(
    ptr: tl.tensor,
    mask: tl.tensor,
    norm_ptr: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cols: tl.tensor,
    live: tl.tensor,
    gap: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    CENTRED: tl.constexpr,
) -> tl.tuple:
    """Rotate the pairs at ptr [heads, cols] and ptr + gap; return their low and high values in float32."""
    low = tl.load(ptr, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(ptr + gap, mask=mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low = normalise(low, tl.load(norm_ptr + cols, mask=live), scale, CENTRED).to(tl.float32)
        high = normalise(high, tl.load(norm_ptr + gap + cols, mask=live), scale, CENTRED).to(tl.float32)
    if cos is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit(
    do_not_specialize=["tokens", "window", "isolates"], do_not_specialize_on_alignment=["origins_ptr"]
)
def rotary_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,  # or None, like the next
    v_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    table_ptr: tl.tensor,  # or None
    prefix_len_ptr: tl.tensor,
    query_len_ptr: tl.tensor,
    slots_ptr: tl.tensor,  # or None
    depths_ptr: tl.tensor,  # a tree's, or None
    origins_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    q_row_stride: tl.tensor,
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    cache_row_stride: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    eps: tl.tensor,
    isolates: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    TURNED: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    b, i = row // tokens, row % tokens
    prefix_len = tl.load(prefix_len_ptr + b)
    depth = i % window if depths_ptr is None else tl.load(depths_ptr + row)
    cols = tl.arange(0, HALF_BLOCK)[None, :]
    live = cols < tl.where(i < tl.load(query_len_ptr + b), HALF, 0)
    paired, gap, cos, sin = cols < HALF, HALF, None, None
    if table_ptr is not None:
        if origins_ptr is not None:
            depth += tl.load(origins_ptr + b)
        angles = table_ptr + (prefix_len + depth) * (2 * TURNED) + cols
        if TURNED == HALF:
            cos, sin = tl.load(angles, mask=live, other=0.0), tl.load(angles + HALF, mask=live, other=0.0)
        else:
            turns = cols < TURNED
            cos = tl.load(angles, mask=live & turns, other=1.0)
            sin = tl.load(angles + TURNED, mask=live & turns, other=0.0)
            cols, gap = tl.where(turns, cols, cols + TURNED), tl.where(turns, TURNED, HALF - TURNED)

    isolated = False
    if k_ptr is not None:
        places = head * (2 * HALF) + cols
        slot = b if slots_ptr is None else tl.load(slots_ptr + b)
        entry = slot * cache_row_stride + (prefix_len + i) * (KEY_HEADS * 2 * HALF) + places
        low, high = _rotate(
            k_ptr + row * k_row_stride + places,
            live,
            k_norm_ptr,
            cos,
            sin,
            cols,
            paired,
            gap,
            eps,
            HALF,
            CENTRED,
        )
        low, high = low.to(keys_ptr.dtype.element_ty), high.to(keys_ptr.dtype.element_ty)
        value = v_ptr + row * v_row_stride + places
        value_low, value_high = tl.load(value, mask=live), tl.load(value + gap, mask=live)
        finite = is_finite(low) & is_finite(high) & is_finite(value_low) & is_finite(value_high)
        isolated = (isolates != 0) & (tl.max((live & ~finite).to(tl.int32)) > 0)
        tl.store(keys_ptr + entry, tl.where(isolated, 0.0, low), mask=live)
        tl.store(keys_ptr + gap + entry, tl.where(isolated, 0.0, high), mask=live)
        tl.store(values_ptr + entry, tl.where(isolated, 0.0, value_low), mask=live)
        tl.store(values_ptr + gap + entry, tl.where(isolated, 0.0, value_high), mask=live)

    members = tl.arange(0, GROUP_BLOCK)[:, None]
    places = (head * GROUP + members) * (2 * HALF) + cols
    real = (members < GROUP) & paired
    low, high = _rotate(
        q_ptr + row * q_row_stride + places, real, q_norm_ptr, cos, sin, cols, paired, gap, eps, HALF, CENTRED
    )
    out_ptr += row * (KEY_HEADS * GROUP * 2 * HALF)
    tl.store(out_ptr + places, tl.where(isolated, float("nan"), low), mask=real)
    tl.store(out_ptr + gap + places, high, mask=real)


def rotate_and_store(
    q: torch.Tensor,  # [B, T, heads * head size], rows evenly spaced; k and v likewise
    k: torch.Tensor | None,  # None in a layer that reads another's keys and values
    v: torch.Tensor | None,
    norms: tuple[torch.Tensor, torch.Tensor] | None,
    eps: float,
    table: torch.Tensor | None,  # [positions, (cos, sin), at most head size / 2], float32
    cache: torch.Tensor,  # [2, slots, capacity, key heads, head size]
    layout: Layout,
    isolates: bool = False,
    centred: bool = False,  # the norms scale by 1 + weight
) -> torch.Tensor:
    """Return the rotated queries [B, T, heads, head size]; those past `query_len` are zero.

    A NaN or an infinity in the cache spreads even to rows that mask it. With `isolates`, a row whose key or
    value has one stores zeros instead, and gets NaN in its query, so that only its own logits are lost.
    """
    batch, tokens, _ = q.shape
    window = layout.window if isinstance(layout, WindowLayout) else tokens
    key_heads, head_size = cache.shape[-2:]
    group = q.shape[-1] // (key_heads * head_size)
    group_block, half_block = triton.next_power_of_2(group), triton.next_power_of_2(head_size // 2)
    out = q.new_empty(batch, tokens, key_heads * group, head_size)
    rows = [None if x is None else x.view(batch * tokens, -1) for x in (q, k, v)]
    slots, slot_stride = layout.addressing(cache)
    rotary_kernel[(batch * tokens, key_heads)](
        *rows,
        *(norms or (None, None)),
        table,
        layout.prefix_len,
        layout.query_len,
        slots,
        layout.tree.depths if isinstance(layout, TreeLayout) else None,
        layout.origins,
        out,
        cache[0],
        cache[1],
        *(0 if x is None else x.stride(0) for x in rows),
        slot_stride,
        tokens,
        window,
        eps,
        int(isolates),
        KEY_HEADS=key_heads,
        GROUP=group,
        HALF=head_size // 2,
        GROUP_BLOCK=group_block,
        HALF_BLOCK=half_block,
        TURNED=0 if table is None else table.shape[-1],
        CENTRED=centred,
        num_warps=min(max(2, group_block * half_block // 256), 16),
        **register_limit(q.device, 64),
        **OPTIONS,
    )
    return out
