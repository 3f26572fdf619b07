"""One call from start to end, for every entry point: seed, streamer, faults and the result's form."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..config import Options
from ..engine.engine import Engine
from ..engine.plain import PlainEngine
from ..engine.request import Penalties, Request
from ..engine.tree import TreeEngine
from ..models.drafters.checkpoint import DraftModel
from ..models.layers import device_of
from ..models.route import Route
from ..results import Round
from . import engine_cache
from .decode import GenerateOutput, decode
from .inputs import Inputs, read_call, unwrap
from .processors import KeepsStateError
from .steps import GenerateSteps


def checked_draft(draft_model: Any) -> DraftModel:
    if not isinstance(draft_model, DraftModel):
        raise TypeError(f"draft_model must come from load_draft_model(), but is {type(draft_model).__name__}")
    return draft_model


def options_for(model: Any, draft_model: Any, **given: Any) -> Options:
    device = device_of(unwrap(model))
    return checked_draft(draft_model).options(device, **given)


@contextlib.contextmanager
def ending(streamer: Any) -> Iterator[None]:
    """End the streamer whatever happens, so that its reader never waits for ever."""
    if streamer is None:
        yield
        return
    if not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise TypeError(f"streamer must have put() and end(), but is {type(streamer).__name__}")
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # the first error is the one to report
            streamer.end()
        raise
    streamer.end()


@contextlib.contextmanager
def explaining_memory(model: Any, request: Request) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        engine_cache.release(model)
        options = request.options
        rows = f"verify_window_size ({options.verify_window_size})"
        if options.tree_size:
            rows = f"tree_size ({options.tree_size})"
        raise torch.OutOfMemoryError(
            f"out of memory: lower the batch size ({len(request.prompts)}), n_parallel_samples "
            f"({options.n_parallel_samples}), {rows}, "
            f"max_lookahead ({options.max_lookahead}) or max_new_tokens ({request.max_new_tokens}), "
            "or put the drafter on another device"
        ) from error


def run(
    kind: type[Engine],
    model: Any,
    draft: DraftModel | None,
    tokenizer: Any,
    inputs: Inputs,
    streamer: Any = None,
    trace: Callable[[Round], Any] | None = None,
) -> Any:
    if trace is not None and not callable(trace):
        raise TypeError(
            f"trace must be a function that takes a Round, such as a list's append, not {trace!r}"
        )
    seed = inputs.request.options.seed
    if seed is None:  # like generate(), greedy decoding leaves the global generator alone
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if inputs.request.temperature > 0 else 0
    request = replace(inputs.request, seed=seed)
    with (
        explaining_memory(model, request),
        engine_cache.opened(kind, model, draft, tokenizer, request) as cache,
    ):

        def one_token_a_round(reason: str, request: Request) -> GenerateOutput:
            cache.warn_once(f"each round makes one token, which is no faster than generate(): {reason}")
            single, request = _one_token_a_round(kind, request, traced=trace is not None)
            return decode(cache, single, replace(inputs, request=request), streamer, trace)

        if kind.uses_target and (reason := _why_stepped(cache.pair.target_route, inputs)):
            if draft is not None and draft.kind == "block" and request.options.mixture_weight > 0:
                raise ValueError(
                    f"a block drafter gets no hidden states, so mixture_weight must be 0: {reason}"
                )
            steps = GenerateSteps(model, inputs.input_ids.to(inputs.device), inputs.model_arguments)
            output = one_token_a_round(reason, replace(request, steps=steps))
        else:
            try:
                output = decode(cache, kind, replace(inputs, request=request), streamer, trace)
            except KeepsStateError as error:
                output = one_token_a_round(str(error), request)
    return output if inputs.return_dict else output.sequences


def _why_stepped(route: Route, inputs: Inputs) -> str | None:
    """Why the target must take generate()'s own steps in this call; None if it can score drafts."""
    request = inputs.request
    prefill, end = min(map(len, request.prompts)) - 1, inputs.input_ids.shape[1] + request.max_new_tokens
    for what, length, keeps_changing in route.switches:
        if end > length and (keeps_changing or prefill <= length):
            return f"the target's {what} past {length} tokens; keep the text within that length"
    return route.one_token and f"the target cannot score drafts, since {route.one_token}"


def _one_token_a_round(kind: type[Engine], request: Request, traced: bool) -> tuple[type[Engine], Request]:
    """A tree of the root alone still draws from the bridge. At w=0, only a trace has any use for it."""
    options = replace(request.options, tree_size=1, verify_window_size=1, selection="resample")
    needs_drafter = kind.uses_drafter and (options.mixture_weight > 0 or traced)
    return TreeEngine if needs_drafter else PlainEngine, replace(request, options=options)


def generate(
    kind: type[Engine],
    model: Any,
    draft: DraftModel | None,
    input_ids: Any,
    options: Options,
    streamer: Any,
    tokenizer: Any,
    arguments: dict[str, Any],
    trace: Callable[[Round], Any] | None = None,
) -> Any:
    """Read a call in generate()'s terms, and run it."""
    model, tokenizer, inputs = read(kind, model, input_ids, tokenizer, options, arguments)
    if streamer is not None:
        streamer.put(inputs.input_ids.clone())
    return run(kind, model, draft, tokenizer, inputs, streamer, trace)


def read(
    kind: type[Engine],
    model: Any,
    input_ids: Any,
    tokenizer: Any,
    options: Options,
    arguments: dict[str, Any],
) -> tuple[Any, Any, Inputs]:
    model = unwrap(model)
    tokenizer = engine_cache.tokenizer_of(model, tokenizer)
    inputs = read_call(model, input_ids, tokenizer, options, arguments)
    request = inputs.request
    if not kind.uses_target and (request.processors or request.penalties != Penalties()):
        raise ValueError(
            "the drafter alone takes no penalties or logits processors: pass repetition_penalty=1.0, "
            "and leave out min_new_tokens, suppress_tokens and the like"
        )
    if not kind.uses_target and request.keeps_logits:
        raise ValueError(
            "output_scores and output_logits are the target's, which the drafter alone does not run"
        )
    return model, tokenizer, inputs
