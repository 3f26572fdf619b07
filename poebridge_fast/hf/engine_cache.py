"""What is kept between calls: for each pair of models, its matched vocabulary and a few engines.

Nothing here keeps a model alive, and everything is rebuilt when a model's weights are replaced or moved.
"""

import contextlib
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from .. import compat
from ..engine.engine import Engine
from ..engine.interfaces import EngineConfig
from ..engine.request import Request
from ..models import families, layers
from ..models.drafters.checkpoint import DraftModel
from ..models.loading import find_tokenizer
from ..models.pair import Pair, device_of
from ..models.vocabulary import Vocabulary, end_ids

MAX_ENGINES = 4  # for one pair; the least recently used goes first


class EngineCache:
    """The engines of one pair."""

    def __init__(self, pair: Pair, signature: tuple[Any, ...]) -> None:
        self.pair = pair
        self.signature = signature  # all that the pair and its engines have read from the models
        self.engines: OrderedDict[tuple[type[Engine], EngineConfig], Engine] = OrderedDict()
        self._warned: set[str] = set()

    def take(self, kind: type[Engine], request: Request) -> Engine:
        engine = self.engines.pop((kind, kind.config_for(self.pair, request)), None)
        if engine is not None and engine.fits(request):
            return engine
        del engine  # free the old before making the new
        while len(self.engines) >= MAX_ENGINES:
            self.engines.popitem(last=False)
        return kind(self.pair, request)

    def put(self, engine: Engine) -> None:
        engine.finish()
        self.engines[type(engine), engine.config] = engine

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


class _Kept:
    """Everything kept for one target."""

    def __init__(self) -> None:
        self.caches: weakref.WeakKeyDictionary[Any, EngineCache] = weakref.WeakKeyDictionary()  # by drafter
        self.own_tokenizer: list[Any] = []  # holds the result of the one search for it
        self.tokenizer: Any = None  # the one that `vocabulary` came from
        self.sizes: tuple[int, int] = (0, 0)
        self.vocabulary: Vocabulary | None = None

    def vocabulary_of(self, model: Any, tokenizer: Any) -> Vocabulary:
        sizes = (0 if tokenizer is None else len(tokenizer), model.config.get_text_config().vocab_size)
        if self.vocabulary is None or tokenizer is not self.tokenizer or sizes != self.sizes:
            found = Vocabulary.of(model, tokenizer)
            if self.vocabulary is None or vars(found) != vars(self.vocabulary):
                self.vocabulary = found
            self.tokenizer, self.sizes = tokenizer, sizes
        return self.vocabulary


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()
_locks: dict[str, threading.RLock] = {}


def release(model: Any = None) -> None:
    """Free the graphs and buffers kept for `model` (a target or a drafter), or for all models."""
    model = compat.uncompiled(model)
    for target, kept in list(_kept.items()):
        if model is None or model is target:
            kept.caches.clear()
        else:
            kept.caches.pop(model, None)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def kept_engines(model: Any) -> list[Engine]:
    """Least recently used first, within each pair."""
    caches = _kept.get(model, _Kept()).caches.values()
    return [engine for cache in caches for engine in cache.engines.values()]


def tokenizer_of(model: Any, tokenizer: Any) -> Any:
    """The one that was passed, or else the one saved with the model, or None."""
    if tokenizer is not None:
        if not hasattr(tokenizer, "get_vocab"):
            raise TypeError(f"tokenizer must be the target's tokenizer, not {type(tokenizer).__name__}")
        return tokenizer
    kept = _kept.setdefault(model, _Kept())
    if not kept.own_tokenizer:
        kept.own_tokenizer.append(find_tokenizer(model))
    return kept.own_tokenizer[0]


@contextlib.contextmanager
def engine_for(
    kind: type[Engine], model: Any, draft: DraftModel | None, tokenizer: Any, request: Request
) -> Iterator[Engine]:
    """Lend an engine for one call. One that fails is not taken back, so the next call starts clean.

    Calls take turns on a device: their captures share streams.
    """
    with contextlib.ExitStack() as stack:
        for name in sorted({str(device_of(m)) for m in (model, draft) if m is not None}):
            stack.enter_context(_locks.setdefault(name, threading.RLock()))
        # Buffers made in a caller's inference mode could not be written outside it.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())

        cache = _cache_for(model, draft, tokenizer)
        if kind.uses_target:
            _warn_of_own_forward(cache, "target", model, cache.pair.target_reason)
        if draft is not None:
            _warn_of_own_forward(cache, "drafter", draft, cache.pair.drafter_reason)
            _check_context(draft, kind.config_for(cache.pair, request), request)
        if kind.uses_target:
            _warn_of_lacking_tokens(cache)
        if request.options.tree_size and cache.pair.tree_reason is not None:
            cache.warn_once(
                "the target scores only the tree's best path, which gives shorter chunks: "
                f"{cache.pair.tree_reason}"
            )
        engine = cache.take(kind, request)
        yield engine
        cache.put(engine)


def _cache_for(model: Any, draft: DraftModel | None, tokenizer: Any) -> EngineCache:
    kept = _kept.setdefault(model, _Kept())
    vocabulary, ends = kept.vocabulary_of(model, tokenizer), end_ids(model, tokenizer)
    signature: tuple[Any, ...] = (vocabulary, ends, _target_key(model))
    if draft is not None:
        signature += (families.unsupported_reason(draft.model), layers.weights_key(draft))
        signature += (end_ids(draft.model, draft.tokenizer), draft.context)
    owner = model if draft is None else draft
    cache = kept.caches.get(owner)
    if cache is None or cache.signature != signature:
        cache = kept.caches[owner] = EngineCache(Pair(model, draft, vocabulary, ends), signature)
    return cache


def _target_key(model: Any) -> tuple[Any, ...]:
    """What an engine takes from a target. On its own forward, that is no weights: offloading moves them."""
    reason = families.unsupported_reason(model)
    return (
        layers.weights_key(model)
        if reason is None
        else (reason, families.no_tree_reason(model), device_of(model), model.dtype)
    )


def _warn_of_own_forward(cache: EngineCache, role: str, model: Any, reason: str | None) -> None:
    # On a CPU, another architecture's own forward is no slower than ours would be.
    if reason is not None and (reason != families.OTHER_ARCHITECTURE or device_of(model).type == "cuda"):
        cache.warn_once(
            f"the {role} runs through its own forward(), without fused layers or CUDA graphs, "
            f"which is slower: {reason}"
        )


def _warn_of_lacking_tokens(cache: EngineCache) -> None:
    lacking, head = len(cache.pair.lacking), cache.pair.head
    tokens = head.size - len(head.unused_ids)
    if lacking > tokens / 100:
        cache.warn_once(
            f"the drafter lacks {lacking:,} of the target's {tokens:,} tokens. They are left to the target, "
            "and each ends a chunk; a drafter with the target's tokenizer is faster"
        )


def _check_context(draft: DraftModel, config: EngineConfig, request: Request) -> None:
    lookahead = config.draft_policy.lookahead
    if min(lookahead, request.max_new_tokens) >= draft.context:
        raise ValueError(
            f"max_lookahead={lookahead} leaves no room for text in the drafter's {draft.context} positions"
        )
