"""Gemma 4. Beyond Gemma 3, its global layers have wider heads, its values a norm, and its logits a cap.

Small models give each layer an embedding of its own, and their later layers read earlier ones' keys and
values. Large ones take the global layers' values from `k_proj`, and one has experts beside its MLP.
"""

from dataclasses import replace
from typing import Any

import torch

from ..decoder.layers import EmbeddingAndHead, Layer, PerLayerEmbedding, PerLayerInput, Weights
from ..decoder.mixers import Attention
from ..decoder.mlps import DenseAndExperts, Mlp
from .family import LINEAR, Modules, WithVision
from .gemma3 import Gemma3
from .lender import Lender

_EXPERT_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
)


class Gemma4(Gemma3):
    name, model_type, prefix = "Gemma 4", "gemma4_text", "Gemma4"
    body_prefix = layer_prefix = "Gemma4Text"
    zero_centred_norms, keeps_only_windows = False, True
    config_fields: tuple[str, ...] = (
        "hidden_activation",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    )
    config_fields += ("vocab_size_per_layer_input", "hidden_size_per_layer_input", "per_layer_config")
    config_fields += ("attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp")
    config_fields += ("enable_moe_block", "top_k_experts")
    stored_as = ((".experts.", ".moe.experts."),)  # in checkpoints that were quantised for vLLM

    def scale(self, config: Any) -> float:
        return 1.0

    def source(self, config: Any, index: int) -> int:
        own = range(config.num_hidden_layers - config.num_kv_shared_layers)
        alike = (each for each in reversed(own) if config.layer_types[each] == config.layer_types[index])
        return index if index in own else next(alike, index)

    def head_shape(self, body: Any, index: int) -> tuple[int, int]:
        own = body.config.per_layer_config[index]
        return own.num_key_value_heads, own.head_dim

    def qkv(self, config: Any, index: int) -> tuple[str, ...]:
        if index >= config.num_hidden_layers - config.num_kv_shared_layers:
            return ("q_proj",)
        has_values = not config.attention_k_eq_v or config.layer_types[index] == "sliding_attention"
        return ("q_proj", "k_proj", "v_proj")[: 2 + has_values]

    def modules(self, config: Any) -> Modules:
        own = {
            f"{self.body}.embed_tokens_per_layer": (f"{self.body_prefix}ScaledWordEmbedding",),
            f"{self.body}.per_layer_model_projection": LINEAR,
            f"{self.body}.per_layer_projection_norm": self.norm_class,
        }
        return super().modules(config) | (own if _has_inputs(config) else {})

    def mixer_modules(self, config: Any, index: int) -> Modules:
        found = super().mixer_modules(config, index)
        return found | ({"self_attn.v_norm": self.norm_class} if "self_attn.k_norm" in found else {})

    def mlp_modules(self, config: Any, index: int) -> Modules:
        found = super().mlp_modules(config, index)
        if _has_inputs(config):
            found |= dict.fromkeys(("per_layer_input_gate", "per_layer_projection"), LINEAR)
            found |= {"act_fn": ("GELUTanh",), "post_per_layer_input_norm": self.norm_class}
        if _has_experts(config):
            found |= {"router": ("Gemma4TextRouter",), "router.proj": LINEAR} | self.expert_modules("experts")
            found |= dict.fromkeys(("router.norm", *_EXPERT_NORMS), self.norm_class)
        return found

    def mixer(self, lend: Lender, index: int) -> Attention:
        mixer = self.attention(lend, index)
        if not mixer.has_state:
            return mixer
        return replace(
            mixer, value_norm=lend.plain_norm(lend.body.layers[index].self_attn.v_norm, mixer.heads.size)
        )

    def mlp(self, lend: Lender, index: int) -> Mlp:
        layer = lend.body.layers[index]
        if not _has_experts(lend.config):
            return self.dense(lend, layer.mlp)
        after_dense, before, after = (lend.norm(getattr(layer, name)) for name in _EXPERT_NORMS)
        router, dense = layer.router, self.dense(lend, layer.mlp)
        weights = lend.experts(layer.experts, lend.config.top_k_experts, scales=router.per_expert_scale)
        routing = before._replace(weight=router.scale), lend.projections(router.proj)
        return DenseAndExperts(dense, after_dense, *routing, before, weights, after)

    def layer(self, lend: Lender, index: int) -> Layer:
        layer, own = lend.body.layers[index], None
        if _has_inputs(lend.config):
            gate, out = (
                lend.projections(layer.per_layer_input_gate),
                lend.projections(layer.per_layer_projection),
            )
            own = PerLayerInput(gate, out, lend.norm(layer.post_per_layer_input_norm))
        return replace(super().layer(lend, index), own_input=own, scalar=layer.layer_scalar)

    def weights(self, lend: Lender, tokens: EmbeddingAndHead, length: int) -> Weights:
        body, per_layer = lend.body, None
        if _has_inputs(lend.config):
            parts = (
                lend.embedding(body.embed_tokens_per_layer),
                lend.projections(body.per_layer_model_projection),
            )
            per_layer = PerLayerEmbedding(*parts, lend.norm(body.per_layer_projection_norm))
        cap = lend.config.final_logit_softcapping
        return replace(super().weights(lend, tokens, length), per_layer=per_layer, logit_cap=cap)

    def make_buffers(self, body: Any, device: torch.device) -> None:
        super().make_buffers(body, device)
        if _has_inputs(body.config):
            scale = body.config.hidden_size_per_layer_input**0.5
            body.embed_tokens_per_layer.embed_scale = torch.tensor(scale, device=device)


class Gemma4Unified(Gemma4):
    """The 12B. It has neither embeddings for each layer nor experts."""

    model_type, prefix = "gemma4_unified_text", "Gemma4Unified"
    body_prefix = layer_prefix = "Gemma4UnifiedText"


class Gemma4WithVision(WithVision, Gemma4):
    model_type = "gemma4"


class Gemma4UnifiedWithVision(WithVision, Gemma4Unified):
    model_type = "gemma4_unified"


def _has_inputs(config: Any) -> bool:
    return config.model_type == "gemma4_text" and bool(config.hidden_size_per_layer_input)


def _has_experts(config: Any) -> bool:
    return config.model_type == "gemma4_text" and config.enable_moe_block
