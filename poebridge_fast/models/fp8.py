"""Linear maps in FP8. Weights and activations each have one scale a row, and PyTorch takes their product."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from poebridge_kernels.outputs import Quantized

from ..backends.pytorch import quantize

MULTIPLE = 16  # of every width in a scaled product


class NoFp8Error(ValueError):
    pass


def check_device(device: torch.device) -> None:
    if device.type != "cuda":
        return
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip is not None or capability < (8, 9):
        raise NoFp8Error(
            f"quantize='fp8' needs an NVIDIA card of compute capability 8.9 or later (RTX 4090, L4, H100), "
            f"but {device} is a {torch.cuda.get_device_name(device)}; load the drafter without it"
        )


@dataclass(frozen=True)
class ScaledLinear:
    """As `layers.Linear`, for the tensors of an `Fp8Linear`."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor
    dtype: torch.dtype  # of the result

    def __call__(self, x: Quantized) -> Tensor:
        dtype = torch.bfloat16 if self.weight.is_cuda else self.dtype  # all that every card gives
        y = torch._scaled_mm(
            x.values.flatten(0, -2),
            self.weight.view(torch.float8_e4m3fn).T,
            x.scales.flatten(0, -2),
            self.scale.view(torch.float32)[None],
            None if self.bias is None else self.bias.to(dtype),
            out_dtype=dtype,
            use_fast_accum=True,
        )
        return y.to(self.dtype).unflatten(0, x.values.shape[:-1])


class Fp8Linear(nn.Module):
    """Takes an `nn.Linear`'s place. Weight and scales are integers, which `to(dtype)` leaves alone."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        values, scales = quantize(linear.weight.detach())
        self.weight = nn.Parameter(values.view(torch.uint8), requires_grad=False)
        self.scale = nn.Parameter(scales[:, 0].view(torch.int32), requires_grad=False)
        self.bias: nn.Parameter | None = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return ScaledLinear(self.weight, self.bias, self.scale, x.dtype)(quantize(x))
