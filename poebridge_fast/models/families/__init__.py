"""The families that our decoder implements. Each is one file here, and one entry of `FAMILIES`."""

from typing import Any

from .family import Family
from .gemma3 import Gemma3, Gemma3WithVision
from .llama import Llama
from .mistral import Ministral, Mistral
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .smollm3 import SmolLM3

FAMILIES = (
    Llama(),
    Qwen2(),
    Qwen3(),
    SmolLM3(),
    Mistral(),
    Ministral(),
    Phi3(),
    Gemma3(),
    Gemma3WithVision(),
)
BY_MODEL_TYPE = {family.model_type: family for family in FAMILIES}
_NAMES = list(dict.fromkeys(family.name for family in FAMILIES))
NAMES = f"{', '.join(_NAMES[:-1])} or {_NAMES[-1]}"  # for messages


def family_of(model: Any) -> Family | None:
    """By the name of its class alone. `coverage` checks the rest."""
    return next((family for family in FAMILIES if family.modules[""] == (type(model).__name__,)), None)


def body_of(model: Any) -> Any:
    """The module that holds the layers of a model of one of the families."""
    return model.get_submodule(BY_MODEL_TYPE[model.config.model_type].body)
