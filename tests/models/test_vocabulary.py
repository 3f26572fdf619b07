"""Matching two vocabularies, and the end-of-text rule."""

import json
import math
import warnings

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.vocabulary import Vocabulary, end_ids

from .. import hub
from ..checkpoints import copied, edit_json, edit_weights
from ..factory import (
    MINI_PADDING,
    Letters,
    assert_same_as_generate,
    mini_pair,
    padded,
    shared_mini_pair,
    tabular,
    tiny_drafter,
    tiny_target,
)

SAMPLED = {
    "do_sample": True,
    "top_k": 0,
    "top_p": 1.0,
    "seed": 1,
    "max_new_tokens": 10,
    "verify_window_size": 2,
}


def aligner(ours, theirs, width=None):
    """The drafter's last token is its mask."""
    target = tiny_target(width or len(ours.text))
    draft = tiny_drafter(len(theirs.text) - 1, tokenizer=theirs)
    return draft.aligner(Vocabulary.of(target, ours), end_ids(target, ours))


def test_tokens_are_matched_by_string():
    align = aligner(Letters("abx c"), Letters("cyba#"), width=7)
    # x is the target's alone, and gets the lowest finite logit; y and the mask are the drafter's alone.
    assert align(torch.tensor([[3.0, -9, -math.inf, 5, 99]])).tolist() == [
        [5, -math.inf, 3, -math.inf, 3, -math.inf, -math.inf]
    ]
    assert align.to_draft.tolist() == [3, 2, 4, 4, 0, 4, 4]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [("abDT", "abDT#", [1, 2, 7, 7]), ("abT", "abDT#", [1, 2, 7]), ("abDT", "abDx#", [1, 2, 7, 7])],
    ids=["both have both", "the target lacks the drafter's", "the drafter lacks the target's"],
)
def test_each_models_end_ids_get_the_drafters_best_end_logit(ours, theirs, expected):
    align = aligner(Letters(ours, "T"), Letters(theirs, "D"))
    assert align(torch.tensor([1.0, 2, 7, -4, 9])).tolist() == expected


def test_the_mini_pairs_ends_come_from_the_models_and_never_from_the_call():
    target, draft, tokenizer = mini_pair()
    assert end_ids(target, tokenizer) == {290, 292} and end_ids(draft.model, draft.tokenizer) == {290}
    draft.model.lm_head.bias = torch.nn.Parameter(torch.eye(320)[290] * 99)
    rounds = []
    fast_generate(
        target, **padded([[5]]), draft_model=draft, eos_token_id=7, trace=rounds.append,
        **SAMPLED | {"max_new_tokens": 2, "n_parallel_samples": 16},
    )  # fmt: skip
    assert {token for candidate in rounds[0].candidates for token in candidate.draft} == {290, 292}


@pytest.mark.parametrize(("width", "draft_width"), [(8, 20), (20, 8), (7, 8)])
def test_padded_widths_that_differ_either_way_round(width, draft_width):
    target, draft = tiny_target(width), tiny_drafter(draft_width - 1, tokenizer=Letters("abc def#"))
    draft.mask_id, tokenizer = 7, Letters("abc def")
    options = {"tokenizer": tokenizer}
    assert_same_as_generate(target, draft, options, **padded([[1, 2]]), max_new_tokens=10)
    out = fast_generate(
        target, **padded([[1]]), draft_model=draft, **options, **SAMPLED, num_return_sequences=30
    )
    assert set(out.unique().tolist()) >= set(range(7))


@pytest.mark.parametrize("draft_vocab", [8, 20])
def test_without_tokenizers_tokens_are_matched_by_id(draft_vocab):
    target, draft = tiny_target(12), tiny_drafter(draft_vocab)
    arguments = SAMPLED | {"mixture_weight": 0, "num_return_sequences": 30}
    assert fast_generate(target, **padded([[11]]), draft_model=draft, **arguments).unique().tolist() == [
        *range(12)
    ]


def test_two_swapped_ids_give_the_same_text(tmp_path):
    target, draft, tokenizer = shared_mini_pair()
    inputs, folder = tokenizer("a banana", return_tensors="pt"), copied("draft", tmp_path)
    expected = fast_generate(target, **inputs, draft_model=draft, mixture_weight=0.8, **SAMPLED)
    swap = [int(expected[0, 0]), int(expected[0, -3])]
    tokens = {
        i: token for token, i in json.loads((folder / "vocab.json").read_text(encoding="utf-8")).items()
    }
    edit_json(folder / "vocab.json", **{tokens[swap[0]]: swap[1], tokens[swap[1]]: swap[0]})

    def with_new_ids():
        swapped = load_draft_model(folder, "cpu", "float32")
        return fast_generate(target, **inputs, draft_model=swapped, mixture_weight=0.8, **SAMPLED)

    def swap_rows(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name][swap] = tensors[name][swap[::-1]]
        return tensors

    assert not torch.equal(with_new_ids(), expected)
    edit_weights(folder, swap_rows)
    assert torch.equal(with_new_ids(), expected)


def test_unrelated_tokenizers_are_refused_with_a_count():
    draft = tiny_drafter(6, tokenizer=Letters("abuvwx#"))
    with pytest.raises(ValueError, match="share 2 of the target's 6 tokens"):
        fast_generate(
            tiny_target(6), **padded([[1]]), draft_model=draft, tokenizer=Letters("abcdef"), **SAMPLED
        )


@pytest.mark.parametrize("options", [{}, {"tree_size": 8}, {"mixture_weight": 0.9}], ids=str)
@pytest.mark.parametrize("resizes", [False, True], ids=["in the padding", "in new rows"])
def test_an_added_token_comes_out_though_no_known_tokenizer_names_it(resizes, options):
    (target, draft, _), new = mini_pair(), 310 if resizes else MINI_PADDING[0]
    if resizes:
        target.resize_token_embeddings(311, mean_resizing=False)
    target.lm_head.bias = torch.nn.Parameter(torch.eye(len(target.lm_head.weight))[new] * 999)
    assert assert_same_as_generate(target, draft, options, **padded([[5]]), max_new_tokens=4)[0, -1] == new


def test_tokens_added_between_calls_are_seen():
    target, draft, tokenizer = mini_pair()
    target.lm_head.bias = torch.nn.Parameter(torch.eye(304)[293] * 999)
    arguments = {"draft_model": draft, "tokenizer": tokenizer, **padded([[5]]), **SAMPLED}
    fast_generate(target, **arguments)
    tokenizer.add_tokens(["<new>"])
    assert fast_generate(target, **arguments)[0, 1:].tolist() == [293] * 10


def test_lacking_tokens_are_those_that_get_no_logit():
    assert aligner(Letters("abx cT", "T"), Letters("cybaD#", "D"), width=9).lacking == (2, 3, 6, 7, 8)
    assert aligner(Letters("abx cT", "T"), Letters("cyba#"), width=9).lacking == (2, 3, 5, 6, 7, 8)


@pytest.mark.parametrize("tree_size", [0, 4])
@pytest.mark.parametrize("w", [0.3, 1])
def test_a_token_that_the_drafter_lacks_is_not_suppressed(backend, device, tree_size, w):
    table = torch.eye(4).roll(1, 1) * 3  # a b c x a ...
    target = tabular(tiny_target(4), table).to(device)
    draft = tiny_drafter(3, tokenizer=Letters("abc#"))
    tabular(draft.model, torch.eye(4)[[0, 0, 0, 0]] * 50)  # it is sure of a, wherever it is
    with pytest.warns(UserWarning, match="lacks 1 of the target's 4 tokens"):
        out = fast_generate(
            target, **padded([[2]], device=device), draft_model=draft.to(device), tokenizer=Letters("abcx"),
            mixture_weight=w, tree_size=tree_size, max_new_tokens=3, backend=backend,
        )  # fmt: skip
    assert out.tolist() == [[2, 3, 0, 0]]


@pytest.mark.parametrize(("size", "expected"), [(99, 1), (100, 0)])
def test_one_warning_when_the_drafter_lacks_over_a_hundredth(size, expected):
    text = "".join(map(chr, range(200, 200 + size)))
    target, draft = tiny_target(size), tiny_drafter(size - 1, tokenizer=Letters(text[1:] + "#"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fast_generate(
                target, **padded([[2]]), draft_model=draft, tokenizer=Letters(text), max_new_tokens=1
            )
    assert sum("lacks 1 of" in str(w.message) for w in caught) == expected


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("tree_size", [0, 16])
def test_a_real_target_keeps_its_indentation(tree_size):
    target, tokenizer = load_with_tokenizer(hub.require("HuggingFaceTB/SmolLM2-135M-Instruct"), "cpu")
    draft = load_draft_model(hub.require("FacebookAI/roberta-base"), "cpu")
    inputs = tokenizer("def add(a, b):", return_tensors="pt")
    with pytest.warns(UserWarning, match="the drafter lacks"):
        out = fast_generate(target, **inputs, draft_model=draft, tree_size=tree_size, max_new_tokens=3)
    assert tokenizer.decode(out[0]).startswith("def add(a, b):\n    ")
