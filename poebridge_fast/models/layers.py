"""Borrowing a loaded Llama, Qwen2 or Qwen3's weights for our own decoder. Nothing is copied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from poebridge_kernels.cpu.linear import linear


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Projections(NamedTuple):
    """Linear maps of one input: one merged product, or one product each."""

    linears: tuple[Linear, ...]
    sizes: tuple[int, ...]

    def without_first(self) -> "Projections":
        if len(self.linears) > 1:
            return Projections(self.linears[1:], self.sizes[1:])
        (merged,), start = self.linears, self.sizes[0]
        bias = None if merged.bias is None else merged.bias[start:]
        return Projections((Linear(merged.weight[start:], bias),), self.sizes[1:])


class Ends(NamedTuple):
    """A model's way in from tokens, and its way out to logits."""

    embed: Callable[[Tensor], Tensor]  # gives a new tensor
    head: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projections
    head_norms: tuple[Tensor, Tensor] | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Projections
    down: Linear


@dataclass(frozen=True)
class Weights:
    """The model's own parameters. It holds no module, so it does not keep the model alive."""

    ends: Ends
    layers: tuple[Layer, ...]
    norm: Tensor
    inverse_frequencies: Tensor
    rotary_scale: float
    eps: float
    key_heads: int
    head_size: int


def device_of(model: Any) -> torch.device:
    """Where a model computes. Offloaded weights lie on the meta device."""
    return next((p.device for p in model.parameters() if p.device.type != "meta"), torch.device("cpu"))


def _groups(layer: Any) -> tuple[list[nn.Linear], list[nn.Linear]]:
    attention = layer.self_attn
    return [attention.q_proj, attention.k_proj, attention.v_proj], [layer.mlp.gate_proj, layer.mlp.up_proj]


def pack(body: Any) -> None:
    """Lay projections that share an input side by side, so that `borrow` can merge their products.

    Only for models that we loaded. Tools that save a model drop or refuse tensors that share storage,
    so a user's target is left as it is.
    """
    for layer in body.layers:
        for group in _groups(layer):
            for parts in ([m.weight for m in group], [m.bias for m in group if m.bias is not None]):
                if parts:
                    pieces = torch.cat([p.data for p in parts]).split([len(p) for p in parts])
                    for part, piece in zip(parts, pieces, strict=True):
                        part.data = piece


def _joined(parts: Sequence[Tensor]) -> Tensor | None:
    """One view over `parts`, if they follow each other in one storage."""
    first, offset = parts[0], parts[0].storage_offset()
    for part in parts:
        if (
            part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
            or part.storage_offset() != offset
        ):
            return None
        offset += part.numel()
    return first.detach().as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


def _projections(group: Sequence[nn.Linear]) -> Projections:
    sizes = tuple(len(m.weight) for m in group)
    biases = [m.bias for m in group if m.bias is not None]
    weight = _joined([m.weight for m in group])
    bias = _joined(biases) if len(biases) == len(group) else None
    if weight is None or (biases and bias is None):
        return Projections(tuple(Linear(m.weight, m.bias) for m in group), sizes)
    return Projections((Linear(weight, bias),), sizes)


def ends_of(model: Any) -> Ends:
    embed = partial(F.embedding, weight=model.model.embed_tokens.weight)
    return Ends(embed, Linear(model.lm_head.weight, model.lm_head.bias))


def borrow(model: Any) -> Weights:
    return borrow_body(model.model, ends_of(model))


def borrow_body(body: Any, ends: Ends) -> Weights:
    def layer_of(layer: Any) -> Layer:
        attention, (qkv, gate_up) = layer.self_attn, _groups(layer)
        return Layer(
            attention_norm=layer.input_layernorm.weight,
            qkv=_projections(qkv),
            head_norms=(attention.q_norm.weight, attention.k_norm.weight)
            if hasattr(attention, "q_norm")
            else None,
            out=Linear(attention.o_proj.weight, attention.o_proj.bias),
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=_projections(gate_up),
            down=Linear(layer.mlp.down_proj.weight, layer.mlp.down_proj.bias),
        )

    return Weights(
        ends=ends,
        layers=tuple(layer_of(layer) for layer in body.layers[: body.config.num_hidden_layers]),
        norm=body.norm.weight,
        inverse_frequencies=body.rotary_emb.inv_freq,
        rotary_scale=body.rotary_emb.attention_scaling,
        eps=body.norm.variance_epsilon,
        key_heads=body.config.num_key_value_heads,
        head_size=body.layers[0].self_attn.head_dim,
    )
