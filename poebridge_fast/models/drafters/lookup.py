"""`LOOKUP` stands for no drafter, past the public functions. The engine's `Lookup` then makes the guesses."""

from dataclasses import replace

import torch

from ...config import Options
from .base import LOOKUP_DEPTH, DrafterSpec, DraftModel, Shape


class _NoDrafter(DraftModel):
    is_model = False
    spec = DrafterSpec(
        "lookup",
        trees=(Shape(16, LOOKUP_DEPTH), Shape(32, LOOKUP_DEPTH)),
        drafts_windows=False,
    )

    @property
    def device(self) -> torch.device:
        """It runs wherever the target does, so it keeps no tree from being sized on the host."""
        return torch.device("cpu")

    def _fitted(self, options: Options) -> Options:
        if options.mixture_weight > 0:
            raise ValueError(
                "mixture_weight must be 0 without a drafter: the bridge needs a drafter's logits"
            )
        return options if options.prompt_lookup_num_tokens else replace(options, tree_size=1)


LOOKUP: DraftModel = _NoDrafter(None, None)
