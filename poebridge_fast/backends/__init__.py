"""Three implementations of one `Backend`: Triton for a GPU, native code for a CPU, and plain PyTorch."""

import contextlib
import functools
import importlib.util
import warnings
from typing import Any

import torch

from poebridge_kernels.cpu import program

from .. import checks
from ..config import ATTENTIONS, BACKENDS
from . import flash, native, pytorch
from .interface import Attention, Backend

__all__ = ["Attention", "Backend", "choose", "choose_attention", "eager", "has_native", "on"]

NATIVE_REMEDY = "install this package again, with gcc or clang and OpenMP at hand"


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def _warn_of_no_triton() -> None:
    """Once in a process, though one call chooses its backend in several places."""
    warnings.warn("Triton is not installed, so the slower PyTorch backend runs on this GPU", stacklevel=3)


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def has_native() -> bool:
    return bool(program.INSTRUCTION_SETS)


def eager(device: torch.device) -> Backend:
    """The backend of a model's own forward."""
    if device.type == "cuda" and _installed("triton"):
        from . import pytorch_gpu

        return pytorch_gpu
    return native if device.type == "cpu" and has_native() else pytorch


def choose(name: str, device: torch.device) -> Backend:
    checks.choice("backend", name, BACKENDS)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device {device} is not supported: move the models to a CUDA device or the CPU")
    if name == "native" and device.type != "cpu":
        raise ValueError(f"backend='native' runs on a CPU, but the model is on {device}")
    if name == "native" and not has_native():
        raise ValueError(f"backend='native' was not built: {NATIVE_REMEDY}")
    if name == "torch":
        return pytorch
    if name != "triton" and device.type == "cpu":
        return eager(device)
    if not _installed("triton"):
        if name == "triton":
            raise ValueError("backend='triton' needs the triton package, which exists for Linux only")
        _warn_of_no_triton()
        return pytorch
    if device.type == "cpu" and not _interpreting():
        raise ValueError(
            "backend='triton' needs a CUDA device, or TRITON_INTERPRET=1 set before Python starts"
        )
    from . import triton

    return triton


def choose_attention(name: str, backend: Backend, device: torch.device) -> Attention:
    checks.choice("attention", name, ATTENTIONS)
    if name == "sdpa":
        return Attention(pytorch.attend, pytorch.attend)
    if name == "flash":
        flash.check_installed()
        return Attention(flash.attend, backend.attend)
    if name == "triton" and backend.name != "triton":
        raise ValueError(
            f"attention='triton' needs the Triton backend, but {backend.name!r} runs on {device}"
        )
    return Attention(backend.attend, backend.attend)


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
