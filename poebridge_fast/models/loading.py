"""Loading checkpoints. Only safetensors are read, and no code from a checkpoint ever runs."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from .. import compat
from . import layers
from .drafters.checkpoint import DraftModel

DREAM_CONTEXT = 2048  # what Dream was trained on; its config claims far more
# model_type -> the stock architecture that it is, and whether output i-1 predicts position i
_DIFFUSION_TYPES = {
    "Dream": ("qwen2", True),
    "a2d-qwen2": ("qwen2", False),
    "a2d-qwen3": ("qwen3", False),
    "a2d-llama": ("llama", False),
}

Name = str | os.PathLike[str]
Device = torch.device | str | int | None
Dtype = torch.dtype | str | None


def load_draft_model(name_or_path: Name, device: Device = None, dtype: Dtype = None) -> DraftModel:
    """Load a drafter: Dream and its descendants, a dllm-hub checkpoint, or any transformers masked LM.

    By default it goes to the GPU in the checkpoint's dtype, or without one to the CPU in float32.
    """
    name = os.fspath(name_or_path)
    device, dtype = placement(device, dtype)
    settings = _read_config(name)
    kind = settings.get("model_type")
    if kind in _DIFFUSION_TYPES:
        return _load_diffusion(name, settings, device, dtype)
    causal = any(a.endswith(("CausalLM", "LMHeadModel")) for a in settings.get("architectures") or ())
    if causal or not _supports(transformers.MODEL_FOR_MASKED_LM_MAPPING, kind):
        hint = (
            " It is a causal LM: are the drafter and the target swapped?"
            if _supports(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, kind)
            else ""
        )
        raise ValueError(
            f"{name} cannot be a drafter: its model_type is {kind!r}, not Dream, a2d-qwen2, a2d-qwen3, "
            f"a2d-llama or a masked LM.{hint}"
        )
    tokenizer = _load_tokenizer(transformers.AutoTokenizer, name)
    mask_id = _mask_id(name, settings, tokenizer)
    model = _load_model(transformers.AutoModelForMaskedLM, name, settings, device, dtype)
    sample = tokenizer("a", return_special_tokens_mask=True)
    text = [i for i, special in enumerate(sample.special_tokens_mask) if not special]
    frame = sample.input_ids[: text[0]], sample.input_ids[text[-1] + 1 :]
    positions = getattr(model.config, "max_position_embeddings", DREAM_CONTEXT)
    embeddings = getattr(model.base_model, "embeddings", None)
    if (
        padding := getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    ) is not None:
        positions -= padding + 1  # RoBERTa's positions begin after its padding id
    return DraftModel(model, tokenizer, mask_id, positions - sum(map(len, frame)), frame=frame).eval()


def load_target(name_or_path: Name, device: Device = None, dtype: Dtype = None) -> tuple[Any, Any]:
    """Load a causal LM and its tokenizer, placed as `load_draft_model` would."""
    name = os.fspath(name_or_path)
    device, dtype = placement(device, dtype)
    settings = _read_config(name)
    kind = settings.get("model_type")
    if kind in _DIFFUSION_TYPES or any(a.endswith("MaskedLM") for a in settings.get("architectures") or ()):
        raise ValueError(f"{name} is a drafter, not a causal LM: are the drafter and the target swapped?")
    if not _supports(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, kind):
        raise ValueError(f"{name} cannot be a target: transformers has no causal LM of model_type {kind!r}")
    tokenizer = _load_tokenizer(transformers.AutoTokenizer, name)
    return _load_model(transformers.AutoModelForCausalLM, name, settings, device, dtype), tokenizer


def find_tokenizer(model: Any) -> Any:
    """The tokenizer saved with a model, or None."""
    if name := getattr(model, "name_or_path", None):
        for local in (True, False):
            try:
                return _load_tokenizer(transformers.AutoTokenizer, name, local_files_only=local)
            except ValueError:
                continue
    return None


def placement(device: Device, dtype: Dtype) -> tuple[torch.device, torch.dtype | str]:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"device {device!r} is not a device such as 'cpu' or 'cuda:0'") from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device {device} is not supported: use a CUDA device or the CPU")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {device} does not exist: PyTorch sees {torch.cuda.device_count()} CUDA devices"
        )
    if dtype is None or dtype == "auto":
        return device, torch.float32 if dtype is None and device.type == "cpu" else "auto"
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    return device, found


def _supports(mapping: Any, kind: str | None) -> bool:
    return kind in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[kind] in mapping


def _read_config(name: str) -> dict[str, Any]:
    if (name.startswith(".") or os.path.isabs(name)) and not os.path.isdir(name):
        raise ValueError(f"{name} is no checkpoint folder: there is no such folder")
    try:
        path = cached_file(name, "config.json") or Path(name, "config.json")
        settings = json.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name} is no checkpoint folder or reachable hub model: {_first_line(error)}"
        ) from error
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise ValueError(f"{name} is not a checkpoint: its config.json names no model_type")
    return settings


def _load_diffusion(name: str, settings: dict[str, Any], device: torch.device, dtype: Dtype) -> DraftModel:
    architecture, shifted = _DIFFUSION_TYPES[settings["model_type"]]
    stock = {
        key: value
        for key, value in settings.items()
        if key not in ("model_type", "auto_map", "architectures")
    }
    try:
        config = transformers.AutoConfig.for_model(architecture, **stock)
    except Exception as error:  # its validation errors share no narrower class
        raise ValueError(f"the config.json of {name} is not valid: {_first_line(error)}") from error
    # Dream's tokenizer class is remote code, but it is Qwen2's byte BPE.
    loader = (
        transformers.Qwen2Tokenizer if architecture.startswith("qwen") else transformers.TokenizersBackend
    )
    tokenizer = _load_tokenizer(loader, name, config=config)
    tokenizer.init_kwargs.pop("config", None)  # or it could not be saved
    mask_id = _mask_id(name, settings, tokenizer)
    # Its generation config is for its own sampler, and need not be valid for transformers.
    model = _load_model(
        transformers.AutoModelForCausalLM,
        name,
        settings,
        device,
        dtype,
        config=config,
        generation_config=transformers.GenerationConfig(),
    )
    layers.pack(model)
    context = (
        min(config.max_position_embeddings, DREAM_CONTEXT) if shifted else config.max_position_embeddings
    )
    return DraftModel(model, tokenizer, mask_id, context, shifted, causal_class=True).eval()


def _mask_id(name: str, settings: dict[str, Any], tokenizer: Any) -> int:
    mask_id = settings.get("mask_token_id") if tokenizer.mask_token_id is None else tokenizer.mask_token_id
    if mask_id is None or not 0 <= mask_id < settings.get("vocab_size", mask_id + 1):
        raise ValueError(
            f"{name} cannot be a drafter: its tokenizer and config name no mask token that it embeds"
        )
    return mask_id


def _load_tokenizer(loader: Any, name: str, **options: Any) -> Any:
    try:
        tokenizer = loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"the tokenizer of {name} does not load: {_first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one from no files
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer


def _require_safetensors(name: str, settings: dict[str, Any]) -> None:
    """`use_safetensors` is not enough: a config, an index or an adapter can each point to a pickle."""
    if compat.optional_file(name, "adapter_config.json"):
        raise ValueError(
            f"{name} holds a PEFT adapter, but only plain safetensors weights are read: merge it"
        )
    files = [str(settings.get("transformers_weights") or "model.safetensors.index.json")]
    if files[0].endswith(".safetensors.index.json"):
        path = compat.optional_file(name, files[0])
        files = json.loads(Path(path).read_bytes()).get("weight_map", {}).values() if path else []
    if not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError(f"{name} names weights that are not safetensors, and no other format is read")


def _load_model(
    loader: Any, name: str, settings: dict[str, Any], device: torch.device, dtype: Dtype, **options: Any
) -> Any:
    try:
        _require_safetensors(name, settings)
        # Naming the attention (None is the default) keeps config.json from choosing a kernel from the hub.
        model, report = loader.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"the safetensors weights of {name} are missing or truncated: {_first_line(error)}"
        ) from error
    if unusable := sorted({*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}):
        raise ValueError(
            f"{name} is incomplete: {len(unusable)} weights are missing or misshapen, such as {unusable[0]}"
        )
    return model.to(device).eval()


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
