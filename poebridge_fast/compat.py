"""Every private name of transformers, and of torch's modules, that the package relies on."""

from types import FrameType
from typing import Any

from transformers import GenerationConfig
from transformers.utils import cached_file

GENERATION_DEFAULTS: dict[str, Any] = GenerationConfig._get_default_generation_params()


def uncompiled(model: Any) -> Any:
    """The model without torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)


def pad_id(config: GenerationConfig) -> int | None:
    """The one that generate() has settled on."""
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def is_callers_cache(cache: Any) -> bool:
    """As opposed to the one that generate() makes by itself."""
    return getattr(cache, "_is_user_defined", False)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def is_recurrent(model: Any) -> bool:
    return getattr(model, "_is_stateful", False)


def has_device_map_hook(model: Any) -> bool:
    return hasattr(model, "_hf_hook")


def forward_hooks(module: Any) -> tuple[Any, ...]:
    return (*module._forward_hooks.values(), *module._forward_pre_hooks.values())


def optional_file(name: str, file: str) -> str | None:
    """The path of a checkpoint's file, or None if it has none or the hub does not answer."""
    return cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def withheld_arguments(method_frame: FrameType | None) -> dict[str, Any]:
    """generate()'s own variables, for a decoding method that it called without passing them all on."""
    caller = None if method_frame is None else method_frame.f_back
    return dict(caller.f_locals) if caller is not None and caller.f_code.co_name == "generate" else {}
