"""Gemma 3's text model. Most of its layers have a sliding window, and a rotary embedding of their own."""

from typing import Any

import torch

from poebridge_kernels.layout import Activation

from ..decoder.layers import Rotary
from .family import Modules, Norms, WithLayerTypes, WithVision


class Gemma3(WithLayerTypes):
    name, model_type, prefix, body_prefix = "Gemma 3", "gemma3_text", "Gemma3", "Gemma3Text"
    norms = Norms(
        before_mlp="pre_feedforward_layernorm",
        after_attention="post_attention_layernorm",
        after_mlp="post_feedforward_layernorm",
    )
    activation = Activation.GELU
    head_norms = zero_centred_norms = True
    config_fields: tuple[str, ...] = ("hidden_activation", "query_pre_attn_scalar")  # but no soft-capping

    def modules(self, config: Any) -> Modules:
        return super().modules(config) | {
            f"{self.body}.embed_tokens": (f"{self.body_prefix}ScaledWordEmbedding",)
        }

    def scale(self, config: Any) -> float:
        return config.query_pre_attn_scalar**-0.5

    def rotaries(self, body: Any, length: int = 0) -> tuple[Rotary, ...]:
        module = body.rotary_emb
        return tuple(
            Rotary(kind, getattr(module, f"{name}_inv_freq"), getattr(module, f"{name}_attention_scaling"))
            for name, kind in module.rope_type.items()
        )

    def rotary(self, body: Any, layer: int) -> int:
        return list(body.rotary_emb.rope_type).index(body.config.layer_types[layer])

    def make_buffers(self, body: Any, device: torch.device) -> None:
        super().make_buffers(body, device)
        body.embed_tokens.embed_scale = torch.tensor(body.config.hidden_size**0.5, device=device)


class Gemma3WithVision(WithVision, Gemma3):
    """The 4B, 12B and 27B models."""

    model_type = "gemma3"
