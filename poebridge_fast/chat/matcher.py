"""The engine's `Constraint` on llguidance, which says what tokens a grammar allows next."""

import functools
import time
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from .schemas import trial, trial_process

MOST_RESTARTS = 8
_COMPILE_SECONDS = 0.8  # of CPU time, like the next two
# All sequences wait for a mask. Masks may take so long on average, and together run over by so much.
MASK_SECONDS, SPARE_SECONDS = 0.01, 0.25
_MOST_CHARGED = 0.1  # for one mask, since a garbage collection inside it can take all the spare time


def check(grammar: str) -> None:
    """What can be told without a vocabulary. A grammar must pass before this process compiles it."""
    if cause := trial.run(grammar, _COMPILE_SECONDS)[0]:
        raise ValueError(_refusal(cause))


@dataclass
class _Overrun:
    seconds: float = 0.0


class Matcher:
    """It walks to each path that it is asked about, and rolls back only as far as the next one needs.

    Until it is first used, a shallow copy is a matcher of its own. Copies share their spare time.
    """

    def __init__(self, tokens: LLTokenizer, grammar: str, is_strict: bool = True) -> None:
        """Unless it `is_strict`, it allows any token where llguidance cannot follow the grammar."""
        self._fresh, self._overrun, self._is_strict = _compiled(tokens, grammar), _Overrun(), is_strict
        if is_strict and self._fresh.is_error():
            raise ValueError(_refusal(trial.cause(self._fresh.get_error())))
        self._matcher: LLMatcher | None = None  # at the text, and then the path
        self._text: tuple[int, ...] = ()
        self._path: tuple[int, ...] = ()
        self._restarts, self._mask_bytes = 0, -(-tokens.vocab_size // 8)
        self.error: str | None = None

    def allowed(self, path: tuple[int, ...]) -> np.ndarray:
        """A fault may lie on a path that the text never takes. So it bans only what follows that path."""
        cause = "it is too slow to follow" if self._overrun.seconds > SPARE_SECONDS else None
        if cause is None and self._restarts <= MOST_RESTARTS:
            began = time.thread_time()
            matcher = self._at(path)
            mask = matcher.compute_bitmask()
            spent = min(time.thread_time() - began, _MOST_CHARGED)
            self._overrun.seconds = max(self._overrun.seconds + spent - MASK_SECONDS, 0)
            if not matcher.is_error():
                return np.frombuffer(mask, np.uint8)
            cause, self._matcher = trial.cause(matcher.get_error()), None
            self._restarts += 1
        if cause and self._is_strict:
            self.error = _refusal(cause)
        return np.full(self._mask_bytes, 0 if self._is_strict else 255, np.uint8)

    def advance(self, tokens: list[int]) -> None:
        if self._matcher is not None and self._overrun.seconds <= SPARE_SECONDS:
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


@functools.lru_cache(maxsize=8)
def _compiled(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """It is never advanced."""
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=trial_process.limits())
    matcher.compute_bitmask()
    return matcher


def _refusal(cause: str) -> str:
    return f"the schema cannot be enforced: {cause}"
