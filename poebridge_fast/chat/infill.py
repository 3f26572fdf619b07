"""Fill in the middle: a prompt with a gap, in the tokens that a model was trained with."""

from collections.abc import Mapping

# Each form's tokens, and how they frame the prefix and the suffix.
_FORMS = (
    (("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), "{0}{prefix}{1}{suffix}{2}"),  # Qwen, Granite 4
    (("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "{0}{prefix}{1}{suffix}{2}"),  # StarCoder, Granite 3
    (
        ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
        "{0}{prefix}{1}{suffix}{2}",
    ),
    (("[SUFFIX]", "[PREFIX]"), "{0}{suffix}{1}{prefix}"),  # Codestral
)
# An instruct model's config may lack the token with which its base ends a gap.
_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>",
    "<|file_separator|>", "<|repo_name|>",
)  # fmt: skip


def around(prefix: str, suffix: str, added: Mapping[str, int]) -> tuple[str, list[int]]:
    """The prompt, and the tokens that end its answer. `added` has the tokenizer's added tokens."""
    for tags, frame in _FORMS:
        if all(tag in added for tag in tags):
            ends = [added[each] for each in (*tags, *_ENDS) if each in added]
            return frame.format(*tags, prefix=prefix, suffix=suffix), ends
    raise ValueError(
        '"suffix" needs a tokenizer with tokens for filling in the middle, such as <|fim_suffix|>'
    )
