"""A GGUF's tokenizer. transformers builds it, and this adds what the originals have beyond that."""

import functools
import json
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from .... import compat

# By llama.cpp's name for a byte-level tokenizer's way to split a text, beside those that transformers knows.
_AS_GPT2 = ("gpt-2", "phi-2", "granite-docling", "refact")  # the converter takes Granite 3's for Refact's
_DIGITS_FIRST = ("smollm", "starcoder", "codeshell")  # each digit apart, and then as GPT-2
_NORMALISING = ("qwen2", "qwen35", "deepseek-r1-qwen")  # to NFC
# A word that is a token is that token, whatever the merges would make of it.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "tekken")
# These begin a text with BOS, unless the file says otherwise.
_BEGINNING = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # the types of added tokens
_KEEPING_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other added tokens swallow the space after them
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp stops at these wherever a vocabulary has them, so its files do not list them.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)


def tokenizer_of(path: Path, metadata: dict[str, Any]) -> Any:
    backend, settings = _built(path, path.stat().st_mtime_ns)
    named = {
        key.removeprefix(f"{_TEMPLATE}."): x for key, x in metadata.items() if key.startswith(f"{_TEMPLATE}.")
    }
    if named:
        usual = {"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}
        settings = settings | {"chat_template": usual | named}
    return transformers.TokenizersBackend(tokenizer_object=backend, name_or_path=str(path), **settings)


def end_ids(path: Path, metadata: dict[str, Any]) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot", "eom"))
    added = _built(path, path.stat().st_mtime_ns)[0].get_added_tokens_decoder()
    known = (token for token, each in sorted(added.items()) if each.content in _ENDS)
    found = (*named, *metadata.get("tokenizer.ggml.eos_token_ids", ()), *known)
    return list(dict.fromkeys(int(each) for each in found if each is not None))


@functools.lru_cache(maxsize=2)
def _built(path: Path, _changed: int) -> tuple[Any, dict[str, Any]]:
    """It takes seconds, and a command needs it more than once."""
    architecture, described, settings, known_splits = compat.gguf_vocabulary(str(path))
    if (split := described.get("pre_tokenizer_type")) == "pixtral":  # transformers takes it for Llama 3's
        split = described["pre_tokenizer_type"] = "tekken"
    backend = _with_added_tokens(compat.gguf_tokenizer(architecture, described), architecture, described)
    if described["tokenizer_type"] == "gpt2":
        if split not in (*known_splits, *_AS_GPT2, *_DIGITS_FIRST):
            raise ValueError(
                f"its way to split a text, {split!r}, is not known, so its tokens could be wrong"
            )
        if split in _DIGITS_FIRST:
            steps = [
                pre_tokenizers.Digits(individual_digits=True),
                pre_tokenizers.ByteLevel(add_prefix_space=False),
            ]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        if split in _NORMALISING:
            backend.normalizer = normalizers.NFC()
        if split in _BEGINNING:
            settings.setdefault("add_bos_token", settings["bos_token"] is not None)
        backend.model.ignore_merges = split in _WHOLE_WORDS
    return backend, settings


def _with_added_tokens(built: Any, architecture: str, described: dict[str, Any]) -> Any:
    """A copy with just the file's added tokens, at their own ids.

    transformers adds its class's usual ones, and respells any that is not ASCII, as DeepSeek's are not.
    """
    state, is_bytes = json.loads(built.to_str()), described["tokenizer_type"] == "gpt2"
    listed = enumerate(zip(described["tokens"], described.get("token_type", ()), strict=False))
    added = {index: each for index, each in listed if each[1] in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    vocab = state["model"]["vocab"]
    if is_bytes:
        vocab = {added[index][0] if index in added else token: index for token, index in vocab.items()}
    state["model"]["vocab"], state["added_tokens"] = vocab, []
    backend, strips = Tokenizer.from_str(json.dumps(state)), architecture == "phi3" and not is_bytes
    backend.add_tokens(
        [
            AddedToken(
                text,
                rstrip=strips and text not in _KEEPING_SPACE,
                normalized=False,
                special=kind != _USER_DEFINED,
            )
            for text, kind in added.values()
            if text in vocab  # Gemma's runs of spaces are spelt otherwise there, and come from merges
        ]
    )
    return backend
