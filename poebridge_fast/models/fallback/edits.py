"""A model's edits: whether they are safe beside drafts, and whether they have changed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import compat
from . import abilities, coverage

# The modules, hooks and wrappers of these packages treat every token alike. Of PEFT's, only some do.
KNOWN_PACKAGES = (
    "torch", "transformers", "kernels", "poebridge_fast", "peft", "accelerate", "bitsandbytes", "torchao",
    "compressed_tensors", "optimum", "gptqmodel", "auto_gptq", "awq", "hqq", "functools",
)  # fmt: skip
# PEFT's methods that are tested to do so, by the names of their packages.
KNOWN_TUNERS = (
    "adalora", "adamss", "beft", "boft", "c3a", "deft", "delora", "fourierft", "frod", "glora", "gralora",
    "hira", "hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "miss", "mixed", "oft", "osf", "paca",
    "peanut", "psoft", "pvera", "randlora", "road", "shira", "supertuning", "tinylora", "trainable_tokens",
    "unilora", "vblora", "vera", "waveft",
)  # fmt: skip
_CHECKSUM_BLOCK = 512  # words that are summed as one


def unknown_edit(model: Any) -> str | None:
    """Code in the model's passes that is not known to treat every token alike; None if there is none."""
    if compat.global_forward_hooks():
        return "a global forward hook is registered"
    for name, function in coverage.called_functions(abilities.base_of(model)).items():
        if not abilities.comes_from(function, KNOWN_PACKAGES):
            return f"{name} is patched"
    for name, module in model.named_modules():
        if (adapter := _unknown_adapter(module)) is not None:
            return f"{name or 'it'} {adapter}"
        for what, code in _code_of(module):
            is_known = abilities.comes_from(code, KNOWN_PACKAGES)
            if not is_known and not compat.runs_default_hub_kernel(model, module):
                return f"{name or 'it'} {what}"
    return None


def _unknown_adapter(module: Any) -> str | None:
    """PEFT's hooks name rows of one call's batch, or places in its prompt."""
    match type(module).__module__.split("."):
        case ["peft", "tuners", tuner, _, *_] if tuner not in KNOWN_TUNERS:
            return f"is an adapter of PEFT's {tuner} kind"
    if any(abilities.comes_from(getattr(x, "func", x), ("peft",)) for x in compat.hooks(module)):
        return "has a hook of PEFT's"
    return None


def _code_of(module: Any) -> Iterator[tuple[str, Any]]:
    yield f"is a {type(module).__name__}, of a class that no known library defines", type(module)
    forwards = (type(module).forward, module.forward, getattr(module, "_old_forward", module.forward))
    yield from (("has a replaced forward", each) for each in forwards)
    yield from (("has a hook", each) for each in compat.hooks(module))


def fingerprint(model: Any) -> Any:
    """Changes with anything that could change the model's keys and values. None if that cannot be ruled out.

    It reads every weight, since an edit through `.data` or a fused optimiser leaves no other trace.
    """
    _, states = compat.module_states(model)
    attributes = [(name, x) for state in states for name, x in state.items() if "hook" not in name]
    loose = (x for _, x in attributes if isinstance(x, Tensor))
    tensors = [
        x.data for x in dict.fromkeys((*compat.parameters(states), *model.buffers(), *loose)) if x.numel()
    ]
    if any(type(x) is not Tensor or x.is_meta for x in tensors):  # another library's format, or offloaded
        return None
    switches = repr([(name, x) for name, x in attributes if _is_plain(x)])  # such as the adapters in use
    return switches, torch.stack([_checksum(x).to(tensors[0].device) for x in tensors]).tolist()


def _is_plain(x: Any) -> bool:
    if isinstance(x, list | tuple | set | dict):
        return all(map(_is_plain, x.values() if isinstance(x, dict) else x))
    return x is None or isinstance(x, int | float | str)


def _checksum(x: Tensor) -> Tensor:
    """Each block's sum has an odd weight of its own, so moving rows shows too."""
    data = x.contiguous().view(-1).view(torch.uint8)
    is_whole = data.storage_offset() % 8 == 0 and len(data) % (8 * _CHECKSUM_BLOCK) == 0
    if not is_whole:
        data = torch.nn.functional.pad(data.clone(), (0, -len(data) % (8 * _CHECKSUM_BLOCK)))
    sums = data.view(torch.int64).view(-1, _CHECKSUM_BLOCK).sum(1)
    return (sums * torch.arange(1, 2 * len(sums), 2, device=x.device)).sum()
