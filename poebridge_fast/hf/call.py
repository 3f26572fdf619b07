"""One call from start to end, for every entry point: its streamer, its faults and the result's form."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..config import OPTIONS, Options
from ..engine.method import Method
from ..engine.sequence import Workload
from ..host import engine_cache
from ..host.engine_cache import EngineCache
from ..host.lane import Lane, Trace
from ..host.planning import Plan
from ..models.drafters.base import DraftModel
from ..models.families.borrowing import device_of
from .arguments import lookup
from .delivery import Delivery, GenerateOutput
from .fallbacks import plan_call
from .inputs import Inputs, read_call, unwrap


def take_options(model: Any, draft: DraftModel, arguments: dict[str, Any]) -> Options:
    """Remove ours from a call's arguments, which leaves generate()'s."""
    model, name = unwrap(model), "prompt_lookup_num_tokens"  # the one that a generation config can hold too
    given = {name: lookup(model, arguments)(name)}
    given |= {name: arguments.pop(name) for name in OPTIONS if name in arguments}
    return draft.options(device_of(model), **given)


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


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def explaining_memory(model: Any, workload: Workload) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        engine_cache.release(model)
        options = workload.options
        rows = f"verify_window_size ({options.verify_window_size})"
        if options.tree_size:
            rows = f"tree_size ({options.tree_size})"
        raise torch.OutOfMemoryError(
            f"out of memory: lower the batch size ({workload.slots}), n_parallel_samples "
            f"({options.n_parallel_samples}), {rows}, "
            f"max_lookahead ({options.max_lookahead}) or max_new_tokens ({workload.max_new_tokens}), "
            "or put the drafter on another device"
        ) from error


def enter(
    model: Any,
    input_ids: Any,
    tokenizer: Any,
    options: Options,
    arguments: dict[str, Any],
    decode: Callable[[Any, Any, Inputs], Any],
) -> Any:
    """Call generate() with `decode` as its method, which gets the uncompiled model and its tokenizer too."""
    model = unwrap(model)
    tokenizer = engine_cache.tokenizer_of(model, tokenizer)
    with engine_cache.turn_of(model):  # a wrapper's generate() may set hooks
        return read_call(model, input_ids, tokenizer, options, arguments, partial(decode, model, tokenizer))


def run(
    model: Any,
    tokenizer: Any,
    inputs: Inputs,
    draft: DraftModel,
    streamer: Any = None,
    trace: Trace | None = None,
    method: type[Method] | None = None,  # a baseline's
    streams_prompt: bool = True,
) -> Any:
    if trace is not None and not callable(trace):
        raise TypeError(
            f"trace must be a function that takes a Round, such as a list's append, not {trace!r}"
        )
    if streamer is not None and streams_prompt:
        streamer.put(inputs.input_ids.clone())
    uses_target = method is None or method.uses_target
    with (
        explaining_memory(model, inputs.workload),
        engine_cache.opened(model, draft, tokenizer, inputs.workload, uses_target) as cache,
    ):
        plan = plan_call(model, cache.pair, draft, inputs, method, streamer, trace is not None)
        if plan.why_slow is not None:
            cache.warn_slow(plan.why_slow)
        output = _decode(cache, plan, inputs, streamer, trace)
    return output if inputs.return_dict else output.sequences


def _decode(
    cache: EngineCache, plan: Plan, inputs: Inputs, streamer: Any, trace: Trace | None
) -> GenerateOutput:
    """The whole batch is read before the first round."""
    options, delivery = plan.workload.options, Delivery(inputs, streamer)
    if options.tree_rows > 1 and (reason := cache.pair.target_route.best_path):
        cache.warn_once(f"the target scores only the tree's best path, which gives shorter chunks: {reason}")
    reuses = options.reuse_prefix and cache.kept(plan.models) is not None
    stops_rows = bool(inputs.criteria) and len(inputs.sequences) > 1
    with contextlib.closing(Lane(cache, plan, None, trace, stops_rows, reuses)) as lane:
        engine, began = lane.engine, time.perf_counter()
        for sequence in inputs.sequences:
            lane.submit(sequence)
        lane.prefill()
        prefilled = time.perf_counter()
        while lane.busy:
            lane.step(delivery.add)
        if reuses:
            cache.keep_prefixes(engine)
        return delivery.output(engine, prefilled - began, time.perf_counter() - prefilled)
