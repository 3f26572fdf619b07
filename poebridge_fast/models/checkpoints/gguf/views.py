"""A GGUF's tensors under transformers' names, with what the converter did to them undone."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .header import Raw

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def _experts(parent: str) -> dict[str, str]:
    both = dict.fromkeys(
        ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_gate_up_exps.weight"), "gate_up_proj"
    )
    return {name: f"{parent}.{own}" for name, own in (both | {"ffn_down_exps.weight": "down_proj"}).items()}


# In a layer: a module's name, or a whole tensor's.
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **_experts("mlp.experts"),
}
_QWEN3_5 = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_GEMMA3 = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **_experts("experts"),
}
_OWN_NAMES = {
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router", **_experts("block_sparse_moe.experts")},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA3 | _GEMMA4,
}
_INTERLEAVING = ("llama", "smollm3", "granitemoe")  # the converter puts each rotated pair side by side
_ZERO_CENTRED = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")  # it adds 1 to their norms


class View(NamedTuple):
    """One of transformers' tensors, as a matrix whose rows run along its last axis."""

    parts: tuple[Raw, ...]  # one; or the experts' gates and their ups, which take turns expert by expert
    shape: tuple[int, ...]
    rows: np.ndarray | None = None  # the stored row of each, like the next
    columns: np.ndarray | None = None
    undo: Callable[[Tensor], Tensor] | None = None

    @property
    def kind(self) -> str | None:
        """None if its parts differ."""
        return self.parts[0].kind if len({each.kind for each in self.parts}) == 1 else None

    def blocks(self, rows: slice) -> Tensor:
        """These rows as they are stored, with their columns in the file's order. It must have a `kind`."""
        out = np.empty((rows.stop - rows.start, self.parts[0].row_bytes), np.uint8)
        for places, _, blocks in self._stored(rows):
            out[places] = blocks
        return torch.from_numpy(out)

    def floats(self, rows: slice) -> Tensor:
        """In the stored dtype, if that is a float and nothing is to be undone; otherwise in float32."""
        dtype = FLOAT_KINDS.get(self.kind or "", torch.float32) if self.undo is None else torch.float32
        out = torch.empty(rows.stop - rows.start, self.parts[0].shape[-1], dtype=dtype, device="cpu")
        for places, raw, blocks in self._stored(rows):
            out[torch.from_numpy(places)] = _widened(blocks, raw).to(dtype)
        out = out if self.columns is None else out[:, self.columns]
        return out if self.undo is None else self.undo(out)

    def _stored(self, rows: slice) -> Iterator[tuple[np.ndarray, Raw, np.ndarray]]:
        """For each part: which of the rows it has, and their blocks."""
        wanted = np.arange(rows.start, rows.stop) if self.rows is None else self.rows[rows]
        height = self.parts[0].shape[-2] if len(self.parts) > 1 else self.parts[0].rows
        turn, row = np.divmod(wanted, height)
        expert, part = np.divmod(turn, len(self.parts))
        for number, raw in enumerate(self.parts):
            if len(places := np.flatnonzero(part == number)):
                yield places, raw, raw.blocks((expert * height + row)[places])


def views_of(tensors: dict[str, Raw], settings: dict[str, Any]) -> dict[str, View]:
    """A tensor that is not known keeps its name, so that the model is found to have no place for it."""
    named: dict[str, list[Raw]] = {}
    for name in sorted(tensors.keys() - set(ROTARY_TENSORS)):  # so a gate comes before its up
        named.setdefault(_renamed(name, settings), []).append(tensors[name])
    return {name: _view(name, tuple(parts), settings) for name, parts in named.items()}


def _widened(blocks: np.ndarray, raw: Raw) -> Tensor:
    if raw.kind in FLOAT_KINDS:
        return torch.from_numpy(blocks).view(FLOAT_KINDS[raw.kind])
    from gguf import GGMLQuantizationType, dequantize

    try:
        with np.errstate(all="ignore"):  # what is not finite is refused by its tensor's name
            return torch.from_numpy(dequantize(blocks, GGMLQuantizationType[raw.kind]))
    except NotImplementedError as error:
        raise ValueError(
            f"{raw.path} has tensors in {raw.kind}, which the gguf package cannot read"
        ) from error


def _renamed(name: str, settings: dict[str, Any]) -> str:
    def looked_up(own: str, table: dict[str, str]) -> str | None:
        module, _, ending = own.rpartition(".")
        return table.get(own) or (f"{table[module]}.{ending}" if module in table else None)

    if (layer := re.fullmatch(r"blk\.(\d+)\.(.+)", name)) is None:
        return looked_up(name, _OUTER) or name
    index, depth = int(layer[1]), settings["num_hidden_layers"]
    parent = f"model.layers.{index}" if index < depth else f"mtp.layers.{index - depth}"
    inner = looked_up(layer[2], _LAYER | _OWN_NAMES.get(settings["model_type"], {}))
    return f"{parent}.{inner}" if inner else looked_up(layer[2], _MTP) or name


def _view(name: str, parts: tuple[Raw, ...], settings: dict[str, Any]) -> View:
    family, shape = settings["model_type"], parts[0].shape
    if len(parts) > 1:
        is_pair = len(parts) == 2 and len(shape) == 3 and parts[1].shape == shape
        return View(parts, (shape[0], 2 * shape[1], shape[2]) if is_pair else ())
    view = View(parts, shape)
    if family in _INTERLEAVING and re.search(r"\.[qk]_proj\.", name) and shape[0] % settings["head_dim"] == 0:
        order = np.arange(shape[0]).reshape(-1, settings["head_dim"] // 2, 2).swapaxes(1, 2).ravel()
        return _reordered(view, order)
    if family in _ZERO_CENTRED and re.search(r"norm(_\w+)?\.weight$", name) and "linear_attn" not in name:
        return view._replace(undo=lambda x: x - 1)
    if name.endswith("shared_expert_gate.weight"):
        return view._replace(shape=(1, shape[-1]))
    return _of_delta_rule(name, view, settings) if ".linear_attn." in name else view


def _reordered(view: View, order: np.ndarray) -> View:
    """Along its first axis. An order of another length is left out, since the shape will be refused."""
    if len(order) != view.shape[0]:
        return view
    return view._replace(columns=order) if len(view.shape) == 1 else view._replace(rows=order)


def _of_delta_rule(name: str, view: View, settings: dict[str, Any]) -> View:
    """transformers has the value heads of one key head side by side. The converter has them take turns."""
    key_heads, value_heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]

    def order(head_size: int, first: int = 0) -> np.ndarray:
        stored = np.arange(value_heads * head_size).reshape(-1, key_heads, head_size)
        return np.concatenate([np.arange(first), first + stored.swapaxes(0, 1).ravel()])

    module, size = name.split(".linear_attn.")[1].partition(".")[0], settings["linear_value_head_dim"]
    if module == "A_log":
        view = view._replace(undo=lambda x: x.neg().log())
    elif module == "conv1d":
        view = view._replace(shape=(view.shape[0], 1, view.shape[-1]))
    if key_heads == value_heads or module == "norm":
        return view
    if module == "out_proj":
        return view._replace(columns=order(size)) if view.shape[-1] == value_heads * size else view
    if module in ("in_proj_qkv", "conv1d"):
        return _reordered(view, order(size, 2 * key_heads * settings["linear_key_head_dim"]))
    return _reordered(view, order(size if module == "in_proj_z" else 1))
