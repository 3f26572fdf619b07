"""Every private name of transformers, and of torch's modules, that the package relies on."""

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


def has_users_hook(module: Any) -> bool:
    """Those that transformers leaves for output_hidden_states and checkpointing change nothing."""
    harmless = ("transformers.utils.", "transformers.modeling_utils")
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all((getattr(hook, "__module__", None) or "").startswith(harmless) for hook in hooks)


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


def hook_ids(states: list[dict[str, Any]]) -> list[int]:
    hooked = (state for state in states if state["_forward_hooks"] or state["_forward_pre_hooks"])
    return [key for state in hooked for key in (*state["_forward_hooks"], *state["_forward_pre_hooks"])]


def parameters(states: list[dict[str, Any]]) -> list[Any]:
    return [p for state in states for p in state["_parameters"].values() if p is not None]


def edits(model: Any) -> list[Any]:
    """Changes with the adapters in use, and with each change in place that autograd can see."""
    _, states = module_states(model)
    adapters = [
        (repr(s.get("_active_adapter")), s["_disable_adapters"], repr(s.get("scaling")))
        for s in states
        if "_disable_adapters" in s
    ]
    return adapters + [version(p) for p in parameters(states) if not p.is_meta]


def version(tensor: torch.Tensor) -> int | None:
    """It rises with most changes in place. A tensor made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def next_model_arguments(model: Any, outputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """What generate() carries from one step to the next."""
    return model._update_model_kwargs_for_generation(outputs, arguments, is_encoder_decoder=False)


def optional_file(name: str, file: str) -> str | None:
    """The path of a checkpoint's file, or None if it has none or the hub does not answer."""
    return cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def withheld_arguments(method_frame: FrameType | None) -> dict[str, Any]:
    """generate()'s own variables, for a decoding method that it called without passing them all on."""
    caller = None if method_frame is None else method_frame.f_back
    return dict(caller.f_locals) if caller is not None and caller.f_code.co_name == "generate" else {}
