"""The decoder's layer functions in PyTorch. None reads from the device, so a graph can hold them."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.layout import Activation, Layout, WindowLayout

PIECE_ROWS = 512  # of windows that attend at a time, unless a single window has more
_ACTIVATIONS = (F.silu, partial(F.gelu, approximate="tanh"), torch.sigmoid)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, centred: bool) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * (1 + weight.float())).to(x.dtype) if centred else weight * normed.to(x.dtype)


def add_rms_norm(
    x: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    centred: bool = False,
    x_weight: Tensor | None = None,
    x_factor: float = 1,
    scalar: Tensor | None = None,
) -> Tensor:
    if x is not None:
        x = x if x_weight is None else _rms_norm(x, x_weight, eps, centred)
        residual.add_(x if x_factor == 1 else x * x_factor)
    if scalar is not None:
        residual.mul_(scalar)
    return _rms_norm(residual, weight, eps, centred)


def swiglu(gate: Tensor, up: Tensor, activation: Activation = Activation.SILU) -> Tensor:
    return _ACTIVATIONS[activation](gate).mul_(up)


def rotate_and_store(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    table: Tensor | None,
    cache: Tensor,
    layout: Layout,
    isolates: bool = False,
    centred: bool = False,
) -> Tensor:
    q, k, v = (
        (q[..., :0] if x is None else x).unflatten(-1, (0 if x is None else -1, cache.shape[-1]))
        for x in (q, k, v)
    )
    if norms is not None:
        q, k = _rms_norm(q, norms[0], eps, centred), _rms_norm(k, norms[1], eps, centred)
    if table is not None:
        positions = layout.positions if layout.origins is None else layout.positions + layout.origins[:, None]
        (cos, sin), pairs = table[positions, None].unbind(-2), table.shape[-1]
        low, high, rest = torch.cat([q, k], 2).float().tensor_split([pairs, 2 * pairs], -1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(q.dtype)
        q, k = rotated.split([q.shape[2], k.shape[2]], 2)
    if k.shape[2] == 0:
        return q.contiguous()
    entries, stored = torch.stack([k, v]), layout.is_real[..., None, None]
    if isolates:
        sound = entries.abs().amax((0, 3, 4))[..., None, None] < math.inf
        q, stored = torch.where(sound, q, math.nan), stored & sound
    cache[:, *layout.cache_positions] = torch.where(stored, entries, 0)
    return q.contiguous()


def attend(
    q: Tensor, cache: Tensor, layout: Layout, sliding_window: int | None = None, scale: float | None = None
) -> Tensor:
    if layout.pool_starts is not None:
        cache, layout = gathered(cache, layout)
    if isinstance(layout, WindowLayout) and layout.branches and layout.rows > PIECE_ROWS:
        return _attend_in_pieces(q, cache, layout, sliding_window, scale)
    return _attend(q, cache, layout, sliding_window, scale)


def gathered(cache: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    """A copy of what the pass can see, with a slot for each sequence and zeros in all other positions.

    In a pool or a native cache those can hold anything, and a NaN would pass a mask.
    """
    positions, is_busy = torch.arange(layout.max_kv_len, device=cache.device), layout.query_len > 0
    # An idle text can reach past the copy, where flash-attn would read it.
    start, prefix_len = layout.kv_start * is_busy, layout.prefix_len * is_busy
    is_written = (positions >= start[:, None]) & (positions < (prefix_len + layout.query_len)[:, None])
    places = positions if layout.pool_starts is None else layout.pool_starts[:, None] + positions
    entries = cache[:, layout.cache_positions[0], places * is_written]
    own = replace(layout, kv_start=start, prefix_len=prefix_len, slots=None, pool_starts=None)
    return entries.where(is_written[..., None, None], 0), own


def _attend_in_pieces(
    q: Tensor, cache: Tensor, layout: WindowLayout, sliding_window: int | None, scale: float | None
) -> Tensor:
    """No window sees another, so a few at a time attend as if they alone followed the prefix."""
    out, step = q.new_empty(q.shape), max(1, PIECE_ROWS // layout.window) * layout.window
    # Of several windows all rows are real, or none. So this bounds every prefix that matters.
    longest_prefix = min(layout.max_kv_len, cache.shape[2]) - layout.rows
    slots, _ = layout.cache_positions
    for first in range(0, layout.rows, step):
        rows = min(step, layout.rows - first)
        query_len = layout.query_len.clamp(max=rows)
        piece = replace(layout, rows=rows, query_len=query_len, max_kv_len=longest_prefix + rows, slots=None)
        cache_positions = torch.arange(piece.max_kv_len, device=q.device)
        cache_positions = cache_positions + first * (cache_positions >= layout.prefix_len[:, None])
        out[:, first : first + rows] = _attend(
            q[:, first : first + rows], cache[:, slots, cache_positions], piece, sliding_window, scale
        )
    return out


def _attend(
    q: Tensor, cache: Tensor, layout: Layout, sliding_window: int | None, scale: float | None
) -> Tensor:
    seen = cache[:, :, : layout.max_kv_len]
    keys, values = (seen if layout.slots is None else seen[:, layout.slots]).transpose(2, 3)
    if q.is_cuda:  # the fused kernel that takes a mask does not take grouped heads
        keys, values = (x.repeat_interleave(q.shape[2] // x.shape[1], 1) for x in (keys, values))
    mask = layout.mask_within(sliding_window)[..., : keys.shape[2]]
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=not q.is_cuda
    )
    return out.transpose(1, 2).contiguous()
