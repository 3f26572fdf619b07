"""What our decoder implements, as tables. A model that departs from them runs through its own `forward`.

Each reason names the cause, and then the remedy.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, DynamicCache

from .. import compat
from .families import STATIC_ROPES, is_stock_class
from .quantized import QuantizedModule, linear_of

FAMILIES = {"LlamaForCausalLM": "Llama", "Qwen2ForCausalLM": "Qwen2", "Qwen3ForCausalLM": "Qwen3"}
OTHER_ARCHITECTURE = "it is not a Llama, Qwen2 or Qwen3, and only those have a faster path"

# Each module that `forward` calls, and the classes that it may have. {} is the family.
_LINEAR, _NORM = ("Linear",), ("{}RMSNorm",)
MODULES: dict[str, tuple[str, ...]] = {
    "": ("{}ForCausalLM",),
    "model": ("{}Model",),
    "model.embed_tokens": ("Embedding",),
    "model.rotary_emb": ("{}RotaryEmbedding",),
    "model.norm": _NORM,
    "lm_head": _LINEAR,
}
LAYER_MODULES: dict[str, tuple[str, ...]] = {
    "": ("{}DecoderLayer",),
    "input_layernorm": _NORM,
    "self_attn": ("{}Attention",),
    **{f"self_attn.{name}_proj": _LINEAR for name in "qkvo"},
    "post_attention_layernorm": _NORM,
    "mlp": ("{}MLP",),
    **{f"mlp.{name}_proj": _LINEAR for name in ("gate", "up", "down")},
    "mlp.act_fn": ("SiLUActivation", "SiLU"),
}
QWEN3_MODULES: dict[str, tuple[str, ...]] = {"self_attn.q_norm": _NORM, "self_attn.k_norm": _NORM}
# What the family's file calls by name, so that a patch there takes effect.
FUNCTIONS = (
    "apply_rotary_pos_emb",
    "create_causal_mask",
    "eager_attention_forward",
    "repeat_kv",
    "rotate_half",
)
# The modules' attributes that their forwards read.
SETTINGS = frozenset(
    {"attention_dropout", "attention_scaling", "head_dim", "is_causal", "layer_idx", "max_norm"}
    | {"num_key_value_groups", "rope_type", "scaling", "sliding_window", "variance_epsilon"}
)
ATTENTIONS = ("sdpa", "eager", "flex_attention", "flash_attention_", "kernels-community/")  # name prefixes
# Config fields that do not change the logits, or only through the modules and settings above.
CONFIG_FIELDS = frozenset(
    {"architectures", "chunk_size_feed_forward", "dtype", "id2label", "label2id", "output_hidden_states"}
    | {"problem_type", "return_dict", "transformers_version", "use_cache", "initializer_range"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp", "tie_word_embeddings"}
    | {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"}
    | {"num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "attention_dropout"}
    | {"mlp_bias", "hidden_act", "rms_norm_eps", "rope_parameters", "layer_types", "max_window_layers"}
    | {"sliding_window", "use_sliding_window"}
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_RELOAD = "load it afresh, without that change"


def unsupported_reason(model: Any, causal: bool = True) -> str | None:
    """Why our decoder cannot stand in for this model's `forward`; None if it can.

    A masked drafter is not `causal`: its mask is ours, whatever its config says.
    """
    if hasattr(model, "peft_config"):
        return "it has PEFT adapters; merge them with merge_and_unload()"
    if getattr(model, "hf_quantizer", None) or getattr(model.config, "quantization_config", None):
        return "it is quantised; load it in bfloat16 or float16, or with load_target(quantize=...)"
    if len({p.device for p in model.parameters()}) > 1 or compat.has_device_map_hook(model):
        return "a device_map splits or offloads it; put it on one device"
    if type(model).__name__ not in FAMILIES or not is_stock_class(type(model)):
        return OTHER_ARCHITECTURE
    checks = (_of_modules, _of_functions, _of_weights, _of_settings, _of_config, _of_causality)
    return next((reason for check in checks[: None if causal else -1] for reason in check(model)), None)


def called_functions(model: Any) -> dict[str, Any]:
    """What `forward` and `generate` call, other than modules. Any model will do; absent ones are left out."""
    file, attention = sys.modules.get(type(model).__module__), compat.attention_implementation(model.config)
    prepare = getattr(model, "prepare_inputs_for_generation", None)
    found = {name: getattr(file, name, None) for name in FUNCTIONS}
    found[f"the attention function {attention!r}"] = AttentionInterface().get(attention)
    found["prepare_inputs_for_generation"] = getattr(prepare, "__func__", prepare)
    return {name: function for name, function in found.items() if function is not None}


def _is_stock_function(function: Any) -> bool:
    """`functools.wraps` copies a name, but not the globals, so each wrapper is judged by those."""
    origin = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    libraries = (
        "transformers.",
        "kernels.",
        "torch.nn.modules.",
        "torch._dynamo.",
        "torch.utils._contextlib",
    )
    wrapped = getattr(function, "__wrapped__", None)
    return origin.startswith(libraries) and (wrapped is None or _is_stock_function(wrapped))


def _has_stock_forward(module: nn.Module) -> bool:
    forward = module.forward
    is_its_own = getattr(inspect.unwrap(forward), "__qualname__", "") == f"{type(module).__name__}.forward"
    return is_its_own and getattr(forward, "__self__", module) is module and _is_stock_function(forward)


def _modules(model: Any) -> Iterator[tuple[str, Any, list[str]]]:
    """Each called module's name, the module or None, and its allowed classes. Parents come first."""
    family, found = FAMILIES[type(model).__name__], dict(model.named_modules(remove_duplicate=False))
    table = dict(MODULES)
    for index in range(min(model.config.num_hidden_layers, len(found.get("model.layers", ())))):
        for path, classes in (LAYER_MODULES | (QWEN3_MODULES if family == "Qwen3" else {})).items():
            table[f"model.layers.{index}.{path}".removesuffix(".")] = classes
    for name, classes in table.items():
        yield name or "it", found.get(name), [each.format(family) for each in classes]


def _of_modules(model: Any) -> Iterator[str]:
    if compat.global_forward_hooks():
        yield "a global forward hook is registered; remove it"
    for name, module, classes in _modules(model):
        is_ours = isinstance(module, QuantizedModule)
        if not (is_ours or (type(module).__name__ in classes and is_stock_class(type(module)))):
            yield f"{name} is a {type(module).__name__}, not a stock {classes[0]}; {_RELOAD}"
        if compat.hooks(module):
            yield f"{name} has a hook; remove it"
        is_own = "forward" not in vars(module) if is_ours else _has_stock_forward(module)
        if not (is_own or compat.runs_default_hub_kernel(model, module)):
            yield f"{name} has a replaced forward; {_RELOAD}"


def _of_functions(model: Any) -> Iterator[str]:
    attention = compat.attention_implementation(model.config) or "eager"
    if not attention.startswith(ATTENTIONS):
        yield f"its attention is {attention!r}; call set_attn_implementation('sdpa')"
    for name, function in called_functions(model).items():
        if not _is_stock_function(function):
            yield f"{name} is patched; undo that patch"


def _of_weights(model: Any) -> Iterator[str]:
    weights = [
        weight
        for _, module, _ in _modules(model)
        for name in (("bias",) if isinstance(module, QuantizedModule) else ("weight", "bias"))
        if (weight := getattr(module, name, None)) is not None
    ]
    if any(type(weight) is not nn.Parameter or not weight.is_contiguous() for weight in weights):
        yield f"its weights are quantised, sharded or not contiguous; {_RELOAD}"
    if len({weight.dtype for weight in weights}) > 1 or weights[0].dtype not in _DTYPES:
        yield "its weights are not all float32, all bfloat16 or all float16; convert it with to(dtype)"


def _of_settings(model: Any) -> Iterator[str]:
    body, key_heads = model.model, model.config.num_key_value_heads
    attentions = [layer.self_attn for layer in body.layers[: model.config.num_hidden_layers]]
    head_size = 2 * len(body.rotary_emb.inv_freq)
    if (rope_type := body.rotary_emb.rope_type) not in STATIC_ROPES:
        yield f"its rotary embedding is of type {rope_type}; use one of {', '.join(STATIC_ROPES)}"
    if any(getattr(attention, "sliding_window", None) is not None for attention in attentions):
        yield "it uses sliding-window attention; load it with use_sliding_window=False"
    if any(attention.training and attention.attention_dropout for attention in attentions):
        yield "it is in train mode, with attention dropout; call eval()"
    if len({attention.layer_idx for attention in attentions}) < max(1, len(attentions)):
        yield "its layers do not each have a layer_idx of their own; renumber them"
    if any(linear_of(each.k_proj, model.dtype).outputs != key_heads * head_size for each in attentions):
        yield f"a layer does not have the config's {key_heads} key heads of size {head_size}; {_RELOAD}"
    required = {
        "max_norm": None,
        "variance_epsilon": body.norm.variance_epsilon,
        "head_dim": head_size,
        "scaling": head_size**-0.5,
    }
    for name, module, _ in _modules(model):
        for setting, value in required.items():
            if (found := getattr(module, setting, value)) != value:
                yield f"{name}.{setting} is {found}, not {value}; {_RELOAD}"


def _of_config(model: Any) -> Iterator[str]:
    """A field that the config class lacks is a note for other tools, unless the cache or mask reads it."""
    config = model.config
    for name, default in vars(type(config)()).items():
        if (
            not name.startswith("_")
            and name not in CONFIG_FIELDS
            and getattr(config, name, default) != default
        ):
            yield f"its config sets {name}, which the decoder does not implement; {_RELOAD}"
    kinds = {type(layer).__name__ for layer in DynamicCache(config=config).layers}
    if not {*kinds, *(getattr(config, "layer_types", None) or ())} <= {"DynamicLayer", "full_attention"}:
        yield "its config asks for sliding-window or chunked attention; load it without"


def _of_causality(model: Any) -> Iterator[str]:
    parts = (model.config, *(layer.self_attn for layer in model.model.layers))
    if not all(getattr(part, "is_causal", True) for part in parts):
        yield "it has is_causal=False, which the decoder does not implement; load it with is_causal=True"
