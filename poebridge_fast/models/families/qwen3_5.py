"""Qwen3.5, 3.6 and 3.8: most layers have a gated delta rule, and the others a gated attention."""

from typing import Any

from poebridge_kernels.recurrence import DeltaWeights

from ..decoder.mixers import DeltaRule, Mixer
from ..decoder.mlps import Experts
from ..decoder.steps import Norm
from .family import LINEAR, Family, Modules, WithVision
from .lender import Lender, eps_of

_INPUTS = ("in_proj_z", "in_proj_qkv", "in_proj_b", "in_proj_a")


class Qwen3_5(Family):
    name, model_type, prefix, body_prefix = "Qwen3.5", "qwen3_5_text", "Qwen3_5", "Qwen3_5Text"
    head_norms = zero_centred_norms = partial_rotary = gated_attention = True
    config_fields: tuple[str, ...] = (
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
    )
    config_fields += ("linear_num_key_heads", "linear_num_value_heads")
    settings = ("activation", "num_k_heads", "head_k_dim", "head_v_dim")

    def is_recurrent(self, config: Any, index: int) -> bool:
        return config.layer_types[index] == "linear_attention"

    def mixer_modules(self, config: Any, index: int) -> Modules:
        if not self.is_recurrent(config, index):
            return super().mixer_modules(config, index)
        return {
            "linear_attn": (f"{self.prefix}GatedDeltaNet",),
            "linear_attn.conv1d": ("Conv1d",),
            "linear_attn.norm": (f"{self.prefix}RMSNormGated",),
            **{f"linear_attn.{name}": LINEAR for name in (*_INPUTS, "out_proj")},
        }

    def mixer(self, lend: Lender, index: int) -> Mixer:
        if not self.is_recurrent(lend.config, index):
            return super().mixer(lend, index)
        rule = lend.body.layers[index].linear_attn
        sizes = rule.num_k_heads, rule.head_k_dim, rule.head_v_dim
        return DeltaRule(
            lend.projections(*(getattr(rule, name) for name in _INPUTS)),
            lend.projections(rule.out_proj),
            DeltaWeights(rule.conv1d.weight[:, 0], rule.A_log, rule.dt_bias, *sizes),
            Norm(rule.norm.weight, eps_of(rule.norm)),  # the only one that is not zero-centred
            index,
        )


class Qwen3_5Moe(Qwen3_5):
    """Every row also goes through one shared expert, behind a gate."""

    model_type, prefix, body_prefix = "qwen3_5_moe_text", "Qwen3_5Moe", "Qwen3_5MoeText"
    config_fields = (*Qwen3_5.config_fields, "shared_expert_intermediate_size")

    def mlp_modules(self, config: Any, index: int) -> Modules:
        own = {"mlp": ("Qwen3_5MoeSparseMoeBlock",), "mlp.gate": ("Qwen3_5MoeTopKRouter",)}
        shared = {"mlp.shared_expert_gate": LINEAR} | self.dense_modules("mlp.shared_expert")
        return own | self.expert_modules("mlp.experts") | shared

    def mlp(self, lend: Lender, index: int) -> Experts:
        block = lend.body.layers[index].mlp
        router = lend.projections(block.gate, block.shared_expert_gate)
        return Experts(
            router, lend.experts(block.experts, block.gate.top_k), self.dense(lend, block.shared_expert)
        )


class Qwen3_5WithVision(WithVision, Qwen3_5):
    model_type = "qwen3_5"


class Qwen3_5MoeWithVision(WithVision, Qwen3_5Moe):
    model_type = "qwen3_5_moe"
