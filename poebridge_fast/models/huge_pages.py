"""Weights on a CPU live in huge pages where Linux has them, which spares a pass its TLB misses."""

import contextlib
import mmap
from collections.abc import Callable

import psutil
import torch
from torch import Tensor, nn


def allocator(size: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """An `empty_like` for tensors of `size` bytes in all, which on a CPU follow each other."""
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE") or not size:
        return lambda like: torch.empty_like(like, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel can be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    free = torch.frombuffer(pages, dtype=torch.uint8)

    def allocate(like: Tensor) -> Tensor:
        nonlocal free
        taken, free = free[: like.nbytes], free[like.nbytes :]
        return taken.view(like.dtype).view(like.shape)

    return allocate


def copy_weights(model: nn.Module) -> None:
    """`from_pretrained` leaves weights mapped from their file, in small pages and off the cache lines.

    A pass over those has taken 1.7 times as long. A model that needs most of the free memory stays mapped,
    since the system can drop such pages rather than run out.
    """
    weights = list(model.parameters())
    if 2 * sum(weight.nbytes for weight in weights) <= psutil.virtual_memory().available:
        for weight in weights:  # each in a storage of its own, so that the model saves as before
            weight.data = allocator(weight.nbytes, weight.device)(weight).copy_(weight.data)
