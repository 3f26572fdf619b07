"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused projections. Phi-4-mini turns three quarters of each head."""

from typing import Any

from .family import Modules
from .mistral import Mistral


class Phi3(Mistral):
    name, model_type, prefix = "Phi-3, Phi-4", "phi3", "Phi3"
    gate_up, activation_name = ("gate_up_proj",), "activation_fn"
    partial_rotary = True
    config_fields = ("original_max_position_embeddings", "resid_pdrop", "embd_pdrop")
    settings = ("num_key_value_heads", "p")

    def qkv(self, config: Any, index: int) -> tuple[str, ...]:
        return ("qkv_proj",)

    def layer_modules(self, config: Any, index: int) -> Modules:
        dropouts = dict.fromkeys(("resid_attn_dropout", "resid_mlp_dropout"), ("Dropout",))
        return super().layer_modules(config, index) | dropouts
