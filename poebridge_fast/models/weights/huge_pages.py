"""Weights on a CPU live in huge pages where Linux has them, which spares a pass its TLB misses."""

import contextlib
import mmap
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ... import devices


def allocator(size: int, device: torch.device, at_once: bool = False) -> Callable[[Tensor], Tensor]:
    """An `empty_like` for tensors of `size` bytes in all, which on a CPU follow each other.

    `at_once` has all threads fault the pages in now. Small writes would wait for them one by one.
    """
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE") or not size:
        return lambda like: torch.empty_like(like, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel can be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    free = torch.frombuffer(pages, dtype=torch.uint8)
    if at_once:
        free.zero_()

    def allocate(like: Tensor) -> Tensor:
        nonlocal free
        taken, free = free[: like.nbytes], free[like.nbytes :]
        return taken.view(like.dtype).view(like.shape)

    return allocate


@torch.inference_mode(False)
def copy_weights(model: nn.Module) -> None:
    """`from_pretrained` leaves weights mapped from their file, in small pages and off the cache lines.

    A pass over those has taken 1.7 times as long. A model that needs most of the free memory stays mapped,
    since the system can drop such pages rather than run out. Experts that it has joined are not mapped, and
    each gives back its memory as it is copied.
    """
    # Of Gemma 4's embeddings for each layer, which are half of a small model, a pass reads only a few rows.
    read = [weight for name, weight in model.named_parameters() if "embed_tokens_per_layer" not in name]
    mapped = [weight for weight in read if not weight.untyped_storage().resizable()]
    if 2 * sum(weight.nbytes for weight in mapped) > devices.host_memory().available:
        mapped = []
    joined = [
        weight for weight in model.parameters() if weight.ndim == 3 and weight.untyped_storage().resizable()
    ]
    # Each has its own storage, so that the model saves as before. None is written until all are there,
    # since only then can a huge page span two of them.
    copies = [(weight, allocator(weight.nbytes, weight.device)(weight)) for weight in (*mapped, *joined)]
    for weight, copy in copies:
        weight.data = copy.copy_(weight.data)
