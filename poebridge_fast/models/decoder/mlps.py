"""What works on each row alone: a dense MLP, or experts."""

from dataclasses import dataclass

from poebridge_kernels.layout import Activation

from ..weights.formats import PLAIN, WeightFormat
from .steps import ExpertWeights, Norm, Projections, Steps, X


@dataclass(frozen=True)
class Dense:
    gate_up: Projections
    down: Projections
    activation: Activation

    @property
    def format(self) -> WeightFormat:
        """One whose input suits it."""
        return self.gate_up.format

    def __call__(self, x: X, steps: Steps[X]) -> X:
        gate, up = steps.project(x, self.gate_up)
        return steps.project(steps.gate(gate, up, self.activation, self.down.format), self.down)[0]


@dataclass(frozen=True)
class Experts:
    router: Projections  # the experts' logits, and then the shared expert's gate
    weights: ExpertWeights
    shared: Dense | None = None
    format = PLAIN

    def __call__(self, x: X, steps: Steps[X]) -> X:
        logits, *gate = steps.project(x, self.router)
        y = steps.experts(x, logits, self.weights)
        return y if self.shared is None else steps.add(y, self.shared(x, steps), gate[0])


@dataclass(frozen=True)
class DenseAndExperts:
    """Gemma 4's. The router and the experts each have a norm of their own, of the residual."""

    dense: Dense
    after_dense: Norm
    before_router: Norm
    router: Projections
    before_experts: Norm
    weights: ExpertWeights
    after_experts: Norm

    @property
    def format(self) -> WeightFormat:
        return self.dense.format

    def __call__(self, x: X, steps: Steps[X]) -> X:
        (logits,) = steps.project(steps.norm(steps.residual, self.before_router), self.router)
        logits = steps.scale(logits, len(self.before_router.weight) ** -0.5)
        routed = steps.experts(steps.norm(steps.residual, self.before_experts), logits, self.weights)
        dense = steps.norm(self.dense(x, steps), self.after_dense)
        return steps.add(dense, steps.norm(routed, self.after_experts))


Mlp = Dense | Experts | DenseAndExperts
