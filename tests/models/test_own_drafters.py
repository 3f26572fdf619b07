"""Drafting with Qwen's multi-token head and Gemma 4's assistant, and block drafters on their targets."""

import pytest
import torch

from poebridge_fast import backends, fast_generate
from poebridge_fast.engine.tree import TreeMethod
from poebridge_fast.models.decoder import native_target
from poebridge_fast.models.decoder import target as decoder_target
from poebridge_fast.models.decoder.stores import KeysAndValues
from poebridge_fast.models.drafters import base
from poebridge_fast.models.drafters.feature_decoder import NativeFeatureDecoder
from poebridge_fast.models.fallback.forward_target import ForwardTarget
from poebridge_fast.models.weights.formats import WeightFormat

from .. import drafters, factory
from ..engine import test_busy_slots, test_capture_safety
from ..engine.test_capture_safety import BRIDGE, RecordingGraphs, assert_replayable
from ..engines import begin, engine_for, request_for, steps, watched_engine
from ..factory import full_target, random_prompts
from .test_architectures import assert_as_generate

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gemma4_unified_text")
ONE_OF_EACH = ("qwen3_5_text", "gemma4_unified_text")
on_both = pytest.mark.parametrize("backend", ["auto", "torch"])
slowly_on_both = pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=pytest.mark.slow)])


def pair_of(family, **settings):
    """A target, its drafter, and a function that gives that drafter's logits after a text and a path."""
    model = full_target(family, **settings)
    if "qwen" in family:
        draft, logits = drafters.tiny_mtp(model), drafters.mtp_logits
    else:
        draft, logits = drafters.tiny_assistant(model, family == "gemma4_text"), drafters.assistant_logits
    return model, draft, lambda text, path: logits(model, draft, text, path)


def texts_in(engine):
    state = engine.method.state
    return [ids[:n] for ids, n in zip(state.token_ids.tolist(), state.length.tolist(), strict=True)]


def assert_nodes(model, draft, expected, backend, lengths=(9, 2), rounds=range(2)):
    """In these rounds of a batch, every node of a fixed tree has the expected logits."""
    options = {"tree_size": 5, "verify_window_size": 3, "mixture_weight": 0.9, "max_new_tokens": 400}
    request = request_for(model, **random_prompts(*lengths), draft=draft, backend=backend, **options)
    engine, seen = watched_engine(model, draft, request)
    for number, step in zip(range(rounds.stop), steps(engine, request), strict=False):
        for b, text in enumerate(texts_in(engine) if number in rounds else ()):
            paths, (tokens, parents) = [()], (x[b, 1:].tolist() for x in seen.expanded)
            for token, parent in zip(tokens, parents, strict=True):
                paths.append((*paths[parent], token))
            wanted = [expected(text[: step.before.length[b]], path) for path in paths]
            torch.testing.assert_close(seen.d[b], torch.stack(wanted), **CLOSE)
    return engine


@on_both
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fixed_trees_nodes_get_the_makers_logits(family, backend):
    decoder = assert_nodes(*pair_of(family), backend).method.proposer.model.decoder
    assert isinstance(decoder, NativeFeatureDecoder) == (backend == "auto" and backends.has_native())


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the expected logits are computed on a CPU")
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_same_through_the_kernels(family):
    assert_nodes(*pair_of(family), "triton")


@on_both
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_tree_that_the_host_grows_gets_them_too(family, backend):
    model, draft, expected = pair_of(family)
    request = request_for(model, **random_prompts(8, 3), draft=draft, backend=backend, max_new_tokens=20)
    begin(engine := engine_for(model, draft, request), request)
    texts, method = texts_in(engine), engine.method
    for paths in ([(0,), (1,)], [(1, 7), (0, 5), (0, 6)], [(0, 6, 2), (1, 7, 7)], [(0, 6, 2, 9), (0, 5, 1)]):
        with torch.no_grad():
            d = method.proposer.builder.guess(method.state, paths, 4, 20)
        torch.testing.assert_close(d, torch.stack([expected(texts[b], path) for b, *path in paths]), **CLOSE)


@slowly_on_both
def test_the_assistant_follows_a_cache_that_slides_and_grows(monkeypatch, backend):
    for module in (decoder_target, native_target):
        monkeypatch.setattr(module, "PREFILL_TOKENS", 32)
    monkeypatch.setattr("poebridge_fast.engine.method.HEADROOM", 1)
    pair = pair_of("gemma4_unified_text")
    method = assert_nodes(*pair, backend, lengths=(250,), rounds=range(0, 41, 8)).method
    assert method.scorer.model.decoder.cache.sliding.origins.min() > 250 and method.capacity > 256


@slowly_on_both
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_is_that_of_generate(family, backend):
    (model, draft, _), inputs = pair_of(family), random_prompts(11, 1, 4)
    for options in ({}, {"tree_size": 6}):
        assert_as_generate(model, draft, inputs, 6, backend=backend, **options)


@on_both
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_drafter_that_is_built_to_be_right_is_accepted(family, backend):
    """No layer adds anything, so in both models the logits follow from the last token's embedding."""
    model = full_target(family, tie_word_embeddings=False)
    if "qwen" in family:
        draft = drafters.tiny_mtp(model)
        entry, norm = draft.model.fc, draft.model.norm
        draft.model.pre_fc_norm_embedding.weight.data.zero_()
    else:
        draft = drafters.tiny_assistant(model, ordered=False, width=32, tied=False)
        entry, norm = draft.model.pre_projection, draft.model.model.norm
        draft.model.lm_head.weight.data.copy_(model.lm_head.weight)
    entry.weight.data.copy_(torch.eye(32, 64))
    norm.weight.data.copy_(model.model.norm.weight)
    for name, p in (*model.named_parameters(), *draft.named_parameters()):
        p.data *= not name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
    options = {"tree_size": 4, "verify_window_size": 4, "prompt_lookup_num_tokens": 0, "backend": backend}
    (model.lm_head if "qwen" in family else draft.model.lm_head).weight.data *= 8  # so its tree is one path
    assert assert_as_generate(model, draft, random_prompts(5), 13, **options) >= 3


def answers(model, draft, prompts, **options):
    options = {"mixture_weight": 0.9, "tree_size": 6, "do_sample": False, "max_new_tokens": 6} | options
    found = fast_generate(
        model, **factory.padded(prompts), draft_model=draft, return_dict_in_generate=True, **options
    )
    return found.sequences[:, -6:].tolist(), found.stats.reused_tokens


@slowly_on_both
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_bridges_text_is_the_same_in_a_batch_and_after_a_reused_prefix(family, backend):
    """At w=0.9 the drafter picks most tokens, so a wrong feature changes the text."""
    (model, draft, _), text = pair_of(family), random_prompts(150)["input_ids"][0].tolist()
    ((first,), _) = answers(model, draft, [text], backend=backend)
    assert [first] != answers(model, draft, [text], backend=backend, mixture_weight=0)[0]
    prompts = [text, text + first, [*text, *first, 3, 4], text[:1]]
    alone = [answers(model, draft, [prompt], backend=backend)[0][0] for prompt in prompts]
    assert answers(model, draft, prompts, backend=backend)[0] == alone
    reused = [answers(model, draft, [prompt], backend=backend, reuse_prefix=True) for prompt in prompts]
    assert [each[0][0] for each in reused] == alone and min(reused[1][1], reused[2][1]) >= 128


def test_the_bridge_bans_no_token_outside_the_chosen_centroids():
    (model, draft, expected), text = pair_of("gemma4_text"), [5, 6, 7]
    logits = expected(text, ())
    assert (logits == logits.min()).sum() == 32
    wanted = int(logits.argmin())
    assert answers(model, draft, [text], sequence_bias={(wanted,): 200.0})[0] == [[wanted] * 6]


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_drafter_in_another_dtype_than_its_target(family):
    (model, draft, _), inputs = pair_of(family), random_prompts(7, 2)
    for backend in ("auto", "torch"):
        assert_as_generate(model, draft.bfloat16(), inputs, 4, backend=backend, tree_size=4)


@pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")
def test_an_assistant_in_pytorch_ignores_what_a_native_cache_has_left_unset(monkeypatch):
    made = KeysAndValues._zeros
    monkeypatch.setattr(KeysAndValues, "_zeros", lambda *x: made(*x).fill_(torch.nan))
    monkeypatch.setattr("poebridge_fast.models.drafters.assistant.runs_natively", lambda *_: False)
    model = full_target("gemma4_unified_text", head_dim=32)  # a head with no padding
    draft = drafters.tiny_assistant(model)
    assert_nodes(model, draft, lambda *x: drafters.assistant_logits(model, draft, *x), "native")


def test_off_our_decoder_the_head_still_drafts_and_the_assistant_is_refused():
    hook = factory.Trusted(lambda *_: None)
    model, draft, expected = pair_of("qwen3_5_text", layer_types=["full_attention"] * 2)
    model.model.layers[0].register_forward_hook(hook)
    engine = assert_nodes(model, draft, expected, "auto", rounds=range(1, 3))  # it reads prompts in round 0
    assert isinstance(engine.method.scorer.model, ForwardTarget)
    model, draft, _ = pair_of("gemma4_unified_text")
    model.model.layers[0].register_forward_hook(hook)
    with pytest.raises(ValueError, match=r"keys and values of the built-in decoder.*hook"):
        answers(model, draft, [[5, 6, 7]])


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3", {}, "expects a Gemma 4, but the target is a qwen3"),
        ("gemma4_unified_text", {"hidden_size": 64}, "hidden_size=32, but the target has 64"),
        ("gemma4_unified_text", {"sliding_window": 3}, "sliding_window=4"),
        ("gemma4_unified_text", {"global_head_dim": 16}, "head_dim=32"),
        ("gemma4_unified_text", {"layer_types": ["full_attention"] * 2}, "sliding_attention, but"),
    ],
)
def test_an_assistant_for_another_target_is_refused(family, settings, cause):
    with pytest.raises(ValueError, match=cause):
        pair_of("gemma4_unified_text")[1].check(full_target(family, **settings))


def test_an_assistant_that_transformers_loaded_is_taken_as_assistant_model():
    model, draft, _ = pair_of("gemma4_text")
    assert answers(model, None, [[5, 6, 7]], assistant_model=draft.model) == answers(
        model, draft, [[5, 6, 7]]
    )


def test_a_step_counts_the_borrowed_head_and_only_the_chosen_experts():
    model, draft, _ = pair_of("qwen3_5_moe_text")
    experts = sum(p.nbytes for p in draft.model.layers[0].mlp.experts.parameters())
    own = sum(p.nbytes for p in draft.parameters()) - experts * 4 / 7
    assert draft.step_bytes(model) == pytest.approx(own + model.lm_head.weight.nbytes, abs=1)


@pytest.mark.parametrize(("kind", "tree_size"), [("block", 0), ("block", 6), ("dspark", 6), ("dflash2", 6)])
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_bridge_runs_on_these_targets_with_block_drafters(family, kind, tree_size):
    """Whichever candidate wins, the target's state goes on from the tokens that were kept."""
    model, inputs = full_target(family), random_prompts(6)
    options = {
        "mixture_weight": 0.9,
        "temperature": 0.1,
        "n_parallel_samples": 3,
        "tree_size": tree_size,
        "seed": 0,
    }
    options |= {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    found = fast_generate(
        model, **inputs, draft_model=drafters.full(kind, model), max_new_tokens=20, **options
    )
    assert found.stats.tokens_per_round > 1
    torch.testing.assert_close(torch.cat(found.logits), model(found.sequences[:, :-1]).logits[0, 5:], **CLOSE)


CAPTURED = {
    "qwen3_5_text": {"layers": 1, "layer_types": ["full_attention"]},
    "gemma4_text": {"enable_moe_block": False, "num_hidden_layers": 2, "num_kv_shared_layers": 0}
    | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0},
}
recorded_launches = test_capture_safety.recorded_launches
recorded = pytest.mark.skipif(torch.cuda.is_available(), reason="real capture is tested")


@recorded
@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("family", CAPTURED)
def test_a_round_is_one_graph(family):
    model, draft, _ = pair_of(family, **CAPTURED[family])
    options = BRIDGE | {"n_parallel_samples": 1, "tree_size": 3, "top_k": 0}
    assert "build_tree_kernel" in assert_replayable(TreeMethod, draft, ["TreeKey"], model=model, **options)


@recorded
@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("family", CAPTURED)
def test_a_buckets_graph_gives_any_slot_its_own_drafts(monkeypatch, family):
    monkeypatch.setattr(base, "LEAST_TREE", 1)
    monkeypatch.setattr(WeightFormat, "free_rows", 6)
    (model, draft, expected), graphs, asked = pair_of(family, **CAPTURED[family]), RecordingGraphs(), []
    monkeypatch.setattr(drafters, "full", lambda *_: draft)
    bench = test_busy_slots.Shared(draft.kind, model, "triton", verify_window_size=2)
    engine = bench.engine(3, graphs=lambda *_: graphs)
    drafter, propose = engine.method.proposer.model, engine.method.proposer.model.propose
    monkeypatch.setattr(drafter, "propose", lambda *x: asked.append(propose(*x)) or asked[-1].clone())
    for n, slot in enumerate((2, 0, 1)):
        asked.clear()
        with torch.no_grad():
            chunks = test_busy_slots.chunks_of(engine, sequence := bench.sequence(6 + n, 2), slot)
        assert [token for chunk in chunks for token in chunk] == bench.plain(sequence)
        torch.testing.assert_close(asked[0], expected(sequence.prompt, ())[None, None], **CLOSE)
    (runs,) = graphs.runs.values()
    assert len(runs) > 2 and all(each == runs[0] for each in runs)
