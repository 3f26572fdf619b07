"""The decoder's layer functions in PyTorch. None reads from the device, so a graph can hold them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.layout import Layout


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_rms_norm(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _rms_norm(residual if x is None else residual.add_(x), weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    table: Tensor,
    cache: Tensor,
    layout: Layout,
    isolates: bool = False,
) -> Tensor:
    q, k, v = (x.unflatten(-1, (-1, cache.shape[-1])) for x in (q, k, v))
    if norms is not None:
        q, k = _rms_norm(q, norms[0], eps), _rms_norm(k, norms[1], eps)
    cos, sin = table[layout.positions, None].unbind(-2)
    low, high = torch.cat([q, k], 2).float().chunk(2, -1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(q.dtype)
    q, k = rotated.split([q.shape[2], k.shape[2]], 2)
    entries, stored = torch.stack([k, v]), layout.is_real[..., None, None]
    if isolates:
        sound = entries.abs().amax((0, 3, 4))[..., None, None] < math.inf
        q, stored = torch.where(sound, q, math.nan), stored & sound
    cache[:, *layout.slots] = torch.where(stored, entries, 0)
    return q.contiguous()


def attend(q: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    keys, values = cache[:, :, : layout.max_kv_len].transpose(2, 3)
    if q.is_cuda:  # the fused kernel that takes a mask does not take grouped heads
        keys, values = (x.repeat_interleave(q.shape[2] // x.shape[1], 1) for x in (keys, values))
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2), keys, values, layout.mask[..., : keys.shape[2]], enable_gqa=not q.is_cuda
    )
    return out.transpose(1, 2).contiguous()
