"""Gemma 3's text model. Most of its layers have a sliding window, and a rotary embedding of their own."""

from typing import Any

import torch

from .family import Modules, Norms, Rotary, WithLayerTypes


class Gemma3(WithLayerTypes):
    name, model_type, prefix = "Gemma 3", "gemma3_text", "Gemma3"
    norms = Norms(
        before_mlp="pre_feedforward_layernorm",
        after_attention="post_attention_layernorm",
        after_mlp="post_feedforward_layernorm",
    )
    gelu = head_norms = zero_centred_norms = True
    eps = "eps"
    config_fields = ("hidden_activation", "query_pre_attn_scalar")  # but no soft-capping

    @property
    def modules(self) -> Modules:
        own = {
            self.body: ("Gemma3TextModel",),
            f"{self.body}.embed_tokens": ("Gemma3TextScaledWordEmbedding",),
        }
        return {**super().modules, **own}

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


class Gemma3WithVision(Gemma3):
    """The 4B, 12B and 27B models, given text."""

    model_type, body = "gemma3", "model.language_model"

    @property
    def modules(self) -> Modules:
        outer = {"": ("Gemma3ForConditionalGeneration",), "model": ("Gemma3Model",)}
        return outer | {name: classes for name, classes in super().modules.items() if name}
