"""Borrowing a loaded model's weights for our own decoder, as its `Family` names them. Nothing is copied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import Backend
from ..families import BY_MODEL_TYPE, body_of
from ..families.family import Rotary
from ..weights.formats import Linear, WeightFormat
from ..weights.quantized import embedding_scale, linear_of


class Projections(NamedTuple):
    """Linear maps of one input: one merged matmul, or one matmul each."""

    linears: tuple[Linear, ...]
    sizes: tuple[int, ...]

    def without_first(self) -> "Projections":
        if len(self.linears) > 1:
            return Projections(self.linears[1:], self.sizes[1:])
        return Projections((self.linears[0].from_output(self.sizes[0]),), self.sizes[1:])


@dataclass(frozen=True)
class Embedding:
    table: Linear
    factor: Tensor | None

    def __call__(self, ids: Tensor, backend: Backend) -> Tensor:
        rows = self.table.embed(ids, backend)
        return rows if self.factor is None else rows.mul_(self.factor)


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
    rotary: int | None = 0  # which of the `Weights.rotaries` it uses
    out_norm: Tensor | None = None  # of attention's output, before the residual gains it
    down_norm: Tensor | None = None  # the same for the MLP's


@dataclass(frozen=True)
class Weights:
    """The model's own parameters. It holds no module, so it does not keep the model alive."""

    tokens: EmbeddingAndHead
    layers: tuple[Layer, ...]
    norm: Tensor
    rotaries: tuple[Rotary, ...]
    eps: float
    key_heads: int
    head_size: int
    zero_centred_norms: bool = False  # every norm scales by 1 + its weight
    gelu: bool = False  # GELU's tanh form gates the MLP, in place of SiLU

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


def _projections(group: Sequence[Any], dtype: torch.dtype, sizes: tuple[int, ...]) -> Projections:
    linears = tuple(linear_of(module, dtype) for module in group)
    merged = linears[0].format.join(linears) if len(linears) > 1 else None
    return Projections(linears if merged is None else (merged,), sizes)


def embedding_and_head(model: Any) -> EmbeddingAndHead:
    body = body_of(model)
    dtype, scale = body.norm.weight.dtype, embedding_scale(body.embed_tokens)
    factor = None if scale is None else scale.to(dtype)  # rounded, as in transformers
    embedding = Embedding(linear_of(body.embed_tokens, dtype), factor)
    return EmbeddingAndHead(embedding, linear_of(model.lm_head, dtype))


def borrow(model: Any, length: int = 0) -> Weights:
    """`length` is that of the texts. It matters only to a rotary embedding that switches with it."""
    return borrow_body(body_of(model), embedding_and_head(model), length)


def borrow_body(body: Any, tokens: EmbeddingAndHead, length: int = 0) -> Weights:
    config, dtype = body.config, body.norm.weight.dtype
    family, head_size = BY_MODEL_TYPE[config.model_type], body.layers[0].self_attn.head_dim
    key_width = config.num_key_value_heads * head_size

    def layer_of(index: int, layer: Any) -> Layer:
        attention, mlp, names = layer.self_attn, layer.mlp, family.norms
        out, down = linear_of(attention.o_proj, dtype), linear_of(mlp.down_proj, dtype)
        qkv, gate_up = [getattr(attention, n) for n in family.qkv], [getattr(mlp, n) for n in family.gate_up]
        return Layer(
            attention_norm=getattr(layer, names.before_attention).weight,
            qkv=_projections(qkv, dtype, (out.inputs, key_width, key_width)),
            head_norms=(attention.q_norm.weight, attention.k_norm.weight) if family.head_norms else None,
            out=out,
            mlp_norm=getattr(layer, names.before_mlp).weight,
            gate_up=_projections(gate_up, dtype, (down.inputs, down.inputs)),
            down=down,
            window=family.window(config, index),
            scale=family.scale(config),
            rotary=family.rotary(body, index),
            out_norm=getattr(layer, names.after_attention).weight if names.after_attention else None,
            down_norm=getattr(layer, names.after_mlp).weight if names.after_mlp else None,
        )

    return Weights(
        tokens=tokens,
        layers=tuple(layer_of(*each) for each in enumerate(body.layers[: config.num_hidden_layers])),
        norm=body.norm.weight,
        rotaries=family.rotaries(body, length),
        eps=getattr(body.norm, family.eps),
        key_heads=config.num_key_value_heads,
        head_size=head_size,
        zero_centred_norms=family.zero_centred_norms,
        gelu=family.gelu,
    )


def constants(model: Any) -> Any:
    """The values that `borrow` copies. An engine must be made anew when they change."""
    body = body_of(model)
    config, family = body.config, BY_MODEL_TYPE[body.config.model_type]
    rotaries, depth = family.rotaries(body), min(config.num_hidden_layers, len(body.layers))
    tensors = (embedding_scale(body.embed_tokens), *(each.inverse_frequencies for each in rotaries))
    return (
        [x.tolist() for x in tensors if x is not None and not x.is_meta],
        [float(each.scale) for each in rotaries],
        [(family.window(config, index), family.rotary(body, index)) for index in range(depth)],
        family.scale(config),
        getattr(body.norm, family.eps),
    )
