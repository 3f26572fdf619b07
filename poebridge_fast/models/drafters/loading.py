"""Telling a drafter's kind from its config, and loading it."""

import warnings
from typing import Any

import torch
import transformers

from ... import backends
from .. import dflash, packing
from ..formats import Quantized
from ..integrity import Checkpoint
from ..loading import (
    DIFFUSION_TYPES,
    Device,
    Dtype,
    Name,
    check_quantizable,
    checkpoint_at,
    format_named,
    has_our_layers,
    load_model,
    load_tokenizer,
    placement,
    stock_tokenizer,
    supports,
    target_from,
    why_not_quantizable,
)
from .checkpoint import BlockDraftModel, CausalDraftModel, DraftModel, MaskedDraftModel

DREAM_CONTEXT = 2048  # what Dream was trained on; its config claims far more


def load_draft_model(
    name_or_path: Name,
    device: Device = None,
    dtype: Dtype = None,
    *,
    revision: str | None = None,
    quantize: str | None = None,
) -> DraftModel:
    """Load a drafter: a block one in DFlash's format, a small causal LM, or a masked one such as Dream.

    By default it keeps the checkpoint's dtype, and goes to a GPU if there is one. `revision` is a branch, tag
    or commit of a hub model. `quantize` is as for `load_target`; on a CPU, a causal or block drafter defaults
    to "int4", and "none" turns that off. It changes only the drafts: at mixture_weight=0 the output still
    follows the target exactly.
    """
    device, dtype = placement(device, dtype)
    form = format_named(quantize, device)
    checkpoint = checkpoint_at(name_or_path, revision)
    if quantize is None and not why_not_quantizable(checkpoint):
        form = format_named(default_format(drafter_kind(checkpoint), device.type), device)
    return drafter_from(checkpoint, device, dtype, form)


def default_format(kind: str, device: str) -> str | None:
    """For a drafter that can be quantised. A masked one is not: by default it has a say in the output."""
    return "int4" if kind != "masked" and device == "cpu" and backends.has_native() else None


def drafter_from(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None = None
) -> DraftModel:
    """See `load_model` for the meta device."""
    load = {"block": _load_block, "causal": _load_causal, "masked": _load_masked}[drafter_kind(checkpoint)]
    check_quantizable(checkpoint, form)
    draft = load(checkpoint, device, dtype, form).eval()
    if has_our_layers(checkpoint):
        packing.pack(draft.model.base_model)
    return draft


def drafter_kind(checkpoint: Checkpoint) -> str:
    """From its config alone. Raises if it can be no drafter."""
    name, settings, architectures = checkpoint.name, checkpoint.settings, checkpoint.architectures
    kind = settings["model_type"]
    if "dflash_config" in settings:  # first, since its model_type passes for a plain Qwen3's
        dflash.check(checkpoint)
        return "block"
    is_causal = any(a.endswith(("CausalLM", "LMHeadModel")) for a in architectures)
    if kind in DIFFUSION_TYPES or (
        not is_causal and supports(transformers.MODEL_FOR_MASKED_LM_MAPPING, kind)
    ):
        return "masked"
    generates = is_causal or all(a.endswith("ForConditionalGeneration") for a in architectures)
    if generates and supports(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, kind):
        return "causal"
    raise ValueError(
        f"{name} cannot be a drafter: its model_type is {kind!r} and its architectures are {architectures}, "
        "which is not DFlash, a causal LM, Dream, a2d-qwen2, a2d-qwen3, a2d-llama or a masked LM"
    )


def _load_block(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None
) -> DraftModel:
    return BlockDraftModel(load_model(dflash.DFlashModel, checkpoint, device, dtype, form), None)


def _load_causal(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None
) -> DraftModel:
    return CausalDraftModel(*target_from(checkpoint, device, dtype, form))


def _load_masked(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None
) -> DraftModel:
    if checkpoint.settings["model_type"] in DIFFUSION_TYPES:
        return _load_diffusion(checkpoint, device, dtype, form)
    tokenizer = stock_tokenizer(checkpoint)
    mask_id = _mask_id(checkpoint, tokenizer)
    model = load_model(transformers.AutoModelForMaskedLM, checkpoint, device, dtype)
    sample = tokenizer("a", return_special_tokens_mask=True)
    text = [i for i, special in enumerate(sample.special_tokens_mask) if not special]
    frame = sample.input_ids[: text[0]], sample.input_ids[text[-1] + 1 :]
    positions = getattr(model.config, "max_position_embeddings", DREAM_CONTEXT)
    embeddings = getattr(model.base_model, "embeddings", None)
    if (
        padding := getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    ) is not None:
        positions -= padding + 1  # RoBERTa's positions begin after its padding id
    return MaskedDraftModel(model, tokenizer, mask_id, positions - sum(map(len, frame)), frame=frame)


def _load_diffusion(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None
) -> DraftModel:
    name, settings = checkpoint.name, checkpoint.settings
    architecture, shifted = DIFFUSION_TYPES[settings["model_type"]]
    # Only a name tells these from the bidirectional ones, whose model types they share.
    if "bd3lm" in f"{checkpoint.folder.resolve()} {settings.get('_name_or_path')}".lower():
        warnings.warn(
            f"{name} looks like a bd3lm checkpoint, which is trained with block-causal attention. It runs "
            "bidirectionally here, so its drafts will be worse: use the mdlm one",
            stacklevel=3,
        )
    stock = {
        key: value
        for key, value in settings.items()
        if key not in ("model_type", "auto_map", "architectures")
    }
    try:
        config = transformers.AutoConfig.for_model(architecture, **stock)
    except Exception as error:  # its validation errors share no narrower class
        raise checkpoint.damaged("config.json", error) from error
    # Dream's tokenizer class is remote code, but it is Qwen2's byte BPE.
    loader = (
        transformers.Qwen2Tokenizer if architecture.startswith("qwen") else transformers.TokenizersBackend
    )
    tokenizer = load_tokenizer(loader, name, config=config)
    tokenizer.init_kwargs.pop("config", None)  # or it could not be saved
    checkpoint.check_merges(tokenizer.get_added_vocab())
    mask_id = _mask_id(checkpoint, tokenizer)
    # Its generation config is for its own sampler, and need not be valid for transformers.
    model = load_model(
        transformers.AutoModelForCausalLM,
        checkpoint,
        device,
        dtype,
        form,
        config=config,
        generation_config=transformers.GenerationConfig(),
    )
    context = (
        min(config.max_position_embeddings, DREAM_CONTEXT) if shifted else config.max_position_embeddings
    )
    return MaskedDraftModel(model, tokenizer, mask_id, context, shifted, causal_class=True)


def _mask_id(checkpoint: Checkpoint, tokenizer: Any) -> int:
    name, settings = checkpoint.name, checkpoint.settings
    mask_id = settings.get("mask_token_id") if tokenizer.mask_token_id is None else tokenizer.mask_token_id
    if not isinstance(mask_id, int) or not 0 <= mask_id < settings.get("vocab_size", mask_id + 1):
        raise ValueError(
            f"{name} cannot be a drafter: its tokenizer and config name no mask token that it embeds"
        )
    return mask_id
