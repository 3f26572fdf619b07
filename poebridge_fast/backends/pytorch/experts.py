"""A mixture of experts in PyTorch."""

from types import ModuleType

import torch
from torch import Tensor

from poebridge_kernels.experts import Routing, Stack
from poebridge_kernels.layout import Activation

from . import matmuls
from .fp8 import quantize
from .layers import swiglu


def choose_experts(
    logits: Tensor,  # [B, T, experts], rows evenly spaced
    choices: int,
    renormalises: bool,
    scales: Tensor | None = None,  # of each expert's share
    query_len: Tensor | None = None,  # [B]: the real rows; by default all
) -> Routing:
    """The likeliest by softmax; the lowest id wins a tie. A row with a NaN gets NaN shares."""
    shares, chosen = (x[..., :choices] for x in logits.float().softmax(-1).sort(descending=True, stable=True))
    if renormalises:
        shares = shares / shares.sum(-1, keepdim=True)
    if scales is not None:
        shares = shares * scales[chosen]
    if query_len is not None:
        is_padding = torch.arange(logits.shape[1], device=logits.device) >= query_len[:, None]
        chosen = chosen.masked_fill(is_padding[..., None], -1)
    return Routing(chosen, shares)


def _multiply(x: Tensor, one: Stack, kernels: ModuleType) -> Tensor:
    if one.scale is not None:
        return matmuls.matmul_fp8(quantize(x), one.weight, one.scale, None, x.dtype)
    if one.form is not None:
        return kernels.matmul_packed(x, one.weight, one.form, one.outputs, None)
    return kernels.matmul(x, one.weight)


def experts(
    x: Tensor,  # [..., width], contiguous
    routing: Routing,
    gate_up: Stack,
    down: Stack,
    activation: Activation,
    kernels: ModuleType = matmuls,  # for float and packed weights
) -> Tensor:
    """Each row's sum of share * down(activation(gate) * up). FP8 rounds both inputs, row by row."""
    rows, chosen = x.flatten(0, -2), routing.experts.flatten(0, -2)
    outputs = rows.new_zeros(*chosen.shape, down.outputs, dtype=torch.float32)
    for index in chosen[chosen >= 0].unique().tolist():
        pairs = (chosen == index).nonzero(as_tuple=True)
        gate, up = _multiply(rows[pairs[0]], gate_up.expert(index), kernels).chunk(2, -1)
        y = _multiply(swiglu(gate, up, activation), down.expert(index), kernels)
        outputs[pairs] = y * routing.shares.flatten(0, -2)[pairs][:, None]
    return outputs.sum(1).to(x.dtype).view(*x.shape[:-1], -1)
