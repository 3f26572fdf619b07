"""Which models our decoder can stand in for, and what the others' own `forward` can be asked to do."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from .. import compat

FAMILIES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
# Model types whose own forward takes every position from `position_ids`, and all that a token sees from a 4-D
# `attention_mask`. The tests hold each to it.
TREE_FAMILIES = (
    "cohere",
    "gemma",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo",
    "olmo2",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
    "stablelm",
    "starcoder2",
)
OTHER_ARCHITECTURE = "it is not a Llama, Qwen2 or Qwen3"
_STATIC_ROPES = ("default", "linear", "llama3", "yarn")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def unsupported_reason(model: Any) -> str | None:
    """Why our decoder cannot stand in for this model's `forward`; None if it can."""
    if hasattr(model, "peft_config"):
        return "it has PEFT adapters"
    if getattr(model, "hf_quantizer", None) is not None:
        return "it is quantised"
    if len({p.device for p in model.parameters()}) > 1 or compat.has_device_map_hook(model):
        return "a device_map splits or offloads it"
    if type(model).__name__ not in FAMILIES or not _stock(type(model)):
        return OTHER_ARCHITECTURE
    for name, module in model.named_modules():
        if not _stock(type(module)):
            return f"{name} is a {type(module).__name__}, not a stock layer"
        hooks = compat.forward_hooks(module)
        # transformers leaves hooks of its own behind after output_hidden_states; they change nothing.
        if "forward" in vars(module) or not all(_stock(hook) for hook in hooks):
            return f"{name or 'it'} has a hook or a replaced forward"
    parameters = list(model.parameters())
    if any(type(p) is not nn.Parameter or not p.is_contiguous() for p in parameters):
        return "its weights are quantised, sharded or not contiguous"
    if len({p.dtype for p in parameters}) > 1 or parameters[0].dtype not in _DTYPES:
        return "its weights are not all float32, all bfloat16 or all float16"
    config = model.config
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it uses sliding-window attention"
    if config.rope_parameters["rope_type"] not in _STATIC_ROPES:
        return f"its rotary embedding is of type {config.rope_parameters['rope_type']}"
    return None


def _stock(thing: Any) -> bool:
    origin = getattr(thing, "__module__", None) or ""
    return origin.startswith(
        ("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.utils.")
    )


def base_of(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def cache_argument(model: Any) -> str | None:
    """The argument of its `forward` that takes a cache; None if it has no cache that can be rolled back."""
    base = base_of(model)
    # A learned prompt is put before every input.
    learns_prompt = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    layers = DynamicCache(config=base.config).layers
    plain = all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers)
    if learns_prompt or compat.is_recurrent(base) or not plain:
        return None
    parameters = inspect.signature(base.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


def no_tree_reason(model: Any) -> str | None:
    """Why this model's own `forward` is not known to score a whole tree rightly; None if it is."""
    base = base_of(model)
    config = base.config
    if config.model_type not in TREE_FAMILIES or not _stock(type(base)):
        return f"{type(base).__name__} is not known to take a tree's mask and positions"
    for name, module in base.named_modules():
        if "Attention" in type(module).__name__ and not _stock(type(module)):
            return f"{name} is a {type(module).__name__}, not a stock layer"
    if (attention := compat.attention_implementation(config)) not in ("sdpa", "eager"):
        return f"its attention is {attention}; a tree's mask needs attn_implementation='sdpa' or 'eager'"
    if cache_argument(model) is None:
        return "it has no cache that can be rolled back"
    if getattr(config, "sliding_window", None) is not None:
        return "it uses sliding-window attention"
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rope_type not in _STATIC_ROPES:
        return f"its rotary embedding is of type {rope_type}, which changes with the length"
    return None


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config()
    positions, rope = (
        getattr(config, "max_position_embeddings", None),
        getattr(config, "rope_parameters", None) or {},
    )
    if positions is not None and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        stretched = (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)
        return max(positions, int(stretched))
    return positions
