"""The engine's `Constraint` on llguidance, which says what tokens a grammar allows next."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)  # verbose ones would quote the text
MOST_RESTARTS = 8


def vocabulary(tokenizer: Any, size: int, end_ids: Sequence[int]) -> LLTokenizer:
    """Each token's bytes. It takes a second or so."""
    try:
        return from_tokenizer(tokenizer, max(size, len(tokenizer)), list(end_ids) or None)
    except ValueError as error:
        raise ValueError(
            f"schemas and logprobs need a tokenizer that llguidance can read: {error}"
        ) from error


def check(grammar: str) -> None:
    """What can be told without a vocabulary."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    if is_error:
        raise ValueError(_explained(messages[0]))


class Matcher:
    """It walks to each path that it is asked about, and rolls back only as far as the next one needs.

    Until it is first used, a shallow copy is a matcher of its own.
    """

    def __init__(self, tokens: LLTokenizer, grammar: str) -> None:
        self._fresh = LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)  # never advanced
        self._fresh.compute_bitmask()
        if self._fresh.is_error():
            raise ValueError(_explained(self._fresh.get_error()))
        self._matcher: LLMatcher | None = None  # at the text, and then the path
        self._text: tuple[int, ...] = ()
        self._path: tuple[int, ...] = ()
        self._restarts, self._mask_bytes = 0, -(-tokens.vocab_size // 8)
        self.error: str | None = None

    def allowed(self, path: tuple[int, ...]) -> np.ndarray:
        """A fault may lie on a path that the text never takes. So it bans only what follows that path."""
        if self._restarts <= MOST_RESTARTS:
            matcher = self._at(path)
            mask = matcher.compute_bitmask()
            if not matcher.is_error():
                return np.frombuffer(mask, np.uint8)
            self.error, self._matcher = _explained(matcher.get_error()), None
            self._restarts += 1
        return np.zeros(self._mask_bytes, np.uint8)

    def advance(self, tokens: list[int]) -> None:
        self._at(tuple(tokens))
        self._text, self._path = (*self._text, *tokens), ()

    def _at(self, path: tuple[int, ...]) -> LLMatcher:
        if self._matcher is None:
            self._matcher, self._path = self._fresh.deep_copy(), ()
            self._matcher.consume_tokens(list(self._text))
        common = next((i for i, (a, b) in enumerate(zip(path, self._path, strict=False)) if a != b), None)
        common = min(len(path), len(self._path)) if common is None else common
        if common < len(self._path):
            self._matcher.rollback(len(self._path) - common)
        self._matcher.consume_tokens(list(path[common:]))
        self._path = path
        return self._matcher


def _explained(error: str) -> str:
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    cause = "no text can go on to satisfy it" if cause.startswith("NoExtension") else cause
    return f"the schema cannot be enforced: {cause[:300]}"
