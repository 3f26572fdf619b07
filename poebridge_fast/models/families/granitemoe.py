"""Granite's models with experts. They scale their embedding, attention, residuals and logits."""

from dataclasses import replace
from typing import Any

from ..decoder.layers import EmbeddingAndHead, Layer, Weights
from ..decoder.mlps import Experts
from .family import Family, Modules
from .lender import Lender


class GraniteMoe(Family):
    name, model_type, prefix = "Granite MoE", "granitemoe", "GraniteMoe"
    config_fields = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    settings = ("embedding_multiplier", "residual_multiplier")
    stored_as = (
        ("experts.gate_up_proj", "input_linear"),
        ("experts.down_proj", "output_linear"),
        ("router", "router.layer"),
    )

    def scale(self, config: Any) -> float:
        return config.attention_multiplier

    def mlp_modules(self, config: Any, index: int) -> Modules:
        own = {"block_sparse_moe": ("GraniteMoeMoE",), "block_sparse_moe.router": ("GraniteMoeTopKRouter",)}
        return own | self.expert_modules("block_sparse_moe.experts")

    def mlp(self, lend: Lender, index: int) -> Experts:
        block = lend.body.layers[index].block_sparse_moe
        return Experts(lend.projections(block.router), lend.experts(block.experts, block.router.top_k))

    def layer(self, lend: Lender, index: int) -> Layer:
        return replace(super().layer(lend, index), factor=lend.body.layers[index].residual_multiplier)

    def weights(self, lend: Lender, tokens: EmbeddingAndHead, length: int) -> Weights:
        factors = {
            "embedding_factor": lend.body.embedding_multiplier,
            "logit_factor": 1 / lend.config.logits_scaling,
        }
        return replace(super().weights(lend, tokens, length), **factors)
