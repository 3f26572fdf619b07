"""The lookup: its tables against brute force on both backends, and whole calls with and without a drafter."""

import gc
import math
import random
import weakref
from types import SimpleNamespace

import pytest
import torch

from poebridge_fast import backends, fast_generate, poe_bridge, release, warm_up
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine.busy import take
from poebridge_fast.engine.lookup import Lookup
from poebridge_fast.engine.paths import paths_of, tree_of
from poebridge_fast.engine.sizing import Source
from poebridge_fast.host.engine_cache import kept_engines
from poebridge_kernels.lookup.tables import Match
from poebridge_kernels.outputs import Expanded

from .. import drafters, factory

VOCAB = 12


def lookup_on(name, device, slots=1, vocab=VOCAB):
    models = SimpleNamespace(device=device, has_drafter=False, vocab_size=vocab)
    lookup = Lookup(models, SimpleNamespace(slots=slots, lookup_depth=5), backends.choose(name, device))
    lookup.admit(list(range(slots)))
    return lookup


def matched(lookup, texts, device, limits=None):
    ids = torch.tensor([text + [0] * (400 - len(text)) for text in texts], device=device)
    state = SimpleNamespace(token_ids=ids, length=ids.new_tensor(list(map(len, texts))))
    return lookup.match(state, ids.new_tensor(limits or [9] * len(texts)))


@pytest.mark.parametrize(
    ("text", "tokens", "length"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 6, 7, 8, 1, 2, 3], [4, 9, 3, 5, 6], 3),  # the longest, not the latest
        ([3, 4, 3, 5, 6, 7, 8, 9, 3], [5, 6, 7, 8, 9], 1),  # the latest of equals
        ([7, 1, 2, 1, 2], [1, 2, 1, 2, 1], 2),  # a loop goes on
        ([0] * 300, [0] * 5, 32),
        ([1, 2, 3], None, 0),
        ([0], None, 0),
    ],
)
def test_a_match_continues_the_texts_end(backend, device, text, tokens, length):
    lookup = lookup_on(backend, device, slots=2)
    matched(lookup, [text[: len(text) // 2 + 1], [5, 5]], device)  # the rest is indexed later
    match = matched(lookup, [text, [5, 5, 5]], device, limits=[9, 0])
    odds = [0.4 * n + (n / 8) ** 2 for n in range(length, length + 5)]
    assert match.tokens.tolist() == [tokens or [-1] * 5, [-1] * 5]
    assert match.log_chances[0].exp().tolist() == pytest.approx(
        [bool(length) * x / (1 + x) for x in odds], 1e-5
    )
    assert match.context[0].tolist() == [-1, *text][-2:]


def test_a_match_goes_on_past_a_replaced_token(backend, device):
    lookup, original = lookup_on(backend, device), list(range(50))
    matched(lookup, [original + original[:30]], device)
    match = matched(lookup, [original + original[:32] + [99]], device)
    assert match.tokens.tolist() == [original[33:38]] and match.log_chances[0, 0].exp() > 0.7


def test_a_new_sequence_finds_nothing_of_the_last(backend, device):
    lookup = lookup_on(backend, device)
    match = matched(lookup, [[1, 2, 1]], device)
    lookup.recycle(
        torch.randn(1, 1, VOCAB, device=device), tree_of([(0,)], 1, device)[0], match, match.tokens[:, :1] * 0
    )
    lookup.admit([0])
    fresh = lookup_on(backend, device)
    offers = [each.offers(matched(each, [[3, 2, 1]], device))((0,)) for each in (lookup, fresh)]
    assert offers[0] == offers[1] and Source.MATCH not in offers[0]


def test_rejected_rows_are_recycled_and_kept_ones_go_first(backend, device):
    lookup = lookup_on(backend, device)
    match = matched(lookup, [[1, 2]], device)
    tree, _ = tree_of([(0,), (0, 3), (0, 3, 4), (0, 5), (0, 5, 4), (0, 6)], 1, device)
    logits = 9 * torch.eye(VOCAB, device=device)[[5, 7, 8, 4, 7, 0]][None]
    logits[0, 5] = math.nan
    lookup.recycle(logits, tree, match, tree.tokens.new_tensor([[0, 3, 4, -1]]))

    def likeliest(*path):
        return lookup.offers(match)((0, *path))[Source.RECYCLED][0][0]

    assert [likeliest(), likeliest(3), likeliest(3, 4), likeliest(5, 4)] == [5, 7, 8, 7]
    assert likeliest(9, 4) == 7, "after another token, the kept row counts"
    assert likeliest(9) == likeliest(6) == 7, (
        "an unknown token gets the commonest, and so does a broken row's"
    )


def test_the_rows_of_some_slots_teach_those_slots_alone(backend, device):
    whole, part, fresh = (lookup_on(backend, device, 3) for _ in range(3))
    match, slots = matched(whole, [[1, 2], [3, 4], [5, 6]], device), torch.tensor([2, 0], device=device)
    tree, _ = tree_of([(0,), (0, 3), (0, 3, 4), (1,), (1, 5), (2,), (2, 7), (2, 8)], 3, device)
    logits = torch.randn(3, 3, VOCAB, generator=torch.Generator().manual_seed(0)).to(device)
    paths = slots.new_tensor([[0, 1], [0, -1], [0, 2]])
    whole.recycle(logits, tree, match, paths)
    part.recycle(logits[slots], take(tree, slots), match, paths[slots], slots)
    for found, taught, untaught in zip(part._table, whole._table, fresh._table, strict=True):
        assert torch.equal(found[slots], taught[slots]) and torch.equal(found[1], untaught[1])


@pytest.mark.kernels
@pytest.mark.parametrize("branches", [True, False])
def test_the_kernels_grow_the_trees_of_their_reference(device, branches):
    draw, vocab = random.Random(0), 30
    lookups, texts = [lookup_on(name, device, 2, vocab) for name in ("triton", "torch")], [[1], [2, 3, 2]]
    for _ in range(12 if device.type == "cuda" else 3):
        limits, logits = torch.tensor([6, 3], device=device), 3 * torch.randn(2, 9, vocab, device=device)
        matches = [matched(each, texts, device) for each in lookups]
        trees = [each.tree(match, 9, branches, limits) for each, match in zip(lookups, matches, strict=True)]
        assert [x.tolist() for x in trees[0]] == [x.tolist() for x in trees[1]]
        kept = [draw.choice([path for path in paths_of(trees[0]) if path[0] == b]) for b in range(2)]
        rows = tree_of(paths_of(trees[0]), 2, device)[1]
        paths = [([rows[path[: n + 1]] for n in range(len(path))] + [-1] * 6)[:6] for path in kept]
        for each, tree, match in zip(lookups, trees, matches, strict=True):
            each.recycle(logits, tree, match, limits.new_tensor(paths))
        texts = [[*text, *path[1:], draw.randrange(4)] for text, path in zip(texts, kept, strict=True)]


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize(
    ("chance", "nodes"),
    [
        (0.9, [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 3), (0,)]),
        (0.01, [(), (0,), (1,), (0, 0), (0, 1), (1, 0)]),
    ],
)
def test_a_match_competes_with_a_drafter_for_rows(backend, device, conditional, chance, nodes):
    d = (
        torch.tensor([0.55, 0.44, 0.006, 0.004], device=device)
        .log()
        .expand(1, 2 + conditional, 4)
        .contiguous()
    )
    whole = torch.tensor([[1, 2, 3, 3]], device=device)
    match = Match(whole, torch.full((1, 4), math.log(chance), device=device), whole[:, :2].contiguous())
    expanded = Expanded(*whole.new_tensor([[[-1, 0, 1]], [[-1, 0, 0]]])) if conditional else None
    stops = torch.zeros(1, 4, dtype=torch.bool, device=device)
    tree = backends.choose(backend, device).build_tree(d, 6, 4, whole.new_tensor([9]), stops, expanded, match)
    paths = [path[1:] for path in paths_of(tree)]
    assert sorted(paths) == sorted(nodes)
    rows = {(): 0, (0,): 1, (1,): 1 + conditional}
    assert tree.draft_rows[0].tolist() == [rows.get(path, d.shape[1]) for path in paths]


@pytest.mark.parametrize("options", [{}, {"tree_size": 5}], ids=str)
def test_with_no_drafter_greedy_output_is_generates(backend, device, options):
    model = factory.full_target(device=device, layers=1)
    budget = 5 if (backend, device.type) == ("triton", "cpu") else 60
    arguments = factory.random_prompts(9, 1, device=device) | {"max_new_tokens": budget}
    found = fast_generate(model, backend=backend, **arguments, **options)
    assert torch.equal(found, model.generate(**arguments))


@pytest.mark.parametrize("options", [{}, {"tree_size": 12}, {"backend": "torch"}], ids=str)
def test_with_no_drafter_a_seed_gives_plain_decodings_text(options):
    model = factory.tiny_target(spread=3)
    arguments = factory.padded([[1, 2, 3], [4]]) | {"max_new_tokens": 80, "do_sample": True, "seed": 3}
    out = fast_generate(model, return_dict_in_generate=True, **arguments, **options)
    assert torch.equal(out.sequences, autoregressive_generate(model, **arguments))
    assert out.stats.draft_passes == 0 and (out.stats.rounds < 60 or not options)


@pytest.mark.parametrize("kind", [None, "causal", "block"])
def test_a_text_that_repeats_comes_in_long_chunks(kind):
    model, ids = factory.counting_pair()[0], torch.arange(48)[None] % VOCAB
    draft = kind and (drafters.tiny_causal() if kind == "causal" else drafters.tiny_block(model))

    def rounds(**options):
        out = fast_generate(
            model, ids, draft_model=draft, max_new_tokens=45, return_dict_in_generate=True, **options
        )
        assert out.sequences.tolist() == [[i % VOCAB for i in range(93)]]
        return out.stats.rounds

    assert rounds(tree_size=16) <= 5 and rounds(backend="torch") <= 12
    assert 9 <= rounds(tree_size=16, prompt_lookup_num_tokens=4, verify_window_size=4) <= 10
    assert rounds(tree_size=4, prompt_lookup_num_tokens=0) > 20
    if kind is not None:
        assert rounds(tree_size=4, mixture_weight=0.1) > 20, "above w=0 it is off unless asked for"
        assert rounds(tree_size=16, mixture_weight=0.1, prompt_lookup_num_tokens=15) <= 5


def test_a_target_that_takes_no_tree_gets_one_path():
    model = factory.tiny_target(family="gptj", rotary_dim=8)
    arguments = factory.padded([[1, 2, 3, 1, 2]]) | {"max_new_tokens": 30}
    with factory.warns_once("best path", "best path"):
        for options in ({}, {"tree_size": 6}):
            assert torch.equal(fast_generate(model, **arguments, **options), model.generate(**arguments))


def test_transformers_own_drafting_calls_work_unchanged():
    model, assistant = factory.tiny_target(), factory.tiny_target(seed=1)
    arguments = factory.padded([[1, 2, 3, 1, 2]]) | {"max_new_tokens": 20}
    for drafting in (
        {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 3},
        {"assistant_model": assistant, "num_assistant_tokens": 3},
    ):
        expected = model.generate(**arguments, **drafting)
        assert torch.equal(fast_generate(model, **arguments, **drafting), expected)
        assert torch.equal(model.generate(**arguments, **drafting, custom_generate=poe_bridge()), expected)
    assert sorted(engine.method.config.lookup_depth for engine in kept_engines(model)) == [3, 15]
    model.generation_config.prompt_lookup_num_tokens = 2
    fast_generate(model, **factory.padded([[1, 2], [3]]), max_new_tokens=4)
    assert 2 in [engine.method.config.lookup_depth for engine in kept_engines(model)]


def test_an_assistant_keeps_its_engine_but_is_not_kept_alive():
    model, assistant, ids = factory.tiny_target(), factory.tiny_target(seed=1), torch.tensor([[1, 2]])
    warm_up(model, ids, assistant_model=assistant, max_new_tokens=4)
    engines = kept_engines(model)
    fast_generate(model, ids, assistant_model=assistant, max_new_tokens=4)
    assert kept_engines(model) == engines != []
    release(assistant)
    assert kept_engines(model) == []
    fast_generate(model, ids, assistant_model=assistant, max_new_tokens=4)
    weight = weakref.ref(assistant.lm_head.weight)
    del assistant, engines
    gc.collect()
    assert weight() is None and kept_engines(model) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mixture_weight": 0.3}, "mixture_weight must be 0 without a drafter"),
        ({"tree_size": 0}, "tree_size must be at least 1 for a lookup drafter"),
        ({"prompt_lookup_num_tokens": -1}, "prompt_lookup_num_tokens must be"),
        ({"assistant_model": "gpt2"}, "assistant_model must be a transformers causal LM, not str"),
        ({"assistant_model": 1, "draft_model": 1}, "pass one"),
        ({"draft_model": factory.tiny_drafter(), "prompt_lookup_num_tokens": 3}, "0 with a masked drafter"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fast_generate(factory.tiny_target(), torch.tensor([[1]]), max_new_tokens=2, **arguments)
