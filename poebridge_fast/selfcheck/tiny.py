"""Tiny random models, built in memory: a target, a drafter of each kind, and either in each weight format.

Heads have the sizes of real models. Most models share one layer shape, so that a GPU compiles few kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4ForCausalLM,
    Gemma4TextConfig,
    Qwen3_5ForCausalLM,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3ForCausalLM,
)

from poebridge_kernels import packed
from poebridge_kernels.packed import Format, Scales

from ..models.drafters.assistant import AssistantDraftModel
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
from ..models.drafters.mtp import MtpDraftModel
from ..models.drafters.mtp_network import MtpModel
from ..models.weights import packing
from ..models.weights.formats import QUANTIZED, Packed, Quantized
from ..models.weights.modules import QuantizedLinear, embedding_scale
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


def pair(
    kind: str, device: torch.device, dtype: torch.dtype, form: Quantized | None, family: str = "qwen3"
) -> tuple[Any, DraftModel]:
    """A target, and a drafter of this kind for it."""
    if kind not in _OWN_TARGETS:
        return target(device, dtype, form, family), _drafter(kind, device, dtype, form)
    wrap, build = _OWN_TARGETS[kind]
    model, network = (_made(each, seed, device, dtype, form) for seed, each in enumerate(build()))
    packing.pack(network)
    return model, wrap(network, None)


def _qwen_and_head() -> tuple[Any, Any]:
    whole, head = (
        Qwen3_5TextConfig(num_hidden_layers=n, layer_types=["full_attention"] * n, **_SIZES) for n in (2, 1)
    )
    return Qwen3_5ForCausalLM(whole), MtpModel(head)


def _gemma_and_assistant() -> tuple[Any, Any]:
    text: dict[str, Any] = _SIZES | {"global_head_dim": _SIZES["head_dim"], "sliding_window": 16}
    text |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "tie_word_embeddings": False}
    config = Gemma4AssistantConfig(
        text_config=Gemma4TextConfig(**text, num_kv_shared_layers=2),
        backbone_hidden_size=_SIZES["hidden_size"],
        tie_word_embeddings=False,
        use_ordered_embeddings=True,
        num_centroids=16,
        centroid_intermediate_top_k=16,  # all of them, as for DFlash 2's candidates
    )
    assistant: Any = Gemma4AssistantForCausalLM(config)
    assistant.masked_embedding.token_ordering.copy_(torch.arange(VOCAB).flip(0))
    return Gemma4ForCausalLM(Gemma4TextConfig(**text)), assistant


# The kinds that need a target of their own family.
_OWN_TARGETS: dict[str, tuple[type[DraftModel], Callable[[], tuple[Any, Any]]]] = {
    "mtp": (MtpDraftModel, _qwen_and_head),
    "assistant": (AssistantDraftModel, _gemma_and_assistant),
}


def _drafter(kind: str, device: torch.device, dtype: torch.dtype, form: Quantized | None) -> DraftModel:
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
    family, scale = model.config.model_type, embedding_scale(model.get_input_embeddings())
    for name, p in model.named_parameters():
        noise = torch.randn(p.shape, generator=generator)
        if p.ndim == 1 or "base_kernel" in name:
            is_centred = family.startswith("qwen3_5") and "linear_attn" not in name
            # The last term lets a state remember some tens of tokens.
            p.data = noise / 8 + (not is_centred) - 4 * ("A_log" in name)
            if family.startswith("gemma4") and "q_norm" in name:  # its scores have no scale of their own
                p.data /= len(p) ** 0.5
        elif "embed_tokens" in name:
            p.data = noise if scale is None else noise / scale
        else:
            spread = _LOGIT_SPREAD if "lm_head" in name else 0.25 if "kernel_projection" in name else 1
            p.data = noise * spread / p.shape[-1] ** 0.5
    model.to(device, dtype).eval()
    if form is not None and form.name in QUANTIZED:
        quantize(model, form, device)
    elif isinstance(form, Packed):
        for name in formats_for(model, form):
            model.set_submodule(name, _stored(model.get_submodule(name).weight, form, generator).eval())
    return model


def _stored(like: torch.Tensor, form: Packed, generator: torch.Generator) -> nn.Module:
    """A linear map with random levels, scales and zero points, as a quantised checkpoint stores them."""
    outputs, inputs = like.shape
    weight = random_packed(outputs, inputs, form.form, inputs**-0.5, generator).to(like.device)
    return QuantizedLinear(form, like.shape, {"weight": nn.Parameter(weight, requires_grad=False)}, None)


def random_packed(
    outputs: int, inputs: int, form: Format, spread: float, generator: torch.Generator | None = None
) -> torch.Tensor:
    """A weight whose values have a mean near 0 and a standard deviation near `spread`."""
    packing = packed.PACKINGS[form]
    groups, middle = -(-inputs // packing.group), 2 ** (packing.bits - 1)
    if packing.scales in (Scales.AFFINE, Scales.E4M3):
        scales = (0.5 + torch.rand(outputs, groups, generator=generator)) * spread
        if packing.scales == Scales.AFFINE:
            levels = torch.randint(16, (outputs, inputs), generator=generator, dtype=torch.uint8)
            scales, zeros = scales / 5, torch.randint(6, 10, scales.shape, generator=generator)
        else:
            values = torch.randn(outputs, inputs, generator=generator)
            levels, zeros = values.to(torch.float8_e4m3fn).view(torch.uint8), None
        return packed.from_levels(levels, scales.half(), zeros, form)

    weight = torch.randint(256, packed.shape(outputs, inputs, form), generator=generator, dtype=torch.uint8)
    stored = weight.unflatten(1, (groups, -1))[..., packing.level_bytes :]
    size = (len(weight), groups, packed.PANEL)
    scales = (0.5 + torch.rand(size, generator=generator)) * spread * 3**0.5 / middle
    scales *= 2 * torch.randint(2, size, generator=generator) - 1
    if packing.has_pairs:
        pairs = stored[..., : -4 * packed.PANEL].view(torch.int8).unflatten(2, (-1, 2))
        pairs.random_(32, 64, generator=generator)
        stored, scales = stored[..., -4 * packed.PANEL :], scales / 48
        if packing.scales == Scales.MINIMA:  # each is about what centres its run
            pairs[..., 1] = pairs[..., 1] // 8 - 6 + pairs[..., 0]
        scales = torch.cat([scales, scales * (0.5 - middle if packing.scales == Scales.MINIMA else -1)], 2)
    stored.view(packing.short_scales or torch.float16).copy_(scales)
    return weight
