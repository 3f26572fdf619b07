"""Rounds that are queued before the last one is read, and buffers that grow: neither changes any output."""

import pytest
import torch

from poebridge_fast import backends, fast_generate, release, warm_up
from poebridge_fast.backends import pytorch
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine import method as method_module
from poebridge_fast.engine.plain import PlainMethod
from poebridge_fast.engine.state import DeviceState, Reading
from poebridge_fast.host import engine_cache
from poebridge_fast.models.drafters import masked

from .. import drafters, engines, factory

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 0, "seed": 3, "max_lookahead": 6}
METHODS = {
    "block, tree": ("block", {"tree_size": 8}),
    "block, windows": ("block", {"tree_size": 0, "mixture_weight": 0.8}),
    "causal": ("causal", {"mixture_weight": 0.8}),
    "masked": ("masked", {"mixture_weight": 0.8, "verify_window_size": 3}),
    "masked, cached": ("masked", {"mixture_weight": 0.8, "tree_size": 8, "kv_window": 2}),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The PyTorch backend claims graphs, so that engines plan and queue their rounds as they do there."""
    monkeypatch.setattr(pytorch, "capturable", True)
    monkeypatch.setattr(backends, "has_native", lambda: False)


@pytest.fixture
def events(monkeypatch):
    """L for each round that is queued, and R for each that is read."""
    log, read, wait = [], DeviceState.read, Reading.wait
    monkeypatch.setattr(DeviceState, "read", lambda self: log.append("L") or read(self))
    monkeypatch.setattr(Reading, "wait", lambda self: log.append("R") or wait(self))
    return log


def call_for(method, *lengths, **arguments):
    (kind, options), model = METHODS[method], factory.full_target()
    given = {"draft_model": drafters.full(kind, model), "return_dict_in_generate": True}
    return model, given | factory.random_prompts(*lengths) | SAMPLED | options | arguments


class AfterSome:
    """Stops sequence b after `counts[b]` steps, and notes all that it is shown."""

    def __init__(self, *counts):
        self.counts, self.seen = torch.tensor(counts), []

    def __call__(self, ids, scores, **_):
        assert ids.is_contiguous()
        self.seen.append(ids.tolist())
        return self.counts <= len(self.seen)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stops", [False, True], ids=["", "criterion"])
def test_the_order_of_launches_and_reads(as_on_a_gpu, events, method, stops):
    criteria = [AfterSome(99)] if stops else []
    model, arguments = call_for(method, 5, max_new_tokens=60, stopping_criteria=criteria)
    rounds = fast_generate(model, **arguments).stats.rounds
    assert "".join(events).startswith("LRLRLRL" if method.startswith("masked") else "LLRLRLR")
    assert events.count("L") == events.count("R") == rounds  # none is queued past the budget


def test_plain_decoding_queues_ahead_up_to_its_last_token(as_on_a_gpu, events):
    autoregressive_generate(factory.full_target(), **factory.random_prompts(5), max_new_tokens=4)
    assert "".join(events) == "LLRLRLRR"


@pytest.mark.parametrize("method", METHODS)
def test_what_is_made_past_a_stop_is_discarded(as_on_a_gpu, events, method):
    lengths, counts = ((9,), (21,)) if method.startswith("masked") else ((5, 2, 9), (4, 21, 12))
    model, arguments = call_for(method, *lengths, max_new_tokens=60, eos_token_id=99, pad_token_id=0)
    ahead, in_turn = AfterSome(*counts), AfterSome(*counts)
    wanted = fast_generate(model, **arguments, stopping_criteria=[in_turn], trace=lambda _: None)
    events.clear()
    found = fast_generate(model, **arguments, stopping_criteria=[ahead])
    assert events.count("L") == found.stats.rounds + 1, "no round was queued past the stop"
    assert torch.equal(found.sequences, wanted.sequences) and found.sequences.shape[1] == 9 + 21
    assert ahead.seen == in_turn.seen
    for name in ("new_tokens", "rounds", "draft_passes", "sequence_rounds", "zero_weight_rounds"):
        assert getattr(found.stats, name) == getattr(wanted.stats, name)


def test_a_masked_batch_plans_no_round_before_its_criteria_have_spoken(as_on_a_gpu, events):
    """The next pass's size, and an "auto" window, depend on which sequences go on."""
    model, arguments = call_for("masked", 30, 2, max_new_tokens=60, eos_token_id=99, pad_token_id=0)
    criterion = AfterSome(4, 21)
    fast_generate(model, **arguments, stopping_criteria=[lambda *a: events.append("C") or criterion(*a)])
    assert "RC" in "".join(events) and "LC" not in "".join(events)


@pytest.mark.parametrize("method", ["block, tree", "causal"])
def test_a_prefix_saved_beside_a_queued_round_is_sound(as_on_a_gpu, method):
    model, arguments = call_for(method, 5, max_new_tokens=60, mixture_weight=0)
    text = fast_generate(model, **arguments, stopping_criteria=[AfterSome(9)], reuse_prefix=True).sequences
    arguments |= {"input_ids": text, "attention_mask": torch.ones_like(text), "max_new_tokens": 20}
    resumed = fast_generate(model, **arguments, reuse_prefix=True)
    assert resumed.stats.reused_tokens >= 12
    assert torch.equal(resumed.sequences, fast_generate(model, **arguments).sequences)


@torch.no_grad()
def test_broken_logits_in_a_discarded_round_raise_nothing(as_on_a_gpu):
    model, rounds = factory.full_target(), []

    def draft(true, a, *arguments):
        if len(rounds) == 1:
            a[0] = torch.nan
        rounds.append(None)
        return true(a, *arguments)

    request = engines.request_for(model, **factory.random_prompts(3, 3), mixture_weight=0, max_new_tokens=5)
    backend = engines.backend_with("torch", "cpu", draft=draft)
    engine = engines.engine_for(model, None, request, PlainMethod, backend=backend)
    engines.begin(engine, request)
    engine.step(run_ahead=True)
    assert len(rounds) == 2
    engine.abort(request.sequences[0])
    while engine.busy:
        engine.step(run_ahead=True)
    assert engine.snapshot.new_tokens.tolist() == [1, 5]


def test_stop_strings_keep_the_overlap(as_on_a_gpu, events):
    model, draft, tokenizer = factory.mini_pair()
    arguments = {
        **factory.random_prompts(9),
        "do_sample": False,
        "max_new_tokens": 40,
        "tokenizer": tokenizer,
    }
    arguments["suppress_tokens"] = list(range(293, 304))
    text = model.generate(**arguments)[0, 9:]
    arguments["stop_strings"] = next(
        s for i in text[3:] if (s := tokenizer.decode(i)).isalnum() and s.isascii()
    )
    wanted = model.generate(**arguments)
    found = fast_generate(
        model, draft_model=draft, mixture_weight=0, return_dict_in_generate=True, **arguments
    )
    assert torch.equal(found.sequences, wanted) and wanted.shape[1] < 49
    assert events.count("L") == found.stats.rounds + 1


@pytest.mark.parametrize("method", METHODS)
def test_growing_changes_no_token(monkeypatch, method):
    model, arguments = call_for(method, 9, 2, max_new_tokens=100)
    wanted = fast_generate(model, **arguments).sequences
    release()
    monkeypatch.setattr(method_module, "HEADROOM", 1)
    capacities, grow = [], DeviceState.grow
    monkeypatch.setattr(DeviceState, "grow", lambda self, size: capacities.append(size) or grow(self, size))
    assert torch.equal(fast_generate(model, **arguments).sequences, wanted)
    assert len(set(capacities)) >= 2


@pytest.mark.parametrize("method", METHODS)
def test_memory_follows_the_tokens_made(method):
    model, arguments = call_for(method, 9, max_new_tokens=10**9, stopping_criteria=[AfterSome(8)])
    model.config.max_position_embeddings = 2 * 10**9
    if arguments["draft_model"].kind == "causal":
        arguments["draft_model"].model.config.max_position_embeddings = 2 * 10**9
    assert fast_generate(model, **arguments).sequences.shape == (1, 17)
    (engine,) = engine_cache.kept_engines(model)
    assert engine.method.target.model.decoder.cache.capacity == engine.method.state.token_ids.shape[1] < 600


@pytest.mark.parametrize("method", ["masked", "masked, cached"])
def test_a_drafter_pass_runs_in_bounded_pieces(monkeypatch, method):
    model, arguments = call_for(method, 9, 2, 14, 5, 7, max_new_tokens=12)
    wanted = fast_generate(model, **arguments).sequences
    monkeypatch.setattr(masked, "PIECE_TOKENS", 40)
    decoder, sizes = engine_cache.kept_engines(model)[0].method.proposer.model.decoder, []
    hidden = decoder.hidden
    monkeypatch.setattr(
        decoder, "hidden", lambda ids, *a, **k: sizes.append(ids.shape) or hidden(ids, *a, **k)
    )
    assert torch.equal(fast_generate(model, **arguments).sequences, wanted)
    assert sizes[:3] == [(2, 20), (2, 20), (1, 20)] and max(size.numel() for size in sizes) <= 40


def test_engines_that_were_warmed_up_are_never_evicted():
    model, arguments = call_for("causal", 3, max_new_tokens=2)
    for size in range(2, 4 + engine_cache.MAX_ENGINES):
        warm_up(model, **arguments | {"tree_size": size})
    warmed = engine_cache.kept_engines(model)
    for size in range(20, 30):
        fast_generate(model, **arguments | {"tree_size": size})
    kept = engine_cache.kept_engines(model)
    assert len(warmed) == 2 + engine_cache.MAX_ENGINES and kept[: -engine_cache.MAX_ENGINES] == warmed


def test_a_callers_exception_leaves_a_warm_engine_in_place(as_on_a_gpu):
    model, arguments = call_for("block, tree", 3, max_new_tokens=30)
    wanted = fast_generate(model, **arguments).sequences
    warm_up(model, **arguments)
    (warmed,) = engine_cache.kept_engines(model)
    with pytest.raises(ZeroDivisionError):
        fast_generate(model, **arguments, stopping_criteria=[lambda *_: 1 / 0])
    assert torch.equal(fast_generate(model, **arguments).sequences, wanted)
    assert engine_cache.kept_engines(model) == [warmed] and warmed.method.is_warm
