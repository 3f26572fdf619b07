"""Projections that the converter has stored as one tensor, taken apart again. No weight is read."""

import re
from collections.abc import Iterator

from .header import Header, Raw

_FUSED = re.compile(r"blk\.(\d+)\.(attn_qkv|attn_qkv_gate|ssm_beta_alpha)\.(weight|bias)")


def apart(header: Header) -> Header:
    tensors = dict(header.tensors)
    for name, whole in header.tensors.items():
        if (found := _FUSED.fullmatch(name)) and (sizes := _sizes(header, int(found[1]), found[2], whole)):
            if min(sizes.values()) <= 0:
                raise ValueError(f"its {name} has too few rows")
            del tensors[name]
            parts = zip(sizes, _split(whole, list(sizes.values())), strict=True)
            tensors |= {f"blk.{found[1]}.{part}.{found[3]}": raw for part, raw in parts}
    return header._replace(tensors=tensors)


def _sizes(header: Header, layer: int, module: str, whole: Raw) -> dict[str, int]:
    """Each part's outputs. There are none if transformers has it as one tensor too."""
    outputs = whole.shape[0]
    if module == "ssm_beta_alpha":
        return {"ssm_beta": outputs // 2, "ssm_alpha": outputs - outputs // 2}
    if module == "attn_qkv_gate":
        return {"attn_qkv": outputs - (gates := header.own("ssm.inner_size")), "attn_gate": gates}
    if header.architecture == "phi3" or f"blk.{layer}.ssm_a" in header.tensors:
        return {}
    heads = header.own("attention.head_count")
    size = header.own("attention.key_length", header.own("embedding_length") // heads)
    if norm := header.tensors.get(f"blk.{layer}.attn_q_norm.weight"):  # Gemma 4's layers differ
        size = norm.shape[0]
    keys = size * header.by_layer("attention.head_count_kv", heads)[layer]
    return {"attn_q": outputs - 2 * keys, "attn_k": keys, "attn_v": keys}


def _split(whole: Raw, sizes: list[int]) -> Iterator[Raw]:
    offset, is_bias = whole.offset, len(whole.shape) == 1
    step = whole.row_bytes // whole.shape[0] if is_bias else whole.row_bytes
    for size in sizes:
        row_bytes = size * step if is_bias else step
        yield whole._replace(shape=(size, *whole.shape[1:]), offset=offset, row_bytes=row_bytes)
        offset += size * step
