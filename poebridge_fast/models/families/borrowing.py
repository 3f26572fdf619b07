"""A loaded model of one of the families, as the decoder's `Weights`."""

from typing import Any

import torch

from ..decoder.layers import EmbeddingAndHead, Weights
from ..weights.modules import embedding_scale
from . import BY_MODEL_TYPE, body_of
from .lender import Lender, eps_of


def device_of(model: Any) -> torch.device:
    """Where a model computes. Offloaded weights lie on the meta device."""
    return next((p.device for p in model.parameters() if p.device.type != "meta"), torch.device("cpu"))


def embedding_and_head(model: Any) -> EmbeddingAndHead:
    lend = Lender(body_of(model))
    return EmbeddingAndHead(lend.embedding(lend.body.embed_tokens), lend.linear(model.lm_head))


def borrow(model: Any, length: int = 0) -> Weights:
    """`length` is that of the texts. It matters only to a rotary embedding that switches with it."""
    return borrow_body(body_of(model), embedding_and_head(model), length)


def borrow_body(body: Any, tokens: EmbeddingAndHead, length: int = 0) -> Weights:
    family = BY_MODEL_TYPE[body.config.model_type]
    return family.weights(Lender(body, family.zero_centred_norms, family.activation), tokens, length)


def constants(model: Any) -> Any:
    """The values that `borrow` copies, beside modules' settings. When they change, so must an engine."""
    body = body_of(model)
    config, family = body.config, BY_MODEL_TYPE[body.config.model_type]
    rotaries, depth = family.rotaries(body), min(config.num_hidden_layers, len(body.layers))
    scales = [embedding_scale(module) for module in body.children()]
    tensors = (*scales, *(each.inverse_frequencies for each in rotaries))
    return (
        [x.tolist() for x in tensors if x is not None and not x.is_meta],
        [float(each.scale) for each in rotaries],
        [family.window(config, index) for index in range(depth)],
        repr([vars(config).get(name) for name in family.config_fields]),
        eps_of(body.norm),
    )
