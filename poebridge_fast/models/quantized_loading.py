"""Filling a model from its checkpoint a piece at a time, quantising on the way.

`from_pretrained` would hold all the float weights at once, or keep their file's pages mapped.
"""

from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from poebridge_kernels.cpu.program import FLOAT_FORMATS

from . import packing
from .architectures import BY_MODEL_TYPE
from .formats import Quantized
from .integrity import Checkpoint, Stored, matrices
from .quantized import quantize

COMPARED_ROWS = 1024  # of tied weights, at a time


def fill(
    model: Any, checkpoint: Checkpoint, stored: dict[str, Stored], form: Quantized, device: torch.device
) -> None:
    """`model` is on the meta device, and has the layers of one of the decoder's families."""
    sources = _sources(model, checkpoint, stored)
    extremes: dict[str, Tensor] = {}

    def read(name: str, rows: slice) -> Tensor:
        piece = _read(checkpoint, stored, sources[name], rows)
        ends = torch.stack([*piece.to(dtype).aminmax(), *extremes.get(name, ())])
        extremes[name] = torch.stack(ends.aminmax())
        if not ends.isfinite().all():
            checkpoint.check_extremes(dtype, extremes, ())
        return piece

    dtype, large = model.dtype, matrices(dict(model.named_parameters()))
    BY_MODEL_TYPE[model.config.model_type].make_buffers(model.base_model, device)
    quantize(model, form, device, read)
    made: dict[str, nn.Parameter] = {}  # by the stored name, so that tied weights stay tied
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter.is_meta:
            if sources[name] not in made:
                made[sources[name]] = nn.Parameter(read(name, slice(None)).to(device, dtype, copy=True))
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, made[sources[name]])
    checkpoint.check_extremes(dtype, extremes, large)
    packing.pack(model)


def _read(checkpoint: Checkpoint, stored: dict[str, Stored], name: str, rows: slice) -> Tensor:
    """The file is opened anew for each piece: its pages count as this process's memory until it is closed."""
    with safe_open(checkpoint.folder / stored[name].file, "pt") as weights:
        piece = weights.get_slice(name)[rows.start : min(rows.stop or 2**62, stored[name].shape[0])]
    return piece if piece.dtype in FLOAT_FORMATS else piece.float()


def _sources(model: Any, checkpoint: Checkpoint, stored: dict[str, Stored]) -> dict[str, str]:
    """The stored tensor for each parameter, after the checks that a checkpoint gets from any loader."""
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    sources: dict[str, str] = {}
    unusable, unused, untied = set(), set(stored), []
    for parameter, names in aliases.items():
        inner = [name.removeprefix(f"{model.base_model_prefix}.") for name in names]
        spellings = [*names, *inner]
        if "text_config" in checkpoint.settings:  # the text model of an image-text checkpoint
            spellings += [f"language_model.{name}" for name in names]
            spellings += [f"model.language_model.{name}" for name in inner]
        found = [name for name in dict.fromkeys(spellings) if name in stored]
        unused -= set(found)
        if not found or any(stored[name].shape != parameter.shape for name in found):
            unusable.add(names[0])
            continue
        sources |= dict.fromkeys(names, found[0])
        pieces = [slice(first, first + COMPARED_ROWS) for first in range(0, len(parameter), COMPARED_ROWS)]
        for copy in found[1:]:
            pairs = ([_read(checkpoint, stored, name, rows) for name in (copy, found[0])] for rows in pieces)
            if not all(torch.equal(*pair) for pair in pairs):
                untied.append((copy, found[0]))
    checkpoint.check_tensors(model.base_model_prefix, stored, unusable, unused, untied)
    return sources
