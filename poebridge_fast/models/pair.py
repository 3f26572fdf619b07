"""A target and its drafter, matched: the `Models` that an engine is built from."""

import weakref
from typing import Any

from .. import backends
from ..backends import Backend
from ..engine.interfaces import Drafter, EngineConfig, Head, Target
from . import layers, route
from .cache import KVCache
from .decoder import Decoder
from .drafters.checkpoint import DraftModel
from .drafters.masked import DecoderDrafter, ForwardDrafter
from .forward_target import ForwardTarget
from .layers import device_of
from .target import DecoderTarget
from .vocabulary import Aligner, Vocabulary


class Pair:
    """It decides which path each model takes, and keeps neither alive.

    It is good until a model's weights are replaced or moved, or its modules change.
    """

    def __init__(
        self, model: Any, draft: DraftModel | None, vocabulary: Vocabulary, end_ids: frozenset[int]
    ) -> None:
        self.device = device_of(model)
        self.head = Head(vocabulary.size, vocabulary.width, vocabulary.unused_ids)
        self.target_route = route.read(model).route
        self.drafter_route = route.Route() if draft is None else route.read(draft.model, causal=False).route
        self.scores_trees = self.target_route.best_path is None
        self._model = weakref.ref(model)
        self._drafting = None if draft is None else (weakref.ref(draft), Aligner(vocabulary, end_ids, draft))
        self.lacking = () if self._drafting is None else self._drafting[1].lacking

    def target(self, config: EngineConfig, capacity: int, backend: Backend) -> Target:
        attention = backends.choose_attention(config.attention, backend, self.device)
        if self.target_route.own_forward is not None:
            return ForwardTarget(self._model())
        return DecoderTarget(_decoder(self._model(), backend, config.batch, capacity, True), attention)

    def drafter(self, config: EngineConfig, capacity: int, backend: Backend) -> Drafter:
        assert self._drafting is not None, "this pair has no drafter"
        draft, aligner, policy = self._drafting[0](), self._drafting[1], config.draft_policy
        assert draft is not None, "the drafter has been deleted"
        if (reason := self.drafter_route.own_forward) is not None:
            if policy.kv_window is not None:
                raise ValueError(f"kv_window needs a drafter that runs on the built-in decoder, but {reason}")
            return ForwardDrafter(draft, aligner, policy, config.batch)
        if draft.device != self.device:
            backend = backends.choose(config.backend, draft.device)
        attention = backends.choose_attention(config.attention, backend, draft.device)
        decoder = _decoder(draft.model, backend, config.batch, capacity, policy.kv_window is not None)
        return DecoderDrafter(draft, aligner, policy, decoder, attention)


def _decoder(model: Any, backend: Backend, batch: int, capacity: int, keeps_text: bool) -> Decoder:
    weights = layers.borrow(model)
    return Decoder(weights, backend, KVCache(weights, batch, capacity, persistent=keeps_text))
