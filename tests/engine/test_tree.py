"""Whole calls on a tree: the fourth promise, the cache, and all that works with windows."""

import math

import pytest
import torch
import transformers
from transformers import TemperatureLogitsWarper

from poebridge_fast import fast_generate, load_draft_model, poe_bridge, reference, warm_up
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.host.engine_cache import kept_engines
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from .. import factory, hub
from ..drafters import tiny_block, tiny_causal
from ..engines import request_for, steps, watched_engine
from ..factory import Recorder, counting_pair, padded, scripted_drafter, tiny_drafter, tiny_target
from .test_state import SAMPLED, assert_cache_is_fresh, drafter_logits

PROMPTS = [[3, 1, 4], [5]]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0},
        {
            "top_k": 6,
            "top_p": 0.9,
            "min_p": 0.05,
            "repetition_penalty": 1.3,
            "eos_token_id": 7,
            "min_new_tokens": 12,
        },
    ],
    ids=["plain", "truncation, penalty, end id"],
)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_at_weight_zero_a_seed_gives_one_text_for_every_drafter_and_tree_size(family, settings):
    target = tiny_target(family=family, spread=2.0)
    arguments = padded(PROMPTS) | settings | {"do_sample": True, "seed": 4, "max_new_tokens": 24}
    wanted = autoregressive_generate(target, **arguments)
    assert not torch.equal(autoregressive_generate(target, **arguments | {"seed": 5}), wanted)
    rounds = set()
    masked = (tiny_drafter(), tiny_drafter(seed=2), scripted_drafter(wanted[0].tolist() + [0] * 24))
    for draft in (*masked, tiny_block(target), tiny_causal()):
        for shape in ({"tree_size": 1}, {"tree_size": 9, "max_lookahead": 2}, {"tree_size": 200}):
            out = fast_generate(
                target,
                draft_model=draft,
                mixture_weight=0,
                return_dict_in_generate=True,
                **shape,
                **arguments,
            )
            assert torch.equal(out.sequences, wanted)
            rounds.add(out.stats.sequence_rounds)
    assert len(rounds) > 3, "the rounds should have fallen differently"


def test_after_scattered_paths_the_cache_equals_a_fresh_pass(backend, device):
    model, draft = factory.full_target(device=device), factory.full_drafter(device=device, layers=1)
    draft.model.lm_head.weight.data *= 3
    request = request_for(
        model,
        **factory.random_prompts(5, 1, device=device),
        backend=backend,
        tree_size=12,
        mixture_weight=0.95,
        n_parallel_samples=2,
        max_lookahead=3,
        max_new_tokens=9 if backend == "triton" and device.type == "cpu" else 40,
        **SAMPLED,
    )
    (engine, seen), kept = watched_engine(model, draft, request), []
    for step in steps(engine, request):
        assert_cache_is_fresh(engine, model)
        d = seen.d.cpu()
        for b in step.before.active.nonzero()[0]:  # the ranks that the kept nodes had under the drafter
            nodes = step.after.chunk[: step.after.chunk_len[b] - 1, b]
            kept.append([int((d[b, i] > d[b, i, x]).sum()) for i, x in enumerate(nodes)])
    assert any(len(ranks) > 1 and any(ranks) for ranks in kept), "no path of several nodes left the best one"


@pytest.mark.kernels
def test_triton_gives_the_pytorch_paths_tokens(device):
    model, draft, _ = factory.mini_pair(device)
    arguments = {
        **factory.random_prompts(4, 2, device=device),
        "draft_model": draft,
        "tree_size": 5,
        "mixture_weight": 0.9,
        "n_parallel_samples": 2,
        "max_lookahead": 2,
        "max_new_tokens": 4,
        "min_new_tokens": 3,
        "temperature": 0.4,
        "top_p": 0.9,
        "seed": 1,
        "return_dict_in_generate": True,
    }
    ours, theirs = (fast_generate(model, backend=b, **arguments) for b in ("triton", "torch"))
    assert torch.equal(ours.sequences, theirs.sequences) and ours.stats.tokens_per_round > 1


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.download
@pytest.mark.filterwarnings("ignore:.*own forward")
def test_roberta_with_gpt2_gives_the_demos_first_tokens_through_triton(device):
    target, tokenizer = load_with_tokenizer(hub.require("openai-community/gpt2"), device, torch.float32)
    draft = load_draft_model(hub.require("FacebookAI/roberta-base"), device, torch.float32)
    arguments = {
        **tokenizer("The history of the city begins", return_tensors="pt").to(device),
        "draft_model": draft,
        "tree_size": 16,
        "max_lookahead": 8,
        "verify_window_size": 8,
        "do_sample": True,
        "temperature": 0.5,
        "top_p": 0.95,
        "top_k": 0,
        "repetition_penalty": 1.2,
        "seed": 0,
        "max_new_tokens": 48,
        "return_dict_in_generate": True,
    }
    first = [lambda ids, scores: ids.shape[1] == arguments["input_ids"].shape[1] + 4]
    ours = fast_generate(target, backend="triton", stopping_criteria=first, **arguments)
    demo = fast_generate(target, backend="torch", **arguments)
    assert torch.equal(ours.sequences, demo.sequences[:, : ours.sequences.shape[1]])
    assert ours.stats.new_tokens == 4 > ours.stats.rounds


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ({"tree_size": 1}, [1] * 11),
        ({"tree_size": 4}, [4, 4, 3]),
        ({"tree_size": 64, "verify_window_size": 4}, [5, 5, 1]),
        ({"tree_size": 64, "max_lookahead": 2}, [3, 3, 3, 2]),
        ({"tree_size": 64}, [11]),
        ({"tree_size": 64, "eos_token_id": 6}, [6]),
    ],
    ids=str,
)
def test_what_bounds_a_chunk_when_the_drafter_is_always_right(shape, lengths):
    (target, draft), rounds = counting_pair(), []
    out = fast_generate(
        target,
        **padded([[0]]),
        draft_model=draft,
        max_new_tokens=11,
        trace=rounds.append,
        return_dict_in_generate=True,
        **shape,
    )
    assert out.sequences.tolist() == [list(range(sum(lengths) + 1))]
    assert [r.delivered for r in rounds] == lengths and out.stats.draft_passes == len(lengths)


@pytest.mark.parametrize("kv_window", [None, 1])
def test_every_round_reads_a_new_drafter_pass(kv_window):
    model, draft = factory.full_target(), factory.full_drafter()
    request = request_for(
        model,
        **factory.random_prompts(6, 1),
        tree_size=30,
        mixture_weight=0.9,
        verify_window_size=2,
        max_lookahead=5,
        max_new_tokens=16,
        kv_window=kv_window,
        **SAMPLED,
    )
    (engine, seen), caches = watched_engine(model, draft, request), {}
    for before, _, *_ in steps(engine, request):
        for b in before.active.nonzero()[0]:
            text, masks = engine.method.state.token_ids[b, : before.length[b]], int(before.draft_left[b])
            begin = 0 if kv_window is None else max(0, before.previous_draft_start[b] - kv_window)
            wanted, caches[b] = drafter_logits(draft, text, masks, 0, caches.get(b), begin)
            found = seen.d[b, :masks, :-1]  # the last id is the mask
            torch.testing.assert_close(found, wanted[:3, :-1], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_trace_tells_the_output_and_the_references_weights():
    target, draft, rounds = tiny_target(), tiny_drafter(), []
    arguments = {"do_sample": True, "top_k": 0, "temperature": 0.6, "high_temperature": 1.5, "seed": 1}
    out = fast_generate(
        target,
        **padded(PROMPTS),
        draft_model=draft,
        tree_size=12,
        mixture_weight=0.5,
        max_lookahead=2,
        max_new_tokens=14,
        trace=rounds.append,
        **arguments,
    )
    texts = [list(prompt) for prompt in PROMPTS]
    for r in rounds:
        text = texts[r.row]
        d = draft(torch.tensor([text + [draft.mask_id] * min(2, 14 - r.position)]))[
            0, len(text) - 1 : -1, :12
        ]
        tree = reference.build_tree(d, 12, limit=14 - r.position)
        for c in r.candidates:
            chunk = (*c.draft, c.correction)
            assert c.kept == len(c.draft) and chunk[:-1] in tree and chunk not in tree
            a = target(torch.tensor([text + c.draft])).logits[0, len(text) - 1 :]
            bridges = [
                reference.bridge(d[i % len(d)], a[i], 0.5 * (i < 2), c.temperature) for i in range(len(a))
            ]
            ratios = (reference.distribution(a[i], 0.6)[x] / bridges[i][x] for i, x in enumerate(chunk))
            assert c.log_weight == pytest.approx(math.log(math.prod(ratios)), abs=1e-4)
        text += [*r.candidates[r.winner].draft, r.candidates[r.winner].correction]
    assert [text[-14:] for text in texts] == out[:, -14:].tolist()
    assert len({r.winner for r in rounds}) > 1 and {c.kept for r in rounds for c in r.candidates} == {0, 1, 2}


@pytest.mark.parametrize("candidates", [1, 4])
def test_processors_and_penalties_give_the_same_sample(candidates):
    """Processors are applied only where a walk goes, and penalties to every node."""
    target, draft = tiny_target(), tiny_drafter()
    arguments = padded([[0, 3, 1], [0, 5, 5]]) | SAMPLED | {"max_new_tokens": 30, "repetition_penalty": 3.0}
    arguments |= {
        "tree_size": 150,
        "n_parallel_samples": candidates,
        "suppress_tokens": [2],
        "draft_model": draft,
    }
    out = fast_generate(target, **arguments, return_dict_in_generate=True)
    assert torch.equal(
        fast_generate(target, **arguments, logits_processor=[TemperatureLogitsWarper(1.0)]), out.sequences
    )
    assert out.stats.tokens_per_round > 2


def test_a_processor_is_not_called_for_every_node():
    target, draft = counting_pair()
    calls = []
    out = fast_generate(
        target,
        **padded([[0]]),
        draft_model=draft,
        tree_size=500,
        mixture_weight=0,
        max_new_tokens=6,
        logits_processor=[lambda ids, scores: calls.append(ids[0].tolist()) or scores],
        return_dict_in_generate=True,
    )
    assert out.stats.rounds == 1 and [list(range(n + 1)) for n in range(6)] == calls


def test_stop_strings_streaming_the_adapter_and_warm_up():
    target, draft, tokenizer = factory.mini_pair()
    inputs = tokenizer(["One, two", "Hi"], padding=True, return_tensors="pt")
    arguments = {**inputs, "do_sample": False, "max_new_tokens": 20, "suppress_tokens": factory.MINI_PADDING}
    options = {"mixture_weight": 0, "tree_size": 300}
    whole = target.generate(**arguments)
    assert torch.equal(target.generate(**arguments, custom_generate=poe_bridge(draft, **options)), whole)

    stop = next(text for text in tokenizer.batch_decode(whole[0, -14:, None]) if text.isalnum())
    arguments["stopping_criteria"] = [transformers.StopStringCriteria(tokenizer, stop)]
    warm_up(target, draft_model=draft, **options, **arguments)
    engines, ours, theirs = kept_engines(target), Recorder(), Recorder()
    out = fast_generate(
        target, draft_model=draft, streamer=ours, return_dict_in_generate=True, **options, **arguments
    )
    assert torch.equal(out.sequences, target.generate(**arguments, streamer=theirs))
    assert ours.calls == theirs.calls and out.sequences[0].tolist() != whole[0].tolist()
    assert out.stats.tokens_per_round > 1 and kept_engines(target) == engines
