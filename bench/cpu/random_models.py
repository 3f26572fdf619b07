"""Checkpoints with the shapes of published models and random weights, which both sides can load."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from poebridge_fast import presets

_ROTARY = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": _ROTARY,
        "tie_word_embeddings": True,
    },
    "Gemma-4-E2B": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
POOL = 2**24 + 1  # random numbers, which the larger tensors repeat


def checkpoint(name: str, folder: Path) -> Path:
    """It is made once. Its tokenizer is SmolLM2's, since no text of it means anything."""
    if (path := folder / name).exists():
        return path
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(POOL, generator=generator) * 0.02).bfloat16()
    for key, tensor in model.state_dict().items():
        for piece in tensor.view(-1).split(POOL // 2):
            piece.copy_(pool[torch.randint(POOL // 2, (), generator=generator) :][: len(piece)])
        is_centred = config.model_type == "qwen3_5_text" and "linear_attn" not in key
        tensor += key.endswith("layer_scalar") or ("norm" in key and not is_centred)
        if config.model_type == "gemma4_text" and "k_norm" in key:  # its scores have no scale of their own
            tensor /= len(tensor) ** 0.5
    partial = folder / f"{name}.partial"
    model.save_pretrained(partial)
    _save_tokenizer(partial, config)
    return partial.rename(path)


def _save_tokenizer(folder: Path, config: Any) -> None:
    """llama.cpp's converter wants Gemma's to have a token for every row, and to fall back to bytes."""
    source = Path(snapshot_download(presets.SMOL[0], allow_patterns=["*.json"]))
    own = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    if config.model_type == "gemma4_text":
        vocab = own["model"]["vocab"]
        vocab |= {f"<unused{i}>": i for i in range(len(vocab), config.vocab_size)}
        own["model"]["byte_fallback"], own["decoder"] = (
            True,
            {"type": "Sequence", "decoders": [own["decoder"]]},
        )
    (folder / "tokenizer.json").write_text(json.dumps(own), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
