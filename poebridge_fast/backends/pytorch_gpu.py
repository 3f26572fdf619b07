"""The `Backend` of a model's own forward on a GPU: PyTorch, but with Triton's kernels for packed weights.

PyTorch's references for those would unpack the whole model for every token.
"""

import torch
from torch import Tensor

from poebridge_kernels.layers import matmul_packed as matmuls
from poebridge_kernels.layers import unpack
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
