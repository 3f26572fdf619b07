"""What the formats of drafters that are trained for one target share: checks, modules and loading.

These layouts load. "speculators" is the wrapper of RedHatAI's checkpoints.

    block      DFlash with full, sliding or causal layers, from z-lab, JetSpec, DeepSpec and speculators
    dspark     DeepSpec, SpecForge and speculators
    dflash2    z-lab and speculators
    eagle3     its authors', SpecForge, DeepSpec and speculators
    mtp        the `mtp.*` tensors of Qwen3.5 and its successors

A drafter is refused if the target's width, depth or vocabulary is not the one that it was made for.
DeepSpec's have their own embedding and head, which adds 2.5 GB for Qwen3-8B, and for Gemma 4 they have that
model's layers. A head may cover only some of the target's tokens (`draft_vocab_size` and `d2t`), and leaves
the others to the target. Notes from training in a config, such as `num_anchors`, are ignored. On a CPU,
dflash2 uses the native matmuls, but PyTorch for the rest.

Relatives that need other arithmetic are refused by name:

- other `architectures` or `speculators_model_type` values, such as Domino, P-EAGLE and DeepSpec's EAGLE-3
  for Gemma 4;
- scales, a partial rotary embedding in Llama's or Qwen3's layers, and a width that is not the target's;
- caps, but for that of the logits in z-lab's and DeepSpec's block drafters;
- unknown tensors, and unknown entries in `dflash_config`, `eagle_config` or the wrapper;
- DSpark with a "gated" or "rnn" Markov head;
- EAGLE-3 with several layers, or `norm_output` outside speculators' wrapper.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, Qwen3PreTrainedModel
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import Dtype, load_model
from ..fallback.abilities import STATIC_ROPES
from ..families import BY_MODEL_TYPE
from ..weights.formats import Quantized

Settings = dict[str, Any]


class Parts(NamedTuple):
    """transformers' classes for the modules of one `model_type`."""

    layer: Any
    norm: Any = qwen3.Qwen3RMSNorm
    rotary: Any = qwen3.Qwen3RotaryEmbedding
    scales_embedding: bool = False


PARTS = {
    "llama": Parts(llama.LlamaDecoderLayer),
    "qwen3": Parts(qwen3.Qwen3DecoderLayer),
    "qwen3_5_text": Parts(
        qwen3_5.Qwen3_5DecoderLayer, qwen3_5.Qwen3_5RMSNorm, qwen3_5.Qwen3_5TextRotaryEmbedding
    ),
    "qwen3_5_moe_text": Parts(
        moe.Qwen3_5MoeDecoderLayer, moe.Qwen3_5MoeRMSNorm, moe.Qwen3_5MoeTextRotaryEmbedding
    ),
    "gemma4_text": Parts(
        gemma4.Gemma4TextDecoderLayer, gemma4.Gemma4RMSNorm, gemma4.Gemma4TextRotaryEmbedding, True
    ),
}

# Notes from training, on which no logit depends.
_NOTES = re.compile(
    r"num_target_layers|(num|max)_anchors|ttt_length|lr|learning_rate|seed|.*requires_grad|.*name_or_path"
    r"|(.*_)?(loss|train|training|decay|gamma|alpha|epochs?|dataset|version|confidence_head)(_.*)?"
)
# Relatives turn these on, at either level of the config.
_SWITCHES = re.compile(
    r"projector_type|shift_label|draft_shift|use_swa|no_rope_layers|kv_lora_rank|parallel_drafting"
    r"|.*softcap.*"
)
_SCALES = re.compile(r".*(scale|multiplier)|partial_rotary_factor")
# Stored for training, or for deciding how many drafts to verify, which a tree does by their probabilities.
_UNUSED = r"^(confidence_head|verifier_norm|verifier_lm_head)\."
_TOKEN_MAPS = r"^(d2t|t2d)$"


def departures(
    settings: Settings, own: Settings, known: Mapping[str, Collection[Any] | None]
) -> Iterator[str]:
    """The entries that ask for arithmetic which is not implemented.

    `own` is the format's part of the config, where no unknown entry may be on. `known` holds the values that
    each known entry may have, or None for any.
    """
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if (kind := rope.get("rope_type") or rope.get("type") or "default") not in STATIC_ROPES:
        yield f"rope_type={kind!r}"
    for kind in sorted(set(settings.get("layer_types") or ()) - {"full_attention", "sliding_attention"}):
        yield f"{kind} in its layer_types"
    if any(isinstance(each, dict) for each in rope.values()):
        yield "rope_parameters for each type of layer"
    known = {"hidden_act": ["silu"], "target_hidden_size": [None, settings.get("hidden_size")], **known}
    # An mrope_section changes nothing, since a text's position is the same on every axis.
    rotary = {name: rope[name] for name in ("partial_rotary_factor",) if name in rope}
    for name, value in (settings | rotary | own).items():
        if name in known:
            is_on = (values := known[name]) is not None and value not in values
        elif _NOTES.fullmatch(name):
            is_on = False
        elif _SCALES.fullmatch(name):
            is_on = value not in (None, 1)
        else:
            is_on = bool(value and (name in own or _SWITCHES.fullmatch(name)))
        if is_on:
            yield f"{name}={value!r}"


def refuse(name: str, family: str, found: Iterable[str]) -> None:
    if found := list(found):
        raise ValueError(
            f"{name} cannot be a drafter: it needs other arithmetic than {family}'s, "
            f"since it has {', '.join(found)}"
        )


def count(settings: Mapping[str, Any], name: str, least: int = 1) -> int:
    if type(value := settings.get(name)) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return value


def layer_numbers(name: str, value: Any, first: int = 0) -> tuple[int, ...]:
    """From a list in which `first` stands for the first layer's output. The embedding's becomes -1."""
    if not (isinstance(value, list) and value and all(type(i) is int and i >= first - 1 for i in value)):
        raise ValueError(f"{name} must be a list of layer numbers, not {value!r}")
    return tuple(i - first for i in value)


class TrainedModel(Qwen3PreTrainedModel):
    """The modules that every format has. There is no `forward`: a decoder runs them.

    Without an embedding or a head of its own, it uses the target's.
    """

    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = [_UNUSED, _TOKEN_MAPS]
    token_ids: Tensor | None  # the target's id for each row of a reduced head

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, size = config.hidden_size, getattr(config, "draft_vocab_size", None) or config.vocab_size
        self.is_reduced, self.vocab_size = size != config.vocab_size, size
        self.parts = parts = PARTS[config.model_type]
        self.norm, self.rotary_emb = parts.norm(width, config.rms_norm_eps), parts.rotary(config)
        has_head = self.is_reduced or getattr(config, "own_head", False)
        has_embedding = getattr(config, "own_embedding", False)
        self.embed_tokens = nn.Embedding(config.vocab_size, width) if has_embedding else None
        if self.embed_tokens is not None and parts.scales_embedding:
            self.embed_tokens.embed_scale = nn.Buffer(torch.tensor(width**0.5), persistent=False)
        self.lm_head = nn.Linear(width, size, bias=False) if has_head else None
        self.register_buffer("token_ids", None, persistent=False)

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def target_layers(self, depth: int) -> tuple[int, ...]:
        """Those that it reads, of a target with this many. Layer i is `hidden_states[i + 1]`."""
        raise NotImplementedError

    def misfit(self, model: Any) -> str | None:
        """How this target differs from the one that the drafter was made for; None if in nothing known."""
        config, target = self.config, model.config.get_text_config()
        for ours, theirs in (
            ("hidden_size", "hidden_size"),
            ("num_target_layers", "num_hidden_layers"),
            ("vocab_size", "vocab_size"),
        ):
            if (expected := getattr(config, ours, None)) not in (
                None,
                found := getattr(target, theirs, None),
            ):
                return f"it expects {theirs}={expected}, but the target has {found}"
        if (width := getattr(model.get_output_embeddings(), "in_features", None)) not in (
            None,
            config.hidden_size,
        ):
            return f"it expects a head of width {config.hidden_size}, but the target's is {width}"
        depth = target.num_hidden_layers
        for layer in self.target_layers(depth):
            if not -1 <= layer < depth:
                return f"it reads layer {layer}, but the target has {depth}"
            if layer == depth - 1 and getattr(config, "reads_before_norm", False):
                return f"it reads layer {layer} before any norm, which the target's last layer does not give"
        return None


def load(
    network: type[TrainedModel],
    settings: Settings,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: Dtype,
    form: Quantized | None,
) -> Any:
    """An `own_embedding` or `own_head` of None in the settings means: if the checkpoint stores one."""
    stored = {} if device.type == "meta" else checkpoint.stored_tensors()
    settings = settings | {"tie_word_embeddings": False}
    for name, tensor in (("own_embedding", "embed_tokens.weight"), ("own_head", "lm_head.weight")):
        if settings.get(name, False) is None:
            settings[name] = tensor in stored
    try:
        if settings.get("draft_vocab_size") is not None:
            count(settings, "draft_vocab_size")
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    except Exception as error:  # its validation errors share no narrower class
        raise checkpoint.damaged("config.json", error) from error
    checkpoint.read_apart |= {name for name in stored if re.search(_UNUSED, name)}
    maps: dict[str, Tensor] = {
        name: checkpoint.tensor(name, stored[name]) for name in ("d2t", "t2d") if name in stored
    }
    if maps and settings.get("draft_vocab_size") is None:
        raise checkpoint.damaged("config.json", f"it has no draft_vocab_size, but {min(maps)} is stored")
    model = load_model(network, checkpoint, device, dtype, form, config=config)
    if model.parts.scales_embedding and device.type != "meta":  # Qwen3's loading leaves Gemma's buffers unset
        BY_MODEL_TYPE[config.model_type].make_buffers(model, device)
    if model.is_reduced:
        rows = torch.arange(model.vocab_size)
        is_unread = device.type == "meta"  # then only their number is known
        model.token_ids = rows if is_unread else _token_ids(checkpoint, rows, maps, config).to(device)
    return model


def _token_ids(checkpoint: Checkpoint, rows: Tensor, maps: dict[str, Tensor], config: Any) -> Tensor:
    """`d2t` holds each row's distance to its token, and `t2d` marks those tokens."""
    offsets, size = maps.get("d2t"), config.vocab_size
    if offsets is None or offsets.shape != rows.shape or offsets.is_floating_point():
        raise ValueError(f"{checkpoint.name} is incomplete: it needs a d2t of {len(rows)} integers")
    ids = rows + offsets
    marked = torch.isin(torch.arange(size), ids)
    if marked.sum() != len(ids):
        raise checkpoint.damaged("d2t", f"it must give {len(ids)} different tokens below {size}")
    if "t2d" in maps and not torch.equal(maps["t2d"].bool(), marked):
        raise checkpoint.damaged("d2t", "it gives other tokens than t2d marks")
    return ids
