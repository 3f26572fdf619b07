"""The families that our decoder implements. Each is one file here, and one entry of `FAMILIES`."""

from typing import Any

from .family import Family
from .gemma3 import Gemma3, Gemma3WithVision
from .gemma4 import Gemma4, Gemma4Unified, Gemma4UnifiedWithVision, Gemma4WithVision
from .granitemoe import GraniteMoe
from .llama import Llama
from .mistral import Ministral, Mistral
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3_5MoeWithVision, Qwen3_5WithVision
from .qwen3_moe import Qwen3Moe
from .smollm3 import SmolLM3

FAMILIES = (
    Llama(),
    Qwen2(),
    Qwen3(),
    Qwen3Moe(),
    Qwen3_5(),
    Qwen3_5WithVision(),
    Qwen3_5Moe(),
    Qwen3_5MoeWithVision(),
    SmolLM3(),
    Mistral(),
    Ministral(),
    Phi3(),
    Gemma3(),
    Gemma3WithVision(),
    Gemma4(),
    Gemma4WithVision(),
    Gemma4Unified(),
    Gemma4UnifiedWithVision(),
    GraniteMoe(),
)
BY_MODEL_TYPE = {family.model_type: family for family in FAMILIES}
_NAMES = list(dict.fromkeys(family.name for family in FAMILIES))
NAMES = f"{', '.join(_NAMES[:-1])} or {_NAMES[-1]}"  # for messages


def family_of(model: Any) -> Family | None:
    """By the name of its class alone. `coverage` checks the rest."""
    return next((family for family in FAMILIES if family.outer_modules[""] == (type(model).__name__,)), None)


def body_of(model: Any) -> Any:
    """The module that holds the layers of a model of one of the families."""
    return model.get_submodule(BY_MODEL_TYPE[model.config.model_type].body)
