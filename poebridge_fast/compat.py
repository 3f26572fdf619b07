"""Every private name of transformers, and of torch's modules, that the package relies on."""

import re
import struct
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import cached_file

GENERATION_DEFAULTS: dict[str, Any] = GenerationConfig._get_default_generation_params()
GENERATION_SETTINGS = tuple(name for name in vars(GenerationConfig()) if not name.startswith("_"))


def uncompiled(model: Any) -> Any:
    """The model without torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)


def from_config(loader: Any, config: Any, dtype: Any) -> Any:
    """A model with new weights, from an auto class or a model's own."""
    if hasattr(loader, "from_config"):
        return loader.from_config(config, dtype=dtype, attn_implementation=None, trust_remote_code=False)
    return loader._from_config(config, dtype=dtype, attn_implementation=None)


def declared_unused(model: Any, names: Iterable[str]) -> set[str]:
    """Those stored tensors that the model's classes skip, such as Qwen3.5's `mtp.*`."""
    lists = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in model.modules())
    patterns = {pattern for each in lists for pattern in each or ()}
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def gguf_header(path: str) -> tuple[dict[str, Any], list[tuple[Any, ...]], int]:
    """The metadata; each tensor's name, shape, type and offset; and where that table ends.

    The public readers refuse a split file's later parts, and the gguf package takes seconds over the tokens.
    """
    from transformers.integrations.gguf import reader

    blob, metadata, place = reader._mapped(path), {}, 24
    tensors, entries = struct.unpack_from("<QQ", blob, 8)
    for _ in range(entries):
        key, place = reader._read_string(blob, place)
        metadata[key], place = reader._read_value(blob, place + 4, *struct.unpack_from("<I", blob, place))
    table, end = reader._read_tensor_table(blob, tensors, place)
    return metadata, list(table), end


def gguf_vocabulary(path: str) -> tuple[str, dict[str, Any], dict[str, Any], Iterable[str]]:
    """The architecture, the tokenizer's description and settings, and the ways to split that are known."""
    from transformers.integrations.gguf import gguf_tokenizer_mapping as own

    if not hasattr(own, "GGUF_PRE_TOKENIZER_SPLITS"):
        raise ValueError("this transformers would give a GGUF's text other tokens: upgrade it to 5.27")
    architecture, described, settings = own.get_gguf_tokenizer(path)
    return architecture, described, settings, own.GGUF_PRE_TOKENIZER_SPLITS


def gguf_tokenizer(architecture: str, described: dict[str, Any]) -> Any:
    """Its backend."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer

    return convert_gguf_tokenizer(architecture, described)[0]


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


def hooks(module: Any) -> list[Any]:
    """But for those that transformers leaves for output_hidden_states and checkpointing, which are inert."""
    harmless = ("transformers.utils.", "transformers.modeling_utils")
    found = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return [hook for hook in found if not (getattr(hook, "__module__", None) or "").startswith(harmless)]


def global_forward_hooks() -> tuple[int, ...]:
    """Their handles' ids."""
    return (
        *torch.nn.modules.module._global_forward_hooks,
        *torch.nn.modules.module._global_forward_pre_hooks,
    )


def runs_default_hub_kernel(model: Any, module: Any) -> bool:
    """Whether the module's forward is the kernel that transformers itself chose to stand in for it."""
    forward = vars(module).get("forward")
    return (
        hasattr(type(module), "kernel_layer_name")
        and (getattr(model, "use_kernels", False) or "_kernel_repo" in vars(module))
        and getattr(model, "kernel_config", None) is None
        and getattr(forward, "__self__", None) is module
        and getattr(forward, "__qualname__", "").endswith(".forward")
    )


def module_states(model: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """Every module, and its `__dict__`. It is several times quicker than `modules()`."""
    modules, states = [model], []
    for module in modules:
        if module is not None:
            states.append(state := module.__dict__)
            modules += state["_modules"].values()
    return modules, states


def hook_ids(modules: list[Any]) -> list[tuple[int, int]]:
    hooked = (
        each for each in modules if each is not None and (each._forward_hooks or each._forward_pre_hooks)
    )
    return [(id(module), id(hook)) for module in hooked for hook in hooks(module)]


def parameters(states: list[dict[str, Any]]) -> list[Any]:
    return [p for state in states for p in state["_parameters"].values() if p is not None]


def buffers(states: list[dict[str, Any]], name: str) -> list[Any]:
    return [x for state in states if (x := state["_buffers"].get(name)) is not None]


def next_model_arguments(model: Any, outputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """What generate() carries from one step to the next."""
    return model._update_model_kwargs_for_generation(outputs, arguments, is_encoder_decoder=False)


def optional_file(name: str, file: str, **hub: Any) -> str | None:
    """The path of a checkpoint's file, or None if it has none or the hub does not answer."""
    return cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )


def withheld_arguments(method_frame: FrameType | None) -> dict[str, Any]:
    """generate()'s own variables, for a decoding method that it called without passing them all on."""
    caller = None if method_frame is None else method_frame.f_back
    if caller is None or caller.f_code.co_name != "generate":
        return {}
    # It has dropped its `tokenizer` by now, but the frame of its no_grad decorator still has the keywords.
    keywords = caller.f_back.f_locals.get("kwargs", {}) if caller.f_back else {}
    return dict(caller.f_locals) | {name: keywords.get(name) for name in ("tokenizer", "assistant_tokenizer")}
