"""The pair's tokenizer and configuration, and their files in the Qwen2 and Dream formats."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer

from poebridge_fast.toy import MAX_NEW_TOKENS

END_OF_TEXT, TURN_START, TURN_END, MASK = "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"
SPECIAL_TOKENS = (END_OF_TEXT, TURN_START, TURN_END, MASK)  # the mask is last, and the drafter's alone

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

ARCHITECTURE = {
    "hidden_act": "silu",
    "hidden_size": 96,
    "intermediate_size": 192,
    "max_position_embeddings": 2048,
    "num_attention_heads": 6,
    "num_hidden_layers": 3,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "use_sliding_window": False,
}


def train_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """A byte BPE with every word of `texts` as one token, and the special tokens at the end."""
    # transformers gives every qwen2 folder Qwen2's own splitting rules, so the merges are learnt under them.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*texts, "user", "assistant"], trainer)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return tokenizer


def special_id(tokenizer: Tokenizer, token: str) -> int:
    return tokenizer.encode(token).ids[0]


def new_model(tokenizer: Tokenizer) -> Qwen2ForCausalLM:
    """Random weights. As in the real checkpoints, the vocabulary is padded past the last token."""
    width = (tokenizer.get_vocab_size() // 32 + 1) * 32
    return Qwen2ForCausalLM(Qwen2Config(vocab_size=width, use_cache=False, **ARCHITECTURE))


def save_target(folder: Path, model: Qwen2ForCausalLM, tokenizer: Tokenizer) -> None:
    end_of_text, turn_end = special_id(tokenizer, END_OF_TEXT), special_id(tokenizer, TURN_END)
    config = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "eos_token_id": turn_end}
    save_model(folder, model, config | {"bos_token_id": end_of_text} | ARCHITECTURE, model.config.vocab_size)
    roles = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": TURN_END}
    _save_tokenizer(folder, tokenizer, SPECIAL_TOKENS[:-1], roles)
    paper_settings = {"do_sample": True, "temperature": 0.2, "top_p": 0.95, "top_k": 0}
    ids = {"eos_token_id": [turn_end, end_of_text], "pad_token_id": end_of_text}
    _write_json(
        folder / "generation_config.json", {**paper_settings, "max_new_tokens": MAX_NEW_TOKENS, **ids}
    )


def save_drafter(folder: Path, model: Qwen2ForCausalLM, tokenizer: Tokenizer) -> None:
    config = {"architectures": ["DreamModel"], "model_type": "Dream"}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), special_id(tokenizer, END_OF_TEXT))
    ids["mask_token_id"] = special_id(tokenizer, MASK)
    save_model(folder, model, config | ids | ARCHITECTURE, model.config.vocab_size)
    roles = {"tokenizer_class": "DreamTokenizer", "eos_token": END_OF_TEXT, "mask_token": MASK}
    _save_tokenizer(folder, tokenizer, SPECIAL_TOKENS, roles)


def save_model(folder: Path, model: torch.nn.Module, config: dict[str, Any], width: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.to(torch.bfloat16) for name, tensor in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _write_json(folder / "config.json", config | {"vocab_size": width, "torch_dtype": "bfloat16"})


def _save_tokenizer(
    folder: Path, tokenizer: Tokenizer, special_tokens: tuple[str, ...], roles: dict[str, str]
) -> None:
    tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    ids = {token: special_id(tokenizer, token) for token in special_tokens}
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": True}
    _write_json(folder / "added_tokens.json", ids)
    _write_json(
        folder / "tokenizer_config.json",
        {
            "added_tokens_decoder": {str(index): {"content": token, **flags} for token, index in ids.items()},
            "chat_template": CHAT_TEMPLATE,
            "bos_token": None,
            "pad_token": END_OF_TEXT,
            "unk_token": None,
            **roles,
        },
    )


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")
