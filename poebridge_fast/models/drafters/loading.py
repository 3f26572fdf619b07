"""Telling a drafter's kind from its config, and loading it."""

from typing import Unpack

import torch

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.hub import HubArguments
from ..checkpoints.loading import (
    Device,
    Dtype,
    Name,
    check_quantizable,
    checkpoint_at,
    format_named,
    has_our_layers,
    placement,
    why_not_quantizable,
)
from ..weights import packing
from ..weights.formats import Quantized
from .base import DrafterSpec, DraftModel
from .block import BlockDraftModel
from .causal import CausalDraftModel
from .dflash2 import DFlash2DraftModel
from .dspark import DSparkDraftModel
from .eagle import EagleDraftModel
from .masked import MaskedDraftModel

# The first that recognises a checkpoint takes it. A trained drafter's model_type passes for a causal LM's.
SPECS = [BlockDraftModel.spec, DSparkDraftModel.spec, DFlash2DraftModel.spec, EagleDraftModel.spec]
SPECS += [MaskedDraftModel.spec, CausalDraftModel.spec]


def load_draft_model(
    name_or_path: Name,
    device: Device = None,
    dtype: Dtype = None,
    *,
    quantize: str | None = None,
    **hub: Unpack[HubArguments],
) -> DraftModel:
    """Load a drafter: DFlash, DFlash 2, DSpark, EAGLE-3, a small causal LM, or a masked one such as Dream.

    By default it keeps the checkpoint's dtype, and goes to a GPU if there is one. `quantize` and the hub's
    arguments, such as `token`, are as for `load_target`. On a CPU, any but a masked drafter defaults
    to "int4", and "none" turns that off. It changes only the drafts: at mixture_weight=0 the output still
    follows the target exactly. A drafter of a family that our decoder lacks is not quantised by default. One
    that is moved to a GPU later stays quantised. A trained drafter's `tokenizer` is None.
    """
    device, dtype = placement(device, dtype)
    form = format_named(quantize, device)
    checkpoint = checkpoint_at(name_or_path, hub)
    if quantize is None and not why_not_quantizable(checkpoint):
        form = format_named(spec_of(checkpoint).default_format(device.type), device)
    return drafter_from(checkpoint, device, dtype, form)


def drafter_from(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None = None
) -> DraftModel:
    """See `load_model` for the meta device."""
    spec = spec_of(checkpoint)
    check_quantizable(checkpoint, form)
    assert spec.load is not None  # only the lookup has none, and it recognises no checkpoint
    draft = spec.load(checkpoint, device, dtype, form).eval()
    if has_our_layers(checkpoint):
        packing.pack(draft.model.base_model)
    return draft


def spec_named(kind: str) -> DrafterSpec:
    return next(each for each in SPECS if each.kind == kind)


def spec_of(checkpoint: Checkpoint) -> DrafterSpec:
    """From its config alone. Raises if it can be no drafter."""
    if spec := next((each for each in SPECS if each.recognises(checkpoint)), None):
        return spec
    raise ValueError(
        f"{checkpoint.name} cannot be a drafter: its model_type is {checkpoint.settings['model_type']!r} and "
        f"its architectures are {checkpoint.architectures}, which is not DFlash, DSpark, EAGLE-3, a causal "
        "LM, Dream, a2d-qwen2, a2d-qwen3, a2d-llama or a masked LM"
    )
