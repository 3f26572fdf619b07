"""CUDA graphs against eager runs of the same steps, and what is kept between calls."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.models import random_pair
from poebridge_fast import fast_generate, release, warm_up
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate
from poebridge_fast.engine import graphs
from poebridge_fast.engine import method as method_module
from poebridge_fast.engine.state import DeviceState
from poebridge_fast.host import engine_cache
from poebridge_fast.models.weights import packing
from poebridge_fast.models.weights.formats import FP8, QUANTIZED, FormatError
from poebridge_fast.models.weights.quantized import quantize

from .. import drafters, engines, factory
from ..factory import Trusted

pytestmark = pytest.mark.gpu
SAMPLED = {
    "do_sample": True,
    "temperature": 0.8,
    "top_k": 0,
    "seed": 3,
    "max_new_tokens": 90,
    "max_lookahead": 24,
}
CASES = {
    "plain": {},
    "long chunks": {"mixture_weight": 0.95, "verify_window_size": 5},
    "truncation and penalties": {
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "min_new_tokens": 40,
        "eos_token_id": [3, 4],
    },
    "kv_window and auto": {"kv_window": 4, "verify_window_size": "auto", "mixture_weight": 0.8},
    "greedy": {"do_sample": False, "temperature": None, "top_k": None},
    "sdpa and logit_gap": {"attention": "sdpa", "selection": "logit_gap"},
    "tree": {"tree_size": 128},
    "tree, long chunks": {"tree_size": 1024, "mixture_weight": 0.95, "temperature": 0.1, "kv_window": 4},
    "tree, exact": {"tree_size": 40, "mixture_weight": 0, "attention": "sdpa"},
    "tree, truncation and penalties": {
        "tree_size": 64,
        "top_k": 20,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "min_new_tokens": 40,
        "eos_token_id": [3, 4],
    },
    "tree, processors": {"tree_size": 64, "no_repeat_ngram_size": 3, "max_new_tokens": 20},
    "processors": {"no_repeat_ngram_size": 3, "verify_window_size": 4, "max_new_tokens": 20},
}
BOTH = pytest.mark.parametrize("tree_size", [0, 48], ids=["windows", "tree"])


@pytest.fixture
def pair(device):
    return factory.full_target(device=device, dtype=torch.bfloat16), factory.full_drafter(
        device=device, dtype=torch.bfloat16
    )


def require(form, device):
    try:
        form.check_loads_on(device)
    except FormatError as error:
        pytest.skip(str(error))


def count_graphs(model):
    methods = [engine.method for engine in engine_cache.kept_engines(model)]
    return sum(len(m.graphs) + (len(m.proposer.graphs) if m.proposer else 0) for m in methods)


def assert_graphs_equal_eager(generate, model, **arguments):
    with graphs.eager():
        wanted = generate(model, **arguments)
    assert count_graphs(model) == 0
    assert torch.equal(generate(model, **arguments), wanted)  # captures as it goes
    assert count_graphs(model) > 0
    assert torch.equal(generate(model, **arguments), wanted)  # replays only


@pytest.mark.parametrize("case", CASES)
def test_graphs_equal_eager(pair, device, case):
    inputs = factory.random_prompts(
        350, 1, 30, device=device
    )  # the first sequence crosses into the next bucket
    assert_graphs_equal_eager(fast_generate, pair[0], draft_model=pair[1], **inputs, **SAMPLED | CASES[case])


@pytest.mark.parametrize("weight", [0, 0.8])
@pytest.mark.parametrize(
    ("kind", "tree_size"),
    [("block", 0), *((kind, None) for kind in ("block", "causal", *drafters.CONDITIONED))],
)
def test_graphs_with_a_small_drafter_equal_eager(pair, device, kind, tree_size, weight):
    arguments = factory.random_prompts(450, 1, 30, device=device) | SAMPLED
    arguments |= {
        "draft_model": drafters.full(kind, pair[0]),
        "tree_size": tree_size,
        "mixture_weight": weight,
    }
    assert_graphs_equal_eager(fast_generate, pair[0], **arguments)


@pytest.mark.parametrize("kind", ["masked", "block", *drafters.CONDITIONED])
def test_graphs_with_an_fp8_drafter_equal_eager(pair, device, kind):
    require(FP8, device)
    draft = pair[1] if kind == "masked" else drafters.tiny_block(pair[0], intermediate_size=32)
    draft = drafters.full(kind, pair[0]) if kind in drafters.CONDITIONED else draft
    quantize(draft.to(device, torch.bfloat16).model, FP8, device)
    packing.pack(draft.model)
    arguments = factory.random_prompts(50, 1, device=device) | SAMPLED | {"mixture_weight": 0.5}
    assert_graphs_equal_eager(fast_generate, pair[0], draft_model=draft, **arguments)


@pytest.mark.parametrize("merged", [True, False], ids=["merged", "side by side"])
@pytest.mark.parametrize("how", QUANTIZED)
def test_graphs_with_a_quantised_target_and_drafter_equal_eager(pair, device, how, merged):
    require(QUANTIZED[how], device)
    draft = drafters.tiny_block(pair[0], intermediate_size=32).to(device, torch.bfloat16)
    for model in (pair[0], draft.model):
        quantize(model, QUANTIZED[how], device)
        if merged:
            packing.pack(model)
    arguments = factory.random_prompts(450, 1, device=device) | SAMPLED
    assert_graphs_equal_eager(fast_generate, pair[0], draft_model=draft, **arguments)
    assert not any(len(engine.method.proposer.graphs) for engine in engine_cache.kept_engines(pair[0]))


@pytest.mark.parametrize("kind", ["masked", "block", "causal", *drafters.CONDITIONED])
def test_graphs_are_made_anew_when_the_buffers_grow(pair, device, monkeypatch, kind):
    arguments = (
        factory.random_prompts(380, 9, device=device) | SAMPLED | {"tree_size": 32, "max_new_tokens": 150}
    )
    arguments["draft_model"] = drafters.full(kind, pair[0])
    wanted = fast_generate(pair[0], **arguments)
    release()
    monkeypatch.setattr(method_module, "HEADROOM", 1)
    capacities, grow = [], DeviceState.grow
    monkeypatch.setattr(DeviceState, "grow", lambda self, size: capacities.append(size) or grow(self, size))
    assert torch.equal(fast_generate(pair[0], **arguments), wanted) and set(capacities) == {1024}


@pytest.mark.parametrize("kind", ["masked", "block"])
def test_a_criterion_on_the_device_sees_the_same_with_rounds_queued_ahead(pair, device, kind):
    arguments = (
        factory.random_prompts(9, 30, device=device) | SAMPLED | {"eos_token_id": 99, "pad_token_id": 0}
    )
    arguments["draft_model"], ends, runs = (
        drafters.full(kind, pair[0]),
        torch.tensor([40, 65], device=device),
        [],
    )
    for trace in (lambda _: None, None):
        seen = []

        def criterion(ids, scores, seen=seen, **_):
            seen.append(ids.tolist())
            return ends <= ids.shape[1]

        runs.append(
            (fast_generate(pair[0], **arguments, stopping_criteria=[criterion], trace=trace).tolist(), seen)
        )
    assert runs[0] == runs[1] and len(seen) == 35


def test_baselines_equal_eager(pair, device):
    inputs = {
        **factory.random_prompts(9, 30, device=device),
        "do_sample": True,
        "seed": 1,
        "max_new_tokens": 40,
    }
    assert_graphs_equal_eager(autoregressive_generate, pair[0], **inputs)
    release()
    assert_graphs_equal_eager(diffusion_generate, pair[0], draft_model=pair[1], max_lookahead=16, **inputs)


@BOTH
def test_traces_equal_eager(pair, device, tree_size):
    arguments, ours, theirs = (
        {
            **factory.random_prompts(9, 30, device=device),
            "draft_model": pair[1],
            "tree_size": tree_size,
            **SAMPLED,
        },
        [],
        [],
    )
    fast_generate(pair[0], trace=ours.append, **arguments)
    with graphs.eager():
        fast_generate(pair[0], trace=theirs.append, **arguments)
    assert ours == theirs and len(ours) > 10


@BOTH
def test_greedy_equals_generate(device, tree_size):
    model, draft, _ = factory.mini_pair(device)
    arguments = {
        **factory.random_prompts(40, 40, device=device),
        "do_sample": False,
        "max_new_tokens": 60,
        "suppress_tokens": list(range(293, 304)),
    }
    assert torch.equal(
        fast_generate(model, draft_model=draft, mixture_weight=0, tree_size=tree_size, **arguments),
        model.generate(**arguments),
    )


@pytest.mark.parametrize(("target", "drafter"), [("cuda:0", "cpu"), ("cpu", "cuda:0"), ("cuda:0", "cuda:1")])
def test_models_on_two_devices(target, drafter):
    if drafter == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    model, draft = factory.full_target(), factory.full_drafter()
    arguments = {
        **factory.random_prompts(9, 4),
        "draft_model": draft,
        **SAMPLED,
        "max_new_tokens": 20,
        "verify_window_size": 4,
    }
    wanted = fast_generate(model, **arguments)
    model.to(target), draft.to(drafter)
    assert torch.equal(fast_generate(model, **arguments), wanted)
    assert count_graphs(model) > 0


@BOTH
def test_a_model_on_its_own_forward_beside_a_captured_one(device, tree_size):
    model, draft = factory.full_target(device=device), factory.full_drafter(device=device)
    arguments = {
        **factory.random_prompts(9, 4, device=device),
        "draft_model": draft,
        **SAMPLED,
        "max_new_tokens": 20,
        "tree_size": tree_size,
    }
    wanted = fast_generate(model, **arguments)
    for part in (model, draft.model):
        with (
            part.lm_head.register_forward_hook(Trusted(lambda *_: None)),
            pytest.warns(UserWarning, match="own forward"),
        ):
            assert torch.equal(fast_generate(model, **arguments), wanted)


def test_flat_logits_give_fresh_randomness_in_every_replay(pair, device):
    for model in (pair[0], pair[1].model):
        model.lm_head.weight.data.zero_()
    arguments = {
        **factory.random_prompts(3, device=device),
        "draft_model": pair[1],
        **SAMPLED,
        "max_lookahead": 8,
        "max_new_tokens": 240,
    }
    out = fast_generate(pair[0], **arguments)
    assert len(out[0, 3:].view(30, 8).unique(dim=0)) == 30
    assert torch.equal(fast_generate(pair[0], **arguments), out)
    assert (fast_generate(pair[0], **arguments | {"seed": 4}) != out).float().mean() > 0.9


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_window": 4, "verify_window_size": "auto"}, {"tree_size": 48}],
    ids=["plain", "kv_window", "tree"],
)
def test_after_warm_up_nothing_compiles_or_captures(pair, device, monkeypatch, options):
    import triton

    arguments = {"draft_model": pair[1], **SAMPLED, **options}
    warm_up(pair[0], **factory.random_prompts(600, device=device), **arguments)
    compiled, captured = [], count_graphs(pair[0])
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
    )
    for n, length in enumerate([1, 2, 17, 64, 300, 499, 600]):
        changed = {"seed": n, "temperature": 0.3 + n / 10, "mixture_weight": 0.2 + n / 10}
        assert (
            fast_generate(
                pair[0], **factory.random_prompts(length, device=device), **arguments | changed
            ).shape[1]
            == length + 90
        )
    assert compiled == [] and count_graphs(pair[0]) == captured < graphs.MAX_GRAPHS


def test_fifty_calls_keep_graphs_and_memory_bounded(pair, device, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 6)
    used = []
    for n in range(50):
        inputs = factory.random_prompts(*[1 + n * 37 % 900] * (1 + n // 10), device=device)
        fast_generate(pair[0], **inputs, draft_model=pair[1], **SAMPLED | {"max_new_tokens": 4})
        kept = engine_cache.kept_engines(pair[0])
        assert len(kept) <= engine_cache.MAX_ENGINES and all(len(e.method.proposer.graphs) <= 6 for e in kept)
        del kept
        release() if n in (0, 49) else None
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[0] + 2**17  # the last prompt is all that is left


def test_dropped_engines_give_their_graph_pools_back(pair, device):
    reserved = []
    for lookahead in range(8, 40):  # each needs an engine of its own
        arguments = SAMPLED | {"max_new_tokens": 4, "max_lookahead": lookahead}
        fast_generate(pair[0], **factory.random_prompts(9, device=device), draft_model=pair[1], **arguments)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] < 1.5 * reserved[2 * engine_cache.MAX_ENGINES]


def test_weights_that_change_are_never_read_stale(device):
    model, draft = factory.full_target(device=device), factory.full_drafter(device=device)
    inputs = {**factory.random_prompts(9, device=device), "max_new_tokens": 20}
    projection = model.model.layers[0].self_attn.v_proj
    for change in (
        lambda: None,
        lambda: projection.weight.data.mul_(-1),
        lambda: setattr(projection, "weight", torch.nn.Parameter(torch.randn_like(projection.weight))),
        lambda: (model.cpu().cuda(), draft.cpu().cuda()),
    ):
        change()
        assert torch.equal(
            fast_generate(model, draft_model=draft, mixture_weight=0, **inputs), model.generate(**inputs)
        )


def test_graphs_do_not_keep_models_alive(device):
    model, draft = factory.full_target(device=device), factory.full_drafter(device=device)
    fast_generate(model, **factory.random_prompts(9, device=device), draft_model=draft, **SAMPLED)
    watched = [
        weakref.ref(x) for x in (model, draft, model.lm_head.weight, *engine_cache.kept_engines(model))
    ]
    del model, draft
    gc.collect()
    assert [ref() for ref in watched] == [None] * 4


@pytest.mark.parametrize("fault", ["interrupt", "host read"])
def test_a_fault_in_mid_capture_is_reported_and_the_next_call_works(pair, device, fault):
    arguments = {**factory.random_prompts(9, device=device), **SAMPLED}
    wanted = fast_generate(pair[0], draft_model=pair[1], **arguments)
    release()

    def select(true, log_weights, uniforms):
        if fault == "interrupt" and torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        uniforms.item()
        return true(log_weights, uniforms)

    request = engines.request_for(pair[0], **arguments)
    engine = engines.engine_for(*pair, request, backend=engines.backend_with("triton", device, select=select))
    raised = (
        pytest.raises(KeyboardInterrupt)
        if fault == "interrupt"
        else pytest.raises(RuntimeError, match="capture")
    )
    with raised:
        engines.new_tokens(engine, request)
    assert torch.rand(3, device=device).isfinite().all()  # torch's generator is not left in capture mode
    assert torch.equal(fast_generate(pair[0], draft_model=pair[1], **arguments), wanted)


@pytest.fixture
def little_memory(device):
    """So that running out starves no other process."""
    torch.cuda.set_per_process_memory_fraction(0.05, device)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0, device)


def test_real_out_of_memory(pair, device, little_memory):
    with pytest.raises(torch.OutOfMemoryError, match="lower the batch size"):
        fast_generate(
            pair[0], **factory.random_prompts(3, device=device), draft_model=pair[1], do_sample=True,
            max_new_tokens=9,
            num_return_sequences=16384, n_parallel_samples=256, verify_window_size=1024,
        )  # fmt: skip
    assert fast_generate(
        pair[0], **factory.random_prompts(3, device=device), draft_model=pair[1], **SAMPLED
    ).shape == (
        1,
        93,
    )


def test_threads_get_the_results_they_get_alone(pair, device):
    calls = [
        {**factory.random_prompts(5 + 40 * n, device=device), "draft_model": pair[1], **SAMPLED, "seed": n}
        for n in range(6)
    ]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda call: fast_generate(pair[0], **call), calls))
    assert all(
        torch.equal(out, fast_generate(pair[0], **call)) for out, call in zip(together, calls, strict=True)
    )


@BOTH
def test_no_round_waits_for_the_whole_stream(pair, device, tree_size):
    arguments = {
        **factory.random_prompts(9),
        "draft_model": pair[1],
        **SAMPLED,
        "return_dict_in_generate": True,
    }
    arguments["tree_size"] = tree_size
    fast_generate(pair[0], **arguments)
    extra = set()
    for budget in (10, 90):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as reads:
                fast_generate(pair[0], **arguments | {"max_new_tokens": budget})
        finally:
            torch.cuda.set_sync_debug_mode("default")
        extra.add(sum("synchronizing" in str(w.message) for w in reads))
    assert len(extra) == 1  # the set-up's reads are the same at any length


def test_graphs_outlive_other_graphs_and_cublas_workspaces(device):
    model, draft, tokenizer = random_pair(
        "7b", device, num_hidden_layers=1, vocab_size=2048
    )  # split products
    arguments = {**factory.random_prompts(9), "draft_model": draft, "tokenizer": tokenizer, **SAMPLED}
    wanted = fast_generate(model, **arguments)
    other = factory.full_target(device=device)
    autoregressive_generate(other, **factory.random_prompts(3), max_new_tokens=3)
    torch._C._cuda_clearCublasWorkspaces()
    release(other)
    bystanders = [torch.ones(2**23, device=device) for _ in range(8)]
    assert torch.equal(fast_generate(model, **arguments), wanted)
    assert all((x == 1).all() for x in bystanders)
