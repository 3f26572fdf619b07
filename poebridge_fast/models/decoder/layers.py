"""A model as our decoder sees it: layers of a mixer and an MLP, over the model's own tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from poebridge_kernels.layout import Activation

from ...backends import Backend
from ..weights.formats import Linear
from .mixers import Attention, Mixer
from .mlps import Mlp
from .steps import Embed, ExpertWeights, Norm, Projections, Steps, X

T = TypeVar("T")


class Rotary(NamedTuple):
    """A rotary embedding. It turns the first `2 * len(inverse_frequencies)` values of a head."""

    kind: str  # transformers' `rope_type`
    inverse_frequencies: Tensor
    scale: float


@dataclass(frozen=True)
class Embedding:
    table: Linear
    factor: Tensor | None

    def __call__(self, ids: Tensor, backend: Backend) -> Tensor:
        rows = self.table.embed(ids, backend)
        return rows if self.factor is None else rows.mul_(self.factor)


class EmbeddingAndHead(NamedTuple):
    """A model's way in from tokens, and its way out to logits."""

    embed: Embed
    head: Callable[[Tensor, Backend], Tensor]


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gemma 4's small models give each layer an input of its own, from the token alone."""

    embedding: Embedding
    projection: Projections  # of the ordinary embedding
    norm: Norm

    def __call__(self, steps: Steps[X]) -> X:
        """All layers' inputs, side by side."""
        (x,) = steps.project(steps.residual, self.projection)
        x = steps.norm(steps.scale(x, self.projection.linears[0].inputs ** -0.5), self.norm)
        return steps.scale(steps.add(x, steps.embed(self.embedding, self.embedding.table.inputs)), 2**-0.5)


@dataclass(frozen=True)
class PerLayerInput:
    """How a layer takes in its part of those, after its MLP."""

    gate: Projections  # of the residual
    out: Projections
    norm: Norm

    def __call__(self, own: X, steps: Steps[X]) -> X:
        steps.normed(self.norm)  # only so that the residual gains the MLP's output
        (gate,) = steps.project(steps.residual, self.gate)
        return steps.project(steps.gate(gate, own, Activation.GELU, self.out.format), self.out)[0]


@dataclass(frozen=True)
class Layer:
    before_mixer: Norm
    mixer: Mixer
    before_mlp: Norm
    mlp: Mlp
    after_mixer: Norm | None = None  # of its output, before the residual gains it
    after_mlp: Norm | None = None
    factor: float = 1  # of both outputs
    own_input: PerLayerInput | None = None
    scalar: Tensor | None = None  # of the residual, at the layer's end

    def __call__(self, x: X, steps: Steps[X], own: X | None = None) -> None:
        """x is the residual after `before_mixer`, and `own` is for `own_input`."""
        steps.update(self.mixer(x, steps), self.after_mixer, self.factor)
        x = self.mlp(steps.normed(self.before_mlp, self.mlp.format), steps)
        if self.own_input is None or own is None:
            steps.update(x, self.after_mlp, self.factor, self.scalar)
        else:
            steps.update(x, self.after_mlp, self.factor)
            steps.update(self.own_input(own, steps), self.own_input.norm, scalar=self.scalar)


@dataclass(frozen=True)
class Weights:
    """The model's own parameters. It holds no module, so it does not keep the model alive."""

    tokens: EmbeddingAndHead
    layers: tuple[Layer, ...]
    norm: Norm
    rotaries: tuple[Rotary, ...]
    embedding_factor: float = 1
    per_layer: PerLayerEmbedding | None = None
    logit_factor: float = 1
    logit_cap: float | None = None

    def embed(self, steps: Steps[X]) -> X:
        return steps.scale(steps.embed(self.tokens.embed, self.width), self.embedding_factor)

    def run(self, steps: Steps[X]) -> X:
        """From the first residual to the final, normalised states."""
        inputs = None if self.per_layer is None else self.per_layer(steps)
        for index, layer in enumerate(self.layers):
            x = steps.normed(layer.before_mixer, layer.mixer.format)
            steps.export(index - 1, steps.residual)
            size = layer.own_input.gate.sizes[0] if layer.own_input else 0
            layer(x, steps, None if inputs is None else steps.part(inputs, index, size))
        steps.export(len(self.layers) - 1, x := steps.normed(self.norm))
        return x

    def finish_logits(self, logits: X, steps: Steps[X]) -> X:
        """From the head's output."""
        logits = steps.scale(logits, self.logit_factor)
        return logits if self.logit_cap is None else steps.cap(logits, self.logit_cap)

    def with_heads(self, changes: Sequence[Mapping[str, Any]]) -> "Weights":
        """With other values in each layer's `Heads`."""
        mixers: list[Any] = [layer.mixer for layer in self.layers]
        mixers = [replace(x, heads=replace(x.heads, **own)) for x, own in zip(mixers, changes, strict=True)]
        return replace(
            self, layers=tuple(replace(x, mixer=y) for x, y in zip(self.layers, mixers, strict=True))
        )

    @property
    def width(self) -> int:
        return len(self.norm.weight)

    @cached_property
    def last_with_state(self) -> int:
        """Once this layer has cached a row, the rest of a pass matters only to that row's own result."""
        return max((index for index, layer in enumerate(self.layers) if layer.mixer.has_state), default=-1)

    @property
    def ends_in_attention(self) -> bool:
        """Whether nothing but the last layer's queries and the residual outlive that moment."""
        mixer = self.layers[-1].mixer
        return isinstance(mixer, Attention) and mixer.has_state and not (mixer.is_gated or self.per_layer)

    @cached_property
    def linears(self) -> list[Linear]:
        """All the matmuls before the head."""
        return [*_found(self.layers, Linear), *(self.per_layer.projection.linears if self.per_layer else ())]

    @cached_property
    def experts(self) -> list[ExpertWeights]:
        return list(_found(self.layers, ExpertWeights))


def _found(within: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(within, kind):
        yield within
    elif isinstance(within, tuple) or is_dataclass(within):
        for each in within if isinstance(within, tuple) else vars(within).values():
            yield from _found(each, kind)
