"""The bytes that a model's weights take, known before they download, and the room that a device has."""

import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import presets
from ..models.drafters.loading import default_format, drafter_from, drafter_kind
from ..models.formats import QUANTIZED
from ..models.integrity import Checkpoint
from ..models.loading import load_model, placement, why_not_quantizable

_OUTLINE = torch.device("meta")
_MEMINFO = Path("/proc/meminfo")


@dataclass(frozen=True)
class Size:
    parameters: int
    in_layers: int  # those of the layers' matmuls
    stored_width: int  # the bytes of one, in the checkpoint's own dtype
    kind: str | None = None  # a drafter's
    is_quantizable: bool = True

    def weight_bytes(self, device: str, dtype: str | None, quantize: str | None) -> int:
        _, loaded = placement(device, dtype)
        width = loaded.itemsize if isinstance(loaded, torch.dtype) else self.stored_width
        if quantize is None and self.kind is not None and self.is_quantizable:
            quantize = default_format(self.kind, device)
        layers = QUANTIZED.get(quantize or "none")
        parts = ((layers, self.in_layers), (layers and layers.for_head, self.parameters - self.in_layers))
        return int(sum(count * (width if form is None else form.bits / 8) for form, count in parts))


def measure(name: str, is_drafter: bool) -> Size | None:
    """From its config. None for a quantised checkpoint, and for one that has no outline."""
    if name in presets.LAYER_PARAMETERS:
        counts = presets.WEIGHT_BYTES[name] // 2, presets.LAYER_PARAMETERS[name]
        return Size(
            int(counts[0]), int(counts[1]), 2, presets.DRAFTER_KINDS.get(name) if is_drafter else None
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = Checkpoint(presets.draft_path(name) if is_drafter else presets.target_path(name))
            return _size(checkpoint, is_drafter)
    except Exception:  # whatever is amiss, loading names it, as it does whatever is warned of
        return None


def _size(checkpoint: Checkpoint, is_drafter: bool) -> Size | None:
    settings = checkpoint.settings
    if any(part.get("quantization_config") for part in (settings, settings.get("text_config") or {})):
        return None
    model: Any = (
        drafter_from(checkpoint, _OUTLINE, "auto").model
        if is_drafter
        else load_model(transformers.AutoModelForCausalLM, checkpoint, _OUTLINE, "auto")
    )
    head = model.get_output_embeddings()
    ends = {id(m.weight) for m in model.modules() if m is head or isinstance(m, torch.nn.Embedding)}
    return Size(
        parameters=sum(p.numel() for p in model.parameters()),
        in_layers=sum(p.numel() for p in model.parameters() if p.ndim > 1 and id(p) not in ends),
        # Where the config names no dtype only the weights tell, so the smaller is assumed.
        stored_width=model.dtype.itemsize if checkpoint.names_dtype else 2,
        kind=drafter_kind(checkpoint) if is_drafter else None,
        is_quantizable=why_not_quantizable(checkpoint) is None,
    )


def room(device: str) -> float:
    """A GPU's free bytes. For the CPU, all memory and swap, or no limit where the system names none."""
    if device != "cpu":
        try:
            return torch.cuda.mem_get_info(device)[0]
        except RuntimeError:  # it is too full even to be asked, or another process has it to itself
            return 0
    text = _MEMINFO.read_text() if _MEMINFO.exists() else ""
    return 1024 * sum(map(int, re.findall(r"^(?:Mem|Swap)Total: *(\d+) kB", text, re.MULTILINE))) or math.inf
