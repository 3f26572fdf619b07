"""Borrowing a loaded Llama, Qwen2 or Qwen3's weights for our own decoder. Nothing is copied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from .formats import Linear, WeightFormat
from .quantized import linear_of


class Projections(NamedTuple):
    """Linear maps of one input: one merged matmul, or one matmul each."""

    linears: tuple[Linear, ...]
    sizes: tuple[int, ...]

    def without_first(self) -> "Projections":
        if len(self.linears) > 1:
            return Projections(self.linears[1:], self.sizes[1:])
        return Projections((self.linears[0].from_output(self.sizes[0]),), self.sizes[1:])


class EmbeddingAndHead(NamedTuple):
    """A model's way in from tokens, and its way out to logits."""

    embed: Callable[[Tensor, Backend], Tensor]  # gives a new tensor
    head: Callable[[Tensor, Backend], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projections
    head_norms: tuple[Tensor, Tensor] | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Projections
    down: Linear
    window: int | None = None  # a row at position q sees a key at position k only if q - k < window
    causal: bool = False  # even in a bidirectional layout, a row sees no later one
    scale: float | None = None  # of attention's scores; by default 1 / sqrt(head size)


@dataclass(frozen=True)
class Weights:
    """The model's own parameters. It holds no module, so it does not keep the model alive."""

    tokens: EmbeddingAndHead
    layers: tuple[Layer, ...]
    norm: Tensor
    inverse_frequencies: Tensor
    rotary_scale: float
    eps: float
    key_heads: int
    head_size: int

    @property
    def format(self) -> WeightFormat:
        """That of the layers."""
        return self.layers[0].down.format

    @property
    def layer_linears(self) -> Iterator[Linear]:
        for layer in self.layers:
            yield from (*layer.qkv.linears, layer.out, *layer.gate_up.linears, layer.down)


def device_of(model: Any) -> torch.device:
    """Where a model computes. Offloaded weights lie on the meta device."""
    return next((p.device for p in model.parameters() if p.device.type != "meta"), torch.device("cpu"))


def _projections(group: Sequence[Any], dtype: torch.dtype) -> Projections:
    linears = tuple(linear_of(module, dtype) for module in group)
    merged = linears[0].format.join(linears)
    return Projections(linears if merged is None else (merged,), tuple(each.outputs for each in linears))


def embedding_and_head(model: Any) -> EmbeddingAndHead:
    dtype = model.model.norm.weight.dtype
    return EmbeddingAndHead(linear_of(model.model.embed_tokens, dtype).embed, linear_of(model.lm_head, dtype))


def borrow(model: Any) -> Weights:
    return borrow_body(model.model, embedding_and_head(model))


def borrow_body(body: Any, tokens: EmbeddingAndHead) -> Weights:
    def layer_of(layer: Any) -> Layer:
        attention, mlp, dtype = layer.self_attn, layer.mlp, body.norm.weight.dtype
        return Layer(
            attention_norm=layer.input_layernorm.weight,
            qkv=_projections([attention.q_proj, attention.k_proj, attention.v_proj], dtype),
            head_norms=(attention.q_norm.weight, attention.k_norm.weight)
            if hasattr(attention, "q_norm")
            else None,
            out=linear_of(attention.o_proj, dtype),
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=_projections([mlp.gate_proj, mlp.up_proj], dtype),
            down=linear_of(mlp.down_proj, dtype),
        )

    return Weights(
        tokens=tokens,
        layers=tuple(layer_of(layer) for layer in body.layers[: body.config.num_hidden_layers]),
        norm=body.norm.weight,
        inverse_frequencies=body.rotary_emb.inv_freq,
        rotary_scale=body.rotary_emb.attention_scaling,
        eps=body.norm.variance_epsilon,
        key_heads=body.config.num_key_value_heads,
        head_size=body.layers[0].self_attn.head_dim,
    )
