"""EAGLE-3's format (arXiv 2503.01840): what its config must say, and the modules of its weights.

Its authors and SpecForge save a Llama's config with a `draft_vocab_size`, DeepSpec saves a Qwen3's, and
speculators wraps either. A sliding layer sees keys less than W positions before each row, whereas
speculators' training counts W from the root of the drafts.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from ..checkpoints.checkpoint import Checkpoint
from . import speculators, trained_network
from .trained_network import Settings, TrainedModel

_DEEPSPEC = "Qwen3Eagle3Model"
_LLAMAS = ("LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
# The entries that it knows, and their values; None allows any.
_KNOWN: dict[str, Collection[Any] | None] = {_LAYERS: None, "num_hidden_layers": [1]}
_KNOWN |= dict.fromkeys((*_NORMS, "use_sliding_window"), (None, False, True))
_KNOWN |= {"mlp_bias": [None, False]}
_KNOWN |= dict.fromkeys(
    ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)
)


@dataclass(frozen=True)
class EagleShape:
    target_layers: tuple[int, ...] | None  # None: an early, the middle and a late one
    window: int | None  # as in `Layer`
    norm_before_fc: bool  # of the joined states
    fc_norm: bool  # of each layer's states
    norm_before_residual: bool  # the residual begins as the normalised feature
    norm_output: bool  # a child's feature is its parent's output after the final norm

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "EagleShape":
        """Raises a ValueError that names the field."""
        own = settings["eagle_config"]
        layers = None if own.get(_LAYERS) is None else trained_network.layer_numbers(_LAYERS, own[_LAYERS])
        kinds = settings.get("layer_types")
        slides = "sliding_attention" in kinds if kinds else settings.get("use_sliding_window")
        has_window = slides and settings.get("sliding_window") is not None
        window = trained_network.count(settings, "sliding_window") if has_window else None
        return cls(layers, window, *(bool(own.get(name, settings.get(name))) for name in _NORMS))


def settings_of(checkpoint: Checkpoint) -> Settings | None:
    """Its config in SpecForge's layout; None if it is no EAGLE-3. Raises if it is one that cannot run."""
    settings = speculators.unwrapped(checkpoint)
    architecture = ", ".join(settings.get("architectures") or _LLAMAS[:1])
    if "draft_vocab_size" not in settings and "Eagle3" not in architecture:
        return None
    if not isinstance(own := settings.get("eagle_config") or {}, dict):
        raise checkpoint.damaged("config.json", "its eagle_config is no JSON object")
    is_wrapped = settings is not checkpoint.settings
    trained_network.refuse(checkpoint.name, "EAGLE-3", _departures(settings, own, architecture, is_wrapped))
    is_deepspecs = architecture == _DEEPSPEC
    try:
        if is_deepspecs:
            own = {
                _LAYERS: list(
                    trained_network.layer_numbers("target_layer_ids", settings.get("target_layer_ids"))
                )
            }
        elif own.get(_LAYERS) is None and settings.get(_LAYERS) is not None:  # here it counts as vLLM does
            own = own | {_LAYERS: list(trained_network.layer_numbers(_LAYERS, settings[_LAYERS], first=1))}
        settings = settings | {
            "eagle_config": own,
            "model_type": "llama" if architecture in _LLAMAS else settings["model_type"],
            "own_embedding": is_deepspecs or None,
            "own_head": True,
            "reads_before_norm": True,
        }
        EagleShape.of(settings)
    except ValueError as error:
        raise checkpoint.damaged("config.json", error) from error
    return settings


def _departures(settings: Settings, own: Settings, architecture: str, is_wrapped: bool) -> Iterator[str]:
    known = dict(_KNOWN)
    if architecture not in _LLAMAS:  # those have a Llama's layer, whatever their model_type
        known["model_type"] = ["llama", "qwen3"]
    if not is_wrapped:
        known["norm_output"] = [None]  # SpecForge and speculators mean different things by it
        if architecture not in (*_LLAMAS, _DEEPSPEC):
            yield f"the architecture {architecture}"
    yield from trained_network.departures(settings, own, known)


class EagleModel(TrainedModel):
    """One layer, whose attention reads a token's embedding beside a feature of the position before."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.shape, width, eps = EagleShape.of(vars(config)), config.hidden_size, config.rms_norm_eps
        read = len(self.target_layers(0))
        if self.shape.norm_before_fc:
            self.input_norm = Qwen3RMSNorm(read * width, eps)
        if self.shape.fc_norm:
            self.fc_norm = nn.ModuleList(Qwen3RMSNorm(width, eps) for _ in range(read))
        self.fc = nn.Linear(read * width, width, bias=False)

        layer = self.parts.layer(config, 0)
        layer.hidden_norm, attention = Qwen3RMSNorm(width, eps), layer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                attention,
                name,
                nn.Linear(2 * width, getattr(attention, name).out_features, config.attention_bias),
            )
        self.layers: Any
        if getattr(config, "is_midlayer", False):  # as its authors name it
            self.midlayer, self.layers = layer, [layer]
        else:
            self.layers = nn.ModuleList([layer])
        self.post_init()

    def target_layers(self, depth: int) -> tuple[int, ...]:
        return self.shape.target_layers or (1, depth // 2 - 1, depth - 4)
