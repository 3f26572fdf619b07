"""A model's route, turned into the `Target` that runs it."""

from typing import Any

from .. import backends
from ..backends import Backend
from ..engine.interfaces import EngineConfig, HiddenStateReader, Target
from .decoder import native_target, target
from .decoder.cache import Room
from .decoder.native_decoder import decoder_for, runs_natively
from .decoder.native_target import NativeTarget
from .decoder.target import DecoderTarget
from .fallback.forward_target import ForwardTarget
from .fallback.route import Route
from .families import BY_MODEL_TYPE
from .families.borrowing import borrow, device_of


def target_of(
    model: Any,
    route: Route,
    config: EngineConfig,
    capacity: int,
    backend: Backend,
    reader: HiddenStateReader | None = None,
    length: int = 0,  # as for `borrow`
    is_drafter: bool = False,
) -> Target:
    if route.own_forward is not None:
        return ForwardTarget(
            model, reader, takes_mask=route.best_path is None, reads_whole=bool(route.switches)
        )
    attention, weights = (
        backends.choose_attention(config.attention, backend, device_of(model)),
        borrow(model, length),
    )
    is_native = runs_natively(weights, backend, config.attention)
    room = room_for(
        model, Room.of(config, capacity), config.max_rows, config.max_chunk, is_native, is_drafter
    )
    decoder = decoder_for(weights, backend, room, config.attention)
    return (NativeTarget if is_native else DecoderTarget)(
        decoder, attention, reader, _lead(config.max_rows, config.max_chunk)
    )


def room_for(
    model: Any, room: Room, max_rows: int, max_chunk: int, is_native: bool, is_drafter: bool
) -> Room:
    """With what the rounds need of a model that can score them."""
    room = room._replace(round_rows=max(max_rows, max_chunk))
    if is_drafter or not BY_MODEL_TYPE[model.config.model_type].keeps_only_windows:
        return room
    piece = (native_target if is_native else target).PREFILL_TOKENS
    return room._replace(sliding_rows=max(piece, 2 * _lead(max_rows, max_chunk)))


def _lead(max_rows: int, max_chunk: int) -> int:
    return max_rows + 2 * max_chunk
