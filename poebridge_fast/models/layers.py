"""Borrowing a loaded Llama, Qwen2 or Qwen3's weights for our own decoder. Nothing is copied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.cpu.linear import linear

from . import fp8
from .packing import joined


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


AnyLinear = Linear | fp8.ScaledLinear


class Projections(NamedTuple):
    """Linear maps of one input: one merged product, or one product each."""

    linears: tuple[AnyLinear, ...]
    sizes: tuple[int, ...]

    def without_first(self) -> "Projections":
        if len(self.linears) > 1:
            return Projections(self.linears[1:], self.sizes[1:])
        (merged,), start = self.linears, self.sizes[0]
        rest = {name: tensor[start:] for name, tensor in _tensors(merged).items()}
        return Projections((replace(merged, **rest),), self.sizes[1:])


class Ends(NamedTuple):
    """A model's way in from tokens, and its way out to logits."""

    embed: Callable[[Tensor], Tensor]  # gives a new tensor
    head: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projections
    head_norms: tuple[Tensor, Tensor] | None
    out: AnyLinear
    mlp_norm: Tensor
    gate_up: Projections
    down: AnyLinear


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

    @property
    def quantized(self) -> bool:
        """Whether the layers' products take their inputs in FP8."""
        return isinstance(self.layers[0].down, fp8.ScaledLinear)


def device_of(model: Any) -> torch.device:
    """Where a model computes. Offloaded weights lie on the meta device."""
    return next((p.device for p in model.parameters() if p.device.type != "meta"), torch.device("cpu"))


def _linear(module: Any, dtype: torch.dtype) -> AnyLinear:
    if isinstance(module, fp8.Fp8Linear):
        return fp8.ScaledLinear(module.weight, module.bias, module.scale, dtype)
    return Linear(module.weight, module.bias)


def _tensors(linear: AnyLinear) -> dict[str, Any]:
    """Those with an entry for each output."""
    return {name: value for name, value in vars(linear).items() if isinstance(value, Tensor)}


def _projections(group: Sequence[Any], dtype: torch.dtype) -> Projections:
    linears, sizes = tuple(_linear(m, dtype) for m in group), tuple(len(m.weight) for m in group)
    tensors = [_tensors(linear) for linear in linears]
    if all(each.keys() == tensors[0].keys() for each in tensors):
        merged: dict[str, Any] = {name: joined([each[name] for each in tensors]) for name in tensors[0]}
        if all(whole is not None for whole in merged.values()):
            return Projections((replace(linears[0], **merged),), sizes)
    return Projections(linears, sizes)


def ends_of(model: Any) -> Ends:
    embed = partial(F.embedding, weight=model.model.embed_tokens.weight)
    return Ends(embed, Linear(model.lm_head.weight, model.lm_head.bias))


def borrow(model: Any) -> Weights:
    return borrow_body(model.model, ends_of(model))


def borrow_body(body: Any, ends: Ends) -> Weights:
    def layer_of(layer: Any) -> Layer:
        attention, mlp, dtype = layer.self_attn, layer.mlp, body.norm.weight.dtype
        return Layer(
            attention_norm=layer.input_layernorm.weight,
            qkv=_projections([attention.q_proj, attention.k_proj, attention.v_proj], dtype),
            head_norms=(attention.q_norm.weight, attention.k_norm.weight)
            if hasattr(attention, "q_norm")
            else None,
            out=_linear(attention.o_proj, dtype),
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=_projections([mlp.gate_proj, mlp.up_proj], dtype),
            down=_linear(mlp.down_proj, dtype),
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
