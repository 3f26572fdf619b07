"""Small causal drafters: their rows, their cache, and what is refused."""

import copy

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.drafters.causal import CausalDraftModel

from .. import drafters, factory, hub
from ..engines import request_for, steps, watched_engine

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SAMPLED = {"do_sample": True, "temperature": 0.3, "high_temperature": 0.6, "top_k": 0, "seed": 3}
SAMPLED |= {"mixture_weight": 0.9, "n_parallel_samples": 2}


def read_nodes(seen, b):
    """Each row of the drafter's last pass, and the tokens on the way to its node."""
    paths = {0: []}
    for row, (token, parent) in enumerate(zip(*(x[b].tolist() for x in seen.expanded), strict=True)):
        if parent >= 0:
            paths[row] = [*paths[parent], token]
    return paths


def assert_every_round_is_fresh(target, draft, lengths, **options):
    """Returns the nodes of every pass."""
    request = request_for(
        target, **factory.random_prompts(*lengths, device=draft.device), draft=draft, **options
    )
    (engine, seen), trees, sizes = watched_engine(target, draft, request), [], set()
    for before, after, *_ in steps(engine, request):
        for b in before.active.nonzero()[0]:
            text = engine.method.state.token_ids[b, : before.length[b]]
            trees.append(list((nodes := read_nodes(seen, b)).values()))
            sizes.add(int(after.chunk_len[b]))
            for row, path in nodes.items():
                fresh = draft.model(torch.cat([text, text.new_tensor(path)])[None], use_cache=True)
                torch.testing.assert_close(seen.d[b, row], fresh.logits[0, -1], **CLOSE)
            if decoder := getattr(engine.method.proposer.model.network, "decoder", None):
                for index, (store, place) in decoder.cache.places.items():
                    if store is decoder.cache.recurrent:  # the logits depend on all of its state
                        continue
                    ours, layer = store.entries[place], fresh[1].layers[index]
                    wanted = torch.cat([layer.keys, layer.values]).transpose(1, 2)
                    first = len(text) + len(path) - wanted.shape[1]  # a sliding layer of theirs keeps no more
                    ours = ours[:, b, first : len(text)]
                    torch.testing.assert_close(ours, wanted[:, : ours.shape[1]], **CLOSE)
    assert len(sizes) > 1, "the rounds were all alike"
    return trees


@pytest.mark.parametrize("family", [*factory.FAMILIES, "gpt2", "gptj", "mamba"])
def test_after_any_rounds_the_cache_and_each_nodes_row_equal_a_fresh_pass(family):
    if family in factory.FAMILIES:
        draft = CausalDraftModel(factory.full_target(family), None)
    else:
        draft = drafters.tiny_causal(48, family, spread=3)
    options = SAMPLED | {"tree_size": 13, "verify_window_size": 3, "max_new_tokens": 12}
    trees = assert_every_round_is_fresh(factory.full_target(), draft, (40, 1, 6), **options)
    branches = any(len(nodes) > max(map(len, nodes)) + 1 for nodes in trees)
    assert branches == (family not in ("gptj", "mamba"))


@pytest.mark.kernels
def test_the_same_through_the_kernels_with_the_pytorch_paths_tokens(device):
    target = factory.full_target(device=device, layers=1)
    draft = drafters.full("causal", target)
    options = SAMPLED | {"tree_size": 7, "verify_window_size": 3, "max_new_tokens": 4}
    assert_every_round_is_fresh(target, draft, (3,), backend="triton", **options)
    options |= factory.random_prompts(2, device=device) | {"draft_model": draft}
    assert torch.equal(*(fast_generate(target, backend=b, **options) for b in ("triton", "torch")))


def test_a_drafter_that_is_sure_and_right_fills_the_whole_depth():
    target = factory.counting_pair()[0]
    draft = CausalDraftModel(copy.deepcopy(target), None)
    options = {"tree_size": 8, "verify_window_size": 4, "max_new_tokens": 20, "return_dict_in_generate": True}
    assert fast_generate(target, torch.tensor([[0]]), draft_model=draft, **options).stats.rounds == 4


@pytest.mark.filterwarnings("ignore:the drafter lacks")
def test_tokens_are_matched_by_string_and_those_it_lacks_are_left_to_the_target():
    """The target counts through "abcdef". So does the drafter, whose ids run the other way and skip "f"."""
    target = factory.counting_pair(6)[0]
    model = factory.tabular(factory.tiny_target(5), torch.eye(5).roll(-1, 1) * 50)
    options = {"tokenizer": factory.Letters("abcdef"), "max_new_tokens": 5, "return_dict_in_generate": True}
    draft = CausalDraftModel(model, factory.Letters("edcba"))
    out = fast_generate(
        target,
        torch.tensor([[5, 0]]),
        draft_model=draft,
        mixture_weight=1,
        tree_size=8,
        verify_window_size=5,
        **options,
    )
    assert out.sequences[0, 2:].tolist() == [1, 2, 3, 4, 5] and out.stats.rounds == 1


def test_a_causal_checkpoint_loads_and_is_exact_by_default():
    target = factory.mini_pair()[0]
    draft = load_draft_model(drafters.MINI_DFLASH / "target", "cpu")
    assert (
        draft.kind == "causal" and draft.options().mixture_weight == 0 and draft.options().tree_size == "auto"
    )
    arguments = factory.padded([[5, 6, 7]]) | {"max_new_tokens": 12, "do_sample": False}
    found = fast_generate(target, draft_model=draft, **arguments)
    assert torch.equal(found, target.generate(**arguments))


@pytest.mark.parametrize("layers", [1, 3])
def test_a_drafter_larger_than_its_target_brings_a_warning(layers):
    target, draft = factory.tiny_target(num_hidden_layers=2), drafters.tiny_causal(num_hidden_layers=layers)
    with factory.warns_once("more parameters" if layers > 2 else None, "swapped"):
        for _ in range(2):
            fast_generate(target, torch.tensor([[0]]), draft_model=draft, max_new_tokens=2)


@pytest.mark.parametrize(
    ("draft", "options", "cause"),
    [
        ({}, {"tree_size": 0}, "tree_size must be at least 1 for a causal drafter"),
        ({}, {"kv_window": 2}, "kv_window has no meaning for a causal drafter"),
        ({"family": "llama", "is_causal": False}, {}, "cannot be a drafter, since its config has is_causal"),
    ],
    ids=str,
)
def test_refusals(draft, options, cause):
    target, draft = factory.tiny_target(), drafters.tiny_causal(**draft)
    with pytest.raises(ValueError, match=cause):
        fast_generate(target, torch.tensor([[0]]), draft_model=draft, max_new_tokens=10, **options)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
@pytest.mark.parametrize("options", [{}, {"tree_size": 6}, {"tree_size": 6, "backend": "torch"}], ids=str)
def test_it_drops_out_of_a_text_that_outgrows_its_positions(family, options):
    limit = {"n_positions" if family == "gpt2" else "max_position_embeddings": 9}
    target, draft = factory.tiny_target(), drafters.tiny_causal(family=family, **limit)
    inputs = factory.padded([[1, 2], [3] * 9, [4] * 12]) | {"max_new_tokens": 14}
    assert torch.equal(
        fast_generate(target, draft_model=draft, **inputs, **options), target.generate(**inputs)
    )
    bridged = fast_generate(target, draft_model=draft, **inputs, **options, mixture_weight=1)
    assert torch.equal(bridged[2], target.generate(**inputs)[2])


@pytest.mark.slow
@pytest.mark.download
def test_distilgpt2_drafts_for_gpt2():
    target, tokenizer = load_with_tokenizer(hub.require("openai-community/gpt2"), "cpu")
    draft = load_draft_model(hub.require("distilbert/distilgpt2"), "cpu", revision="main")
    arguments = dict(tokenizer("The history of the city begins", return_tensors="pt"), max_new_tokens=24)
    out = fast_generate(target, draft_model=draft, return_dict_in_generate=True, **arguments)
    assert torch.equal(out.sequences, target.generate(**arguments)) and out.stats.tokens_per_round > 1.5
