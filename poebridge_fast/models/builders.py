"""A model's route, turned into the decoder or the `Target` that runs it."""

from typing import Any

from .. import backends
from ..backends import Backend
from ..engine.interfaces import EngineConfig, HiddenStateReader, Target
from .decoder import layers
from .decoder.decoder import Decoder
from .decoder.native_decoder import NativeDecoder, decoder_for
from .decoder.native_target import NativeTarget
from .decoder.target import DecoderTarget
from .fallback.forward_target import ForwardTarget
from .fallback.route import Route


def target_of(
    model: Any,
    route: Route,
    config: EngineConfig,
    capacity: int,
    backend: Backend,
    reader: HiddenStateReader | None = None,
    length: int = 0,  # as for `layers.borrow`
) -> Target:
    if route.own_forward is not None:
        return ForwardTarget(
            model, reader, takes_mask=route.best_path is None, reads_whole=bool(route.switches)
        )
    attention = backends.choose_attention(config.attention, backend, layers.device_of(model))
    decoder = decoder_of(model, config, capacity, backend, length=length)
    return (NativeTarget if isinstance(decoder, NativeDecoder) else DecoderTarget)(decoder, attention, reader)


def decoder_of(
    model: Any,
    config: EngineConfig,
    capacity: int,
    backend: Backend,
    keeps_text: bool = True,
    length: int = 0,
) -> Decoder:
    return decoder_for(
        layers.borrow(model, length), backend, config.slots, capacity, keeps_text, config.attention
    )
