"""The one estimate of memory: what a model's weights take, and how many tokens' caches fit beside them.

Weights are counted on the meta device, so their size is known before they download. A cache has bytes for
each token in the layers that keep whole texts, and a fixed size for each slot in the others.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers

from .. import backends, compat, devices, presets
from ..engine.snapshots import most_snapshots
from .builders import room_for
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.files import OTHER_MODALITY
from .checkpoints.loading import Device, Dtype, load_model, placement, why_not_quantizable
from .checkpoints.stored_weights import is_widened
from .decoder.cache import Cache, Room
from .drafters.base import DrafterSpec, DraftModel
from .drafters.loading import drafter_at, drafter_from, spec_named
from .fallback import route
from .fallback.coverage import unsupported_reason
from .families import family_of
from .families.borrowing import borrow, device_of
from .weights.formats import QUANTIZED, Quantized
from .weights.modules import QuantizedModule
from .weights.quantized import formats_for
from .weights.stacked import stack_experts

WORKING_BYTES = 3e9  # an allowance beside the weights, for a round's logits and graphs and for short caches
META = torch.device("meta")


@dataclass(frozen=True)
class Footprint:
    model: Any  # on the meta device
    spec: DrafterSpec | None = None  # a drafter's
    is_quantizable: bool = True
    names_dtype: bool = True  # its config does

    @classmethod
    def of(cls, model: Any, checkpoint: Checkpoint, spec: DrafterSpec | None = None) -> "Footprint | None":
        """None if another library is to hold the weights."""
        configs = (model.config, model.config.get_text_config())
        if any(getattr(config, "quantization_config", None) for config in configs):
            return None
        return cls(model, spec, why_not_quantizable(checkpoint) is None, checkpoint.names_dtype)

    @property
    def stored_bytes(self) -> int:
        """Roughly the size of its files."""
        return sum(p.nbytes for p in self.model.parameters())

    def format_on(self, device: torch.device, quantize: str | None) -> Quantized | None:
        """The format that a loader rounds it to."""
        if quantize is None and self.spec is not None:
            quantize = self.spec.default_format(device.type)
        return QUANTIZED.get(quantize or "none") if self.is_quantizable else None

    def weight_bytes(self, device: Device, dtype: Dtype, quantize: str | None) -> int:
        """Once it is loaded with these arguments."""
        device, dtype = placement(device, dtype)
        # Where the config names no dtype only the weights tell, so the smaller is assumed.
        own = self.model.dtype.itemsize if self.names_dtype else 2
        width, form = (
            dtype.itemsize if isinstance(dtype, torch.dtype) else own,
            self.format_on(device, quantize),
        )
        if form is not None:
            stack_experts(self.model)
        weights = dict(self.model.named_parameters())
        sizes = {id(p): p.numel() * width if p.is_floating_point() else p.nbytes for p in weights.values()}
        for module in self.model.modules():
            if isinstance(module, QuantizedModule) and is_widened(module.format, device):
                sizes[id(module.weight)] = module.out_features * module.in_features * width
                sizes[id(module.scale)] = 0
        if form is not None:  # then only the text model loads
            for name, each in formats_for(self.model, form).items():
                weight = self.model.get_submodule(name).weight
                sizes[id(weight)] = each.nbytes(*weight.shape)
            sizes |= {id(p): 0 for name, p in weights.items() if OTHER_MODALITY.search(name)}
        return sum(sizes.values())


def measure(name: str, is_drafter: bool, target_name: str | None = None) -> Footprint | None:
    """From its config. None if that does not load, or if another library is to hold the weights."""
    loader = transformers.AutoModelForCausalLM
    if name in presets.DEFAULT_CONFIGS:
        kind = presets.DRAFTER_KINDS.get(name, "causal")
        with META:
            config = transformers.AutoConfig.for_model(**presets.DEFAULT_CONFIGS[name])
            model = compat.from_config(loader, config, torch.bfloat16)
        return Footprint(model, spec_named(kind) if is_drafter else None)
    try:
        with warnings.catch_warnings(action="ignore"):
            if is_drafter:
                draft = drafter_from(checkpoint := drafter_at(name, target_name), META, "auto")
                return Footprint.of(draft.model, checkpoint, draft.spec)
            checkpoint = Checkpoint(presets.target_path(name))
            return Footprint.of(load_model(loader, checkpoint, META, "auto"), checkpoint)
    except Exception:  # whatever is amiss, loading names it, as it does whatever is warned of
        return None


def allowance(device: torch.device | str) -> float:
    """What must be free beside the weights. A CPU needs nothing, since its `room` includes swap."""
    return 0 if torch.device(device).type == "cpu" else WORKING_BYTES


def token_bytes(model: Any, spec: DrafterSpec | None = None) -> int:
    """What a target, or a drafter of this kind, caches for each token."""
    config, family = model.config.get_text_config(), family_of(model)
    has_windows = spec is None and family is not None and family.keeps_only_windows
    fixed = ("linear_attention", *["sliding_attention"] * has_windows)
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    own = getattr(config, "num_hidden_layers", 0) - (getattr(config, "num_kv_shared_layers", None) or 0)
    keys = sum(_key_width(config, index) for index in range(own) if kinds.get(index) not in fixed)
    states = config.hidden_size if spec is not None and spec.keeps_states else 0
    return (2 * keys + states) * model.dtype.itemsize


def _key_width(config: Any, layer: int) -> int:
    config = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
    heads, hidden = (getattr(config, name, 0) for name in ("num_attention_heads", "hidden_size"))
    head_size = getattr(config, "head_dim", None) or hidden // max(heads, 1)
    return (getattr(config, "num_key_value_heads", None) or heads) * head_size


class Rounds(NamedTuple):
    """The most that an engine's rounds ask of one sequence's cache."""

    capacity: int  # positions
    rows: int  # that a round scores
    chunk: int  # tokens that it adds


class SlotBytes(NamedTuple):
    """What a cache holds of a text whatever its length: recurrent states, their journals, sliding windows."""

    slot: int = 0
    snapshot: int = 0

    def of_engine(self, slots: int) -> int:
        return slots * self.slot + most_snapshots(slots) * self.snapshot


def slot_bytes(model: Any, rounds: Rounds, is_drafter: bool = False) -> SlotBytes:
    """Those of the decoder's own cache, made on the meta device. None are known of another model."""
    if unsupported_reason(model) is not None:
        return SlotBytes()
    weights, is_native = borrow(model), device_of(model).type == "cpu" and backends.has_native()
    weights = replace(weights, norm=weights.norm._replace(weight=weights.norm.weight.to(META)))
    room = room_for(model, Room(1, rounds.capacity), rounds.rows, rounds.chunk, is_native, is_drafter)
    cache = Cache(weights, room, is_native)
    stores = [each for each in (cache.sliding, cache.recurrent) if each is not None]
    return SlotBytes(sum(each.nbytes for each in stores), sum(each.snapshot_bytes for each in stores))


class CacheBudget:
    """For a loaded pair: the memory that its weights and a round leave, and what caches take of it."""

    def __init__(self, target: Any, draft: DraftModel, rounds: Rounds) -> None:
        self._token_bytes, weights = Counter[torch.device](), Counter[torch.device]()
        self._slot_bytes: list[tuple[torch.device, SlotBytes]] = []
        for model, spec in [(target, None), *([(draft.model, draft.spec)] if draft.is_model else [])]:
            self._token_bytes[device := device_of(model)] += token_bytes(model, spec)
            self._slot_bytes.append((device, slot_bytes(model, rounds, spec is not None)))
            weights[device] += sum(p.nbytes for p in model.parameters())
        if route.read(target).route.switches:  # texts on either side of a switch have an engine of their own
            self._token_bytes += self._token_bytes
        self._free = {device: _for_caches(device, size) for device, size in weights.items()}

    def tokens(self, engines: Sequence[int], share: float = 1) -> int:
        """How many tokens fit in this share of the memory. `engines` holds each engine's slots."""
        left = {device: share * size for device, size in self._free.items()}
        for device, size in self._slot_bytes:
            left[device] -= sum(map(size.of_engine, engines))
        return max(0, min(int(size / max(self._token_bytes[device], 1)) for device, size in left.items()))


def _for_caches(device: torch.device, weights: int) -> float:
    if device.type == "cpu":  # weights that are mapped from their file count as available
        host = devices.host_memory()
        free: float = min(host.available, host.total - weights)
    else:
        free = devices.room(device)
    return max(free - WORKING_BYTES, free / 2)
