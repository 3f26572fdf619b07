"""What is kept between calls: for each pair of models, its matched vocabulary and a few engines.

Nothing here keeps a model alive, and everything is rebuilt when what it read from a model has changed.

Each pair keeps its four most recent engines, each with at most 96 graphs on a device, and all that `warm_up`
made. Buffers grow with the text, so a large `max_new_tokens` costs nothing, except in `warm_up`.

- A new seed needs nothing, and nor does a new value of a temperature, w, truncation or penalty.
- A new graph is needed for another bucket of length or of busy slots, for another `selection`, and when
  truncation, penalties or `output_scores` go on or off. So it is when w goes to or from 0, if the drafter
  lacks some tokens.
- A new engine is needed for another batch size, K, W, `tree_size`, `max_lookahead`,
  `prompt_lookup_num_tokens`, `kv_window`, `backend` or `attention`. So it is when w or the temperature goes
  to or from 0 with K above 1, because one candidate runs at 0. Without graphs, and with K * W above 1,024, a
  budget below W may need one too.

Threads get the results that they would get alone. Calls on one target take turns, and calls on different
targets share a device round by round, so a slow streamer holds up only its own target. A thread that calls
`torch.cuda.synchronize()` can void another's capture, so call `warm_up` before starting threads. If the
engine itself raises, it is rebuilt on the next call.

`reuse_prefix` keeps a second copy of the caches of the last such call. Any row of the next batch can use any
of them, under any settings. They are dropped if either model is edited or its adapter is switched. To see
that, each call reads the weights once for a checksum; where it cannot, as with offloaded weights, nothing is
reused. A masked drafter's keys depend on the text after them, so its cache is reused only where it cannot
change the tokens: at w=0, greedy or on a tree. Nothing is reused for a target that takes generate()'s own
steps.
"""

import contextlib
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from .. import backends
from ..engine.engine import Engine
from ..engine.interfaces import EngineConfig
from ..engine.method import Method
from ..engine.prefixes import Prefix
from ..engine.sequence import Workload
from ..models.checkpoints.checkpoint import find_tokenizer
from ..models.drafters.base import DraftModel
from ..models.fallback import coverage, edits, route
from ..models.families.borrowing import device_of
from ..models.pair import Pair, swap_doubt
from ..models.vocabulary import Vocabulary, end_ids
from .planning import Plan

MAX_ENGINES = 4  # for one pair, besides those that were warmed up; the least recently used goes first


class EngineCache:
    """The engines of one pair, and the texts of its last call with `reuse_prefix`."""

    def __init__(self, pair: Pair, signature: tuple[Any, ...], devices: set[torch.device]) -> None:
        self.pair = pair
        self.signature = signature  # all that the pair and its engines have read from the models
        self.engines: OrderedDict[tuple[type[Method], EngineConfig, Any], Engine] = OrderedDict()
        self.prefixes: list[Prefix] = []
        self.prefix_signature: Any = None  # all that their keys and values depend on, if that is known
        self._devices = devices
        self._warned: set[str] = set()

    def devices(self) -> contextlib.AbstractContextManager[None]:
        """Held around each use of an engine, and never around a streamer."""
        return _holding(self._devices)

    def kept(self, models: Any) -> Pair | None:
        """These models, if their engines are kept. Any others serve one call."""
        return next((each for each in (self.pair, self.pair.past_switches) if each is models), None)

    def borrow(self, plan: Plan) -> Engine:
        """An empty engine. One that fails must not be given back, so that the next call starts clean."""
        method, models, workload, _ = plan
        with self.devices():
            engine = self.engines.pop((method, method.config_for(models, workload), models), None)
            if (
                engine
                and engine.method.capacity_for(workload.longest_prompt, workload.max_length)
                <= engine.method.capacity
            ):
                engine.reset(workload)
                return engine
            del engine  # free the old before making the new
            loose = [key for key, kept in self.engines.items() if not kept.method.is_warm]
            for key in loose[: max(0, len(loose) + 1 - MAX_ENGINES)]:
                del self.engines[key]
            return Engine(method(models, workload))

    def keep_prefixes(self, engine: Engine) -> None:
        self.prefixes = []  # free the old before making the new
        if self.prefix_signature is None:
            self.warn_once("reuse_prefix has no effect: edits to offloaded or packed weights cannot be seen")
            return
        self.prefixes = engine.save()

    def take_back(self, engine: Engine, plan: Plan) -> None:
        """After its `drain`."""
        if self.kept(plan.models):
            self.engines[plan.method, engine.method.config, plan.models] = engine

    def warn_slow(self, reason: str) -> None:
        self.warn_once(f"each round makes one token, which is no faster than generate(): {reason}")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


class _Kept:
    """Everything kept for one target."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # its calls take turns, so that they can share engines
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
_device_locks: dict[str, threading.RLock] = {}


@contextlib.contextmanager
def _holding(devices: set[torch.device]) -> Iterator[None]:
    """Threads take turns on a device, because captures share its streams."""
    with contextlib.ExitStack() as stack:
        for name in sorted(map(str, devices)):
            stack.enter_context(_device_locks.setdefault(name, threading.RLock()))
        yield


def release(model: Any = None) -> None:
    """Of a target or a drafter, or of all models."""
    for target, kept in list(_kept.items()):
        if model is None or model is target:
            kept.caches.clear()
            route.forget(target)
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


def turn_of(model: Any) -> contextlib.AbstractContextManager[Any]:
    """The lock that `opened` takes, for a call that changes the target before it opens the cache."""
    return _kept.setdefault(model, _Kept()).lock


@contextlib.contextmanager
def opened(
    model: Any, draft: DraftModel, tokenizer: Any, workload: Workload, uses_target: bool = True
) -> Iterator[EngineCache]:
    """The pair's cache, up to date, for the length of one call."""
    _check(model, draft, workload)
    kept = _kept.setdefault(model, _Kept())
    # Buffers made in a caller's inference mode could not be written outside it.
    with kept.lock, torch.inference_mode(False), torch.no_grad():
        cache = _cache_for(kept, model, draft, tokenizer, workload)
        _warn_of_own_forward(cache, "drafter", draft, cache.pair.drafter_route.own_forward)
        if uses_target:
            _warn_of_own_forward(cache, "target", model, cache.pair.target_route.own_forward)
            _warn_of_lacking_tokens(cache)
        yield cache


def _cache_for(kept: _Kept, model: Any, draft: DraftModel, tokenizer: Any, workload: Workload) -> EngineCache:
    vocabulary, ends = kept.vocabulary_of(model, tokenizer), end_ids(model, tokenizer)
    models = (model, draft) if draft.is_model else (model,)
    devices = set(map(device_of, models))
    signature: tuple[Any, ...] = (vocabulary, ends)
    with _holding(devices):  # a new route runs the model
        readings = [route.read(model), draft.reading()]
    signature += tuple((reading.route, reading.borrowed) for reading in readings)
    cache = kept.caches.get(draft)
    if cache is None or cache.signature != signature:
        cache = kept.caches[draft] = EngineCache(Pair(model, draft, vocabulary, ends), signature, devices)
        if doubt := swap_doubt(model, draft):
            cache.warn_once(doubt)
    if workload.options.reuse_prefix and readings[0].route.one_token is None:
        # Past a length that changes the rotary scaling, the same tokens have other keys.
        passed = [workload.max_length > switch.length for switch in readings[0].route.switches]
        with _holding(devices):
            marks = [edits.fingerprint(each) for each in models]
        prefix_signature = None if None in marks else ([each.state for each in readings], marks, passed)
        if cache.prefix_signature != prefix_signature:
            cache.prefixes, cache.prefix_signature = [], prefix_signature
    return cache


def _warn_of_own_forward(cache: EngineCache, role: str, model: Any, reason: str | None) -> None:
    # Another architecture has no remedy, and on a CPU it loses no graphs.
    if reason is not None and (reason != coverage.OTHER_ARCHITECTURE or device_of(model).type == "cuda"):
        cache.warn_once(
            f"the {role} runs through its own forward(), without fused layers or CUDA graphs, "
            f"which is slower: {reason}"
        )


def _warn_of_lacking_tokens(cache: EngineCache) -> None:
    lacking, tokens = cache.pair.lacking_named, cache.pair.named
    if lacking > tokens / 100:
        cache.warn_once(
            f"the drafter lacks {lacking:,} of the target's {tokens:,} tokens. They are left to the target, "
            "and each ends a chunk; a drafter with the target's tokenizer is faster"
        )


def _check(model: Any, draft: DraftModel, workload: Workload) -> None:
    """What can be refused before any model runs."""
    options, device = workload.options, device_of(model)
    backends.choose_attention(options.attention, backends.choose(options.backend, device), device)
    if draft.dtype.itemsize == 1 and not hasattr(draft.model, "hf_quantizer"):
        raise ValueError(
            f"draft_model is in {draft.dtype}, which has no scales: load it with quantize='fp8' instead"
        )
    draft.check(model)
