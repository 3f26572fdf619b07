"""Qwen3's models with experts. Some layers may keep a dense MLP."""

from typing import Any

from ..decoder.mlps import Experts, Mlp
from .family import Modules
from .lender import Lender
from .mistral import Mistral


class Qwen3Moe(Mistral):
    name, model_type, prefix = "Qwen3", "qwen3_moe", "Qwen3Moe"
    head_norms = True
    config_fields = ("use_sliding_window", "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob")
    settings = ("norm_topk_prob",)

    def mlp_modules(self, config: Any, index: int) -> Modules:
        if not _has_experts(config, index):
            return super().mlp_modules(config, index)
        own = {"mlp": ("Qwen3MoeSparseMoeBlock",), "mlp.gate": ("Qwen3MoeTopKRouter",)}
        return own | self.expert_modules("mlp.experts")

    def mlp(self, lend: Lender, index: int) -> Mlp:
        if not _has_experts(lend.config, index):
            return super().mlp(lend, index)
        block = lend.body.layers[index].mlp
        weights = lend.experts(block.experts, block.gate.top_k, block.gate.norm_topk_prob)
        return Experts(lend.projections(block.gate), weights)


def _has_experts(config: Any, index: int) -> bool:
    is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    return is_sparse and index not in config.mlp_only_layers
