"""DFlash's format (z-lab, arXiv 2602.06036), and its relatives JetSpec, DSpark and DFlash 2.

Here are what their configs must say, and the modules of their weights.

Layer i in `target_layer_ids` is transformers' `hidden_states[i + 1]`, so the last layer's comes after the
final norm. speculators counts from one higher. A sliding layer sees keys less than W positions before each
row, as in z-lab's code, whereas speculators' training counts W from the block's start. DSpark's confidence
head is not read, because a tree chooses its nodes by their probabilities.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ...config import MAX_WINDOW
from ..checkpoints.checkpoint import Checkpoint
from . import speculators, trained_network
from .trained_network import Settings, TrainedModel

_GEMMA, _DFLASH2 = "Gemma4DSparkModel", "DFlash2DraftModel"
_DEEPSPEC = ("Qwen3DSparkModel", _GEMMA)
_DSPARK = (*_DEEPSPEC, "DSparkDraftModel")
_CAP, _GLOBAL = "final_logit_softcapping", "full_attention"
_CAUSAL = ("is_causal", "causal_head", "causal")  # z-lab's, JetSpec's and vLLM's names for one switch
_SELECTOR = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
# The entries that each architecture knows, and their values; None allows any.
_Known = dict[str, Collection[Any] | None]
_COMMON: _Known = dict.fromkeys(("block_size", "mask_token_id", "target_layer_ids"))
_COMMON |= dict.fromkeys((*_CAUSAL, "sample_from_anchor"), (None, False, True))
_COMMON |= {"model_type": ["qwen3"], "attention_mode": ["gqa", "mha"]}
_MARKOV: _Known = {
    "markov_rank": None,
    "markov_head_type": [None, "vanilla"],
    "projector_type": [None, "dspark"],
}
_KNOWN = {"DFlashDraftModel": _COMMON, _DFLASH2: _COMMON | dict.fromkeys(_SELECTOR)}
_KNOWN |= dict.fromkeys(_DSPARK, _COMMON | _MARKOV)
_KNOWN[_GEMMA] = _KNOWN[_GEMMA] | {
    "model_type": ["gemma4_text", "gemma4_unified_text"],
    "hidden_activation": ["gelu_pytorch_tanh"],
    "use_bidirectional_attention": [None, "vision"],
    "enable_moe_block": [None, False],
    "hidden_size_per_layer_input": [0],
    "num_kv_shared_layers": [0],
}


class SelectorShape(NamedTuple):
    """DFlash 2's."""

    taps: int  # of a convolution
    group: int  # the channels that share a row's own part of its kernel
    rank: int
    candidates: int  # for each position


@dataclass(frozen=True)
class BlockShape:
    block_size: int  # the anchor included
    mask_id: int  # a row of the embedding
    target_layers: tuple[int, ...]
    from_anchor: bool  # each row predicts the position after its own, so the anchor's drafts too
    causal: bool | None  # inside the block; None: only in sliding layers
    markov_rank: int  # DSpark's; 0 without that head
    selector: SelectorShape | None
    logit_cap: float | None  # before DSpark's head adds to them

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "BlockShape":
        """Raises a ValueError that names the field."""
        own, architecture = {**settings, **settings["dflash_config"]}, _architecture(settings)
        size, is_dspark = own.get("block_size"), architecture in _DSPARK
        if type(size) is not int or not 2 <= size <= MAX_WINDOW:
            raise ValueError(f"block_size must be an integer from 2 to {MAX_WINDOW}, not {size!r}")
        from_anchor, cap = own.get("sample_from_anchor"), own.get(_CAP)
        if cap is not None and not (type(cap) in (int, float) and cap >= 0):
            raise ValueError(f"{_CAP} must be a positive number, not {cap!r}")
        return cls(
            size,
            trained_network.count(own, "mask_token_id", 0),
            trained_network.layer_numbers("target_layer_ids", own.get("target_layer_ids")),
            is_dspark if from_anchor is None else from_anchor,
            next((own[name] for name in _CAUSAL if own.get(name) is not None), None),
            trained_network.count(own, "markov_rank", 0) if is_dspark else 0,
            _selector(own) if architecture == _DFLASH2 else None,
            cap or None,
        )

    @property
    def positions(self) -> int:
        """That a pass drafts."""
        return self.block_size - (not self.from_anchor)

    @property
    def kind(self) -> str:
        return "dflash2" if self.selector else "dspark" if self.markov_rank else "block"


def _architecture(settings: Mapping[str, Any]) -> str:
    return ", ".join(settings.get("architectures") or ["DFlashDraftModel"])


def _selector(own: Settings) -> SelectorShape:
    shape, size = (
        SelectorShape._make(trained_network.count(own, name) for name in _SELECTOR),
        own.get("vocab_size"),
    )
    if trained_network.count(own, "hidden_size") % shape.group:
        raise ValueError(f"conv_group_size must divide hidden_size, but it is {shape.group}")
    if shape.candidates > trained_network.count(own, "vocab_size"):
        raise ValueError(f"selector_top_k must be at most vocab_size, but it is {shape.candidates}")
    if own.get("draft_vocab_size") not in (None, size):
        raise ValueError("DFlash 2 has the target's whole vocabulary, so draft_vocab_size must be vocab_size")
    return shape


def settings_of(checkpoint: Checkpoint) -> Settings | None:
    """Its config in z-lab's layout; None if it is no block drafter. Raises if it is one that cannot run."""
    settings = speculators.unwrapped(checkpoint)
    if _architecture(settings) in _DEEPSPEC and "dflash_config" not in settings:
        settings = settings | {"dflash_config": {}, "own_embedding": True, "own_head": True}
        settings["reads_before_norm"] = True
    if "dflash_config" not in settings:
        return None
    if not isinstance(settings["dflash_config"], dict):
        raise checkpoint.damaged("config.json", "its dflash_config is no JSON object")
    if _architecture(settings) in _DSPARK:
        settings = {"own_embedding": None, "own_head": None} | settings
    is_wrapped = "speculators_model_type" in checkpoint.settings
    trained_network.refuse(checkpoint.name, "DFlash", _departures(settings, is_wrapped))
    if _architecture(settings) == _GEMMA:  # without what is refused, both of its model_types compute alike
        own = {"model_type": "gemma4_text", "rope_parameters": {_GLOBAL: _global_rope(settings)}}
        settings = {"hidden_size_per_layer_input": 0} | settings | own
    try:
        shape = BlockShape.of(settings)
        if settings.get("use_sliding_window") and settings.get("sliding_window") is not None:
            trained_network.count(settings, "sliding_window", shape.block_size)
    except ValueError as error:
        raise checkpoint.damaged("config.json", error) from error
    return settings


def shape_of(checkpoint: Checkpoint) -> BlockShape | None:
    settings = settings_of(checkpoint)
    return None if settings is None else BlockShape.of(settings)


def _departures(settings: Settings, is_wrapped: bool) -> Iterator[str]:
    if (architecture := _architecture(settings)) not in _KNOWN:
        yield f"the architecture {architecture}"
    known = _KNOWN.get(architecture, _COMMON) | ({} if is_wrapped else {_CAP: None})
    if architecture == _GEMMA:  # all its layers are global ones, with their rotary embedding
        if set(settings.get("layer_types") or ()) != {_GLOBAL}:
            yield f"layer_types={settings.get('layer_types')!r}"
        if not (rope := _global_rope(settings)):
            yield f"no rope_parameters for {_GLOBAL}"
        if rope.get("rope_type") == "proportional":
            known |= {"partial_rotary_factor": None}
        settings = settings | {"rope_parameters": rope}
    yield from trained_network.departures(settings, settings["dflash_config"], known)


def _global_rope(settings: Settings) -> Settings:
    return (settings.get("rope_parameters") or {}).get(_GLOBAL) or {}


class MarkovHead(nn.Module):
    """DSpark's: a position's logits gain `markov_w2(markov_w1(the token before it))`."""

    def __init__(self, tokens: int, rank: int, outputs: int) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = nn.Embedding(tokens, rank), nn.Linear(rank, outputs, bias=False)


class Convolution(nn.Module):
    """DFlash 2's kernels for before and after a sublayer: a fixed part, and one made from each row."""

    def __init__(self, width: int, shape: SelectorShape) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, shape.taps, width))
        self.kernel_projection = nn.Linear(width, 2 * shape.taps * (width // shape.group), bias=False)


class CandidateSelector(nn.Module):
    """DFlash 2's: it scores a candidate by its own code, its predecessor's and the position's state."""

    def __init__(self, tokens: int, width: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(tokens, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(tokens, rank))
        self.hidden_projection = nn.Linear(width, rank, bias=False)


class DFlashModel(TrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.shape, width = BlockShape.of(vars(config)), config.hidden_size
        self.fc = nn.Linear(len(self.shape.target_layers) * width, width, bias=False)
        self.hidden_norm = self.parts.norm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(self.parts.layer(config, i) for i in range(config.num_hidden_layers))
        if rank := self.shape.markov_rank:
            self.markov_head = MarkovHead(config.vocab_size, rank, self.vocab_size)
        if (selector := self.shape.selector) is not None:
            self.candidate_selector = CandidateSelector(config.vocab_size, width, selector.rank)
            for layer in self.layers:
                layer.attention_conv, layer.mlp_conv = (Convolution(width, selector) for _ in range(2))
        self.post_init()

    @property
    def causal_layers(self) -> list[bool]:
        """Whether each is causal inside the block."""
        causal = self.shape.causal
        return [kind == "sliding_attention" if causal is None else causal for kind in self.config.layer_types]

    @property
    def is_plain(self) -> bool:
        """Whether it computes just what the DFlash paper's drafters do."""
        shape, has_ends = self.shape, self.embed_tokens is not None or self.lm_head is not None
        is_bidirectional = not shape.causal and "sliding_attention" not in self.config.layer_types
        has_more = shape.from_anchor or has_ends or shape.logit_cap
        return shape.kind == "block" and is_bidirectional and not has_more

    def target_layers(self, depth: int) -> tuple[int, ...]:
        return self.shape.target_layers

    def misfit(self, model: Any) -> str | None:
        reason, size = super().misfit(model), self.config.vocab_size
        if reason is None and self.shape.mask_id >= size:
            return f"its mask_token_id is {self.shape.mask_id}, but the target embeds {size} tokens"
        return reason
