"""The bytes that a model's weights take, known before they download."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from .. import presets
from ..models.drafters.base import DrafterSpec
from ..models.drafters.loading import drafter_from, spec_named, spec_of
from ..models.formats import QUANTIZED
from ..models.integrity import Checkpoint
from ..models.loading import load_model, placement, why_not_quantizable
from ..models.quantized import parameter_count
from ..models.stored_weights import loaded_bytes

_META = torch.device("meta")


@dataclass(frozen=True)
class Size:
    parameters: int
    in_layers: int  # those of the layers' matmuls
    stored_width: int  # the bytes of one, in the checkpoint's own dtype
    spec: DrafterSpec | None = None  # a drafter's
    is_quantizable: bool = True
    in_last: int = 0  # of `in_layers`, those of the last matmul, which gets the head's format if that has one
    stored: Any = None  # the model on the meta device, if its checkpoint is quantised

    def weight_bytes(self, device: str, dtype: str | None, quantize: str | None) -> int:
        place, loaded = placement(device, dtype)
        width = loaded.itemsize if isinstance(loaded, torch.dtype) else self.stored_width
        if self.stored is not None:
            return loaded_bytes(self.stored, place, width)
        if quantize is None and self.spec is not None and self.is_quantizable:
            quantize = self.spec.default_format(device)
        layers = QUANTIZED.get(quantize or "none")
        head = layers and layers.for_head
        finer = self.in_last if head else 0
        parts = ((layers, self.in_layers - finer), (head, self.parameters - self.in_layers + finer))
        return int(sum(count * (width if form is None else form.bits / 8) for form, count in parts))


def measure(name: str, is_drafter: bool) -> Size | None:
    """From its config. None if that does not load, or if another library is to hold the weights."""
    if name in presets.LAYER_PARAMETERS:
        counts = presets.WEIGHT_BYTES[name] // 2, presets.LAYER_PARAMETERS[name]
        kind = presets.DRAFTER_KINDS.get(name) if is_drafter else None
        return Size(int(counts[0]), int(counts[1]), 2, spec_named(kind) if kind else None)
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = Checkpoint(presets.draft_path(name) if is_drafter else presets.target_path(name))
            return _size(checkpoint, is_drafter)
    except Exception:  # whatever is amiss, loading names it, as it does whatever is warned of
        return None


def _size(checkpoint: Checkpoint, is_drafter: bool) -> Size | None:
    model: Any = (
        drafter_from(checkpoint, _META, "auto").model
        if is_drafter
        else load_model(transformers.AutoModelForCausalLM, checkpoint, _META, "auto")
    )
    if any(
        getattr(part, "quantization_config", None) for part in (model.config, model.config.get_text_config())
    ):
        return None
    head = model.get_output_embeddings()
    ends = {id(m.weight) for m in model.modules() if m is head or isinstance(m, torch.nn.Embedding)}
    return Size(
        parameters=parameter_count(model),
        in_layers=sum(p.numel() for p in model.parameters() if p.ndim > 1 and id(p) not in ends),
        # Where the config names no dtype only the weights tell, so the smaller is assumed.
        stored_width=model.dtype.itemsize if checkpoint.names_dtype else 2,
        spec=spec_of(checkpoint) if is_drafter else None,
        in_last=next(
            (p.numel() for name, p in [*model.named_parameters()][::-1] if "down_proj.w" in name), 0
        ),
        is_quantizable=why_not_quantizable(checkpoint) is None,
        stored=model if checkpoint.quantization else None,
    )
