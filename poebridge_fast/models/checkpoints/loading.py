"""Loading a target, and the steps that drafters share."""

import os
from typing import Any, Unpack

import jinja2
import torch
import transformers

from ... import checks, compat, devices
from ...config import FORMATS, TARGET_FORMATS
from ..families import BY_MODEL_TYPE, NAMES, body_of
from ..weights import huge_pages, lossless
from ..weights.formats import QUANTIZED, Quantized
from . import places
from .checkpoint import Checkpoint
from .files import first_line
from .float_weights import check_experts
from .folder import Folder
from .hub import HubArguments, checked
from .quantization_config import READABLE, Layout, OtherLayoutError, layout_of
from .quantized_loading import declare, fill

# model_type -> the stock architecture that it is, and whether output i-1 predicts position i
DIFFUSION_TYPES = {
    "Dream": ("qwen2", True),
    "a2d-qwen2": ("qwen2", False),
    "a2d-qwen3": ("qwen3", False),
    "a2d-llama": ("llama", False),
}
_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

Name = str | os.PathLike[str]
Device = torch.device | str | int | None
Dtype = torch.dtype | str | None


def load_target(
    name_or_path: Name,
    device: Device = None,
    dtype: Dtype = None,
    *,
    quantize: str | None = None,
    adapter: Name | None = None,
    **hub: Unpack[HubArguments],
) -> Any:
    """Load a causal LM, by default in the checkpoint's dtype, and on a GPU if there is one.

    The name is a folder, a hub model, a GGUF file, or `owner/repo:Q4_K_M` for a GGUF on the hub. `adapter`
    names a LoRA, which is merged before any rounding. An adapter's own name loads it onto its base.

    `quantize` is "int8", "int4" or "fp8". It rounds the weights as they are read, so the full
    model is never in memory, and `dtype` is then that of the norms and the cache. The result is a
    transformers model whose own `generate()` works too.

    quantize="lossless" rounds nothing. On a CPU like Zen 4 or 5, it packs bfloat16 layers into 12 bits a
    weight, which is faster and gives `fast_generate` the same logits. The model's own `generate()` then sums
    in another order. Saving or converting the model unpacks it. Elsewhere it loads the model as usual.

    `revision`, `subfolder`, `token`, `cache_dir`, `local_files_only`, `force_download` and `proxies` are as
    in `from_pretrained`. With any of them, the model's `name_or_path` is the local folder of its files.

    A GGUF, or a checkpoint that is stored in AWQ, GPTQ, compressed-tensors W4A16 or FP8, keeps its own levels
    and scales, and takes no `quantize`. Any other that is quantised is left to transformers, and to its
    maker's library. A quantised model's `save_pretrained` writes compressed-tensors.

    Its generation config gains the end ids that it lacks: the chat's, and config.json's if it names none.
    """
    return load_with_tokenizer(name_or_path, device, dtype, quantize=quantize, adapter=adapter, **hub)[0]


def load_tokenizer(name_or_path: Name, *, adapter: Name | None = None, **hub: Unpack[HubArguments]) -> Any:
    """The tokenizer of what `load_target` loads by these names, such as a GGUF file's own."""
    return checkpoint_at(name_or_path, hub, adapter).tokenizer()


def load_with_tokenizer(
    name_or_path: Name,
    device: Device = None,
    dtype: Dtype = None,
    *,
    quantize: str | None = None,
    adapter: Name | None = None,
    **hub: Unpack[HubArguments],
) -> tuple[Any, Any]:
    device, dtype = placement(device, dtype)
    form = target_format(quantize, device)
    model, tokenizer = target_from(checkpoint_at(name_or_path, hub, adapter), device, dtype, form)
    if quantize == "lossless" and model.config.model_type in BY_MODEL_TYPE:
        lossless.shrink(body_of(model).layers)
    return model, tokenizer


def target_format(quantize: str | None, device: torch.device) -> Quantized | None:
    """The one that a target is rounded to."""
    checks.choice("quantize", quantize, (None, *TARGET_FORMATS))
    return None if quantize == "lossless" else format_named(quantize, device)


def format_named(quantize: str | None, device: torch.device) -> Quantized | None:
    checks.choice("quantize", quantize, (None, *FORMATS))
    if (form := QUANTIZED.get(quantize or "none")) is not None:
        form.check_loads_on(device)
    return form


def checkpoint_at(name_or_path: Name, hub: HubArguments, adapter: Name | None = None) -> Checkpoint:
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(
            f"name_or_path must be a hub name or a folder, not a {type(name_or_path).__name__}: "
            "the loaders read a checkpoint, and take no model that is loaded already"
        )
    name = os.fspath(name_or_path)
    return Checkpoint(name, None if adapter is None else os.fspath(adapter), **checked(hub, name))


def has_our_layers(checkpoint: Checkpoint) -> bool:
    if checkpoint.is_trained_drafter:
        return True
    model_type = checkpoint.settings["model_type"]
    return model_type in DIFFUSION_TYPES or model_type in BY_MODEL_TYPE


def why_not_quantizable(checkpoint: Checkpoint) -> str | None:
    if not has_our_layers(checkpoint):
        return f"a {checkpoint.settings['model_type']}"
    return "quantised already" if checkpoint.is_quantized else None


def check_quantizable(checkpoint: Checkpoint, form: Quantized | None) -> None:
    if form is not None and checkpoint.is_quantized:
        raise ValueError(f"{checkpoint.name} is quantised already, so leave out quantize={form.name!r}")
    if form is not None and (reason := why_not_quantizable(checkpoint)):
        raise ValueError(
            f"quantize={form.name!r} does not take {checkpoint.name}, which is {reason}. It takes a {NAMES}, "
            "and drafters with their layers, such as Dream and DFlash"
        )


def target_from(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None = None
) -> tuple[Any, Any]:
    name, kind = checkpoint.name, checkpoint.settings["model_type"]
    is_masked = kind in DIFFUSION_TYPES or any(a.endswith("MaskedLM") for a in checkpoint.architectures)
    if is_masked or checkpoint.is_trained_drafter:
        raise ValueError(f"{name} is a drafter, not a causal LM: are the drafter and the target swapped?")
    if not supports(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, kind):
        raise ValueError(f"{name} cannot be a target: transformers has no causal LM of model_type {kind!r}")
    check_quantizable(checkpoint, form)
    tokenizer = checkpoint.tokenizer()
    _check_generation_config(checkpoint)
    turn_ends = _turn_ends(checkpoint, tokenizer)
    model = load_model(transformers.AutoModelForCausalLM, checkpoint, device, dtype, form)
    own = _as_list(model.generation_config.eos_token_id)
    ends = own or _as_list(getattr(model.config.get_text_config(), "eos_token_id", None))
    if (ends := list(dict.fromkeys(ends + turn_ends))) != own:
        model.generation_config.eos_token_id = ends
    return model, tokenizer


def placement(device: Device, dtype: Dtype) -> tuple[torch.device, torch.dtype | str]:
    device = devices.choose(device)
    if dtype is None or dtype == "auto":
        return device, "auto"
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    return device, found


def supports(mapping: Any, kind: str | None) -> bool:
    return kind in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[kind] in mapping


def _check_generation_config(checkpoint: Checkpoint) -> None:
    file, settings = "generation_config.json", checkpoint.generation_settings() or {}
    if not all(type(end) is int for end in _as_list(settings.get("eos_token_id"))):
        raise checkpoint.damaged(file, f"eos_token_id must be token ids, not {settings['eos_token_id']!r}")


def _turn_ends(checkpoint: Checkpoint, tokenizer: Any) -> list[int]:
    """A chat tokenizer's end token, and the special token that its template puts after an answer."""
    if tokenizer.chat_template is None:
        return []
    ends, answer = _as_list(tokenizer.eos_token_id), "The last answer"
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": answer}]
    try:
        _, found, closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(answer)
    except jinja2.TemplateSyntaxError as error:
        raise checkpoint.damaged(
            checkpoint.files.template_file, f"the chat template does not parse: {error}"
        ) from error
    except Exception:  # a sound template may demand another kind of chat, and raises what it likes
        return ends
    special = ((i, token.content) for i, token in tokenizer.added_tokens_decoder.items() if token.special)
    return ends + [i for i, text in special if found and closing.lstrip().startswith(text)]


def _as_list(ids: Any) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]


def load_model(
    loader: Any,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: Dtype,
    form: Quantized | None = None,
    **options: Any,
) -> Any:
    """On the meta device it has only the model's modules and sizes, and no weight is read."""
    if checkpoint.quantization:
        return _load_stored(loader, checkpoint, device, dtype, **options)
    is_ours = form is not None or (not checkpoint.is_stock and has_our_layers(checkpoint))
    if checkpoint.files.has_blocks or (is_ours and device.type != "meta"):
        return _load_quantized(loader, checkpoint, device, dtype, form, **options)
    model = _load_stock(loader, checkpoint, device, dtype, **options)
    if device.type == "cpu":
        huge_pages.copy_weights(model)
    return model


def _load_stored(
    loader: Any, checkpoint: Checkpoint, device: torch.device, dtype: Dtype, **options: Any
) -> Any:
    """A checkpoint that is quantised already. What our formats cannot hold is left to transformers."""
    try:
        return _load_quantized(loader, checkpoint, device, dtype, layout_of(checkpoint), **options)
    except OtherLayoutError as error:
        how = str(error)
    if checkpoint.is_part:
        raise ValueError(f"{checkpoint.name} is quantised {how}. Only {READABLE} are read here")
    try:
        return _load_stock(loader, checkpoint, device, dtype, **options)
    except ValueError as error:
        raise ValueError(
            f"{checkpoint.name} is quantised {how}. Only {READABLE} are read here, so it was left to "
            f"transformers, which failed: {error}"
        ) from error


def _load_stock(
    loader: Any, checkpoint: Checkpoint, device: torch.device, dtype: Dtype, **options: Any
) -> Any:
    if device.type == "meta":
        return _unloaded(loader, checkpoint, dtype, options.get("config"))
    checkpoint.check_fp8_scales(stored := checkpoint.stored_tensors(), device)
    is_ours = checkpoint.settings["model_type"] in BY_MODEL_TYPE and not checkpoint.quantization
    if is_ours and any(map(places.ONE_EXPERT.search, stored)):
        check_experts(_text_model(loader, checkpoint, dtype, options.get("config")), checkpoint, stored)
    files = checkpoint.files
    source: str | None = checkpoint.source
    if not isinstance(files, Folder):  # transformers takes the merged tensors, and nothing from the files
        options |= {
            "config": (config := checkpoint.config()),
            "generation_config": _generation_config(checkpoint),
        }
        options["state_dict"] = {name: checkpoint.read(name, each) for name, each in stored.items()}
        loader, source = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], None
    try:
        # Naming the attention (None is the default) keeps config.json from choosing a kernel from the hub.
        model, report = loader.from_pretrained(
            source,
            dtype=dtype,
            use_safetensors=not (isinstance(files, Folder) and files.is_pickled),
            weights_only=True,
            trust_remote_code=False,
            attn_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except Exception as error:  # sizes or names that no model can have fail anywhere in its constructor
        raise _does_not_load(checkpoint, error) from error
    model.name_or_path = model.config.name_or_path = checkpoint.source
    checkpoint.check_loaded(model, report, stored)
    checkpoint.check_values(model.to(device))
    return model.eval()


def _load_quantized(
    loader: Any,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: Dtype,
    form: Quantized | Layout | None,
    config: Any = None,
    generation_config: Any = None,
) -> Any:
    stored = {} if device.type == "meta" else checkpoint.stored_tensors()
    if not stored and device.type != "meta":
        raise ValueError(f"{checkpoint.name} has no model.safetensors, and only safetensors are read")
    if dtype == "auto" and not checkpoint.names_dtype:
        kinds = (x.kind for name, x in stored.items() if name.endswith(".weight"))  # a scale's may differ
        dtype = next((_STORED_DTYPES[kind] for kind in kinds if kind in _STORED_DTYPES), None)
    model = _text_model(loader, checkpoint, dtype, config)
    if generation_config is None and model.can_generate():
        model.generation_config = _generation_config(checkpoint) or model.generation_config
    if device.type == "meta":
        declare(model, checkpoint, form if isinstance(form, Layout) else None)
    else:
        fill(model, checkpoint, stored, form, device)
    return model.eval()


def _generation_config(checkpoint: Checkpoint) -> Any:
    settings = checkpoint.generation_settings()
    return None if settings is None else transformers.GenerationConfig.from_dict(settings)


def _text_model(loader: Any, checkpoint: Checkpoint, dtype: Dtype, config: Any) -> Any:
    """On the meta device."""
    try:
        return _unloaded(loader, checkpoint, dtype, config or _text_config(checkpoint))
    except Exception as error:  # as in `_load_stock`
        raise _does_not_load(checkpoint, error) from error


def _text_config(checkpoint: Checkpoint) -> Any:
    """Of an image-text checkpoint, only the text model is quantised and loaded."""
    whole = checkpoint.config()
    text = whole.get_text_config()
    names = ["name_or_path", "dtype", "eos_token_id"]
    loaded = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(whole), None)
    if getattr(loaded, "config_class", None) is not type(text):  # Qwen3.5's causal LM is its text model
        names.append("tie_word_embeddings")
    for name in names:
        if (value := getattr(whole, name, None)) is not None:
            setattr(text, name, value)
    vars(text).pop("quantization_config", None)  # the modules are ours, and no library's
    return text


def _unloaded(loader: Any, checkpoint: Checkpoint, dtype: Dtype, config: Any) -> Any:
    config = config or checkpoint.config()
    dtype = (config.dtype or config.get_text_config().dtype) if dtype == "auto" else dtype
    with torch.device("meta"):
        return compat.from_config(loader, config, dtype).eval()


def _does_not_load(checkpoint: Checkpoint, error: Exception) -> ValueError:
    return ValueError(
        f"{checkpoint.name} does not load from its config.json and safetensors: {first_line(error)}"
    )
