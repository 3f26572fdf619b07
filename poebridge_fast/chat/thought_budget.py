"""A limit on a thought's tokens. At the limit its closing tag is written, and the model goes on to answer."""

from typing import Any

from .form import Tags
from .scanner import begun

PATIENCE = 16  # tokens past the limit, in which a tag or a character that has begun may end


class ThoughtBudget:
    """The engine's `Interjection`. It costs the rounds nothing, since it is asked only at the limit."""

    def __init__(self, tokenizer: Any, tags: Tags, is_open: bool, tokens: int) -> None:
        """The thought `is_open` if the prompt has opened it."""
        self._tokenizer, self._tags, self._is_open = tokenizer, tags, is_open
        self.after = max(tokens, 1)

    def __call__(self, made: list[int]) -> list[int] | None:
        opening, closing, may_wait = self._tags.open, self._tags.close, len(made) < self.after + PATIENCE
        text = self._tokenizer.decode(made, clean_up_tokenization_spaces=False).lstrip()
        if not (self._is_open or text.startswith(opening)):
            return None if may_wait and opening.startswith(text) else []
        if closing in text:
            return []
        if may_wait and (text.endswith("\ufffd") or begun(text, [closing])):
            return None
        return list(self._tokenizer.encode(closing, add_special_tokens=False))
