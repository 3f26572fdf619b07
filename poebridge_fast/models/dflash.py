"""DFlash's format (z-lab, arXiv 2602.06036): what its config must say, and the modules of its weights."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import Qwen3Config, Qwen3PreTrainedModel
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding

from ..config import MAX_WINDOW
from .families import STATIC_ROPES
from .integrity import Checkpoint

_OWN_FIELDS = ("block_size", "mask_token_id", "target_layer_ids")
# Its relatives turn these on, at either level of the config.
_SWITCHES = re.compile(
    r"projector_type|shift_label|causal_head|causal|is_causal|use_swa|sample_from_anchor|use_sliding_window"
    r"|.*softcap.*"
)
_SCALES = re.compile(r".*(scale|multiplier)")


@dataclass(frozen=True)
class BlockShape:
    block_size: int  # the anchor included
    mask_id: int  # a row of the target's embedding
    target_layers: tuple[int, ...]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "BlockShape":
        """Raises a ValueError that names the field."""
        own = {**settings, **settings["dflash_config"]}
        size, mask_id, layers = (own.get(name) for name in _OWN_FIELDS)
        if type(size) is not int or not 2 <= size <= MAX_WINDOW:
            raise ValueError(f"block_size must be an integer from 2 to {MAX_WINDOW}, not {size!r}")
        if type(mask_id) is not int or mask_id < 0:
            raise ValueError(f"mask_token_id must be a token id, not {mask_id!r}")
        if not (isinstance(layers, list) and layers and all(type(i) is int and i >= 0 for i in layers)):
            raise ValueError(f"target_layer_ids must be a list of layer numbers, not {layers!r}")
        return cls(size, mask_id, tuple(layers))


def check(checkpoint: Checkpoint) -> None:
    """Refuse a config that is damaged, or that is a relative's."""
    settings = checkpoint.settings
    if not isinstance(settings["dflash_config"], dict):
        raise checkpoint.damaged("config.json", "its dflash_config is no JSON object")
    if found := list(_departures(settings)):
        raise ValueError(
            f"{checkpoint.name} cannot be a drafter: it needs other arithmetic than DFlash's, "
            f"since it has {', '.join(found)}"
        )
    try:
        BlockShape.of(settings)
    except ValueError as error:
        raise checkpoint.damaged("config.json", error) from error


def _departures(settings: Mapping[str, Any]) -> Iterator[str]:
    if (names := settings.get("architectures")) and names != ["DFlashDraftModel"]:
        yield f"the architecture {', '.join(names)}"
    for name, plain in (("model_type", "qwen3"), ("hidden_act", "silu")):
        if settings.get(name, plain) != plain:
            yield f"{name}={settings[name]!r}"
    for kind in sorted(set(settings.get("layer_types") or ()) - {"full_attention"}):
        yield f"{kind} in its layer_types"
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if (kind := rope.get("rope_type") or rope.get("type") or "default") not in STATIC_ROPES:
        yield f"rope_type={kind!r}"
    own = settings["dflash_config"]
    for name, value in {**settings, **own}.items():
        if _SCALES.fullmatch(name):
            is_on = value not in (None, 1)
        else:
            is_unknown = name in own and name not in _OWN_FIELDS
            is_on = bool(value and (is_unknown or _SWITCHES.fullmatch(name)))
        if is_on:
            yield f"{name}={value!r}"


def misfit(config: Any, model: Any) -> str | None:
    """How this target differs from the one that the drafter was made for; None if in nothing known."""
    shape, target = BlockShape.of(vars(config)), model.config.get_text_config()
    for ours, theirs in (
        ("hidden_size", "hidden_size"),
        ("num_target_layers", "num_hidden_layers"),
        ("vocab_size", "vocab_size"),
    ):
        if (expected := getattr(config, ours, None)) not in (None, found := getattr(target, theirs, None)):
            return f"it expects {theirs}={expected}, but the target has {found}"
    if (
        width := getattr(model.get_output_embeddings(), "in_features", config.hidden_size)
    ) != config.hidden_size:
        return f"it expects a head of width {config.hidden_size}, but the target's is {width}"
    if max(shape.target_layers) >= target.num_hidden_layers:
        return f"it reads layer {max(shape.target_layers)}, but the target has {target.num_hidden_layers}"
    if shape.mask_id >= target.vocab_size:
        return f"its mask_token_id is {shape.mask_id}, but the target embeds {target.vocab_size} tokens"
    return None


class DFlashModel(Qwen3PreTrainedModel):
    """It has no embedding, head or `forward`: the decoder runs it, with the target's."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__(config)
        self.shape, width = BlockShape.of(vars(config)), config.hidden_size
        self.fc = nn.Linear(len(self.shape.target_layers) * width, width, bias=False)
        self.hidden_norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(Qwen3DecoderLayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.rotary_emb = Qwen3RotaryEmbedding(config)
        self.post_init()
