"""What mixes a row with those before it: attention, or a gated delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass

from poebridge_kernels.layout import Activation
from poebridge_kernels.recurrence import DeltaWeights

from ..weights.formats import WeightFormat
from .steps import Heads, Norm, Projections, Steps, X


@dataclass(frozen=True)
class Attention:
    # Queries, keys and values. With no values the keys stand in, and with no keys it reads another layer's.
    inputs: Projections
    out: Projections
    heads: Heads
    value_norm: Norm | None = None
    is_gated: bool = False  # each query is followed by a gate of its head's output

    @property
    def has_state(self) -> bool:
        return len(self.inputs.sizes) > 1

    @property
    def format(self) -> WeightFormat:
        return self.inputs.format

    def __call__(self, x: X, steps: Steps[X]) -> X:
        (q, *own), k, v, gate = steps.project(x, self.inputs), None, None, None
        if self.is_gated:
            q, gate = steps.unzip(q, self.heads.size)
        if own:
            k, v = self._keys_and_values(own, steps)
        x = steps.attend(steps.rotate_and_store(q, k, v, self.heads), self.heads)
        if gate is not None:
            x = steps.gate(gate, x, Activation.SIGMOID, self.out.format)
        return steps.project(x, self.out)[0]

    def store(self, x: X, steps: Steps[X]) -> None:
        """Only cache x's keys and values."""
        steps.store(*self._keys_and_values(steps.project(x, self.inputs.without_first()), steps), self.heads)

    def _keys_and_values(self, own: Sequence[X], steps: Steps[X]) -> tuple[X, X]:
        return own[0], own[-1] if self.value_norm is None else steps.norm(own[-1], self.value_norm)


@dataclass(frozen=True)
class DeltaRule:
    """See `poebridge_kernels.recurrence`."""

    inputs: Projections  # the output's gate, the channels, b and a
    out: Projections
    weights: DeltaWeights
    norm: Norm  # of each head's output
    layer: int
    has_state = True

    @property
    def format(self) -> WeightFormat:
        return self.inputs.format

    def __call__(self, x: X, steps: Steps[X]) -> X:
        gate, channels, b, a = steps.project(x, self.inputs)
        x = steps.norm(steps.delta_rule(channels, b, a, self.weights, self.layer), self.norm)
        return steps.project(steps.gate(gate, x, Activation.SILU, self.out.format), self.out)[0]


Mixer = Attention | DeltaRule
