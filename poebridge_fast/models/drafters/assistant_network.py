"""The format of Gemma 4's assistants: what their configs must say, and which targets they fit."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.folder import ASSISTANT_TYPES
from ..checkpoints.loading import Dtype, load_model
from ..fallback.abilities import STATIC_ROPES
from ..weights.formats import Quantized
from . import trained_network

NAME = "a Gemma 4 assistant"
_ORDER = "masked_embedding.token_ordering"


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.settings["model_type"] in ASSISTANT_TYPES


def load(checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None) -> Any:
    try:
        config = checkpoint.files.config()
        found = list(departures(config))
    except Exception as error:  # its validation errors share no narrower class
        raise checkpoint.damaged("config.json", error) from error
    trained_network.refuse(checkpoint.name, NAME, found)
    checkpoint.read_apart.add(_ORDER)
    model = load_model(transformers.AutoModelForCausalLM, checkpoint, device, dtype, form, config=config)
    if model.masked_embedding is not None and device.type != "meta":
        stored, tokens = checkpoint.stored_tensors().get(_ORDER), torch.arange(model.vocab_size)
        order = tokens[:0] if stored is None else checkpoint.tensor(_ORDER, stored).long()
        if not torch.equal(order.sort().values, tokens):
            raise checkpoint.damaged(_ORDER, "it must hold each token once")
        model.masked_embedding.token_ordering = order.to(device)
    return model


def departures(config: Any) -> Iterator[str]:
    """The entries that ask for arithmetic which is not implemented."""
    text = config.get_text_config()
    if text.hidden_activation != "gelu_pytorch_tanh":
        yield f"hidden_activation={text.hidden_activation!r}"
    for kind in sorted(set(text.layer_types)):
        if (rope := text.rope_parameters[kind]["rope_type"]) not in STATIC_ROPES:
            yield f"rope_type={rope!r}"
    count, chosen = config.num_centroids, config.centroid_intermediate_top_k
    if config.use_ordered_embeddings and (not 0 < chosen <= count or text.vocab_size % count):
        yield f"centroid_intermediate_top_k={chosen} of num_centroids={count} for {text.vocab_size} tokens"


def source(target: Any, kind: str) -> int:
    """The target's last layer of this type that has keys and values of its own; -1 if there is none."""
    own = target.layer_types[: target.num_hidden_layers - target.num_kv_shared_layers]
    return max((index for index, each in enumerate(own) if each == kind), default=-1)


def misfit(config: Any, target: Any) -> str | None:
    """As `TrainedModel.misfit`, from an assistant's config and the target's text config."""
    text = config.get_text_config()
    if not target.model_type.startswith("gemma4"):
        return f"it expects a Gemma 4, but the target is a {target.model_type}"
    sizes = [
        ("hidden_size", config.backbone_hidden_size, target.hidden_size),
        ("vocab_size", text.vocab_size, target.vocab_size),
        ("sliding_window", text.sliding_window, target.sliding_window),
    ]
    for index, kind in enumerate(text.layer_types):
        if (layer := source(target, kind)) < 0:
            return f"it reads a layer of {kind}, but the target has none"
        ours, theirs = text.per_layer_config[index], target.per_layer_config[layer]
        if ours.num_attention_heads % theirs.num_key_value_heads:
            return f"its {ours.num_attention_heads} heads cannot share {theirs.num_key_value_heads} key heads"
        sizes.append(("head_dim", ours.head_dim, theirs.head_dim))
    unequal = (f"it expects {name}={x}, but the target has {y}" for name, x, y in sizes if x != y)
    return next(unequal, None)
