"""Baselines on the same decoder, kernels and graphs as `fast_generate`, so that comparisons are fair.

The other two are `fast_generate` itself: `mixture_weight=0` is plain speculative sampling, and
`n_parallel_samples=1` is the bridge without selection. Arguments and results are those of `fast_generate`.
"""

from typing import Any

from torch import Tensor

from . import checks
from .config import MAX_WINDOW, Options
from .engine.diffusion import DiffusionMethod
from .engine.plain import PlainMethod
from .engine.sequence import Penalties
from .hf import call
from .hf.assistant import drafter_of
from .hf.inputs import unwrap
from .models.drafters.base import DraftModel
from .models.drafters.lookup import LOOKUP

__all__ = ["autoregressive_generate", "diffusion_generate"]


def autoregressive_generate(
    model: Any,
    input_ids: Tensor | None = None,
    *,
    seed: int | None = None,
    backend: str = "auto",
    streamer: Any = None,
    tokenizer: Any = None,
    **generate_kwargs: Any,
) -> Any:
    """The target alone, one token a round."""
    with call.ending(streamer):
        options = Options(mixture_weight=0, seed=seed, backend=backend)
        read = call.read(model, input_ids, tokenizer, options, generate_kwargs)
        return call.run(*read, None, streamer, method=PlainMethod)


def diffusion_generate(
    model: Any,
    input_ids: Tensor | None = None,
    *,
    draft_model: DraftModel,
    tokens_per_step: int = 2,
    max_lookahead: int = Options.max_lookahead,
    seed: int | None = None,
    backend: str = "auto",
    streamer: Any = None,
    tokenizer: Any = None,
    **generate_kwargs: Any,
) -> Any:
    """The drafter alone, unmasking `tokens_per_step` positions a pass in order of entropy.

    It fills blocks of `max_lookahead` masks. `model` never runs: it gives the token ids and the settings.
    """
    with call.ending(streamer):
        model = unwrap(model)
        if (kind := (drafter_of(draft_model) or LOOKUP).kind) != "masked":
            raise ValueError(f"only a masked drafter can decode alone, but draft_model is a {kind} drafter")
        checks.integer("tokens_per_step", tokens_per_step, 1, MAX_WINDOW)
        options = Options(
            mixture_weight=0,
            verify_window_size=tokens_per_step,
            max_lookahead=max_lookahead,
            seed=seed,
            backend=backend,
        )
        model, tokenizer, inputs = call.read(model, input_ids, tokenizer, options, generate_kwargs)
        if inputs.workload.processors or inputs.sequences[0].penalties != Penalties():
            raise ValueError(
                "the drafter alone takes no penalties or logits processors: pass repetition_penalty=1.0, "
                "and leave out min_new_tokens, suppress_tokens and the like"
            )
        if inputs.workload.keeps_logits:
            raise ValueError(
                "output_scores and output_logits are the target's, which the drafter alone does not run"
            )
        return call.run(model, tokenizer, inputs, draft_model, streamer, method=DiffusionMethod)
