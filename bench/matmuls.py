"""Calls of the packed matmul and of cuBLAS at Qwen3-8B's shapes, for `test_matmuls.py` and for tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from poebridge_fast.backends import Backend
from poebridge_fast.selfcheck import tiny
from poebridge_kernels import packed
from poebridge_kernels.packed import Format

from . import timing

Calls = list[Callable[[], Any]]
# Outputs and inputs. `load_target` merges the projections of one input.
SIZES = {"q, k, v": (6144, 4096), "o": (4096, 4096), "gate, up": (24576, 4096), "down": (4096, 12288)}
TOY_SIZES = {"toy": (32, 128)}
DTYPE = torch.bfloat16 if timing.ON_GPU else torch.float32
# A weight's copies take turns, so that none is still in the L2 cache when it is read again.
TURN_BYTES = 400e6


def random_packed(form: Format, outputs: int, inputs: int) -> Tensor:
    """One random panel, repeated."""
    panel = tiny.random_packed(packed.PANEL, inputs, form, 1 / 8).to(timing.DEVICE)
    return panel.repeat(outputs // packed.PANEL, 1)


def _copies(weight: Tensor, turn_bytes: float) -> list[Tensor]:
    count = min(64, 1 + int(turn_bytes / weight.nbytes)) if timing.ON_GPU else 1
    return [weight.clone() for _ in range(count)]


def packed_calls(
    backend: Backend, x: Tensor, weight: Tensor, form: Format, turn_bytes: float = TURN_BYTES
) -> Calls:
    outputs = len(weight) * packed.PANEL
    return [
        partial(backend.matmul_packed, x, each, form, outputs, None) for each in _copies(weight, turn_bytes)
    ]


def cublas_calls(x: Tensor, outputs: int) -> Calls:
    weight = torch.randn(outputs, x.shape[-1], dtype=x.dtype, device=x.device)
    return [partial(torch.nn.functional.linear, x, each) for each in _copies(weight, TURN_BYTES)]


def layer_calls(backend: Backend, rows: int, toy: bool) -> Calls:
    """A layer's four matmuls in int4 and in int8. Together they are far larger than the L2 cache."""
    calls = []
    for form in (Format.INT4, Format.INT8):
        for outputs, inputs in (TOY_SIZES if toy else SIZES).values():
            x = torch.randn(rows, inputs, dtype=DTYPE, device=timing.DEVICE)
            calls += packed_calls(backend, x, random_packed(form, outputs, inputs), form, turn_bytes=0)
    return calls * (1 if toy else 8)
