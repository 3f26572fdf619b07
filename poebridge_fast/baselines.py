"""Baselines on the same decoder, kernels and graphs as `fast_generate`, so that comparisons are fair.

The other two are `fast_generate` itself: `mixture_weight=0` is plain speculative sampling, and
`n_parallel_samples=1` is the bridge without selection. Arguments and results are those of `fast_generate`.

To move from the authors' released code (github.com/juntongshi48/poe-bridge), rename these:

    released code                     here
    verifier_model                    the first argument of fast_generate
    alg="poe-bridge"                  not needed
    alg="entropy", with steps         diffusion_generate, with tokens_per_step
    verify_window_size=None           a number, or "auto"
    max_lookahead=None                a number
    n_low_temp_samples=None           high_temperature=None
    generation_trace_hook_func        trace
    generation_tokens_hook_func       streamer, which cannot change the tokens
    generation_logits_hook_func       nothing; under alg="poe-bridge" its result is unused
    profile.num_tokens_generated      stats.new_tokens
    profile.num_forward_evals         stats.draft_passes
    profile.total_time                stats.seconds

These deliberate differences change the text's distribution, or its statistics:

- It selects the highest mean of target logit minus drafter logit. We draw by the importance weights.
- It applies top-p to drafts before the temperature, and judges them without it. We truncate the drafter, the
  bridge and the target after the temperature, and judge a draft by the distribution that it came from.
- An end id in its draft lets the window's first token skip verification. We verify every token.
- It has one end id, by default the drafter's, and stops on one in the prompt too. We stop on any of the
  target's, and only if it was generated.
- It fills the output with the end id up to the budget, and counts tokens after the end id. We do neither.
- After a fully kept lookahead, its target's cache gets one token twice. Ours equals a fresh pass.
- At `mixture_weight=0` it runs K candidates. We run one, at `temperature`, so that the output is exact.
- Its temperatures fall if `high_temperature` is below `temperature`. Ours stay at `temperature`.
- Its `kv_window` counts back from the last window's accepted tokens, so earlier windows can stay cached as
  masks. Ours counts back from the first token committed since the drafter's last pass.
- It matches vocabularies by id, and we match them by token string.
- It passes a text that outgrows the drafter's context whole. We drop the oldest tokens from the drafter's
  input.
- It ignores padding, and fails on batches, temperature 0 and lists of end ids. Those three work here, as does
  left padding.
- It needs Dream's own model code and transformers 4. We run no checkpoint code, and need transformers 5.
"""

from functools import partial
from typing import Any

from torch import Tensor

from . import checks
from .config import MAX_WINDOW, Options
from .engine.diffusion import DiffusionMethod
from .engine.plain import PlainMethod
from .engine.sequence import Penalties
from .hf import call
from .hf.assistant import drafter_of
from .hf.inputs import Inputs, unwrap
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
        decode = partial(call.run, draft=LOOKUP, streamer=streamer, method=PlainMethod)
        return call.enter(model, input_ids, tokenizer, options, generate_kwargs, decode)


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
    Penalties and logits processors are refused.
    """

    def decode(model: Any, tokenizer: Any, inputs: Inputs) -> Any:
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

    with call.ending(streamer):
        model = unwrap(model)
        if (kind := drafter_of(draft_model).kind) != "masked":
            raise ValueError(f"only a masked drafter can decode alone, but draft_model is a {kind} drafter")
        checks.integer("tokens_per_step", tokens_per_step, 1, MAX_WINDOW)
        options = Options(
            mixture_weight=0,
            verify_window_size=tokens_per_step,
            max_lookahead=max_lookahead,
            seed=seed,
            backend=backend,
        )
        return call.enter(model, input_ids, tokenizer, options, generate_kwargs, decode)
