"""The multi-token head of Qwen3.5 and its successors: the `mtp.*` tensors in the target's own checkpoint.

It has one layer of gated attention, with the target's kind of MLP, and no embedding or head of its own.
"""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..checkpoints.checkpoint import Checkpoint, Stored
from ..checkpoints.loading import Dtype
from ..checkpoints.quantization_config import OtherLayoutError, layout_of
from ..fallback.abilities import STATIC_ROPES
from ..weights.formats import Quantized
from . import trained_network
from .trained_network import Settings, TrainedModel

_PREFIX = "mtp."
_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
_SIZES = ("hidden_size", "num_hidden_layers", "vocab_size")
_FLOAT_NAMES = (".weight", ".bias", "_proj")  # levels and scales end otherwise


class HeadCheckpoint(Checkpoint):
    """The head's part of a checkpoint. It reads and downloads only the files that hold that."""

    is_part = True

    def __init__(self, whole: Checkpoint, names: Collection[str]) -> None:
        """`names` are those of the head's tensors."""
        vars(self).update(vars(whole))
        self.whole, self.read_apart = whole, set()
        self._is_quantized = not all(name.endswith(_FLOAT_NAMES) for name in names)

    @property
    def quantization(self) -> Any:
        """Quantisers often leave the head in floats."""
        return self.whole.quantization if self._is_quantized else None

    def spellings(self, name: str, prefix: str) -> list[str]:
        return [_PREFIX + name]

    def stored_tensors(self, prefix: str = _PREFIX) -> dict[str, Stored]:
        return super().stored_tensors(prefix)

    def fits(self, target: Settings) -> bool:
        """Whether a target with this config has the sizes of the head's own."""
        ours, theirs = _text(self.settings), _text(target)
        return all(ours.get(name) == theirs.get(name) for name in _SIZES)


def head_of(checkpoint: Checkpoint) -> HeadCheckpoint | None:
    """None unless it stores a head that can run. No weights download.

    The config cannot tell, since transformers drops the tensors and keeps their entries in the config.
    """
    text = _text(checkpoint.settings)
    if _model_type(checkpoint) not in _MODEL_TYPES or text.get("mtp_use_dedicated_embeddings"):
        return None
    rope = (text.get("rope_parameters") or {}).get("rope_type", "default")
    is_usual = text.get("mtp_num_hidden_layers", 1) == 1 and text.get("hidden_act", "silu") == "silu"
    if not (is_usual and rope in STATIC_ROPES):
        return None
    names = [name for name in checkpoint.files.names() if name.startswith(_PREFIX)]
    if f"{_PREFIX}norm.weight" not in names:
        return None
    head = HeadCheckpoint(checkpoint, names)
    try:
        if head.quantization:
            layout_of(checkpoint)
    except OtherLayoutError:
        return None
    return head


def _text(settings: Settings) -> Settings:
    return text if isinstance(text := settings.get("text_config"), dict) else settings


def _model_type(checkpoint: Checkpoint) -> str:
    return checkpoint.settings["model_type"].removesuffix("_text") + "_text"


def load(checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None) -> Any:
    outer, text = checkpoint.settings, copy.deepcopy(_text(checkpoint.settings))
    named = (part.get(name) for part in (outer, text) for name in ("dtype", "torch_dtype"))
    settings = {name: x for name, x in text.items() if name not in ("quantization_config", "torch_dtype")}
    settings |= {
        "model_type": _model_type(checkpoint),
        "dtype": next(filter(None, named), None),
        "num_target_layers": text.get("num_hidden_layers"),
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
    }
    return trained_network.load(MtpModel, settings, checkpoint, device, dtype, form)


class MtpModel(TrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (self.parts.norm(width, eps) for _ in range(2))
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([self.parts.layer(config, 0)])
        self.post_init()

    def target_layers(self, depth: int) -> tuple[int, ...]:
        return (depth - 1,)  # after the final norm
