"""Laying the projections of one input side by side, so that the decoder can merge their matmuls.

Only for models that we loaded. Tools that save a model drop or refuse tensors that share storage, so a user's
target is left as it is.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .formats import joined
from .modules import QuantizedLinear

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
            is_one_format = len({getattr(each, "format", None) for each in group}) == 1
            if is_one_format and all(type(each) in (nn.Linear, QuantizedLinear) for each in group):
                yield group


def pack(model: nn.Module) -> None:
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
