"""A call's plan. Whatever is not known to be safe beside drafts takes generate()'s own steps."""

from dataclasses import replace
from typing import Any

import transformers

from ..engine.method import Method
from ..host.planning import Plan, plan, stretch
from ..models.drafters.base import DraftModel
from ..models.fallback.route import Route
from ..models.pair import Pair
from .inputs import Inputs
from .processors import PaddedProcessors
from .steps import GenerateSteps, SteppedPair

_TREE_ROWS = 32  # for a call that asks for windows, but needs a tree
_STOCK_STREAMERS = (type(None), transformers.TextStreamer, transformers.TextIteratorStreamer)


def plan_call(
    model: Any,
    pair: Pair,
    draft: DraftModel,
    inputs: Inputs,
    method: type[Method] | None = None,  # a baseline's
    streamer: Any = None,
    is_traced: bool = False,
) -> Plan:
    workload, options = inputs.workload, inputs.workload.options
    shortest = min(len(each.prompt) for each in inputs.sequences)
    pair = stretch(pair, shortest, workload.max_length).pair or pair
    stepped = why_stepped(pair.target_route, inputs) if method is None or method.uses_target else None
    models = (
        pair if stepped is None else SteppedPair(pair, GenerateSteps(model, inputs), options.mixture_weight)
    )
    if method is not None:
        fitted = draft.options_for(workload, pair.device, pair.format, pair.traffic.most_rows)
        return Plan(method, models, replace(workload, options=fitted), stepped)
    if stepped is not None and draft.spec.reads_target and options.mixture_weight > 0:
        raise ValueError(
            f"a {draft.kind} drafter gets no hidden states, so mixture_weight must be 0: {stepped}"
        )
    reason, processors = stepped, workload.processors
    if isinstance(processors, PaddedProcessors) and processors.in_order:
        # At w=0 a walk on a tree visits only the tokens that it keeps, so those can come in one round.
        unknown = f"the logits processor {processors.unknown} may keep state"
        if options.mixture_weight > 0:
            reason = reason or f"{unknown}, and mixture_weight is above 0"
        elif not (inputs.has_stock_criteria and type(streamer) in _STOCK_STREAMERS):
            reason = reason or f"{unknown}, and share it with the call's stopping criteria or streamer"
        elif not options.tree_size:
            options = replace(
                options, tree_size=_TREE_ROWS, verify_window_size=_TREE_ROWS, selection="resample"
            )
    if reason is not None:
        options = replace(options, tree_size=1, verify_window_size=1, selection="resample")
    return plan(pair, draft, replace(workload, options=options), is_traced)._replace(
        models=models, why_slow=reason
    )


def why_stepped(route: Route, inputs: Inputs) -> str | None:
    """Why the target must take generate()'s own steps in this call; None if it can score drafts."""
    prefill = min(len(each.prompt) for each in inputs.sequences) - 1
    end = inputs.input_ids.shape[1] + inputs.workload.max_new_tokens
    for what, length, keeps_changing, _ in route.switches:
        # A model's own forward follows the length. Our decoder's tables serve one side of a switch.
        if end > length and (keeps_changing or prefill <= length or route.own_forward is None):
            return f"the target's {what} past {length} tokens; keep the text within that length"
    return route.one_token and f"the target cannot score drafts, since {route.one_token}"
