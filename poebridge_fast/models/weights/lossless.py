"""quantize="lossless": a target's bfloat16 layers in three quarters of the bytes, with the same logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from poebridge_kernels.cpu import lossless, ops
from poebridge_kernels.packed import Format

from ...backends import Backend
from .formats import FormatError, Linear, WeightFormat
from .huge_pages import allocator
from .modules import QuantizedLinear


class Lossless(WeightFormat):
    """See `poebridge_kernels.cpu.lossless`."""

    name, bits, panel = "lossless", 12, lossless.PANEL

    def multiply(self, x: Tensor, linear: Linear, backend: Backend) -> Tensor:
        if x.shape[-1] != linear.inputs:
            raise ValueError(f"a weight of {linear.inputs} inputs was given {x.shape[-1]}")
        if backend.name == "native" and lossless.is_supported():
            return ops.multiply(x, linear.weight, Format.LOSSLESS, linear.outputs, linear.bias)
        return backend.matmul(x, self._unpacked(linear).to(x.dtype), linear.bias)

    def rows(self, ids: Tensor, linear: Linear, backend: Backend) -> Tensor:
        return self._unpacked(linear)[ids]

    def native(self, weight: Tensor) -> Format | None:
        return Format.LOSSLESS if lossless.is_supported() else None

    def check_runs_on(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise FormatError(f"quantize='lossless' runs only on a CPU: load the model again, on {device}")

    def join(self, linears: Sequence[Linear]) -> None:
        """Each weight's panels have a size of their own."""

    def _unpacked(self, linear: Linear) -> Tensor:
        self.check_runs_on(linear.weight.device)
        return lossless.unpack(linear.weight, linear.outputs, linear.inputs)


LOSSLESS = Lossless()


class LosslessLinear(QuantizedLinear):
    """It is saved as the `nn.Linear` that it was, and turns back into that for another dtype or device."""

    def _unpacked(self) -> Tensor:
        return lossless.unpack(self.weight, self.out_features, self.in_features).contiguous()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._unpacked()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        like = fn(self.weight.new_empty(0, dtype=torch.bfloat16))
        if like.dtype != torch.bfloat16 or not like.is_cpu:
            with torch.inference_mode(False):
                self.weight = nn.Parameter(self._unpacked())
            del self.format, self.scale
            self.__class__ = nn.Linear  # type: ignore[assignment]
        return nn.Module._apply(self, fn, recurse)


@torch.inference_mode(False)
def shrink(layers: nn.Module) -> None:
    """Pack each matrix of a loaded model's layers, if that can speed it up. The others stay as they are."""
    if not lossless.is_supported():
        return
    for name in [name for name, module in layers.named_modules() if type(module) is nn.Linear]:
        old: Any = layers.get_submodule(name)
        if old.weight.dtype != torch.bfloat16 or not old.weight.is_cpu:
            continue
        packed = lossless.pack(old.weight, lambda like: allocator(like.nbytes, like.device)(like))
        if packed is not None:
            tensors = {"weight": nn.Parameter(packed, requires_grad=False)}
            new = LosslessLinear(LOSSLESS, old.weight.shape, tensors, old.bias)
            layers.set_submodule(name, new.train(old.training))
