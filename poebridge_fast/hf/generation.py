"""`fast_generate()`, its warm-up, and the adapter for `model.generate(custom_generate=...)`.

A masked drafter defaults to the paper's settings: w=0.3, K=4, windows of 32, `max_lookahead=256`,
`high_temperature=0.7` and `n_low_temp_samples=1`. Every other kind defaults to w=0, `tree_size="auto"` and
`prompt_lookup_num_tokens=31`. With no drafter, w must be 0. Only masked and block drafters can draft windows.

On a CPU at w=0, "auto" sizes each tree anew, with up to 16 rows and a depth of 15. Above w=0 the tree's shape
is part of the distribution, so it must be fixed. It follows no clock if either model is on a GPU, so that a
graph holds the round. For unquantised targets, the whole trees are these; those for a GPU are estimates:

    drafter                    target on a CPU    target on a GPU
    none                       16 rows            32 rows
    causal, eagle3             4 rows, depth 3    64 rows, depth 6
    block, dspark, dflash2     16 rows            64 rows

The last three kinds draft as deep as their block, which is also their limit. At w=0 the sequences that are
still running share 128 rows, and in a batch of more than 32 nothing is drafted.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .. import compat
from ..config import OPTIONS
from ..host import engine_cache
from ..host.lane import Lane
from ..models.drafters.base import DraftModel
from ..results import Round
from . import assistant, call
from .arguments import check_arguments
from .assistant import drafter_of
from .fallbacks import plan_call
from .inputs import Inputs, read_prepared, unwrap, with_stop_strings


def fast_generate(
    model: Any,
    input_ids: Tensor | None = None,
    generation_config: Any = None,
    *,
    draft_model: DraftModel | None = None,
    trace: Callable[[Round], Any] | None = None,
    streamer: Any = None,
    tokenizer: Any = None,
    **arguments: Any,
) -> Any:
    """Generate with PoE-Bridge decoding; a drop-in for `model.generate(input_ids, **arguments)`.

    Args:
        model: The target, a transformers causal LM.
        input_ids: Prompts [batch, length], left-padded.
        generation_config: As in `generate()`. The arguments below are keywords, and not read from it.
        draft_model: From `load_draft_model`. Its kind decides `mixture_weight`, `verify_window_size` and
            `tree_size`, where they are None: the paper's settings for a masked drafter, else an exact tree.
            With no drafter, the lookup guesses from the text and from the target's own earlier logits.
        assistant_model: In place of `draft_model`, a causal LM that is loaded already, as in `generate()`.
            It is used unquantised, and takes `assistant_tokenizer` too.
        mixture_weight: w, the drafter's share in the bridge. At 0 the output follows the target exactly;
            above 0 it is approximate, and chunks are longer.
        n_parallel_samples: K, the candidates in a round. One runs at w=0 and under greedy decoding.
        verify_window_size: W, the positions that a round covers, or "auto". On a tree, the drafter's
            greatest depth.
        tree_size: N makes the target read one tree of N rows a round, which all candidates share. 0 is the
            paper's K windows. "auto", the default for a causal or block drafter, sizes each round's tree by
            the measured costs on a CPU, and by the sequences still running on a GPU. Above w=0 it is fixed.
        max_lookahead: The most masks in a drafter pass. Masks that would fill its context get half of it.
        high_temperature: The last candidate's temperature; None keeps all at `temperature`.
        n_low_temp_samples: How many candidates use `temperature`.
        anneal_temp: Whether the others rise evenly to `high_temperature`, or all sit there.
        kv_window: None rereads the whole text in every pass of a masked drafter. A number caches it, and
            recomputes only that many tokens before the new ones; this changes the output at w>0. It needs a
            drafter that runs on our decoder.
        selection: "resample", or "logit_gap" to reproduce the released code.
        seed: From 0 to 2^64 - 1. None takes one from torch's global generator. A seed repeats for the same
            inputs, batch, settings, backend and device.
        backend: "auto", "triton", "native" or "torch". With TRITON_INTERPRET=1, "triton" runs on a CPU.
        attention: "auto", "triton", "sdpa" or "flash". "flash" serves only the prefill and the drafter, and
            refuses sliding layers. Install it after torch: `pip install flash-attn --no-build-isolation`.
        prompt_lookup_num_tokens: The most tokens that the lookup guesses in a row; 0 turns it off. Beside a
            drafter it is on by default at w=0, except with a masked one.
        reuse_prefix: Keep the caches after the call, so that the next such call on these models reads only
            what follows the longest common prefix.
        trace: Called with a `Round` for every round of every sequence.
        streamer: As in `generate()`. It is ended even if the call fails.
        tokenizer: The target's; by default the one saved with the model.
        **arguments: Those from `mixture_weight` to `reuse_prefix`, and `generate()`'s.
            Whatever is unsupported raises, by name.

    Returns:
        Prompts and new tokens [batch, length]; with `return_dict_in_generate=True`, an object with
        `.sequences` and `.stats`, and with `.scores` and `.logits` if they were asked for.
    """
    with call.ending(streamer):
        draft_model = _take_drafter(model, draft_model, arguments)
        arguments["generation_config"] = generation_config
        options = call.take_options(model, draft_model, arguments)
        decode = partial(call.run, draft=draft_model, streamer=streamer, trace=trace)
        return call.enter(model, input_ids, tokenizer, options, arguments, decode)


def _take_drafter(model: Any, draft_model: Any, arguments: dict[str, Any]) -> DraftModel:
    named = (arguments.pop(f"assistant_{x}", None) for x in ("model", "tokenizer"))
    return drafter_of(draft_model, *named).for_target(unwrap(model))


def warm_up(
    model: Any,
    input_ids: Tensor | None = None,
    *,
    draft_model: DraftModel | None = None,
    tokenizer: Any = None,
    **arguments: Any,
) -> None:
    """Compile and capture ahead of time, for `fast_generate` calls with these arguments.

    Pass the longest prompts and budget that you expect: shorter ones, at this batch size, are covered too.
    All that it captures is kept until `release`, or until a longer text outgrows its buffers.
    """
    streamer, is_traced = arguments.pop("streamer", None), arguments.pop("trace", None) is not None
    draft_model = _take_drafter(model, draft_model, arguments)
    options = replace(call.take_options(model, draft_model, arguments), seed=0)

    def capture(model: Any, tokenizer: Any, inputs: Inputs) -> Tensor:
        with (
            call.explaining_memory(model, inputs.workload),
            engine_cache.opened(model, draft_model, tokenizer, inputs.workload) as cache,
        ):
            lane = Lane(cache, plan_call(model, cache.pair, draft_model, inputs, None, streamer, is_traced))
            lane.warm_up(inputs.sequences)
            lane.close()
        return inputs.input_ids  # for a wrapper that reads the result

    call.enter(model, input_ids, tokenizer, options, arguments, capture)


def release(model: Any = None) -> None:
    """Free the graphs and buffers kept for `model` (a target or a drafter), or for all models."""
    model = compat.uncompiled(model)
    if model is None:
        assistant.drafters.clear()
    elif model in assistant.drafters:
        engine_cache.release(assistant.drafters.pop(model))
    for each in (model, *(model.stand_ins if isinstance(model, DraftModel) else ())):
        engine_cache.release(each)


def poe_bridge(
    draft_model: DraftModel | None = None,
    *,
    tokenizer: Any = None,
    trace: Callable[[Round], Any] | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """A decoding method for `model.generate(..., custom_generate=poe_bridge(draft, mixture_weight=0.3))`.

    `options` are the arguments of `fast_generate` from `mixture_weight` to `reuse_prefix`.

    Pass `stop_strings` to `generate()` as a keyword: if they are in a config, transformers withholds its
    tokenizer from a custom method, and then asks for it. Whatever `generate()` itself refuses, such as
    `temperature=0`, raises before this method is called, and so leaves a streamer open.
    """
    if unknown := sorted(options.keys() - OPTIONS.keys()):
        raise TypeError(
            f"poe_bridge() has no argument {unknown[0]!r}; generate()'s settings go to generate()"
        )
    drafter_of(draft_model).options(**options)  # so that a bad one is refused now

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        stop_strings: Any = None,  # by naming it, we get it; generate() would find no tokenizer for it
        **model_kwargs: Any,
    ) -> Any:
        # generate() gives the prompt to its streamer, but not the streamer to us. Its reader would wait
        # for ever, so take it from generate()'s frame.
        withheld = compat.withheld_arguments(inspect.currentframe())
        with call.ending(streamer := withheld.get("streamer")):
            check_arguments({"synced_gpus": withheld.get("synced_gpus")})
            draft = _take_drafter(model, draft_model, withheld)
            checked = call.take_options(model, draft, options | {"generation_config": generation_config})
            # A PEFT model that learns a prompt calls its base model's generate(), and lends it this method.
            whole = getattr(model.prepare_inputs_for_generation, "__self__", model)
            found = engine_cache.tokenizer_of(
                whole, withheld.get("tokenizer") if tokenizer is None else tokenizer
            )
            if stop_strings is not None:
                stopping_criteria = with_stop_strings(stopping_criteria, stop_strings, found)
            inputs = read_prepared(
                model,
                input_ids,
                logits_processor,
                stopping_criteria,
                generation_config,
                model_kwargs,
                checked,
            )
            return call.run(whole, found, inputs, draft, streamer, trace, streams_prompt=False)

    return method
