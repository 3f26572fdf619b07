"""Filling a model from its checkpoint a piece at a time, rounding it or keeping its own levels.

`from_pretrained` would hold all the float weights at once, or keep their file's pages mapped.
"""

from typing import Any

import torch
from torch import Tensor, nn

from poebridge_kernels.cpu.program import FLOAT_FORMATS

from ..families import BY_MODEL_TYPE
from ..weights import packing
from ..weights.formats import Quantized
from ..weights.quantized import quantize, replace_modules
from . import stored_weights
from .checkpoint import Checkpoint, Stored, matrices
from .quantization_config import Layout
from .schemes import FLOATS
from .stored_weights import StoredWeight

COMPARED_ROWS = 1024  # of tied weights, at a time


def fill(
    model: Any,
    checkpoint: Checkpoint,
    stored: dict[str, Stored],
    form: Quantized | Layout,
    device: torch.device,
) -> None:
    """`model` is on the meta device, and has the layers of one of the decoder's families.

    `form` is the format to round it to, or the layout that it is stored in.
    """
    kept = stored_weights.find(model, checkpoint, stored, form) if isinstance(form, Layout) else {}
    sources = _sources(model, checkpoint, stored, kept)
    extremes: dict[str, Tensor] = {}

    def read(name: str, rows: slice) -> Tensor:
        piece = _read(checkpoint, stored, sources[name], rows)
        ends = torch.stack([*piece.to(dtype).aminmax(), *extremes.get(name, ())])
        extremes[name] = torch.stack(ends.aminmax())
        if not ends.isfinite().all():
            checkpoint.check_extremes(dtype, extremes, ())
        return piece

    dtype, large = model.dtype, matrices({name: p for name, p in model.named_parameters() if name in sources})
    BY_MODEL_TYPE[model.config.model_type].make_buffers(model.base_model, device)
    if isinstance(form, Layout):
        extremes |= _keep(model, kept, device)
    else:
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


def _keep(model: Any, kept: dict[str, StoredWeight], device: torch.device) -> dict[str, Tensor]:
    """Returns the extremes of those that it widens, which can overflow the model's dtype."""
    formats = stored_weights.formats_of(model, {name: each.scheme for name, each in kept.items()})
    held = {name: form for name, form in formats.items() if not stored_weights.is_widened(form, device)}
    replace_modules(model, held, device, lambda name: kept[name].held(held[name], device))
    extremes = {}
    for name in (name for name in kept if name not in held):
        weight = kept[name].widened(model.dtype, device)
        model.get_submodule(name).weight = nn.Parameter(weight)
        extremes[f"{name}.weight"] = torch.stack(weight.aminmax())
    return extremes


def _read(checkpoint: Checkpoint, stored: dict[str, Stored], name: str, rows: slice) -> Tensor:
    piece = checkpoint.read(name, stored[name], rows)
    return piece if piece.dtype in FLOAT_FORMATS else piece.float()


def _sources(
    model: Any, checkpoint: Checkpoint, stored: dict[str, Stored], kept: dict[str, StoredWeight]
) -> dict[str, str]:
    """The stored tensor for each plain parameter, after the checks that a checkpoint gets from any loader."""
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.removesuffix(".weight") not in kept:
            aliases.setdefault(parameter, []).append(name)
    sources: dict[str, str] = {}
    unusable = {name for each in kept.values() for name in each.unusable}
    unused = stored.keys() - {name for each in kept.values() for name in each.needed}
    untied = []
    for parameter, names in aliases.items():
        spellings = (each for name in names for each in checkpoint.spellings(name, model.base_model_prefix))
        found = [name for name in dict.fromkeys(spellings) if name in stored]
        unused -= set(found)
        # Beside quantised weights, anything but a wide float must be levels that have lost their scales.
        is_levels = checkpoint.quantization and any(stored[name].kind not in FLOATS for name in found)
        if not found or is_levels or any(stored[name].shape != parameter.shape for name in found):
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
