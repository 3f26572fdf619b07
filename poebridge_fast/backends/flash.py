"""flash-attn as the attention of prefill and of the drafter. It cannot share a prefix among candidates."""

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, Layout


def attend(
    q: Tensor, cache: Tensor, layout: Layout, sliding_window: int | None = None, scale: float | None = None
) -> Tensor:
    from flash_attn import flash_attn_with_kvcache

    if q.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"attention='flash' needs float16 or bfloat16 models, not {q.dtype}")
    if sliding_window is not None:
        raise ValueError("attention='flash' cannot run layers with a sliding window: use attention='auto'")
    causal = isinstance(layout, CausalLayout)
    if causal:  # its mask is aligned to the last key, so the keys must run to the last query, real or not
        ends = layout.prefix_len + layout.rows
    else:
        ends = torch.maximum(layout.prefix_len + layout.query_len, layout.kv_start + 1)
    return flash_attn_with_kvcache(
        q,
        cache[0],
        cache[1],
        cache_seqlens=ends.int(),
        cache_leftpad=layout.kv_start.int(),
        softmax_scale=scale,
        causal=causal,
    )
