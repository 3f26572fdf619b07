"""Experts on the native matmuls, one at a time, for a quantised model's own forward."""

from functools import partial

from torch import Tensor

from poebridge_kernels.cpu import ops
from poebridge_kernels.experts import Stack

from .. import pytorch


def _multiply(x: Tensor, one: Stack) -> Tensor:
    if one.scale is not None:
        return pytorch.matmul_fp8(pytorch.quantize(x), one.weight, one.scale, None, x.dtype)
    if one.form is not None:
        return ops.matmul_packed(x, one.weight, one.form, one.outputs, None)
    return ops.matmul(x, one.weight)


experts = partial(pytorch.experts, multiply=_multiply)
