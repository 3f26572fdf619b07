"""A GGUF's metadata as transformers' config, for each architecture that is a family on the fast path.

transformers has such readers too, but they lose what only a tensor tells, such as Llama 3's rotary scaling.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .header import Header
from .views import ROTARY_TENSORS, View

Settings = dict[str, Any]
_OLLAMAS = re.compile(
    r"^(v|a|mm|mtp)\.|\.ssm_dt$|\.rope\.(global|local)\.|\.mm\."
    r"|\.(add_padding_token|add_unknown_token|eos_token_ids)$"
)
_SLIDING, _FULL = "sliding_attention", "full_attention"


def settings_of(header: Header) -> Settings:
    _check_converter(header)
    model_type, prefix, rest = ARCHITECTURES[header.architecture]
    heads, width = header.own("attention.head_count"), header.own("embedding_length")
    kinds = {each.kind for each in header.tensors.values()}
    settings = {
        "model_type": model_type,
        "architectures": [f"{prefix}ForCausalLM"],
        "dtype": "float32" if kinds == {"F32"} else "float16" if kinds <= {"F32", "F16"} else "bfloat16",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "num_hidden_layers": header.own("block_count") - header.own("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": header.own("attention.head_count_kv", heads),
        "head_dim": header.own("attention.key_length", width // heads),
        "rms_norm_eps": header.own("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": header.own("context_length"),
        "rope_parameters": _rotary(header),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **{f"{x}_token_id": header.metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos")},
        "pad_token_id": header.metadata.get("tokenizer.ggml.padding_token_id"),
    }
    if (size := header.own("feed_forward_length", None)) is not None:
        settings["intermediate_size"] = size
    if header.own("attention.causal", True) is False:
        raise ValueError("its attention is not causal")
    if any(".hadamard." in key for key in header.metadata):
        raise ValueError("its weights need their inputs rotated by a Hadamard matrix")
    return settings | rest(header, settings)


def _check_converter(header: Header) -> None:
    """Ollama's own converter leaves out settings of these families, and lays out some tensors otherwise."""
    if header.architecture.startswith(("gemma", "qwen35")) and any(
        map(_OLLAMAS.search, (*header.metadata, *header.tensors))
    ):
        raise ValueError("Ollama's own converter made it. Take a GGUF of this model that llama.cpp's made")


def _values(header: Header, tensor: str) -> np.ndarray:
    raw = header.tensors[tensor]
    return View((raw,), raw.shape).floats(slice(0, raw.rows)).double().numpy().ravel()


def _rotary(header: Header) -> Settings:
    factor = header.own("rope.scaling.factor", header.own("rope.scale_linear", None))  # its old name
    found = {
        "rope_type": header.own("rope.scaling.type", "none" if factor in (None, 0, 1) else "linear"),
        "rope_theta": header.own("rope.freq_base", 1e6 if header.architecture == "gemma3" else 1e4),
    }
    if found["rope_type"] in ("none", "longrope"):  # the second is told by its tensors
        return found | {"rope_type": "default"}
    found["factor"] = factor or header.own("rope.scaling.factor")
    if found["rope_type"] == "yarn":
        found["original_max_position_embeddings"] = header.own("rope.scaling.original_context_length")
        names = {"attn_factor": "attention_factor", **{x: x for x in ("beta_fast", "beta_slow", "truncate")}}
        given = {ours: header.own(f"rope.scaling.yarn_{theirs}", None) for theirs, ours in names.items()}
        found |= {name: value for name, value in given.items() if value is not None}
    return found


def _llama(header: Header, settings: Settings) -> Settings:
    """Mistral's files have this architecture too."""
    if header.own("expert_count", 0):
        raise ValueError("it is a Llama with experts, such as Mixtral")
    biases = {
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }
    if ROTARY_TENSORS[0] not in header.tensors:
        return biases
    return biases | {
        "rope_parameters": _llama3_rotary(_values(header, ROTARY_TENSORS[0]), settings["rope_parameters"])
    }


def _llama3_rotary(divisors: np.ndarray, plain: Settings) -> Settings:
    """The file has only what each frequency is divided by, so this looks for the settings that give that."""
    turns = plain["rope_theta"] ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    for length, (low, high) in itertools.product(2 ** np.r_[13, 3:21], ((1.0, 4.0), (1.0, 2.0), (1.0, 8.0))):
        kept = ((length * turns - low) / (high - low)).clip(0, 1)
        factor = float((1 - kept[-1]) / (1 / divisors[-1] - kept[-1])) if kept[-1] < 1 else 1.0
        if factor >= 1 and np.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-4):
            limits = {"low_freq_factor": low, "high_freq_factor": high, "factor": round(factor, 4)}
            return plain | limits | {"rope_type": "llama3", "original_max_position_embeddings": int(length)}
    raise ValueError(f"its {ROTARY_TENSORS[0]} is no scaling of Llama 3's kind")


def _smollm3(header: Header, settings: Settings) -> Settings:
    pattern = header.own("attention.rope_pattern", None)
    return _llama(header, settings) | ({} if pattern is None else {"no_rope_layers": list(map(int, pattern))})


def _qwen(header: Header, settings: Settings) -> Settings:
    return (
        {"attention_bias": "blk.0.attn_output.bias" in header.tensors}
        if header.architecture != "qwen2"
        else {}
    )


def _experts(header: Header) -> Settings:
    sizes = {
        "num_experts": header.own("expert_count"),
        "num_experts_per_tok": header.own("expert_used_count"),
    }
    return sizes | {"moe_intermediate_size": header.own("expert_feed_forward_length")}


def _qwen3_moe(header: Header, settings: Settings) -> Settings:
    dense = [i for i in range(settings["num_hidden_layers"]) if f"blk.{i}.ffn_down.weight" in header.tensors]
    return _qwen(header, settings) | _experts(header) | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(header: Header, settings: Settings) -> Settings:
    layers, value_heads = range(settings["num_hidden_layers"]), header.own("ssm.time_step_rank")
    rotary = {"partial_rotary_factor": header.own("rope.dimension_count") / settings["head_dim"]}
    rotary |= {"mrope_section": header.own("rope.dimension_sections")[:3], "mrope_interleaved": True}
    found = {
        "layer_types": ["linear_attention" if f"blk.{i}.ssm_a" in header.tensors else _FULL for i in layers],
        "linear_conv_kernel_dim": header.own("ssm.conv_kernel"),
        "linear_key_head_dim": header.own("ssm.state_size"),
        "linear_num_key_heads": header.own("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": header.own("ssm.inner_size") // value_heads,
        "mtp_num_hidden_layers": header.own("nextn_predict_layers", 0),
        "rope_parameters": settings["rope_parameters"] | rotary,
    }
    if header.architecture == "qwen35moe":
        found |= _experts(header) | {
            "shared_expert_intermediate_size": header.own("expert_shared_feed_forward_length")
        }
    return found


def _phi3(header: Header, settings: Settings) -> Settings:
    length = header.own("rope.scaling.original_context_length", settings["max_position_embeddings"])
    rotary = settings["rope_parameters"] | {
        "partial_rotary_factor": header.own("rope.dimension_count") / settings["head_dim"]
    }
    if ROTARY_TENSORS[1] in header.tensors:
        long, short = (_values(header, name).tolist() for name in ROTARY_TENSORS[1:])
        rotary |= {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        rotary |= {"original_max_position_embeddings": length}
    window = header.own("attention.sliding_window", 0) or None
    return {"rope_parameters": rotary, "original_max_position_embeddings": length, "sliding_window": window}


def _granite_moe(header: Header, settings: Settings) -> Settings:
    return {
        "num_local_experts": header.own("expert_count"),
        "num_experts_per_tok": header.own("expert_used_count"),
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "attention_multiplier": header.own("attention.scale", settings["head_dim"] ** -0.5),
        "embedding_multiplier": header.own("embedding_scale", 1.0),
        "residual_multiplier": header.own("residual_scale", 1.0),
        "logits_scaling": header.own("logit_scale", 1.0),
    }


def _gemma(header: Header, settings: Settings) -> Settings:
    """What Gemma 3 and 4 share. A file that has no pattern of windows means Gemma 3's."""
    window, pattern = (
        header.own("attention.sliding_window", 0),
        header.own("attention.sliding_window_pattern", 6),
    )
    layers = range(1, settings["num_hidden_layers"] + 1)
    slides = pattern if isinstance(pattern, list) else [window and n % pattern for n in layers]
    local = {"rope_type": "default", "rope_theta": header.own("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "sliding_window": window or None,
        "rope_parameters": {_FULL: settings["rope_parameters"], _SLIDING: local},
        "final_logit_softcapping": header.own("final_logit_softcapping", None),
    }


def _gemma3(header: Header, settings: Settings) -> Settings:
    """No file has the scale of its scores. Like llama.cpp, we know the 27B, which differs, by its depth."""
    is_27b = settings["num_hidden_layers"] == 62
    size = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    return _gemma(header, settings) | {"query_pre_attn_scalar": size}


def _gemma4(header: Header, settings: Settings) -> Settings:
    found, widths = _gemma(header, settings), header.by_layer("feed_forward_length")
    key_heads = dict(zip(found["layer_types"], header.by_layer("attention.head_count_kv"), strict=True))
    turned = float(
        (_values(header, ROTARY_TENSORS[0]) == 1).mean()
    )  # the others are divided by a huge number
    found["rope_parameters"][_FULL] |= {"rope_type": "proportional", "partial_rotary_factor": turned}
    inputs = header.tensors.get("per_layer_token_embd.weight")
    found |= {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": header.own("attention.key_length_swa"),
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": key_heads.get(_SLIDING, key_heads[_FULL]),
        "num_global_key_value_heads": key_heads[_FULL],
        "attention_k_eq_v": f"blk.{found['layer_types'].index(_FULL)}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": header.own("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header.own("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"] if inputs is None else inputs.shape[0],
        "enable_moe_block": "blk.0.ffn_down_exps.weight" in header.tensors,
    }
    if found["enable_moe_block"]:
        found |= _experts(header)
        found["top_k_experts"] = found.pop("num_experts_per_tok")
    return found


# By llama.cpp's name: the model_type, its classes' prefix, and what it adds to the settings that all have.
ARCHITECTURES: dict[str, tuple[str, str, Callable[[Header, Settings], Settings]]] = {
    "llama": ("llama", "Llama", _llama),
    "smollm3": ("smollm3", "SmolLM3", _smollm3),
    "qwen2": ("qwen2", "Qwen2", _qwen),
    "qwen3": ("qwen3", "Qwen3", _qwen),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe", _qwen3_moe),
    "qwen35": ("qwen3_5_text", "Qwen3_5", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5Moe", _qwen3_5),
    "phi3": ("phi3", "Phi3", _phi3),
    "granitemoe": ("granitemoe", "GraniteMoe", _granite_moe),
    "gemma3": ("gemma3_text", "Gemma3", _gemma3),
    "gemma4": ("gemma4_text", "Gemma4", _gemma4),
}
