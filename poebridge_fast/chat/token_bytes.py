"""A tokenizer as llguidance reads it: each token's bytes, and the tokens of a text that a grammar forces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NO_TEXT = b"\xff"  # before a token's name, it tells llguidance that no text matches the token


def vocabulary(tokenizer: Any, size: int, end_ids: Sequence[int]) -> "LLTokenizer":
    """It takes a second or so."""
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    try:
        stock = from_tokenizer(tokenizer, max(size, len(tokenizer)), list(end_ids) or None, slices=[])
    except ValueError as error:
        raise ValueError(
            f"schemas and logprobs need a tokenizer that llguidance can read: {error}"
        ) from error
    return LLTokenizer(TokenizerWrapper(_Tokens(tokenizer, stock)), eos_token=stock.eos_tokens)


def special(tokenizer: Any) -> dict[str, int]:
    """The tokens that a grammar must name by id, since they are no part of any text."""
    named = set(tokenizer.all_special_ids)
    return {x.content: i for i, x in tokenizer.added_tokens_decoder.items() if x.special or i in named}


class _Tokens:
    """Left alone, llguidance takes each added token in angle brackets for special, and so bans `<code>`.

    It also forces a special token where a text only spells its name.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, stock: "LLTokenizer") -> None:
        self._stock, self.eos_token_id = stock, stock.eos_token
        self.tokens = [stock.decode_bytes([i]) for i in range(stock.vocab_size)]
        for i, name in enumerate(self.tokens):
            if stock.is_special_token(i) or name == b"<[%d]>" % i:  # the second is an id with no token
                self.tokens[i] = _NO_TEXT + name
        silent = {*special(tokenizer).values(), *stock.eos_tokens}
        for i, added in tokenizer.added_tokens_decoder.items():
            self.tokens[i] = (_NO_TEXT if i in silent else b"") + added.content.encode()

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own tokens, unless they would change the text."""
        ids = self._stock.tokenize_bytes(text)
        is_same = b"".join([self.tokens[i] for i in ids]) == text
        return ids if is_same else self._stock.greedy_tokenize(text.decode())
