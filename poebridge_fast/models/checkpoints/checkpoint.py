"""The one way to a checkpoint's config, tokenizer and tensors: of a folder or a GGUF, with any adapter.

No code from a checkpoint ever runs. transformers skips many a bad file or tensor with a log line at most.

This refuses a JSON file, shard, merges.txt or chat template that is truncated or invalid; a tensor that is
missing, misshapen, not finite, stored as integers that its config does not explain, stored twice or without
a place in the model; and a stored head that differs from the embedding that it is tied to. It skips only
tensors that no logit depends on: pooler and next-sentence heads, stored masks and rotary frequencies, other
modalities, DSpark's confidence head, and what the model's class declares unused.
"""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import transformers

from ... import compat
from .adapter import Adapted, Adapter
from .files import OTHER_MODALITY, Files, digest, some
from .folder import ADAPTER_CONFIG, Folder, is_trained_drafter, read_tokenizer
from .gguf import finding
from .gguf.file import Gguf
from .tensors import Stored

# What sound checkpoints store but no token's logit depends on.
_SPARE = re.compile(
    r"(^|\.)(pooler|seq_relationship|sop_classifier)\."  # sentence-level heads from pre-training
    r"|\.(attn|attention)\.(bias|masked_bias|causal_mask)$"  # the causal mask, as a buffer
    r"|\.(inv_freq|position_ids|token_type_ids)$"  # buffers that follow from the config
)
_WEIGHT_NAMES = (".weight", ".experts.gate_up_proj", ".experts.down_proj")  # how they end


class Checkpoint:
    """It checks only what transformers would let through."""

    is_part = False  # only some of its tensors are meant, so transformers cannot load it

    def __init__(self, name: str, adapter: str | None = None, **hub: Any) -> None:
        """`name` may be an adapter's, which names its base. `hub` holds `HubArguments`."""
        self.files = files = _opened(name, hub)
        if adapter is not None and isinstance(files, Adapted):
            raise ValueError(
                f"{name} is an adapter itself: give its base as the target, or leave out {adapter}"
            )
        if adapter is not None:
            self.files = files = Adapted(files, Adapter(adapter, _of_any_repository(hub)))
        self.name, self.source, self.settings, self.hub = files.name, files.source, files.settings, hub
        self.damaged = files.damaged
        self.read_apart: set[str] = set()  # stored tensors that are no weights of the model
        self.architectures = names = self.settings.get("architectures") or []
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise self.damaged("config.json", "its architectures are no list of names")

    @property
    def config_name(self) -> str:
        """What an error calls it."""
        return "metadata" if isinstance(self.files, Gguf) else "config.json"

    @property
    def is_causal_lm(self) -> bool:
        return any(name.endswith(("CausalLM", "LMHeadModel")) for name in self.architectures)

    @property
    def is_trained_drafter(self) -> bool:
        """For one target, whose hidden states it reads. Its model_type may pass for a causal LM's."""
        return is_trained_drafter(self.settings)

    @property
    def names_dtype(self) -> bool:
        return bool(self._setting("dtype") or self._setting("torch_dtype"))

    @property
    def quantization(self) -> Any:
        """Its `quantization_config`, if it has one."""
        return self._setting("quantization_config")

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or self.files.has_blocks

    @property
    def is_stock(self) -> bool:
        """Whether transformers can load it by its `source`."""
        return self.files.is_stock and not self.is_part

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

    def config(self) -> Any:
        """A new one."""
        try:
            return self.files.config()
        except Exception as error:  # its validation errors share no narrower class
            raise self.damaged(self.config_name, error) from error

    def tokenizer(self) -> Any:
        self.config()  # AutoTokenizer reads it too, and would take the blame for it
        return self.files.tokenizer()

    def generation_settings(self) -> dict[str, Any] | None:
        return self.files.generation_settings()

    def digest(self) -> str:
        """A SHA-256 of its content, whatever its name or folder. It reads every weight."""
        return digest(self.files.paths())

    def stored_tensors(self, prefix: str = "") -> dict[str, Stored]:
        """Those whose names begin so."""
        stored = self.files.stored_tensors(prefix)
        kinds = {key: each.kind for key, each in stored.items() if key.endswith(_WEIGHT_NAMES)}
        whole = {key for key, kind in kinds.items() if "F" not in kind or kind.startswith("F8")}
        if whole and not self.quantization:
            cause = f"it stores {some(whole)} as integers or FP8, but the config has no quantisation"
            raise self.damaged(stored[min(whole)].file, cause)
        return stored

    def tensor(self, name: str, stored: Stored) -> torch.Tensor:
        """One that the model has no place for."""
        self.read_apart.add(name)
        return self.read(name, stored)

    def read(self, name: str, stored: Stored, *part: slice) -> torch.Tensor:
        """A copy of the tensor, or of a slice of each of its first axes."""
        return self.files.read(name, stored, *part)

    def check_fp8_scales(self, stored: Mapping[str, Stored], device: torch.device) -> None:
        """transformers takes levels with no scale for weights.

        Where it widens FP8, for want of a GPU that multiplies it, it infers a block's size from the shapes.
        """
        scaled = {key.rpartition(".")[0] for key in stored if "scale" in key.rpartition(".")[2]}
        levels = {key: x.shape for key, x in stored.items() if key.endswith(".weight") and x.kind[:2] == "F8"}
        if bare := {key for key in levels if key.removesuffix(".weight") not in scaled}:
            raise ValueError(f"{self.name} is incomplete: missing are the scales of {some(bare)}")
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
            raise ValueError(f"{self.name} is incomplete: missing or misshapen are {some(unusable)}")
        dropped = {key for key in unused if not _SPARE.search(key)} - self.read_apart
        if "text_config" in self.settings:  # the text model of a multimodal checkpoint
            dropped = {key for key in dropped if not OTHER_MODALITY.search(key)}
        if dropped:
            raise ValueError(
                f"{self.name} does not match its {self.config_name}: "
                f"the model has no place for {some(dropped)}"
            )
        if doubled := {key for key in stored if f"{prefix}.{key}" in stored}:
            raise ValueError(f"{self.name} stores {some(doubled)} twice, with and without '{prefix}.'")
        for copy, original in untied:
            raise ValueError(
                f"{self.name} does not match its {self.config_name}, which ties {copy} to {original}: they "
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
            raise ValueError(f"{self.name}, loaded as {dtype}, has NaN or infinity in {some(bad)}")
        # Not refused, since models that were made deeper can have such layers on purpose.
        if blank := [key for key in matrices if not extremes[key].any()]:
            warnings.warn(
                f"{self.name} has only zeros in {some(blank)}: was its download cut short?", stacklevel=2
            )


def find_tokenizer(model: Any) -> Any:
    """The tokenizer saved with a model, or None."""
    if name := getattr(model, "name_or_path", None):
        for local in (True, False):
            try:
                if finding.is_gguf(name):
                    return Gguf(name, {"local_files_only": local}).tokenizer()
                return read_tokenizer(transformers.AutoTokenizer, name, local_files_only=local)
            except ValueError:
                continue
    return None


def matrices(weights: Mapping[str, torch.Tensor]) -> list[str]:
    return [key for key, p in weights.items() if p.ndim > 1 and min(p.shape) > 2]


def _opened(name: str, hub: dict[str, Any]) -> Files:
    if not finding.is_gguf(name) and _is_adapter(name, hub):
        adapter = Adapter(name, hub)
        revision = {"revision": adapter.settings["revision"]} if adapter.settings.get("revision") else {}
        try:
            base = _base(adapter.base, _of_any_repository(hub) | revision)
        except ValueError as error:
            raise ValueError(
                f"{error}. That is the base of the adapter {name}: name it yourself as the target"
            ) from error
        return Adapted(base, adapter)
    return _base(name, hub)


def _base(name: str, hub: dict[str, Any]) -> Files:
    try:
        return Gguf(name, hub) if finding.is_gguf(name) else Folder(name, hub)
    except ValueError as error:
        if (
            not finding.is_gguf(name)
            and isinstance(error.__cause__, OSError)
            and (hint := finding.hint(name))
        ):
            raise ValueError(f"{name} has no config.json. {hint}") from error
        raise


def _is_adapter(name: str, hub: dict[str, Any]) -> bool:
    try:
        return compat.optional_file(name, ADAPTER_CONFIG, **hub) is not None
    except (OSError, ValueError):  # opening it will name the cause
        return False


def _of_any_repository(hub: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}
