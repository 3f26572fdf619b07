"""A LoRA that PEFT has saved, merged into a checkpoint's tensors in float32 as they are read."""

import copy
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import tensors
from .files import OTHER_MODALITY, Files, some
from .folder import ADAPTER_CONFIG, Repository
from .schemes import FLOATS
from .tensors import Stored

_WEIGHTS = "adapter_model.safetensors"
# Where the wrappers around a model end. An adapter and its base may differ in them.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)*")
_PART = re.compile(
    r"(.+)\.(lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)"
)
# PEFT's other variants each have a field that is named so. These are known to merge as a plain LoRA does.
_VARIANT = re.compile(
    r"use_.*|.*_config|alora_.*|layer_replication|target_parameters|trainable_token_indices"
)
_MERGEABLE = ("use_rslora", "use_dora", "eva_config", "megatron_config", "runtime_config")
# With any other start, PEFT changes the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Adapter(Repository):
    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        if os.path.isfile(name):
            raise ValueError(f"the adapter {name} is a file, but only a folder that PEFT has saved is merged")
        if os.path.isdir(name) and not os.path.lexists(Path(name, hub.get("subfolder", ""), ADAPTER_CONFIG)):
            raise ValueError(f"{name} is no adapter: it has no {ADAPTER_CONFIG}")
        super().__init__(name, ADAPTER_CONFIG, hub)
        self.settings = settings = self.entry
        if (kind := settings.get("peft_type")) != "LORA":
            raise self.unmergeable(f"its peft_type is {kind!r}, not 'LORA'")
        for key, value in settings.items():
            is_variant = value and _VARIANT.fullmatch(key) and key not in _MERGEABLE
            if is_variant or (key == "init_lora_weights" and value not in _PLAIN_STARTS):
                raise self.unmergeable(f"it has {key}={str(value)[:80]}")

    @property
    def base(self) -> str:
        if not (isinstance(name := self.settings.get("base_model_name_or_path"), str) and name):
            raise ValueError(
                f"the adapter {self.name} names no base model: give that as the target, beside it"
            )
        return name

    def unmergeable(self, reason: str) -> ValueError:
        return ValueError(
            f"the adapter {self.name} cannot be merged, since {reason}. Load it with PEFT, whose model "
            "fast_generate takes too"
        )

    def unfit(self, reason: str) -> ValueError:
        made_for = self.settings.get("base_model_name_or_path") or "a model that it does not name"
        return ValueError(
            f"the adapter {self.name} cannot be merged, since {reason}. It was made for {made_for}"
        )

    def scale(self, module: str, rank: int) -> float:
        own = self.settings
        try:
            patterns = (own.get("alpha_pattern") or {}).items()
            found = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", module))
            return float(next(found, own.get("lora_alpha", 8))) / (
                math.sqrt(rank) if own.get("use_rslora") else rank
            )
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise self.damaged(ADAPTER_CONFIG, error) from error

    def paths(self) -> list[Path]:
        self.header(_WEIGHTS)
        return [self.folder / ADAPTER_CONFIG, *self.small_files(), self.folder / _WEIGHTS]


@dataclass
class _Change:
    """What an adapter has for one of the base's tensors."""

    module: str  # as PEFT names it
    parts: dict[str, Stored] = field(default_factory=dict)  # by `_PART`'s ending; "" replaces the tensor

    def part(self, *names: str) -> Stored | None:
        return next((self.parts[name] for name in names if name in self.parts), None)


class Adapted(Files):
    """An adapter's own tokenizer, vocabulary and generation config take the place of its base's."""

    def __init__(self, base: Files, adapter: Adapter) -> None:
        self._base, self._adapter, self.name = base, adapter, f"{base.name} with {adapter.name}"
        self.folder = base.folder
        self.settings, self._changes = copy.deepcopy(base.settings), _changes(adapter)
        text = self.settings.get("text_config") or self.settings
        if base.has_blocks or any(each.get("quantization_config") for each in (self.settings, text)):
            raise ValueError(
                f"the adapter {adapter.name} cannot be merged, since {base.name} is quantised already. Give "
                "the unquantised model as the target, beside the adapter, and quantise that"
            )
        self._originals: dict[str, Stored] = {}  # the base's tensors, once `stored_tensors` has listed them
        self._keys: dict[str, str] = {}  # the one behind each of ours
        self._has_tokenizer = adapter.has("tokenizer_config.json")
        self.source = adapter.source if self._has_tokenizer else base.source
        self._overrides: dict[str, Any] = {}
        # PEFT changes the embedding or the head, and leaves the other alone.
        if ends := [
            self._changes[name] for name in (_EMBEDDING, _HEAD, "wte.weight") if name in self._changes
        ]:
            rows = [x.shape[0] for each in ends if (x := each.part("")) is not None]
            sizes = {"vocab_size": rows[0]} if rows else {}
            self._overrides = {"tie_word_embeddings": False} | sizes
            text |= sizes

    @property
    def origins(self) -> list[str]:
        return self._base.origins

    def config(self) -> Any:
        config = self._base.config()
        for each in (config, config.get_text_config()):
            each.update({name: x for name, x in self._overrides.items() if hasattr(each, name)})
        config.name_or_path = self.source
        return config

    def generation_settings(self) -> dict[str, Any] | None:
        return self._adapter.generation_settings() or self._base.generation_settings()

    def tokenizer(self) -> Any:
        return (
            self._adapter.tokenizer(config=self.config()) if self._has_tokenizer else self._base.tokenizer()
        )

    def stored_tensors(self, prefix: str = "") -> dict[str, Stored]:
        stored = self._base.stored_tensors()
        keys = {_inner(name): name for name in stored}
        self._originals = dict(stored)
        self._keys = {name: name for name in stored}
        embedding = keys.get(_EMBEDDING, keys.get("wte.weight"))
        if self._overrides and _HEAD not in keys and embedding is not None:
            keys[_HEAD], self._keys[_HEAD], stored[_HEAD] = _HEAD, embedding, stored[embedding]
        if lost := self._changes.keys() - keys.keys():
            raise self._adapter.unfit(f"{self._base.name} has no {some(lost)}")
        for inner, change in self._changes.items():
            shape = (change.part("") or stored[keys[inner]]).shape
            if not self._fits(change, shape):
                raise self._adapter.unfit(
                    f"its tensors for {change.module} do not fit the base's {list(shape)}"
                )
            stored[keys[inner]] = stored[keys[inner]]._replace(shape=shape)
        return {name: each for name, each in stored.items() if name.startswith(prefix)}

    def names(self) -> Collection[str]:
        """A head that was trained for the base is not offered."""
        return ()

    def read(self, name: str, stored: Stored, *part: slice) -> Tensor:
        if (change := self._changes.get(_inner(name))) is None:
            return self._base.read(self._keys[name], stored, *part)
        whole, key = change.part(""), self._keys[name]
        # A transposed DoRA sets the length of whole columns.
        rows = () if self._is_transposed(change) and "lora_magnitude_vector" in change.parts else part[:1]
        values = (
            self._base.read(key, self._originals[key], *rows) if whole is None else self._read(whole, *rows)
        )
        merged = self._merged(values.float(), change, rows)
        return merged[(slice(None), *part[1:])] if rows else merged[part]

    def paths(self) -> list[Path]:
        return [*self._base.paths(), *self._adapter.paths()]

    def _is_transposed(self, change: _Change) -> bool:
        """Whether the tensor is [inputs, outputs], as an embedding and GPT-2's layers are."""
        is_layer = self._adapter.settings.get("fan_in_fan_out") and not change.module.endswith("lm_head")
        return bool(is_layer) or "lora_embedding_A" in change.parts

    def _fits(self, change: _Change, shape: tuple[int, ...]) -> bool:
        a, b = (
            change.part("lora_A.weight", "lora_embedding_A"),
            change.part("lora_B.weight", "lora_embedding_B"),
        )
        lengths, bias = change.part("lora_magnitude_vector"), change.part("lora_B.bias")
        if any(each.kind not in FLOATS for each in change.parts.values()):
            return False
        if a is None or b is None:
            return a is b is lengths is None and (bias is None or bias.shape == shape)
        is_product = len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0
        fits = is_product and (b.shape[0], a.shape[1])[:: -1 if self._is_transposed(change) else 1] == shape
        is_dora = bool(self._adapter.settings.get("use_dora"))
        return fits and (lengths is not None) == is_dora and (lengths is None or lengths.shape == b.shape[:1])

    def _merged(self, values: Tensor, change: _Change, rows: tuple[slice, ...]) -> Tensor:
        if (bias := change.part("lora_B.bias")) is not None:
            rank = self._changes[f"{_inner(change.module)}.weight"].parts["lora_A.weight"].shape[0]
            return values.add_(self._read(bias, *rows), alpha=self._adapter.scale(change.module, rank))
        a, b = (
            change.part("lora_A.weight", "lora_embedding_A"),
            change.part("lora_B.weight", "lora_embedding_B"),
        )
        if a is None or b is None:
            return values
        scale, is_transposed = self._adapter.scale(change.module, a.shape[0]), self._is_transposed(change)
        left, right = (self._read(a).T, self._read(b).T) if is_transposed else (self._read(b), self._read(a))
        values.addmm_(left[rows], right, alpha=scale)
        if (lengths := change.part("lora_magnitude_vector")) is not None:  # DoRA sets each output's length
            axis = 0 if is_transposed else 1
            values *= self._read(lengths, *rows).unsqueeze(axis) / values.norm(dim=axis, keepdim=True)
        return values

    def _read(self, stored: Stored, *rows: slice) -> Tensor:
        return tensors.read(self._adapter.folder, stored, *rows).to(torch.float32)


def _inner(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _changes(adapter: Adapter) -> dict[str, _Change]:
    """By the `_inner` name of the base's tensor. Changes to other modalities are left out."""
    if not adapter.has(_WEIGHTS):
        raise ValueError(f"the adapter {adapter.name} has no {_WEIGHTS}, and only safetensors are read")
    changes: dict[str, _Change] = {}
    for key, stored in adapter.header(_WEIGHTS).items():
        name = (
            key.removeprefix("base_model.model.")
            .replace(".base_layer.", ".")
            .replace(".modules_to_save.", ".")
        )
        module, part = found.groups() if (found := _PART.fullmatch(name)) else (name.rpartition(".")[0], "")
        tensor = f"{module}.{'bias' if part == 'lora_B.bias' else 'weight'}" if part else name
        if not OTHER_MODALITY.search(name) and ".original_module." not in name:
            changes.setdefault(_inner(tensor), _Change(module)).parts[part] = stored
    if not changes:
        raise adapter.unmergeable("it changes nothing in the text model")
    return changes
