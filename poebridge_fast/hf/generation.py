"""`fast_generate()`, its warm-up, and the adapter for `model.generate(custom_generate=...)`."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import Tensor

from .. import compat
from ..config import Options
from ..engine.engine import Engine
from ..engine.sized_tree import SizedTreeEngine
from ..engine.tree import TreeEngine
from ..engine.windows import WindowsEngine
from ..models.drafters.checkpoint import DraftModel
from ..results import Round
from . import call, engine_cache
from .arguments import check_arguments
from .inputs import read_prepared


def engine_kind(options: Options) -> type[Engine]:
    if options.tree_size == "auto":
        return SizedTreeEngine
    return TreeEngine if options.tree_size else WindowsEngine


def fast_generate(
    model: Any,
    input_ids: Tensor | None = None,
    generation_config: Any = None,
    *,
    draft_model: DraftModel,
    mixture_weight: float | None = None,
    n_parallel_samples: int = Options.n_parallel_samples,
    verify_window_size: int | str | None = None,
    tree_size: int | str | None = None,
    max_lookahead: int = Options.max_lookahead,
    high_temperature: float | None = Options.high_temperature,
    n_low_temp_samples: int = Options.n_low_temp_samples,
    anneal_temp: bool = Options.anneal_temp,
    kv_window: int | None = Options.kv_window,
    selection: str = Options.selection,
    seed: int | None = Options.seed,
    backend: str = Options.backend,
    attention: str = Options.attention,
    reuse_prefix: bool = Options.reuse_prefix,
    trace: Callable[[Round], Any] | None = None,
    streamer: Any = None,
    tokenizer: Any = None,
    **generate_kwargs: Any,
) -> Any:
    """Generate with PoE-Bridge decoding; a drop-in for `model.generate(input_ids, **generate_kwargs)`.

    Args:
        model: The target, a transformers causal LM.
        input_ids: Prompts [batch, length], left-padded.
        generation_config: As in `generate()`. The arguments below are keywords, and not read from it.
        draft_model: From `load_draft_model`. Its kind decides `mixture_weight`, `verify_window_size` and
            `tree_size`, where they are None: the paper's settings for a masked drafter, else an exact tree.
        mixture_weight: w, the drafter's share in the bridge. At 0 the output follows the target exactly;
            above 0 it is approximate, and chunks are longer.
        n_parallel_samples: K, the candidates in a round. One runs at w=0 and under greedy decoding.
        verify_window_size: W, the positions that a round covers, or "auto". On a tree, its greatest depth.
        tree_size: N makes the target read one tree of N rows a round, which all candidates share. 0 is the
            paper's K windows. "auto", the default for a causal or block drafter, sizes each round's tree by
            the measured costs on a CPU at w=0, and is a fixed size elsewhere.
        max_lookahead: The most masks in a drafter pass.
        high_temperature: The last candidate's temperature; None keeps all at `temperature`.
        n_low_temp_samples: How many candidates use `temperature`.
        anneal_temp: Whether the others rise evenly to `high_temperature`, or all sit there.
        kv_window: None rereads the whole text in every pass of a masked drafter. A number caches it, and
            recomputes only that many tokens before the new ones; this changes the output at w>0.
        selection: "resample", or "logit_gap" to reproduce the released code.
        seed: None takes one from torch's global generator.
        backend: "auto", "triton", "native" or "torch".
        attention: "auto", "triton", "sdpa" or "flash".
        reuse_prefix: Keep the caches after the call, so that the next such call on these models reads only
            what follows the longest common prefix. A small edit through a weight's `.data` goes unseen.
        trace: Called with a `Round` for every round of every sequence.
        streamer: As in `generate()`. It is ended even if the call fails.
        tokenizer: The target's; by default the one saved with the model.
        **generate_kwargs: As in `generate()`. Whatever is unsupported raises, by name.

    Returns:
        Prompts and new tokens [batch, length]; with `return_dict_in_generate=True`, an object with
        `.sequences` and `.stats`, and with `.scores` and `.logits` if they were asked for.
    """
    with call.ending(streamer):
        options = call.options_for(
            model,
            draft_model,
            mixture_weight=mixture_weight,
            n_parallel_samples=n_parallel_samples,
            verify_window_size=verify_window_size,
            tree_size=tree_size,
            max_lookahead=max_lookahead,
            high_temperature=high_temperature,
            n_low_temp_samples=n_low_temp_samples,
            anneal_temp=anneal_temp,
            kv_window=kv_window,
            selection=selection,
            seed=seed,
            backend=backend,
            attention=attention,
            reuse_prefix=reuse_prefix,
        )
        generate_kwargs["generation_config"] = generation_config
        return call.generate(
            engine_kind(options),
            model,
            draft_model,
            input_ids,
            options,
            streamer,
            tokenizer,
            generate_kwargs,
            trace,
        )


def warm_up(
    model: Any,
    input_ids: Tensor | None = None,
    *,
    draft_model: DraftModel,
    tokenizer: Any = None,
    **arguments: Any,
) -> None:
    """Compile and capture ahead of time, for `fast_generate` calls with these arguments.

    Pass the longest prompts and budget that you expect: shorter ones, at this batch size, are covered too.
    All that it captures is kept until `release`, or until a longer text outgrows its buffers.
    """
    for unused in ("streamer", "trace"):
        arguments.pop(unused, None)
    given = {f.name: arguments.pop(f.name) for f in fields(Options) if f.name in arguments}
    options = call.options_for(model, draft_model, **given)
    kind = engine_kind(options)
    model, tokenizer, inputs = call.read(kind, model, input_ids, tokenizer, options, arguments)
    with (
        call.explaining_memory(model, inputs.request),
        engine_cache.opened(kind, model, draft_model, tokenizer, inputs.request) as cache,
        cache.lend(kind, inputs.request) as engine,
        cache.devices(),
    ):
        engine.begin(inputs.request)
        if engine.device.type == "cuda":
            engine.capture_all()
        engine.is_warm = True


def poe_bridge(
    draft_model: DraftModel,
    *,
    tokenizer: Any = None,
    trace: Callable[[Round], Any] | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """A decoding method for `model.generate(..., custom_generate=poe_bridge(draft, mixture_weight=0.3))`.

    `options` are the arguments of `fast_generate` from `mixture_weight` to `reuse_prefix`.
    """
    call.checked_draft(draft_model)
    if unknown := sorted(options.keys() - {f.name for f in fields(Options)}):
        raise TypeError(
            f"poe_bridge() has no argument {unknown[0]!r}; generate()'s settings go to generate()"
        )
    draft_model.options(**options)  # so that a bad one is refused now

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        # generate() gives the prompt to its streamer, but not the streamer to us. Its reader would wait
        # for ever, so take it from generate()'s frame.
        withheld = compat.withheld_arguments(inspect.currentframe())
        with call.ending(streamer := withheld.get("streamer")):
            check_arguments({name: withheld.get(name) for name in ("assistant_model", "synced_gpus")})
            checked = call.options_for(model, draft_model, **options)
            inputs = read_prepared(
                model,
                input_ids,
                logits_processor,
                stopping_criteria,
                generation_config,
                model_kwargs,
                checked,
            )
            # A PEFT model that learns a prompt calls its base model's generate(), and lends it this method.
            model = getattr(model.prepare_inputs_for_generation, "__self__", model)
            found = engine_cache.tokenizer_of(model, tokenizer)
            return call.run(engine_kind(checked), model, draft_model, found, inputs, streamer, trace)

    return method
