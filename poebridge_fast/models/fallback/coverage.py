"""Whether a model is just what its `Family` describes. One that departs runs through its own `forward`.

Each reason names the cause, and then the remedy.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, DynamicCache

from ... import compat
from ..checkpoints.quantization_config import READABLE
from ..families import BY_MODEL_TYPE, FAMILIES, NAMES, body_of, family_of
from ..families.family import LINEAR, Family
from ..families.lender import EPS_NAMES, Lender, eps_of
from ..weights.modules import QuantizedModule
from ..weights.stacked import StackedExperts
from .abilities import STATIC_ROPES, comes_from, is_stock_class

OTHER_ARCHITECTURE = f"it is not a {NAMES}, and only those have a faster path"

# What the family's file calls by name, so that a patch there takes effect.
FUNCTIONS = (
    "apply_rotary_pos_emb",
    "create_causal_mask",
    "create_masks_for_generate",
    "create_sliding_window_causal_mask",
    "eager_attention_forward",
    "repeat_kv",
    "rotate_half",
)
# The modules' attributes that their forwards read.
SETTINGS = frozenset(
    {"attention_dropout", "attention_scaling", "head_dim", "is_causal", "layer_idx", "max_norm"}
    | {"num_key_value_groups", "rope_type", "scaling", "sliding_window", "top_k", *EPS_NAMES}
    | {name for family in FAMILIES for name in family.settings}
)
ATTENTIONS = ("sdpa", "eager", "flex_attention", "flash_attention_", "kernels-community/")  # name prefixes
# Config fields that do not change the logits, or only through the modules and settings above.
CONFIG_FIELDS = frozenset(
    {"architectures", "chunk_size_feed_forward", "dtype", "id2label", "label2id", "output_hidden_states"}
    | {"problem_type", "return_dict", "transformers_version", "use_cache", "initializer_range"}
    | {"base_model_tp_plan", "base_model_pp_plan"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp", "tie_word_embeddings"}
    | {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"}
    | {"num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "attention_dropout"}
    | {"mlp_bias", "hidden_act", "rms_norm_eps", "rope_parameters", "layer_types", "sliding_window"}
    | {"num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"}
    | {"output_router_logits", "router_aux_loss_coef"}
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_RELOAD = "load it afresh, without that change"
_QUANTIZE = "to quantise it and keep the faster path, use load_target(quantize=...)"
_STOCK_PACKAGES = ("transformers", "kernels", "torch.nn.modules", "torch._dynamo", "torch.utils._contextlib")


def unsupported_reason(model: Any, causal: bool = True) -> str | None:
    """Why our decoder cannot stand in for this model's `forward`; None if it can.

    A masked drafter is not `causal`: its mask is ours, whatever its config says.
    """
    if hasattr(model, "peft_config"):
        return "it has PEFT adapters; merge them with merge_and_unload()"
    if getattr(model, "hf_quantizer", None) or getattr(model.config, "quantization_config", None):
        return (
            f"it is quantised by another library; load_target reads {READABLE}, or can quantise the original"
        )
    if len({p.device for p in model.parameters()}) > 1 or compat.has_device_map_hook(model):
        return "a device_map splits or offloads it; put it on one device"
    if (family := family_of(model)) is None or not is_stock_class(type(model)):
        return OTHER_ARCHITECTURE
    if model.config.model_type != family.model_type:
        return f"its config's model_type is {model.config.model_type!r}; load it as a {family.model_type!r}"
    last = _of_causality if causal else _of_masked_drafter
    checks = (_of_modules, _of_functions, _of_weights, _of_config, _of_settings, _of_heads, _of_windows, last)
    return next((reason for check in checks for reason in check(model)), None)


def called_functions(model: Any) -> dict[str, Any]:
    """What `forward` and `generate` call, other than modules. Any model will do; absent ones are left out."""
    file, attention = (
        sys.modules.get(type(model).__module__),
        compat.attention_implementation(model.config.get_text_config()),
    )
    prepare = getattr(model, "prepare_inputs_for_generation", None)
    found = {name: getattr(file, name, None) for name in FUNCTIONS}
    found[f"the attention function {attention!r}"] = AttentionInterface().get(attention)
    found["prepare_inputs_for_generation"] = getattr(prepare, "__func__", prepare)
    return {name: function for name, function in found.items() if function is not None}


def _has_stock_forward(module: nn.Module) -> bool:
    forward = module.forward
    is_its_own = getattr(inspect.unwrap(forward), "__qualname__", "") == f"{type(module).__name__}.forward"
    return (
        is_its_own and getattr(forward, "__self__", module) is module and comes_from(forward, _STOCK_PACKAGES)
    )


def _family(model: Any) -> Family:
    return BY_MODEL_TYPE[model.config.model_type]


def _attentions(model: Any) -> dict[int, Any]:
    """By their layers."""
    family, body = _family(model), body_of(model)
    layers = enumerate(body.layers[: body.config.num_hidden_layers])
    return {i: layer.self_attn for i, layer in layers if not family.is_recurrent(body.config, i)}


def _modules(model: Any) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Each called module's name, the module or None, and its allowed classes. Parents come first."""
    family, found = _family(model), dict(model.named_modules(remove_duplicate=False))
    config, layers = model.config.get_text_config(), f"{family.body}.layers"
    table = family.modules(config)
    for index in range(min(config.num_hidden_layers, len(found.get(layers, ())))):
        for path, classes in family.layer_modules(config, index).items():
            table[f"{layers}.{index}.{path}".removesuffix(".")] = classes
    for name, classes in table.items():
        yield name or "it", found.get(name), classes


def _of_modules(model: Any) -> Iterator[str]:
    if compat.global_forward_hooks():
        yield "a global forward hook is registered; remove it"
    for name, module, classes in _modules(model):
        is_ours = isinstance(module, QuantizedModule | StackedExperts)
        if not (is_ours or (type(module).__name__ in classes and is_stock_class(type(module)))):
            remedy = f"{_RELOAD}; {_QUANTIZE}" if classes == LINEAR else _RELOAD
            yield f"{name} is a {type(module).__name__}, not a stock {classes[0]}; {remedy}"
        if compat.hooks(module):
            yield f"{name} has a hook; remove it"
        is_own = "forward" not in vars(module) if is_ours else _has_stock_forward(module)
        if not (is_own or compat.runs_default_hub_kernel(model, module)):
            yield f"{name} has a replaced forward; {_RELOAD}"


def _of_functions(model: Any) -> Iterator[str]:
    attention = compat.attention_implementation(model.config.get_text_config()) or "eager"
    if not attention.startswith(ATTENTIONS):
        yield f"its attention is {attention!r}; call set_attn_implementation('sdpa')"
    for name, function in called_functions(model).items():
        if not comes_from(function, _STOCK_PACKAGES):
            yield f"{name} is patched; undo that patch"


def _of_weights(model: Any) -> Iterator[str]:
    weights = [
        weight
        for _, module, _ in _modules(model)
        for name in (
            ("bias",)
            if isinstance(module, QuantizedModule)
            else ("weight", "bias", *dict(module.named_parameters(recurse=False)))
        )
        if (weight := getattr(module, name, None)) is not None
    ]
    for kind in {type(weight) for weight in weights} - {nn.Parameter}:
        yield f"it has weights of type {kind.__name__}, so it is quantised or sharded; {_QUANTIZE}"
    if not all(weight.is_contiguous() for weight in weights):
        yield f"its weights are not contiguous; {_RELOAD}"
    if len({weight.dtype for weight in weights}) > 1 or weights[0].dtype not in _DTYPES:
        yield "its weights are not all float32, all bfloat16 or all float16; convert it with to(dtype)"


def _of_config(model: Any) -> Iterator[str]:
    """A field that the config class lacks is a note for other tools, unless the cache or mask reads it."""
    config, known = body_of(model).config, CONFIG_FIELDS | set(_family(model).config_fields)
    for name, default in vars(type(config)()).items():
        if name.startswith("_") or name in known:
            continue
        value = getattr(config, name, default)
        is_off = default is False and value is None
        if value != default and not is_off:
            yield f"its config sets {name}, which the decoder does not implement; {_RELOAD}"


def _of_settings(model: Any) -> Iterator[str]:
    family, body = _family(model), body_of(model)
    kinds = (*STATIC_ROPES, "longrope") if isinstance(body.rotary_emb.rope_type, str) else STATIC_ROPES
    for rotary in family.rotaries(body):
        if rotary.kind not in kinds:
            yield f"its rotary embedding is of type {rotary.kind}; use one of {', '.join(kinds)}"
    required = {"max_norm": None, "activation": "silu"} | dict.fromkeys(EPS_NAMES, eps_of(body.norm))
    places = []
    for name, module, _ in _modules(model):
        if module.training and (getattr(module, "attention_dropout", 0) or getattr(module, "p", 0)):
            yield "it is in train mode, with dropout; call eval()"
        if isinstance(module, nn.Conv1d) and module.bias is not None:
            yield f"{name} has a bias; {_RELOAD}"
        if name.endswith(("self_attn", "linear_attn")):
            places.append(module.layer_idx)
        yield from _departures(name, module, required)
    if len(set(places)) < max(1, len(places)):
        yield "its layers do not each have a layer_idx of their own; renumber them"


def _of_heads(model: Any) -> Iterator[str]:
    family, lend = _family(model), Lender(body_of(model))
    rotaries, names = family.rotaries(lend.body), {module: name for name, module in model.named_modules()}
    for index, attention in _attentions(model).items():
        (key_heads, size), rotary = family.head_shape(lend.body, index), family.rotary(lend.body, index)
        turned = size if rotary is None else 2 * len(rotaries[rotary].inverse_frequencies)
        if turned > size or (turned < size and not family.partial_rotary):
            yield f"its rotary embedding turns {turned} values of heads of size {size}; {_RELOAD}"
        width = sum(lend.linear(getattr(attention, name)).outputs for name in family.qkv(lend.config, index))
        if width != sum(family.qkv_sizes(lend, index)):
            yield f"a layer does not have the config's {key_heads} key heads of size {size}; {_RELOAD}"
        required = {"head_dim": size, "scaling": family.scale(lend.config) or size**-0.5}
        yield from _departures(names[attention], attention, required)


def _departures(name: str, module: Any, required: dict[str, Any]) -> Iterator[str]:
    for setting, value in required.items():
        if (found := getattr(module, setting, value)) != value:
            yield f"{name}.{setting} is {found}, not {value}; {_RELOAD}"


def _of_windows(model: Any) -> Iterator[str]:
    """A layer's mask, its attention module and generate()'s cache each have a window. They must agree."""
    family, config = _family(model), body_of(model).config
    cache, attentions = DynamicCache(config=config).layers, _attentions(model)
    caching = {index for index in attentions if family.source(config, index) == index}
    kinds = {type(layer).__name__ for index, layer in enumerate(cache) if index in caching}
    kinds |= {
        kind for index, kind in enumerate(getattr(config, "layer_types", None) or ()) if index in attentions
    }
    if not kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer", "full_attention", "sliding_attention"}:
        yield "its config asks for chunked or linear attention; load it without"
    for index, attention in attentions.items():
        window, cached = family.window(config, index), cache[attention.layer_idx :][:1]
        others = [getattr(attention, "sliding_window", window)]
        others += [getattr(layer, "sliding_window", None) for layer in cached if index in caching]
        if any(other != window for other in others):
            yield f"its mask and its cache or attention disagree on layer {index}'s sliding window; remove it"


def _of_causality(model: Any) -> Iterator[str]:
    parts = (model.config, body_of(model).config, *_attentions(model).values())
    if not all(getattr(part, "is_causal", True) for part in parts):
        yield "it has is_causal=False, which the decoder does not implement; load it with is_causal=True"


def _of_masked_drafter(model: Any) -> Iterator[str]:
    """Its own forward, given our mask, would apply no window, and would follow the text's length."""
    family, body = _family(model), body_of(model)
    if any(family.is_recurrent(body.config, index) for index in range(len(body.layers))):
        yield "it has recurrent layers, which are causal"
    if any(family.window(body.config, index) for index in _attentions(model)):
        yield "it uses sliding-window attention; load it with use_sliding_window=False"
    if any(rotary.kind not in STATIC_ROPES for rotary in family.rotaries(body)):
        yield f"its rotary embedding changes with the length; use one of {', '.join(STATIC_ROPES)}"
