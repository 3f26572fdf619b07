"""PoE-Bridge decoding: a diffusion drafter and an autoregressive target, on fused kernels and CUDA graphs.

Public: the names below, and the modules `ops`, `baselines`, `reference` and `toy`. The rest may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .hf.generation import fast_generate, poe_bridge, release, warm_up
    from .models.checkpoints.loading import load_target, load_tokenizer
    from .models.drafters.loading import load_draft_model
    from .results import Candidate, Round, Stats

__version__ = "0.1.0"
__all__ = [
    "Candidate",
    "Round",
    "Stats",
    "fast_generate",
    "load_draft_model",
    "load_target",
    "load_tokenizer",
    "poe_bridge",
    "release",
    "warm_up",
]

# Loaded on first use, so that `poebridge --help` waits for neither torch nor transformers.
_HOMES = {
    "fast_generate": "hf.generation",
    "poe_bridge": "hf.generation",
    "warm_up": "hf.generation",
    "release": "hf.generation",
    "load_draft_model": "models.drafters.loading",
    "load_target": "models.checkpoints.loading",
    "load_tokenizer": "models.checkpoints.loading",
    "Candidate": "results",
    "Round": "results",
    "Stats": "results",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    if name in ("baselines", "ops", "reference", "toy"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
