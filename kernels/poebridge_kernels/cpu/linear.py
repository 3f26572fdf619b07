"""Products of a few tokens with a large weight, on a CPU that has AVX2 but no AVX-512.

PyTorch's take time in proportion to the tokens there, so a round would cost as much as making its rows one by
one. The extension is optional: an install without a C compiler or OpenMP leaves it out.
"""

import contextlib
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

STEP = 16  # as in avx2_linear.c
LEAST_WEIGHTS = 2**16  # a smaller product is over before the threads start
MOST_TOKENS = {torch.bfloat16: 2**31, torch.float32: 64}  # in float32, PyTorch's is good with more

IS_WANTED = torch.backends.cpu.get_cpu_capability() == "AVX2"
_kernel: Any = None
if IS_WANTED:  # elsewhere, even importing it could run an instruction that the CPU lacks
    with contextlib.suppress(ImportError):
        _kernel = importlib.import_module(f"{__package__}.avx2_linear").linear
IS_LOADED = _kernel is not None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with no gradient. Whatever the kernel does not cover goes to that."""
    if _kernel is None or not weight.is_cpu or not _is_covered(x, weight, bias):
        return F.linear(x, weight, bias)
    (rows, width), x = weight.shape, x.contiguous()
    out = x.new_empty((*x.shape[:-1], rows))
    addresses = (x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())
    _kernel(*addresses, x.numel() // width, rows, width, x.dtype == torch.bfloat16, torch.get_num_threads())
    return out


def _is_covered(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    rows, width = weight.shape
    return (
        rows * width >= LEAST_WEIGHTS
        and width % STEP == 0
        and weight.is_contiguous()
        and (x.is_cpu and x.dtype == weight.dtype and x.shape[-1] == width)
        and 0 < x.numel() // width <= MOST_TOKENS.get(x.dtype, 0)
        and (
            bias is None
            or (bias.is_cpu and bias.dtype == x.dtype and bias.shape == (rows,) and bias.is_contiguous())
        )
    )
