"""Lending a loaded model's tensors to the decoder. Nothing is copied."""

from typing import Any

import torch

from poebridge_kernels.layout import Activation

from ..decoder.layers import Embedding
from ..decoder.steps import ExpertWeights, Norm, Projections
from ..weights.formats import Linear
from ..weights.modules import embedding_scale, linear_of
from ..weights.stacked import expert_linears

EPS_NAMES = ("variance_epsilon", "eps")  # a norm has one of these attributes


def eps_of(norm: Any) -> float:
    return next(getattr(norm, name) for name in EPS_NAMES if hasattr(norm, name))


class Lender:
    """For the modules within one `body`, which holds the layers and the last norm."""

    def __init__(self, body: Any, centred: bool = False, activation: Activation = Activation.SILU) -> None:
        self.body, self.config, self.dtype = body, body.config, body.norm.weight.dtype
        self.centred, self.activation = centred, activation

    def linear(self, module: Any) -> Linear:
        return linear_of(module, self.dtype)

    def projections(self, *modules: Any, sizes: tuple[int, ...] = ()) -> Projections:
        return Projections.of(*map(self.linear, modules), sizes=sizes)

    def embedding(self, module: Any) -> Embedding:
        scale = embedding_scale(module)  # it is rounded, as in transformers
        return Embedding(self.linear(module), None if scale is None else scale.to(self.dtype))

    def norm(self, module: Any) -> Norm:
        return Norm(module.weight, eps_of(module), self.centred)

    def plain_norm(self, module: Any, size: int) -> Norm:
        """For one that has no weight."""
        return Norm(self.body.norm.weight.new_ones(size), eps_of(module))

    def experts(
        self, module: Any, choices: int, renormalises: bool = True, scales: torch.Tensor | None = None
    ) -> ExpertWeights:
        return ExpertWeights(
            *expert_linears(module, self.dtype), self.activation, choices, renormalises, scales
        )
