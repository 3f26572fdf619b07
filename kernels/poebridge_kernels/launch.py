"""Compiler options of every launch, and what a launch needs to know of its GPU."""

import functools
from typing import NamedTuple

import torch
import triton

# Triton 3.9 warns unless fused multiply-adds are asked for by name, and 3.10 turns them off.
OPTIONS = {"enable_fp_fusion": True}


class Gpu(NamedTuple):
    backend: str  # "cuda" or "hip"; "cpu" in Triton's interpreter
    arch: int | str  # such as 90 or "gfx942"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """`device` must be the current one, as for any launch."""
    if device.type == "cpu":
        return Gpu("cpu", 0)
    target = triton.runtime.driver.active.get_current_target()
    return Gpu(target.backend, target.arch)


def register_limit(device: torch.device, registers: int) -> dict[str, int]:
    """Left to choose, ptxas takes fewer registers and spills. AMD's compiler has no such option."""
    return {"maxnreg": registers} if gpu_of(device).backend == "cuda" else {}
