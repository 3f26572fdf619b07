"""A GGUF's tokenizer. transformers builds it, and this adds what the originals have beyond that."""

import functools
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers, pre_tokenizers

from .... import compat

# By llama.cpp's name for a byte-level tokenizer's way to split a text, beside those that transformers knows.
_AS_GPT2 = ("gpt-2", "phi-2", "granite-docling", "refact")  # the converter takes Granite 3's for Refact's
_DIGITS_FIRST = ("smollm", "starcoder", "codeshell")  # each digit apart, and then as GPT-2
_NORMALISING = ("qwen2", "qwen35", "deepseek-r1-qwen")  # to NFC
# A word that is a token is that token, whatever the merges would make of it.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "tekken")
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
)


def tokenizer_of(path: Path) -> Any:
    backend, settings = _built(path, path.stat().st_mtime_ns)
    return transformers.TokenizersBackend(tokenizer_object=backend, name_or_path=str(path), **settings)


def end_ids(path: Path, metadata: dict[str, Any]) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot", "eom"))
    added = _built(path, path.stat().st_mtime_ns)[0].get_added_tokens_decoder()
    known = (token for token, each in sorted(added.items()) if each.special and each.content in _ENDS)
    return list(dict.fromkeys(each for each in (*named, *known) if each is not None))


@functools.lru_cache(maxsize=2)
def _built(path: Path, _changed: int) -> tuple[Any, dict[str, Any]]:
    """It takes seconds, and a command needs it more than once."""
    backend, described, settings, known_splits = compat.gguf_tokenizer(str(path))
    if described["tokenizer_type"] == "gpt2":
        if (split := described.get("pre_tokenizer_type")) not in (*known_splits, *_AS_GPT2, *_DIGITS_FIRST):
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
        backend.model.ignore_merges = split in _WHOLE_WORDS
    return backend, settings
