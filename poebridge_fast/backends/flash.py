"""flash-attn as the attention of prefill and of the drafter. It cannot share a prefix among candidates."""

from importlib import metadata

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, Layout

from .pytorch.layers import gathered

REPOSITORY = "https://github.com/Dao-AILab/flash-attention"


def check_installed() -> None:
    """Raise a ValueError that says how to get flash-attn 2, unless it can be imported."""
    try:
        from flash_attn import flash_attn_with_kvcache  # noqa: F401
    except ImportError as error:
        if _has("flash-attn"):
            found = f"the installed one does not load ({error}), so uninstall it and build it for this torch"
        elif _has("flash-attn-4"):  # it fills a folder of the same name
            found = "flash-attn-4 is another package, which lacks its flash_attn_with_kvcache"
        else:
            found = "it is not installed"
        # Releases up to 2.8.3 are built as C++17, which torch's headers refuse from 2.14 on.
        source = "flash-attn" if torch.__version__ < "2.14.0a0" else f"git+{REPOSITORY}"
        raise ValueError(
            f"attention='flash' needs a GPU and flash-attn 2, but {found}. With torch installed, run "
            f"`pip install {source} --no-build-isolation`; or use attention='auto', which needs no package"
        ) from error


def _has(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def attend(
    q: Tensor, cache: Tensor, layout: Layout, sliding_window: int | None = None, scale: float | None = None
) -> Tensor:
    from flash_attn import flash_attn_with_kvcache

    if q.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"attention='flash' needs float16 or bfloat16 models, not {q.dtype}")
    if sliding_window is not None:
        raise ValueError("attention='flash' cannot run layers with a sliding window: use attention='auto'")
    if layout.pool_starts is not None:
        cache, layout = gathered(cache, layout)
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
        cache_batch_idx=None if layout.slots is None else layout.slots.int(),
        cache_leftpad=layout.kv_start.int(),
        softmax_scale=scale,
        causal=causal,
    )
