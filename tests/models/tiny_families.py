"""A tiny model of any causal family, from its default config."""

import copy
import dataclasses

import torch
import transformers

VOCAB, LAYERS = 96, 4
# Each value, and the names that configs give to it.
_SIZES = {
    VOCAB: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size "
    "encoder_hash_byte_group_vocab",
    LAYERS: "num_hidden_layers num_layers n_layer n_layers decoder_layers num_decoder_layers encoder_layers "
    "num_encoder_layers num_blocks",
    64: "hidden_size d_model n_embd emb_dim embedding_size embed_dim lru_width word_embed_proj_dim "
    "hidden_size_global embedding_dim adapter_in_dim adapter_out_dim adapter_input_size",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff ffn_hidden_size expert_ffn_hidden_size dim_ff "
    "intermediate_size_mlp moe_shared_expert_intermediate_size dense_intermediate_size "
    "prefix_dense_intermediate_size head_dim global_head_dim swa_head_dim v_head_dim d_head dim_head "
    "kv_channels q_lora_rank kv_lora_rank o_lora_rank index_head_dim out_hidden_size mamba_d_head "
    "indexer_head_dim index_n_heads indexer_n_heads",  # with few heads, sparse attention meets ties
    16: "qk_nope_head_dim qk_rope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim hidden_size_per_layer_input mamba_d_state state_size ssm_state_size mamba_head_dim "
    "mamba_chunk_size chunk_size",
    # Longer than the comparison with generate() that a model's first call makes, so that it cannot help.
    12: "sliding_window window_size attention_window_size attention_chunk_size sliding_window_size "
    "index_topk indexer_budget",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads linear_num_value_heads linear_num_heads",
    1: "n_group topk_group n_groups first_k_dense_replace depth",
    0: "num_kv_shared_layers",
}
SIZES = {name: value for value, names in _SIZES.items() for name in names.split()}
# What a family needs beside those.
_MAMBA = {"mamba_n_heads": 4}
_INDEXED = {"indexer_kv_heads": 1, "indexer_budget": 12, "indexer_compress_ratio": 2}
_NOTE = {"layer_types": None, "per_layer_config": None}
SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
        }
    },
    "blt": {"num_hidden_layers": LAYERS},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 6,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "layer_types": None,
    },
    "dots1": {"num_experts_per_tok": 2, "n_shared_experts": 1, "n_routed_experts": 4},
    "dots3_note": {"text_config": _NOTE},
    "dots3_note_text": _NOTE,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXED},
    "qwen4_exp_text": _INDEXED,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 12},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xlm": {"mask_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config, extra):
    """The arguments that make a tiny config of this one's class."""
    layers, found = getattr(config, "num_hidden_layers", None), {}
    parameters = {field.name for field in dataclasses.fields(config)}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            found[name] = {"model_type": value.model_type} | _shrunk(value, extra.pop(name, {}))
        elif name not in parameters:
            continue
        elif name in SIZES and (type(value) is int or (value is None and SIZES[name] > 12)):
            found[name] = SIZES[name]
        elif name.endswith("token_id") and value is not None:
            found[name] = VOCAB - 1
        elif name == "is_decoder":
            found[name] = True
        elif isinstance(value, list) and len(value) == layers:  # keep each kind of layer
            kinds = list(dict.fromkeys(value)) if isinstance(value[0], str | int) else value[:1]
            found[name] = (kinds * LAYERS)[:LAYERS]
    return found | extra


def tiny_model(family):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**_shrunk(kind(), copy.deepcopy(SETTINGS.get(family, {}))))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 40e6, f"{size:,} parameters"
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for p in model.parameters():  # so that the logits depend on the whole text
        if p.ndim > 1 and p.is_floating_point():
            p.data = torch.randn_like(p) * (0.15 if p.ndim < 4 else p.std().nan_to_num())
    return model.eval()
