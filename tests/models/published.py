"""Tiny checkpoints of hybrids, experts and Gemma 4, with the tensors' names that published ones have."""

import copy
import re

import torch
import transformers
from safetensors.torch import save_file

from ..checkpoints import saved_with_tokenizer
from ..factory import full_target

# With these, experts fill whole panels and every width suits FP8. Gemma's wrapper needs a pad id.
_SETTINGS = {
    "gemma4_text": {"pad_token_id": 0},
    "gemma4_unified_text": {"pad_token_id": 0},
    "qwen3_moe": {"moe_intermediate_size": 16},
    "qwen3_5_text": {"linear_value_head_dim": 16},
    "qwen3_5_moe_text": {"linear_value_head_dim": 16},
}
_SMALL = {"hidden_size": 16, "intermediate_size": 16}
_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"vision_config": _SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}}
_MODALITIES = {
    "qwen3_5_text": _QWEN_VISION,
    "qwen3_5_moe_text": _QWEN_VISION,
    "gemma4_text": {
        "vision_config": _SMALL
        | _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 16},
    },
    "gemma4_unified_text": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2},
        "audio_config": {},
    },
}
_GRANITE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
FAMILIES = ("granitemoe", "qwen3_moe", *_MODALITIES)


def model_of(family, dtype=torch.float32, **settings):
    return full_target(family, dtype=dtype, **(_SETTINGS.get(family, {}) | settings))


def tensors_of(text, apart=False):
    """A text model's config and tensors, as its makers store them. `apart` has tensors for each expert."""
    family, config = text.config.model_type, copy.deepcopy(text.config)
    tensors = text.state_dict()
    if family in _MODALITIES:
        tied = {"tie_word_embeddings": config.tie_word_embeddings}
        config = transformers.AutoConfig.for_model(
            family.removesuffix("_text"),
            text_config=config.to_dict(),
            **tied,
            **copy.deepcopy(_MODALITIES[family]),
        )
        whole = transformers.AutoModelForImageTextToText.from_config(config).to(text.dtype)
        tensors = whole.state_dict() | {
            re.sub("^model", "model.language_model", k): x for k, x in tensors.items()
        }
        config.dtype = text.dtype if "gemma" in family else None  # Qwen names it only for the text
    config.get_text_config().dtype = text.dtype
    if text.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if "qwen3_5" in family:
        tensors = {
            k: x.float() if k.endswith(("A_log", "attn.norm.weight")) else x for k, x in tensors.items()
        }
        tensors |= {
            "mtp.fc.weight": torch.ones(32, 64),
            "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(16, 32),
        }
    if family == "gemma4_text":  # its last layer shares keys
        own = {k: x for k, x in tensors.items() if re.search(r"language_model.layers.1.self_attn.[kv]_", k)}
        tensors |= {k.replace("layers.1", "layers.3"): x for k, x in own.items()}
    if family == "granitemoe":
        return config, {
            re.sub("|".join(_GRANITE), lambda m: _GRANITE[m[0]], k): x for k, x in tensors.items()
        }
    return config, _apart(tensors) if apart else tensors


def _apart(tensors):
    found = dict(tensors)
    for name in (name for name in tensors if re.search(r"experts\.\w+_proj$", name)):
        parent, _, last = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for expert, matrix in enumerate(found.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                found[f"{parent}.{expert}.{part}.weight"] = rows
    return found


class _Saved:
    def __init__(self, config, tensors):
        self.config, self.tensors = config, tensors

    def save_pretrained(self, folder, max_shard_size):
        self.config.save_pretrained(folder)
        tensors = {name: x.detach().contiguous().clone() for name, x in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def saved(folder, config, tensors):
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    is_wrapped = config.get_text_config() is not config
    config.architectures = [causal.replace("CausalLM", "ConditionalGeneration") if is_wrapped else causal]
    return saved_with_tokenizer(folder, _Saved(config, tensors))
