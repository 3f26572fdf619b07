"""Engines driven step by step, on a runtime of the test's choice."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from poebridge_fast import backends
from poebridge_fast.config import OPTIONS, Options
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.method import Runtime
from poebridge_fast.hf.assistant import drafter_of
from poebridge_fast.hf.inputs import read_call
from poebridge_fast.host.planning import plan
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary, end_ids


def request_for(target, input_ids, draft=None, **arguments):
    """What fast_generate makes of these arguments: `sequences`, and their `workload`."""
    given = {"seed": 0} | {name: arguments.pop(name) for name in OPTIONS if name in arguments}
    return read_call(
        target, input_ids, None, Options(**given) if draft is None else draft.options(**given), arguments
    )


def engine_for(target, draft, request, kind=None, tokenizer=None, **runtime):
    draft = drafter_of(draft)
    pair, workload = (
        Pair(target, draft, Vocabulary.of(target, tokenizer), end_ids(target, tokenizer)),
        request.workload,
    )
    if kind is None:
        kind, _, workload, _ = plan(pair, draft, workload, is_traced=True)
    return Engine(kind(pair, workload, Runtime(**runtime)))


@torch.no_grad()
def begin(engine, request):
    options = replace(
        request.workload.options, tree_size=engine.method.workload.options.tree_size
    )  # as planned
    engine.reset(replace(request.workload, options=options))
    for sequence in request.sequences:
        engine.admit(sequence)
    engine.prefill()


@torch.no_grad()
def steps(engine, request):
    begin(engine, request)
    while engine.busy:
        yield engine.step()


def new_tokens(engine, request):
    """Run the request to its end."""
    host = list(steps(engine, request))[-1].after
    assert not host.broken.any()
    texts = engine.method.state.token_ids[:, : request.workload.max_length].tolist()
    return [tuple(text[a:b]) for text, a, b in zip(texts, host.prompt_len, host.length, strict=True)]


def backend_with(name, device, **functions):
    """A backend with some functions replaced. Each gets the true function as its first argument."""
    return _replaced(backends.choose(name, torch.device(device)), functions)


def _replaced(true, functions):
    wrapped = {key: lambda *args, f=f, key=key: f(getattr(true, key), *args) for key, f in functions.items()}
    return SimpleNamespace(**vars(true) | wrapped)


class Uncaptured:
    """A graph runner for tests that watch or steer each round from the host."""

    def __init__(self, *_):
        pass

    def run(self, step, key, capturable):
        return step(key)


def watched_engine(target, draft, request, backend=None):
    """An engine, and an object whose `d` and `expanded` hold its last round's drafts."""
    true, seen = (
        backend or backends.choose(request.workload.options.backend, target.device),
        SimpleNamespace(),
    )

    def watching(step, d, *arguments):
        seen.d = d.clone()
        return step(d, *arguments)

    def building(step, d, *arguments):
        seen.expanded = arguments[4]
        return step(d, *arguments)

    watcher = _replaced(true, {"draft": watching, "walk": watching, "build_tree": building})
    return engine_for(target, draft, request, backend=watcher, graphs=Uncaptured), seen
