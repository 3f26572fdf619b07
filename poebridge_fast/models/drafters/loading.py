"""Telling a drafter's kind from its config, and loading it."""

from typing import Unpack

import torch

from ... import presets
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
from .assistant import AssistantDraftModel
from .base import DrafterSpec, DraftModel
from .block import BlockDraftModel
from .causal import CausalDraftModel
from .dflash2 import DFlash2DraftModel
from .dspark import DSparkDraftModel
from .eagle import EagleDraftModel
from .masked import MaskedDraftModel
from .mtp import MtpDraftModel
from .mtp_network import head_of

# The first that recognises a checkpoint takes it. A trained drafter's model_type passes for a causal LM's.
SPECS = [BlockDraftModel.spec, DSparkDraftModel.spec, DFlash2DraftModel.spec, EagleDraftModel.spec]
SPECS += [AssistantDraftModel.spec, MtpDraftModel.spec, MaskedDraftModel.spec, CausalDraftModel.spec]


def load_draft_model(
    name_or_path: Name,
    device: Device = None,
    dtype: Dtype = None,
    *,
    quantize: str | None = None,
    **hub: Unpack[HubArguments],
) -> DraftModel:
    """Load a drafter: DFlash, DFlash 2, DSpark, EAGLE-3, Gemma 4's assistant, a causal LM, or a masked one.

    Of a Qwen checkpoint with `mtp.*` tensors it reads only that multi-token head. If the drafter later meets
    a target of another size, it loads the whole model then, and serves as a causal drafter.

    By default it keeps the checkpoint's dtype, and goes to a GPU if there is one. `quantize` and the hub's
    arguments, such as `token`, are as for `load_target`. On a CPU, any but a masked drafter defaults
    to "int4", and "none" turns that off. It changes only the drafts: at mixture_weight=0 the output still
    follows the target exactly. A drafter of a family that our decoder lacks is not quantised by default. One
    that is moved to a GPU later stays quantised. A trained drafter's `tokenizer` is None, but for a head's.
    """
    device, dtype = placement(device, dtype)
    form = format_named(quantize, device)
    checkpoint = head_of(whole := checkpoint_at(name_or_path, hub)) or whole
    if quantize is None and not why_not_quantizable(checkpoint):
        form = format_named(spec_of(checkpoint).default_format(device.type), device)
    return drafter_from(checkpoint, device, dtype, form)


def drafter_at(name: str, target_name: str | None = None) -> Checkpoint:
    """For the commands' names: its multi-token head, if that may be the target's; or else all of it."""
    head = head_of(whole := Checkpoint(presets.draft_path(name)))
    if head is None or target_name is None:
        return head or whole
    return head if head.fits(Checkpoint(presets.target_path(target_name)).settings) else whole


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
        f"its architectures are {checkpoint.architectures}, which is not DFlash, DSpark, EAGLE-3, a Gemma 4 "
        "assistant, a causal LM, Dream, a2d-qwen2, a2d-qwen3, a2d-llama or a masked LM"
    )
