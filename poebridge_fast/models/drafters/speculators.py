"""The wrapper that vLLM's speculators library puts around a drafter's config, as RedHatAI's have it."""

from transformers import PretrainedConfig

from ..checkpoints.checkpoint import Checkpoint
from . import trained_network
from .trained_network import Settings

_ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
    "dflash2": "DFlash2DraftModel",
    "eagle3": "Eagle3DraftModel",
}
# For the entries that a config leaves out. speculators saves every entry that it knows, so such a config is
# older than that entry. Its DSpark now defaults to sample_from_anchor, but vLLM reads an absent one as false.
_BLOCK = {"block_size": 8, "sample_from_anchor": False, "sliding_window_non_causal": False}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
_DEFAULTS: dict[str, Settings] = {
    "dflash": _BLOCK,
    "dspark": _BLOCK | {"markov_rank": 256},
    "dflash2": _BLOCK | _SELECTOR | {"sliding_window_non_causal": True},
    "eagle3": {},
}
# The wrapper's own entries, and those that any config of transformers' can have.
_WRAPPING = {"transformer_layer_config", "speculators_config", "speculators_model_type", "model_type"}
_WRAPPING |= {"auto_map", "torch_dtype", "tie_word_embeddings", "use_cache", *PretrainedConfig().to_dict()}


def unwrapped(checkpoint: Checkpoint) -> Settings:
    """Its config in z-lab's layout, or for EAGLE-3 in SpecForge's. Any other is returned as it is."""
    outer = checkpoint.settings
    if "speculators_model_type" not in outer:
        return outer
    kind, layer = outer["speculators_model_type"], outer.get("transformer_layer_config")
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        raise ValueError(
            f"{checkpoint.name} cannot be a drafter: its speculators_model_type is {kind!r}, "
            f"which is not one of {', '.join(_ARCHITECTURES)}"
        )
    if not isinstance(layer, dict):
        raise checkpoint.damaged("config.json", "its transformer_layer_config is no JSON object")
    own = _DEFAULTS[kind] | {name: value for name, value in outer.items() if name not in _WRAPPING}
    settings = {"model_type": "qwen3"} | layer
    settings |= {
        "architectures": [_ARCHITECTURES[kind]],
        "dtype": outer.get("dtype") or outer.get("torch_dtype"),
        "draft_vocab_size": own.pop("draft_vocab_size", None),
        "own_embedding": None,
        "own_head": None,
        "unscaled_embedding": True,  # it is trained on the embedding's weights, even where Gemma scales them
        "reads_before_norm": True,  # vLLM gives it the states
    }
    settings.pop("torch_dtype", None)
    if settings["model_type"] != "qwen3":  # only Qwen3's config has a switch for its window
        settings["use_sliding_window"] = "sliding_attention" in (layer.get("layer_types") or ())
    try:
        return settings | (_eagle(own) if kind == "eagle3" else _block(own, settings))
    except ValueError as error:
        raise checkpoint.damaged("config.json", error) from error


def _eagle(own: Settings) -> Settings:
    name = "eagle_aux_hidden_state_layer_ids"
    if own.get(name) is not None:
        own[name] = list(trained_network.layer_numbers(name, own[name], first=1))
    return {"eagle_config": own}


def _block(own: Settings, settings: Settings) -> Settings:
    name = "aux_hidden_state_layer_ids"
    own["target_layer_ids"] = list(trained_network.layer_numbers(name, own.pop(name, None), first=1))
    if own.pop("sliding_window_non_causal"):
        own["is_causal"] = False
    found = {"dflash_config": own, "model_type": "qwen3"}  # whichever config gives its layers' sizes
    if settings["model_type"] != "qwen3" and settings.get("head_dim") is None:  # Qwen3's has another default
        width, heads = (
            trained_network.count(settings, name) for name in ("hidden_size", "num_attention_heads")
        )
        return found | {"head_dim": width // heads}
    return found
