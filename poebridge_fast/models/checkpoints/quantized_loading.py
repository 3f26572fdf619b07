"""Filling a model from its checkpoint a piece at a time, rounding it or keeping its own levels.

`from_pretrained` would hold all the float weights at once, or keep their file's pages mapped.
"""

from typing import Any

import torch
from torch import nn

from ... import compat
from ..families import BY_MODEL_TYPE, family_of
from ..weights import packing
from ..weights.formats import FP8, Quantized
from ..weights.huge_pages import allocator
from ..weights.quantized import quantize, replace_modules
from ..weights.stacked import stacked_if_quantized
from . import saving, stored_weights
from .checkpoint import Checkpoint
from .float_weights import FloatWeights
from .gguf.holding import hold
from .quantization_config import Layout
from .stored_weights import StoredWeight
from .tensors import Stored

Kept = dict[str, list[StoredWeight]]  # by the model's module


def fill(
    model: Any,
    checkpoint: Checkpoint,
    stored: dict[str, Stored],
    form: Quantized | Layout | None,
    device: torch.device,
) -> None:
    """`model` is on the meta device, and has the layers of one of the decoder's families.

    `form` is the format to round it to, or the layout that it is stored in. None keeps a GGUF's blocks, and
    leaves the rest in floats.
    """
    with stacked_if_quantized(model):
        kept = stored_weights.find(model, checkpoint, stored, form) if isinstance(form, Layout) else {}
        floats = FloatWeights(model, checkpoint, stored, {f"{name}.weight" for name in kept})
        _check(model, checkpoint, stored, floats, kept)
        BY_MODEL_TYPE[model.base_model.config.model_type].make_buffers(model.base_model, device)
        if isinstance(form, Layout):
            _keep(model, checkpoint, kept, device)
        elif form is not None:
            quantize(model, form, device, floats.read)
        elif checkpoint.files.has_blocks:
            hold(model, checkpoint, floats, device)
        _read_the_rest(model, floats, device)
    floats.warn_of_zeros()
    if form is None and not checkpoint.files.has_blocks:  # an ordinary model, which transformers can save
        return
    packing.pack(model)
    # A masked drafter has a family's class too, but would come back as a causal LM.
    if family_of(model) is not None and checkpoint.settings["model_type"] in BY_MODEL_TYPE:
        model.save_pretrained = saving.Saver(model, saving.Origin.of(checkpoint))


def declare(model: Any, checkpoint: Checkpoint, layout: Layout | None) -> None:
    """Give a meta model the modules that `fill` would, for this layout or for a GGUF's blocks."""
    with stacked_if_quantized(model):
        if layout is not None:
            schemes = stored_weights.declared(model, checkpoint, layout)
            replace_modules(model, stored_weights.formats_of(model, schemes), model.device, lambda _: ())
        else:
            floats = FloatWeights(model, checkpoint, stored := checkpoint.stored_tensors(), ())
            _check(model, checkpoint, stored, floats, {})
            hold(model, checkpoint, floats, model.device)


def _check(
    model: Any, checkpoint: Checkpoint, stored: dict[str, Stored], floats: FloatWeights, kept: Kept
) -> None:
    """As a checkpoint is checked after any other loader."""
    parts = [part for each in kept.values() for part in each]
    unusable = floats.unusable.union(*(part.unusable for part in parts))
    unused = stored.keys() - floats.used.union(*(part.needed for part in parts))
    unused -= compat.declared_unused(model, unused)
    checkpoint.check_tensors(model.base_model_prefix, stored, unusable, unused, floats.untied)


def _keep(model: Any, checkpoint: Checkpoint, kept: Kept, device: torch.device) -> None:
    formats = stored_weights.formats_of(
        model, {name: {x.scheme for x in each} for name, each in kept.items()}
    )
    held = {
        name: form
        for name, form in formats.items()
        # quantize="fp8" runs on a CPU too, and so does what was saved from it.
        if (form is FP8 and device.type == "cpu" and kept[name][0].scheme.is_ours)
        or not stored_weights.is_widened(form, device)
    }
    replace_modules(
        model, held, device, lambda name: (x for part in kept[name] for x in part.held(held[name], device))
    )
    for name in held:
        if (order := kept[name][0].order) is not None:
            model.get_submodule(name).order = order.to(device)
    for name in (name for name in kept if name not in held):
        module = model.get_submodule(name)
        weight = allocator(module.weight.nbytes, device)(module.weight)
        for part, rows in zip(kept[name], weight.chunk(len(kept[name])), strict=True):
            part.widen_into(rows)  # it can overflow the model's dtype
            checkpoint.check_extremes(weight.dtype, {part.needed[0]: torch.stack(rows.aminmax())}, ())
        module.weight = nn.Parameter(weight)


def _read_the_rest(model: Any, floats: FloatWeights, device: torch.device) -> None:
    for like, names in floats.aliases.items():
        split = (name.rpartition(".") for name in names)
        holders = [(model.get_submodule(parent), attribute) for parent, _, attribute in split]
        if empty := [each for each in holders if getattr(*each).is_meta]:
            tensor = floats.whole(names[0], like, device)
            tensor = nn.Parameter(tensor) if isinstance(like, nn.Parameter) else tensor
            for module, attribute in empty:
                setattr(module, attribute, tensor)
