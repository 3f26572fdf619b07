"""The `Backend` of a model's own forward on a GPU: PyTorch, but with Triton's kernels for quantised weights.

PyTorch's references would unpack the whole model for every token, and run one expert at a time.
"""

import torch
from torch import Tensor

from poebridge_kernels.experts import Routing, Stack
from poebridge_kernels.layers import experts as mixture
from poebridge_kernels.layers import matmul_packed as matmuls
from poebridge_kernels.layers import unpack
from poebridge_kernels.layout import Activation
from poebridge_kernels.packed import Format

from .pytorch import *  # noqa: F403


def matmul_packed(  # type: ignore[no-redef]
    x: Tensor, weight: Tensor, form: Format, outputs: int, bias: Tensor | None
) -> Tensor:
    with torch.cuda.device_of(weight):  # Triton launches on the current device
        return matmuls.matmul_packed(x, weight, form, outputs, bias)


def embed_packed(ids: Tensor, weight: Tensor, form: Format, inputs: int) -> Tensor:  # type: ignore[no-redef]
    with torch.cuda.device_of(weight):
        return unpack.embed_packed(ids, weight, form, inputs)


def experts(  # type: ignore[no-redef]
    x: Tensor, routing: Routing, gate_up: Stack, down: Stack, activation: Activation
) -> Tensor:
    with torch.cuda.device_of(x):
        return mixture.experts(x, routing, gate_up, down, activation)
