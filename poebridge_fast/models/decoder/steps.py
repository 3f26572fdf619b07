"""The steps that layers are written in. `eager` runs them on a backend, and `programs` lists them for C.

A value X has one row for each token. A step may overwrite the value that it is given first, unless it says
otherwise. A value lasts until the next `update`, or for the whole pass if it was made before the first
`normed`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from poebridge_kernels.layout import Activation
from poebridge_kernels.recurrence import DeltaWeights

from ...backends import Backend
from ..weights.formats import PLAIN, Linear, WeightFormat

X = TypeVar("X")
Embed = Callable[[Tensor, Backend], Tensor]  # from ids to a new tensor


class Norm(NamedTuple):
    """An RMSNorm, of each part of a row that is as wide as the weight."""

    weight: Tensor
    eps: float
    centred: bool = False  # it scales by 1 + weight


class Projections(NamedTuple):
    """Linear maps of one input: one merged matmul, or one matmul each."""

    linears: tuple[Linear, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, *linears: Linear, sizes: tuple[int, ...] = ()) -> "Projections":
        """They are merged if their weights follow each other. `sizes` are for one that holds several."""
        merged = linears[0].format.join(linears) if len(linears) > 1 else None
        return cls(linears if merged is None else (merged,), sizes or tuple(each.outputs for each in linears))

    @property
    def format(self) -> WeightFormat:
        """One whose input suits them all."""
        first = self.linears[0].format
        return first if all(each.format is first for each in self.linears) else PLAIN

    def without_first(self) -> "Projections":
        if len(self.linears) > 1:
            return Projections(self.linears[1:], self.sizes[1:])
        return Projections((self.linears[0].from_output(self.sizes[0]),), self.sizes[1:])


@dataclass(frozen=True)
class Heads:
    """How one layer's attention rotates, caches and sees."""

    layer: int  # whose keys and values it reads
    key_heads: int
    size: int
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: int | None = 0  # which of the `Weights.rotaries` it uses
    scale: float | None = None  # of the scores; by default 1 / sqrt(size)
    window: int | None = None  # a row at position q sees a key at position k only if q - k < window
    causal: bool = False  # even in a bidirectional layout, a row sees no later one


class ExpertWeights(NamedTuple):
    """In each `Linear`, the experts' outputs follow each other. An expert's gate comes before its up."""

    gate_up: Linear
    down: Linear
    activation: Activation
    choices: int  # for each row
    renormalises: bool = True  # the probabilities of those
    scales: Tensor | None = None  # of each expert's share

    @property
    def experts(self) -> int:
        return self.down.outputs // self.gate_up.inputs


class Steps(Protocol[X]):
    """One pass. `feeds` is the format of the matmuls that take a result, which nothing else may take."""

    residual: X  # it has gained the last update only once `normed` has followed

    def embed(self, embed: Embed, width: int) -> X: ...

    def normed(self, norm: Norm, feeds: WeightFormat = PLAIN) -> X:
        """Of the residual."""

    def update(self, x: X, norm: Norm | None = None, factor: float = 1, scalar: Tensor | None = None) -> None:
        """residual = (residual + norm(x) * factor) * scalar. The norm must be like the next `normed`'s."""

    def export(self, layer: int, x: X) -> None:
        """x is this layer's output, which a drafter may want."""

    def project(self, x: X, group: Projections) -> Sequence[X]:
        """x stays as it is."""

    def norm(self, x: X, norm: Norm) -> X:
        """x stays as it is."""

    def gate(self, gate: X, up: X, activation: Activation, feeds: WeightFormat = PLAIN) -> X:
        """activation(gate) * up."""

    def scale(self, x: X, factor: float) -> X: ...

    def cap(self, x: X, limit: float) -> X:
        """limit * tanh(x / limit)."""

    def add(self, x: X, y: X, gate: X | None = None) -> X:
        """x + y * sigmoid(gate), where the gate has one column."""

    def part(self, x: X, index: int, size: int) -> X: ...

    def join(self, x: X, y: X) -> X:
        """Side by side. Both stay as they are."""

    def unzip(self, x: X, size: int) -> tuple[X, X]:
        """The even and the odd parts of this size."""

    def rotate_and_store(self, q: X, k: X | None, v: X | None, heads: Heads) -> X:
        """Normalise and rotate q and k, and cache k and v. Returns the queries."""

    def store(self, k: X, v: X, heads: Heads) -> None:
        """The same, with no queries."""

    def attend(self, q: X, heads: Heads) -> X: ...

    def delta_rule(self, x: X, b: X, a: X, weights: DeltaWeights, layer: int) -> X:
        """The three must be neighbours from one `project`."""

    def experts(self, x: X, logits: X, weights: ExpertWeights) -> X: ...
