"""Engines driven step by step, on a runtime of the test's choice."""

from dataclasses import fields, replace
from types import SimpleNamespace

import torch

from poebridge_fast import backends
from poebridge_fast.config import Options
from poebridge_fast.engine.engine import Runtime
from poebridge_fast.hf.generation import engine_kind
from poebridge_fast.hf.inputs import read_call
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary, end_ids


def request_for(target, input_ids, draft=None, **arguments):
    """What fast_generate makes of these arguments."""
    given = {f.name: arguments.pop(f.name) for f in fields(Options) if f.name in arguments}
    options = Options(**given) if draft is None else draft.options(**given)
    return replace(read_call(target, input_ids, None, options, arguments).request, seed=options.seed or 0)


def engine_for(target, draft, request, kind=None, tokenizer=None, **runtime):
    pair = Pair(target, draft, Vocabulary.of(target, tokenizer), end_ids(target, tokenizer))
    return (kind or engine_kind(request.options))(pair, request, Runtime(**runtime))


@torch.no_grad()
def steps(engine, request):
    engine.begin(request)
    while not engine.done:
        yield engine.step()


def new_tokens(engine, request):
    """Run the request to its end."""
    host = list(steps(engine, request))[-1].after
    texts = engine.state.token_ids[:, : request.max_length].tolist()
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
    """An engine, and an object whose `d` holds the drafter's logits in its last round."""
    true, seen = backend or backends.choose(request.options.backend, target.device), SimpleNamespace()

    def watching(step, d, *arguments):
        seen.d = d.clone()
        return step(d, *arguments)

    watcher = _replaced(true, {"draft": watching, "walk": watching})
    return engine_for(target, draft, request, backend=watcher, graphs=Uncaptured), seen
