"""The layer functions that give FP8, in PyTorch."""

import torch
from torch import Tensor

from poebridge_kernels.layout import FP8_MAX, LEAST_PEAK, Activation
from poebridge_kernels.outputs import Quantized

from .layers import add_rms_norm, swiglu


def quantize(x: Tensor) -> Quantized:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=LEAST_PEAK) / FP8_MAX
    return Quantized((x / scales).to(torch.float8_e4m3fn), scales)


def add_rms_norm_fp8(
    x: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    centred: bool = False,
    x_weight: Tensor | None = None,
    x_factor: float = 1,
    scalar: Tensor | None = None,
) -> Quantized:
    return quantize(add_rms_norm(x, residual, weight, eps, centred, x_weight, x_factor, scalar))


def swiglu_fp8(gate: Tensor, up: Tensor, activation: Activation = Activation.SILU) -> Quantized:
    return quantize(swiglu(gate, up, activation))
