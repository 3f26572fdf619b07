"""A matmul for each weight format, in PyTorch. On a GPU the plain and the FP8 one are cuBLAS's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels import packed
from poebridge_kernels.outputs import Quantized
from poebridge_kernels.packed import Format

UNPACKED_ROWS = 4096  # of a packed weight, at a time


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def matmul_fp8(
    x: Quantized, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    given = torch.bfloat16 if weight.is_cuda else dtype  # all that every GPU gives
    y = torch._scaled_mm(
        x.values.flatten(0, -2),
        weight.T,
        x.scales.flatten(0, -2),
        scale[None],
        None if bias is None else bias.to(given),
        out_dtype=given,
        use_fast_accum=True,
    )
    return y.to(dtype).unflatten(0, x.values.shape[:-1])


def matmul_packed(x: Tensor, weight: Tensor, form: Format, outputs: int, bias: Tensor | None) -> Tensor:
    """It unpacks the weight in every call, and does not round x."""
    pieces = torch.arange(outputs, device=weight.device).split(UNPACKED_ROWS)
    y = torch.cat([x.float() @ packed.unpack(weight, rows, x.shape[-1], form).T for rows in pieces], -1)
    return (y if bias is None else y + bias).to(x.dtype)


def embed_packed(ids: Tensor, weight: Tensor, form: Format, inputs: int) -> Tensor:
    return packed.unpack(weight, ids.flatten(), inputs, form).view(*ids.shape, inputs)
