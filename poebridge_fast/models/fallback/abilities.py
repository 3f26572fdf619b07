"""What a model's own `forward` can be asked to do.

It can score a tree in one pass if its type is in `TREE_FAMILIES`, it has transformers' own "sdpa" or "eager"
attention, and it has no sliding window. LoRA is fine. To add a family, add its type there, and the tests
check it.

Any other target scores only the drafter's best path, with a warning. Its output keeps every promise, but its
chunks are shorter. Such a model as a drafter follows its best path, with the siblings as leaves.
"""

import inspect
import math
import sys
from typing import Any, NamedTuple

from torch import nn
from transformers import DynamicCache, PreTrainedModel

from ... import compat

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
STATIC_ROPES = ("default", "linear", "llama3", "yarn", "proportional")
_PHI_3 = ("phi3", "phimoe", "phi4_multimodal")  # their generate() drops its cache at the original length
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
_NO_LIMIT = (0, math.inf)


class Switch(NamedTuple):
    """A length past which a model's generate() computes otherwise."""

    what: str
    length: int
    keeps_changing: bool  # or else only once
    rereads: bool = False  # generate() drops its cache there, and reads the whole text in the new way


def is_stock_class(cls: type) -> bool:
    return cls.__module__.startswith(
        ("torch.nn.modules.", "transformers.models.", "transformers.activations")
    )


def comes_from(code: Any, packages: tuple[str, ...]) -> bool:
    """Whether a class or callable, and all that it wraps, are defined in these packages.

    `functools.wraps` copies a name, but not the globals, so each wrapper is judged by those.
    """
    inner = [getattr(code, name) for name in ("__wrapped__", "func") if hasattr(code, name)]
    owner = code if inspect.isclass(code) else type(code)
    origin = getattr(code, "__globals__", {}).get("__name__") or owner.__module__
    is_theirs = f"{origin}.".startswith(tuple(f"{package}." for package in packages))
    return is_theirs and all(comes_from(each, packages) for each in inner)


def is_causal_lm(model: Any) -> bool:
    generates = isinstance(model, nn.Module) and hasattr(type(model), "generate")
    return generates and not model.config.is_encoder_decoder


def base_of(model: Any) -> Any:
    """The transformers model inside a wrapper, such as PEFT's."""
    return next((each for each in model.modules() if isinstance(each, PreTrainedModel)), model)


def cache_argument(model: Any) -> str | None:
    """The argument of its `forward` that takes a cache; None if it has no cache that can be rolled back."""
    base = base_of(model)
    # A learned prompt is put before every input, and an activated LoRA looks for its invocation there.
    adapter = getattr(model, "active_peft_config", None)
    needs_text = any(
        getattr(adapter, name, None) for name in ("is_prompt_learning", "alora_invocation_tokens")
    )
    layers = _cache_layers(model)
    plain = all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers)
    if needs_text or compat.is_recurrent(base) or not plain:
        return None
    parameters = inspect.signature(base.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


def no_tree_reason(model: Any) -> str | None:
    """Why this model's own `forward` is not known to score a whole tree rightly; None if it is."""
    base = base_of(model)
    config = base.config
    if config.model_type not in TREE_FAMILIES or not is_stock_class(type(base)):
        return f"{type(base).__name__} is not known to take a tree's mask and positions"
    for name, module in base.named_modules():
        if "Attention" in type(module).__name__ and not is_stock_class(type(module)):
            return f"{name} is a {type(module).__name__}, not a stock layer"
    if (attention := compat.attention_implementation(config)) not in ("sdpa", "eager"):
        return f"its attention is {attention}; a tree's mask needs attn_implementation='sdpa' or 'eager'"
    if cache_argument(model) is None:
        return "it has no cache that can be rolled back"
    if getattr(config, "sliding_window", None) is not None:
        return "it uses sliding-window attention"
    return None


def no_draft_reason(model: Any) -> str | None:
    """What is known to make a pass over several tokens differ from generate()'s steps, however seldom."""
    config = model.config.get_text_config()
    if not getattr(config, "is_causal", True):
        return "its config has is_causal=False"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its config sets use_bidirectional_attention"
    for name, module in model.named_modules():
        if tuple(getattr(module, "time_step_limit", None) or _NO_LIMIT) != _NO_LIMIT:
            return f"{name} has a time_step_limit, which a single step ignores"
    return None


def switches(model: Any) -> tuple[Switch, ...]:
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    rereading = config.model_type in _PHI_3 and getattr(config, "original_max_position_embeddings", None)
    rotary = "rotary scaling changes"
    found = [Switch(rotary, rereading, False, rereads=True)] if rereading else []
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    for each in by_layer_type or [rope]:
        kind = each.get("rope_type") or "default"
        if kind == "longrope" or (config.model_type == "phimoe" and kind != "default"):
            length = each["original_max_position_embeddings"]
            found.append(Switch(rotary, length, False, rereads=length == rereading))
        elif "dynamic" in kind:
            found.append(Switch(rotary, config.max_position_embeddings, True))
    # generate()'s cache drops old tokens by the config alone, even for a model whose mask does not.
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    if not any(hasattr(file, name) for file in files for name in _WINDOW_MASKS):
        windows = {getattr(layer, "sliding_window", None) for layer in _cache_layers(model)}
        found += [Switch("cache drops tokens", window, True) for window in windows if window]
    return tuple(dict.fromkeys(found))


def _cache_layers(model: Any) -> list[Any]:
    return DynamicCache(config=base_of(model).config).layers


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config()
    positions, rope = (
        getattr(config, "max_position_embeddings", None),
        getattr(config, "rope_parameters", None) or {},
    )
    if positions is not None and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        stretched = (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)
        return max(positions, int(stretched))
    return positions if positions and positions > 0 else None  # XLNet says -1
