"""How a drafter's weights are stored: projections of one input side by side, and perhaps in FP8.

Only for models that we loaded. Tools that save a model drop or refuse tensors that share storage, so a user's
target is left as it is.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import fp8

GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _parts(group: Sequence[Any]) -> Iterator[list[Tensor]]:
    """The group's weights, its biases and its scales, as far as it has them."""
    for name in ("weight", "bias", "scale"):
        if parts := [part for each in group if (part := getattr(each, name, None)) is not None]:
            yield parts


def _groups(model: nn.Module) -> Iterator[list[Any]]:
    for module in model.modules():
        for names in GROUPS:
            group = [getattr(module, name, None) for name in names]
            if all(type(each) in (nn.Linear, fp8.Fp8Linear) for each in group):
                yield group


def joined(parts: Sequence[Tensor]) -> Tensor | None:
    """One view over `parts`, if they follow each other in one storage."""
    first, offset = parts[0], parts[0].storage_offset()
    for part in parts:
        if (
            part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
            or part.storage_offset() != offset
        ):
            return None
        offset += part.numel()
    return first.detach().as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


def pack(model: nn.Module) -> None:
    """Lay projections that share an input side by side, so that the decoder can merge their products."""
    for group in _groups(model):
        for parts in _parts(group):
            if joined(parts) is None:
                pieces = torch.cat([p.data for p in parts]).split([len(p) for p in parts])
                for part, piece in zip(parts, pieces, strict=True):
                    part.data = piece
    if next(model.parameters()).is_cuda:
        torch.cuda.empty_cache()  # the old tensors come to half of the weights, and fit nothing that follows


def is_packed(model: nn.Module) -> bool:
    return any(joined([each.weight for each in group]) is not None for group in _groups(model))


def quantize(body: Any, device: torch.device) -> None:
    """Put the layers' linear maps in FP8 on `device`, one at a time, so that it never holds them in full."""
    for layer in body.layers:
        for parent in (layer.self_attn, layer.mlp):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear):
                    if any(size % fp8.MULTIPLE for size in child.weight.shape):
                        raise ValueError(
                            f"quantize='fp8' needs widths that are multiples of {fp8.MULTIPLE}, "
                            f"but this drafter's {name} is {child.out_features} by {child.in_features}"
                        )
                    setattr(parent, name, fp8.Fp8Linear(child.to(device)))
    pack(body)
