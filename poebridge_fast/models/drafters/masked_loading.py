"""Reading a masked drafter's checkpoint: a diffusion LM on a stock decoder, or any masked LM.

Dream, Dream-Coder and DiffuCoder (`model_type` "Dream") and dllm-hub's a2d-qwen2, a2d-qwen3 and a2d-llama
run on our decoder. Any other masked LM runs through its own `forward`.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.folder import Folder
from ..checkpoints.loading import (
    DIFFUSION_TYPES,
    Dtype,
    load_model,
    supports,
)
from ..weights.formats import Quantized

DREAM_CONTEXT = 2048  # what Dream was trained on; its config claims far more


def recognises(checkpoint: Checkpoint) -> bool:
    kind = checkpoint.settings["model_type"]
    is_masked_lm = supports(transformers.MODEL_FOR_MASKED_LM_MAPPING, kind) and not checkpoint.is_causal_lm
    # Only a name tells bd3lm's from the bidirectional ones, whose model types they share.
    names = f"{Path(checkpoint.source).resolve()} {checkpoint.settings.get('_name_or_path')}".lower()
    if kind in DIFFUSION_TYPES and re.findall("bd3lm|mdlm", names)[-1:] == ["bd3lm"]:
        raise ValueError(
            f"{checkpoint.name} is a bd3lm checkpoint, by its name. Those need block-causal attention, "
            "which is not implemented: use the mdlm one"
        )
    return kind in DIFFUSION_TYPES or is_masked_lm


def load(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None
) -> tuple[Any, ...]:
    """The arguments of a `MaskedDraftModel`."""
    if checkpoint.settings["model_type"] in DIFFUSION_TYPES:
        return _load_diffusion(checkpoint, device, dtype, form)
    tokenizer = checkpoint.tokenizer()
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
    return model, tokenizer, mask_id, positions - sum(map(len, frame)), False, False, frame


def _load_diffusion(
    checkpoint: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None
) -> tuple[Any, ...]:
    name, settings = checkpoint.name, checkpoint.settings
    architecture, shifted = DIFFUSION_TYPES[settings["model_type"]]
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
    if not isinstance(checkpoint.files, Folder):
        raise ValueError(f"{name} cannot be a drafter: an adapter is merged only into a causal LM")
    tokenizer = checkpoint.files.tokenizer(loader, config=config)
    tokenizer.init_kwargs.pop("config", None)  # or it could not be saved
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
    return model, tokenizer, mask_id, context, shifted, True


def _mask_id(checkpoint: Checkpoint, tokenizer: Any) -> int:
    name, settings = checkpoint.name, checkpoint.settings
    mask_id = settings.get("mask_token_id") if tokenizer.mask_token_id is None else tokenizer.mask_token_id
    if not isinstance(mask_id, int) or not 0 <= mask_id < settings.get("vocab_size", mask_id + 1):
        raise ValueError(
            f"{name} cannot be a drafter: its tokenizer and config name no mask token that it embeds"
        )
    return mask_id
