"""A target and its drafter, matched: the `Models` that an engine is built from."""

import weakref
from typing import Any

from .. import backends
from ..backends import Backend
from ..engine.interfaces import Drafter, EngineConfig, Head, Observer, Target
from ..engine.request import Request
from . import dflash, families, layers, route
from .decoder import Decoder
from .drafters.block import BlockDrafter
from .drafters.causal import CausalDrafter
from .drafters.checkpoint import (
    BlockDraftModel,
    CausalDraftModel,
    DraftModel,
    MaskedDraftModel,
    TokenDraftModel,
)
from .drafters.masked import DecoderDrafter, ForwardDrafter
from .drafters.native_causal import NativeCausalDrafter
from .forward_target import ForwardTarget
from .layers import device_of
from .native_decoder import NativeDecoder, decoder_for
from .native_target import NativeTarget
from .route import Reading, Route
from .target import DecoderTarget
from .vocabulary import Aligner, Vocabulary, end_ids

STEP_OVERHEAD = 0.02  # of a drafter's step, beside reading its weights, as a share of the target's pass


def check_pair(model: Any, draft: DraftModel, request: Request) -> None:
    """What can be refused before any model runs."""
    if draft.dtype.itemsize == 1 and not hasattr(draft.model, "hf_quantizer"):
        raise ValueError(
            f"draft_model is in {draft.dtype}, which has no scales: load it with quantize='fp8' instead"
        )
    if isinstance(draft, MaskedDraftModel):
        if min(lookahead := request.options.max_lookahead, request.max_new_tokens) >= draft.context:
            raise ValueError(
                f"max_lookahead={lookahead} leaves no room for text "
                f"in the drafter's {draft.context} positions"
            )
    elif isinstance(draft, BlockDraftModel):
        if (reason := dflash.misfit(draft.model.config, model)) is not None:
            raise ValueError(f"this block drafter was made for another target: {reason}")
        if draft.device != device_of(model):
            raise ValueError(
                f"a block drafter uses the target's embedding and head, so it must be on {device_of(model)}, "
                f"not on {draft.device}"
            )
    elif request.max_length > (positions := families.position_limit(draft.model) or request.max_length):
        raise ValueError(
            f"the prompt and max_new_tokens come to {request.max_length} tokens, "
            f"past the causal drafter's {positions} positions; lower max_new_tokens"
        )


def read_drafter(draft: DraftModel) -> Reading:
    """`route.read`, for any kind. Its `borrowed` also holds what the vocabulary's matching depends on."""
    if isinstance(draft, BlockDraftModel):  # it has no other way than our decoder
        return Reading(Route(), route.places(draft.parameters()), None)
    reading = route.read(draft.model, causal=isinstance(draft, CausalDraftModel))
    if reading.route.one_token is not None:
        raise ValueError(f"this causal LM cannot be a drafter, since {reading.route.one_token}")
    context = draft.context if isinstance(draft, MaskedDraftModel) else None
    return reading._replace(borrowed=(reading.borrowed, end_ids(draft.model, draft.tokenizer), context))


class Pair:
    """It decides which path each model takes, and keeps neither alive.

    It is good until a model's weights are replaced or moved, or its modules change.
    """

    def __init__(
        self, model: Any, draft: DraftModel | None, vocabulary: Vocabulary, ends: frozenset[int]
    ) -> None:
        self.device = device_of(model)
        self.head = Head(vocabulary.size, vocabulary.width, vocabulary.unused_ids)
        self.target_route = route.read(model).route
        self.drafter_route = Route() if draft is None else read_drafter(draft).route
        self.scores_trees = self.target_route.best_path is None
        self.draft_share = 0.0 if draft is None else STEP_OVERHEAD + _bytes(draft) / _bytes(model)
        self._model, self._draft = weakref.ref(model), None if draft is None else weakref.ref(draft)
        self._aligner = Aligner(vocabulary, ends, draft) if isinstance(draft, TokenDraftModel) else None
        self.lacking = () if self._aligner is None else self._aligner.lacking

    def target(
        self, config: EngineConfig, capacity: int, backend: Backend, observer: Observer | None
    ) -> Target:
        return _target(self._model(), self.target_route, config, capacity, backend, observer)

    def drafter(self, config: EngineConfig, capacity: int, backend: Backend) -> Drafter:
        draft, aligner, policy = self._draft and self._draft(), self._aligner, config.draft_policy
        assert isinstance(draft, DraftModel), "this pair has no drafter, or it has been deleted"
        if draft.device != self.device:
            backend = backends.choose(config.backend, draft.device)
        attention = backends.choose_attention(config.attention, backend, draft.device)
        vocab = self.head.size
        if isinstance(draft, BlockDraftModel):
            on_decoder = self.target_route.own_forward is None
            return BlockDrafter(draft, self._model(), on_decoder, vocab, config, capacity, backend, attention)
        assert aligner is not None
        if isinstance(draft, CausalDraftModel):
            network = _target(draft.model, self.drafter_route, config, capacity, backend, None)
            branches = self.scores_trees and self.drafter_route.best_path is None
            kind = NativeCausalDrafter if isinstance(network, NativeTarget) else CausalDrafter
            return kind(draft, network, branches, aligner, vocab, config, capacity, backend)
        assert isinstance(draft, MaskedDraftModel)
        if (reason := self.drafter_route.own_forward) is not None:
            if policy.kv_window is not None:
                raise ValueError(f"kv_window needs a drafter that runs on the built-in decoder, but {reason}")
            return ForwardDrafter(draft, aligner, policy, config.batch)
        decoder = _decoder(draft.model, backend, config, capacity, policy.kv_window is not None)
        return DecoderDrafter(draft, aligner, policy, decoder, attention)


def _target(
    model: Any, way: Route, config: EngineConfig, capacity: int, backend: Backend, observer: Observer | None
) -> Target:
    if way.own_forward is not None:
        return ForwardTarget(model, observer, takes_mask=way.best_path is None)
    attention = backends.choose_attention(config.attention, backend, device_of(model))
    decoder = _decoder(model, backend, config, capacity, True)
    return (NativeTarget if isinstance(decoder, NativeDecoder) else DecoderTarget)(
        decoder, attention, observer
    )


def _decoder(model: Any, backend: Backend, config: EngineConfig, capacity: int, keeps_text: bool) -> Decoder:
    return decoder_for(layers.borrow(model), backend, config.batch, capacity, keeps_text, config.attention)


def _bytes(model: Any) -> int:
    return sum(p.nbytes for p in model.parameters())
