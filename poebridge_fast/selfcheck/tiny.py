"""Tiny random models, built in memory: a target, a drafter of each kind, and either in each weight format.

Heads have the sizes of real models. Most models share one layer shape, so that a GPU compiles few kernels.
"""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

from poebridge_kernels import packed

from ..models.drafters.base import DraftModel
from ..models.drafters.block import BlockDraftModel
from ..models.drafters.block_network import DFlashModel
from ..models.drafters.causal import CausalDraftModel
from ..models.drafters.dflash2 import DFlash2DraftModel
from ..models.drafters.dspark import DSparkDraftModel
from ..models.drafters.eagle import EagleDraftModel
from ..models.drafters.eagle_network import EagleModel
from ..models.drafters.lookup import LOOKUP
from ..models.drafters.masked import MaskedDraftModel
from ..models.weights import packing
from ..models.weights.formats import QUANTIZED, Packed, Quantized
from ..models.weights.modules import QuantizedLinear
from ..models.weights.quantized import formats_for, quantize

VOCAB, DEPTH = 512, 4
_LOGIT_SPREAD = 4  # so that a drafter is sure enough of itself for a tree of some depth
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
# How targets differ from those. Every row takes all the experts, so no rounding can send it to other ones.
_TARGETS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_5_moe_text": {
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "gemma4_text": {
        "head_dim": 256,
        "global_head_dim": 512,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": False,
    },
}
_BLOCK = {"block_size": DEPTH, "mask_token_id": 0, "target_layer_ids": [0, 1]}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16}
# With every token a candidate, rounding cannot change which ones are.
_SELECTOR |= {"selector_top_k": VOCAB}
_TRAINED: dict[str, tuple[type[DraftModel], Any, dict[str, Any]]] = {
    "block": (BlockDraftModel, DFlashModel, {"dflash_config": _BLOCK, "architectures": None}),
    "dspark": (DSparkDraftModel, DFlashModel, {"dflash_config": _BLOCK, "markov_rank": 16}),
    "dflash2": (DFlash2DraftModel, DFlashModel, {"dflash_config": _BLOCK | _SELECTOR}),
    "eagle3": (
        EagleDraftModel,
        EagleModel,
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0]}, "own_head": True},
    ),
}


def target(device: torch.device, dtype: torch.dtype, form: Quantized | None, family: str = "qwen3") -> Any:
    config = AutoConfig.for_model(family, num_hidden_layers=2, eos_token_id=None, **_SIZES | _TARGETS[family])
    return _made(AutoModelForCausalLM.from_config(config), 0, device, dtype, form)


def drafter(kind: str, device: torch.device, dtype: torch.dtype, form: Quantized | None) -> DraftModel:
    if kind == "lookup":
        return LOOKUP
    wrap, network, settings = _TRAINED.get(kind, (CausalDraftModel, Qwen3ForCausalLM, {}))
    config = Qwen3Config(num_hidden_layers=1, **_SIZES | {"architectures": [wrap.__name__]} | settings)
    model = _made(network(config), 1, device, dtype, form)
    packing.pack(model)
    if kind == "masked":
        return MaskedDraftModel(model, None, VOCAB - 1, 2048, shifted=True, causal_class=True)
    return wrap(model, None)


def _made(model: Any, seed: int, device: torch.device, dtype: torch.dtype, form: Quantized | None) -> Any:
    """Each map keeps the size of its input, so that every part of a layer shows in the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, p in model.named_parameters():
        noise = torch.randn(p.shape, generator=generator)
        if p.ndim == 1 or "base_kernel" in name:
            p.data = 1 + noise / 8
        else:
            spread = _LOGIT_SPREAD if "lm_head" in name else 0.25 if "kernel_projection" in name else 1
            p.data = noise if "embed_tokens" in name else noise * spread / p.shape[-1] ** 0.5
        p.data = _tempered(model.config.model_type, name, p.data)
    model.to(device, dtype).eval()
    if form is not None and form.name in QUANTIZED:
        quantize(model, form, device)
    elif isinstance(form, Packed):
        for name in formats_for(model, form):
            model.set_submodule(name, _stored(model.get_submodule(name).weight, form, generator).eval())
    return model


def _tempered(family: str, name: str, p: torch.Tensor) -> torch.Tensor:
    """Undo what a family would otherwise make too large."""
    if family == "gemma4_text" and ("q_norm" in name or "embed_tokens" in name):
        return p / p.shape[-1] ** 0.5  # it scales its embedding up, and its scores not down
    if "A_log" in name:
        return p - 4  # so that a state remembers some tens of tokens
    is_centred = family == "qwen3_5_moe_text" and "norm" in name and "linear_attn" not in name
    return p - 1 if is_centred else p


def _stored(like: torch.Tensor, form: Packed, generator: torch.Generator) -> nn.Module:
    """A linear map with random levels, scales and zero points, as a quantised checkpoint stores them."""
    (outputs, inputs), (bits, group, _) = like.shape, packed.PACKINGS[form.form]
    scales = (0.5 + torch.rand(outputs, inputs // group, generator=generator)) / inputs**0.5
    if bits == 4:
        levels = torch.randint(16, like.shape, generator=generator, dtype=torch.uint8)
        scales, zeros = scales / 5, torch.randint(6, 10, scales.shape, generator=generator)
    else:
        levels = torch.randn(like.shape, generator=generator).to(torch.float8_e4m3fn).view(torch.uint8)
        zeros = None
    weight = packed.from_levels(levels, scales.half(), zeros, form.form).to(like.device)
    return QuantizedLinear(form, like.shape, {"weight": nn.Parameter(weight, requires_grad=False)}, None)
