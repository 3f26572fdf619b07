"""Refusing a damaged checkpoint. transformers skips many a bad file or tensor with a log line at most.

It refuses a JSON file, shard, merges.txt or chat template that is truncated or invalid; a tensor that is
missing, misshapen, not finite, stored as integers that its config does not explain, stored twice or without
a place in the model; and a stored head that differs from the embedding that it is tied to. It skips only
tensors that no logit depends on: pooler and next-sentence heads, stored masks and rotary frequencies, other
modalities, DSpark's confidence head, and what the model's class declares unused.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import cached_file

from ... import compat
from . import tensors
from .tensors import Stored

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
# Beside the weights, all that can change an answer.
_FILES = (
    "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model",
    "vocab.json",
    "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja",
)  # fmt: skip
# What sound checkpoints store but no token's logit depends on.
_SPARE = re.compile(
    r"(^|\.)(pooler|seq_relationship|sop_classifier)\."  # sentence-level heads from pre-training
    r"|\.(attn|attention)\.(bias|masked_bias|causal_mask)$"  # the causal mask, as a buffer
    r"|\.(inv_freq|position_ids|token_type_ids)$"  # buffers that follow from the config
)
OTHER_MODALITY = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\."
)
_KINDS = {dtype: kind for kind, dtype in tensors.DTYPES.items()}
_WEIGHT_NAMES = (".weight", ".experts.gate_up_proj", ".experts.down_proj")  # how they end
_DRAFTER_FIELDS = ("dflash_config", "speculators_model_type", "draft_vocab_size", "target_layer_ids")


class Checkpoint:
    """The files of a folder or hub model. It checks only what transformers would let through."""

    def __init__(self, name: str, **hub: Any) -> None:
        """`hub` holds `HubArguments`."""
        if (name.startswith(".") or os.path.isabs(name)) and not os.path.isdir(name):
            raise ValueError(f"{name} is no checkpoint folder: there is no such folder")
        try:
            config = Path(
                cached_file(name, "config.json", **hub) or Path(name, hub.get("subfolder", ""), "config.json")
            )
            settings = json.loads(config.read_text(encoding="utf-8"))
        except OSError as error:
            raise ValueError(
                f"{name} is no checkpoint folder or reachable hub model: config.json: {first_line(error)}"
            ) from error
        except ValueError as error:
            raise ValueError(f"{name} is no checkpoint: its config.json is not JSON: {error}") from error
        if isinstance(settings, dict) and "speculators_model_type" in settings:
            settings["model_type"] = "speculators"  # that wrapper saves none
        if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
            named = settings.get("architectures") if isinstance(settings, dict) else None
            hint = f", and its architectures, {named}, are unknown" if named else ""
            raise ValueError(f"{name} is not a checkpoint: its config.json names no model_type{hint}")
        self.name, self.folder, self.settings = name, config.parent, settings
        # What transformers loads, and what the model then calls itself. With hub arguments that is the local
        # folder, so the model's tokenizer can be found later without them, and the model keeps no token.
        self.source = str(self.folder) if hub else name
        self.hub, self._fetched = hub, {"config.json"}
        self.read_apart: set[str] = set()  # stored tensors that are no weights of the model
        self.architectures = names = settings.get("architectures") or []
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise self.damaged("config.json", "its architectures are no list of names")
        for file in _FILES:  # transformers skips some that do not parse, and does not name the others
            if file.endswith(".json") and self.has(file):
                self.read_json(file)

    @property
    def is_causal_lm(self) -> bool:
        return any(name.endswith(("CausalLM", "LMHeadModel")) for name in self.architectures)

    @property
    def is_trained_drafter(self) -> bool:
        """For one target, whose hidden states it reads. Its model_type may pass for a causal LM's."""
        return any(name in self.settings for name in _DRAFTER_FIELDS)

    @property
    def names_dtype(self) -> bool:
        return bool(self._setting("dtype") or self._setting("torch_dtype"))

    @property
    def quantization(self) -> Any:
        """Its `quantization_config`, if it has one."""
        return self._setting("quantization_config")

    def _setting(self, name: str) -> Any:
        """Of the config, or else of its text model's."""
        parts = (self.settings, self.settings.get("text_config"))
        return next(filter(None, (part.get(name) for part in parts if isinstance(part, dict))), None)

    def spellings(self, name: str, prefix: str) -> list[str]:
        """The names that a module or weight can be stored under. `prefix` is the base model's."""
        inner = name.removeprefix(f"{prefix}.")
        # The text model of an image-text checkpoint. Saved alone, it may keep those names.
        is_nested = "text_config" in self.settings or self.settings["model_type"].endswith("_text")
        nested = [f"language_model.{name}", f"model.language_model.{inner}"] * is_nested
        return list(dict.fromkeys([name, inner, *nested]))

    def damaged(self, file: str, cause: str | Exception) -> ValueError:
        reason = cause if isinstance(cause, str) else first_line(cause)
        return ValueError(f"the {file} of {self.name} is damaged: {reason}")

    def has(self, file: str) -> bool:
        """Downloads the file if need be. A broken link counts: it is a lost file, not an absent one."""
        if file not in self._fetched:
            compat.optional_file(self.name, file, **self.hub)
            self._fetched.add(file)
        return os.path.lexists(self.folder / file)

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise self.damaged(file, error) from error
        if not isinstance(content, dict):
            raise self.damaged(file, "it holds no JSON object")
        return content

    def check_merges(self, added_tokens: Iterable[str]) -> None:
        """A byte-level merges.txt that is cut at a line still loads, and then splits text differently."""
        if (self.folder / "tokenizer.json").exists() or not (self.folder / "vocab.json").exists():
            return
        vocab = self.read_json("vocab.json")
        if "Ġ" not in vocab:  # the byte-level space
            return
        # The last token that two others spell comes from the last merge, which any cut loses.
        newest_first = sorted(vocab.keys() - set(added_tokens), key=vocab.__getitem__, reverse=True)
        joined = (t for t in newest_first if any(t[:i] in vocab and t[i:] in vocab for i in range(1, len(t))))
        merges = self.folder / "merges.txt"
        made = merges.read_text(encoding="utf-8").replace(" ", "").splitlines() if merges.exists() else []
        if (last := next(joined, None)) is not None and last not in made:
            raise self.damaged("merges.txt", f"it is missing or truncated: no merge makes the token {last!r}")

    def digest(self) -> str:
        """A SHA-256 of its content, whatever its name or folder. It reads every weight."""
        whole = hashlib.sha256()
        for name in [
            *filter(self.has, _FILES),
            *sorted({each.file for each in self.stored_tensors().values()}),
        ]:
            with open(self.folder / name, "rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()

    def stored_tensors(self) -> dict[str, Stored]:
        """The tensors that transformers will read."""
        stored: dict[str, Stored] = {}
        for file in self._weight_files():
            names = self._tensors_in(file)
            if twice := names.keys() & stored.keys():
                raise self.damaged(file, f"another shard holds {_some(twice)} too")
            stored |= names
        read = {each.file for each in stored.values()}
        if unread := {path.name for path in self.folder.glob("model-*-of-*.safetensors")} - read:
            warnings.warn(
                f"{self.name} has spare weights: reading {_some(read)}, not {_some(unread)}", stacklevel=2
            )
        return stored

    def tensor(self, name: str, stored: Stored) -> torch.Tensor:
        """One that the model has no place for."""
        self.read_apart.add(name)
        return self.read(name, stored)

    def read(self, name: str, stored: Stored, *part: slice) -> torch.Tensor:
        """A copy of the tensor, or of a slice of each of its first axes."""
        if stored.file == _PICKLE:
            return self._unpickled()[name][part].clone()
        if stored.kind not in tensors.DTYPES:
            raise self.damaged(stored.file, f"it stores {name} as {stored.kind}, which is not read")
        return tensors.read(self.folder, stored, *part)

    @property
    def is_pickled(self) -> bool:
        """EAGLE-3's authors publish no safetensors, so a trained drafter's weights may be a pickle."""
        return self.is_trained_drafter and self._entry() is None and self.has(_PICKLE)

    def _entry(self) -> Any:
        return self.settings.get("transformers_weights") or next(filter(self.has, (_WEIGHTS, _INDEX)), None)

    def _unpickled(self) -> dict[str, torch.Tensor]:
        try:
            found = torch.load(self.folder / _PICKLE, "cpu", weights_only=True, mmap=True)
        except Exception:  # torch's message would advise loading it unsafely
            found = None
        if not isinstance(found, dict) or not all(
            isinstance(key, str) and torch.is_tensor(x) for key, x in found.items()
        ):
            raise self.damaged(_PICKLE, "it is truncated, or holds something other than named tensors")
        return found

    def _weight_files(self) -> list[str]:
        # `use_safetensors` is not enough: an adapter, the config or an index can each point to a pickle.
        if self.has("adapter_config.json"):
            raise ValueError(
                f"{self.name} holds a PEFT adapter, but only plain safetensors weights are read: merge it"
            )
        if (entry := self._entry()) is None:  # transformers says so, unless the hub has converted the pickle
            return [_PICKLE] if self.is_pickled else []
        files = [str(entry)]
        if files[0].endswith(".safetensors.index.json"):
            if not isinstance(
                shards := (self.read_json(entry) if self.has(entry) else {}).get("weight_map"), dict
            ):
                raise self.damaged(entry, "it needs a weight_map")
            files = sorted(set(map(str, shards.values())))
        if others := [file for file in files if not file.endswith(".safetensors")]:
            raise ValueError(f"{self.name} names {_some(others)} as weights, but only safetensors are read")
        return files

    def _header(self, file: str) -> dict[str, Stored]:
        if file == _PICKLE:
            found = self._unpickled().items()
            return {key: Stored(file, tuple(x.shape), _KINDS.get(x.dtype, str(x.dtype))) for key, x in found}
        try:
            self.has(file)
            return tensors.header(self.folder, file)
        except (OSError, SafetensorError) as error:
            raise ValueError(
                f"the {file} of {self.name} is missing or truncated: {first_line(error)}"
            ) from error

    def _tensors_in(self, file: str) -> dict[str, Stored]:
        found = self._header(file)
        kinds = {key: each.kind for key, each in found.items() if key.endswith(_WEIGHT_NAMES)}
        whole = {key for key, kind in kinds.items() if "F" not in kind or kind.startswith("F8")}
        if whole and not self.quantization:
            raise self.damaged(
                file, f"it stores {_some(whole)} as integers or FP8, but the config has no quantisation"
            )
        return found

    def check_fp8_scales(self, stored: Mapping[str, Stored], device: torch.device) -> None:
        """transformers takes levels with no scale for weights.

        Where it widens FP8, for want of a GPU that multiplies it, it infers a block's size from the shapes.
        """
        scaled = {key.rpartition(".")[0] for key in stored if "scale" in key.rpartition(".")[2]}
        levels = {key: x.shape for key, x in stored.items() if key.endswith(".weight") and x.kind[:2] == "F8"}
        if bare := {key for key in levels if key.removesuffix(".weight") not in scaled}:
            raise ValueError(f"{self.name} is incomplete: missing are the scales of {_some(bare)}")
        block = (self.quantization or {}).get("weight_block_size") or ()
        if block and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
            return
        for key, shape in levels.items():
            if any(size > step and size % step for size, step in zip(shape[-2:], block, strict=False)):
                raise ValueError(
                    f"{key} is {list(shape)}, and it would misread blocks of {block} that end unevenly"
                )

    def check_loaded(self, model: Any, report: Mapping[str, Any], stored: Collection[str]) -> None:
        """After `from_pretrained`, with its report."""
        unusable = {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}
        weight, ties = model.get_parameter_or_buffer, model.get_expanded_tied_weights_keys(all_submodels=True)
        # transformers unties those that differ.
        untied = ((copy, original) for copy, original in ties.items() if weight(copy) is not weight(original))
        self.check_tensors(model.base_model_prefix, stored, unusable, report["unexpected_keys"], untied)

    def check_tensors(
        self,
        prefix: str,  # the base model's
        stored: Collection[str],
        unusable: Collection[str],  # the model's weights that are missing or misshapen
        unused: Iterable[str],
        untied: Iterable[tuple[str, str]],  # stored copies that differ from their originals
    ) -> None:
        """Every weight of a model must come from one stored tensor, and every stored tensor must be used."""
        if unusable:
            raise ValueError(f"{self.name} is incomplete: missing or misshapen are {_some(unusable)}")
        dropped = {key for key in unused if not _SPARE.search(key)} - self.read_apart
        if "text_config" in self.settings:  # the text model of a multimodal checkpoint
            dropped = {key for key in dropped if not OTHER_MODALITY.search(key)}
        if dropped:
            raise ValueError(
                f"{self.name} does not match its config.json: the model has no place for {_some(dropped)}"
            )
        if doubled := {key for key in stored if f"{prefix}.{key}" in stored}:
            raise ValueError(f"{self.name} stores {_some(doubled)} twice, with and without '{prefix}.'")
        for copy, original in untied:
            raise ValueError(
                f"{self.name} does not match its config.json, which ties {copy} to {original}: they "
                "differ. If they are meant to, set tie_word_embeddings to false"
            )

    def check_values(self, model: Any) -> None:
        floats = (torch.float32, torch.bfloat16, torch.float16)
        weights = {key: p.detach() for key, p in model.named_parameters() if p.dtype in floats and p.numel()}
        weights |= {key: x for key, x in model.named_buffers() if key.endswith(".layer_scalar")}
        # A NaN or an infinity shows in the extremes, which take no copy of the weight to find.
        extremes = {key: torch.stack(p.aminmax()) for key, p in weights.items()}
        self.check_extremes(model.dtype, extremes, matrices(weights))

    def check_extremes(
        self, dtype: torch.dtype, extremes: Mapping[str, torch.Tensor], matrices: Collection[str]
    ) -> None:
        """`extremes` holds each weight's lowest and highest value."""
        if bad := [key for key, ends in extremes.items() if not ends.isfinite().all()]:
            raise ValueError(f"{self.name}, loaded as {dtype}, has NaN or infinity in {_some(bad)}")
        # Not refused, since models that were made deeper can have such layers on purpose.
        if blank := [key for key in matrices if not extremes[key].any()]:
            warnings.warn(
                f"{self.name} has only zeros in {_some(blank)}: was its download cut short?", stacklevel=2
            )


def matrices(weights: Mapping[str, torch.Tensor]) -> list[str]:
    return [key for key, p in weights.items() if p.ndim > 1 and min(p.shape) > 2]


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _some(names: Iterable[str], shown: int = 3) -> str:
    names = sorted(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
