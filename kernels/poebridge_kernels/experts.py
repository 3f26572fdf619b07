"""What the kernels of a mixture of experts take. It needs no Triton."""

from typing import NamedTuple

from torch import Tensor

from .packed import Format


class Routing(NamedTuple):
    """Each row's experts, the likeliest first. A row adds their outputs in this order."""

    experts: Tensor  # integers [..., choices]; -1 in a padding row, which reads none and gives zeros
    shares: Tensor  # float32 [..., choices]


class Stack(NamedTuple):
    """One matrix of every expert. Their outputs follow each other, in whole panels if they are packed."""

    weight: Tensor
    experts: int
    outputs: int  # of one expert
    form: Format | None = None  # if it is packed
    scale: Tensor | None = None  # float32 [experts * outputs], if the weight is float8_e4m3fn

    def expert(self, index: int) -> "Stack":
        scale = None if self.scale is None else self.scale.unflatten(0, (self.experts, -1))[index]
        return Stack(self.weight.unflatten(0, (self.experts, -1))[index], 1, self.outputs, self.form, scale)
