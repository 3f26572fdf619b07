"""Penalties and logits processors: generate()'s results, in the graph where they can be."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
import transformers

from poebridge_fast import fast_generate
from poebridge_fast.hf import arguments as supported
from poebridge_fast.models.drafters.causal import CausalDraftModel

from ..engines import request_for
from ..factory import (
    Recorder,
    assert_same_as_generate,
    counting_pair,
    mini_pair,
    padded,
    scripted_drafter,
    tiny_drafter,
    tiny_target,
    warns_once,
)

# The pad id is in each prompt too: versions of transformers differ on whether padding is penalised.
INPUTS = padded([[0, 1, 4, 1, 5], [0, 7]]) | {"max_new_tokens": 14, "eos_token_id": 11, "pad_token_id": 0}
IN_GRAPH = {"repetition_penalty": 2.0, "suppress_tokens": [2, 3, 9, 500]}
UNCAPTURED = {
    "bad_words_ids": [[a, b] for a in range(11) for b in range(11) if (a + b) % 2],
    "begin_suppress_tokens": list(range(1, 12)),
    "encoder_no_repeat_ngram_size": 1,
    "encoder_repetition_penalty": 9.0,
    "exponential_decay_length_penalty": (2, 3.0),
    "forced_eos_token_id": 6,
    "no_repeat_ngram_size": 1,
    "sequence_bias": [[[4], 2.0], [[4, 6], 9.0]],
    "prefix_allowed_tokens_fn": lambda row, ids: [(int(ids[-1]) + row + step) % 11 for step in (1, 2)],
    "logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)],
}

BOTH = pytest.mark.parametrize("tree_size", [0, 30], ids=["windows", "tree"])


@BOTH
@pytest.mark.parametrize("name", [*IN_GRAPH, *UNCAPTURED])
def test_each_processor_gives_what_generate_gives(name, tree_size):
    target, arguments = tiny_target(), INPUTS | {name: (IN_GRAPH | UNCAPTURED)[name]}
    expected = target.generate(**arguments)
    assert expected.tolist() != target.generate(**INPUTS).tolist()
    # Right about the first sequence, so that processors see drafted tokens; the second falls behind.
    draft = scripted_drafter(expected[0].tolist() + [0] * 14)
    assert_same_as_generate(target, draft, {"tree_size": tree_size}, **arguments)
    assert bool(request_for(target, **arguments).workload.processors) == (name in UNCAPTURED)
    assert (name in supported.IN_GRAPH) == (name in IN_GRAPH)


@BOTH
def test_a_forced_first_token_and_invalid_values(tree_size):
    target = tiny_target()
    target.lm_head.weight.data[5] = torch.nan
    arguments = {"forced_bos_token_id": 7, "remove_invalid_values": True, "renormalize_logits": True}
    out = assert_same_as_generate(
        target, tiny_drafter(), {"tree_size": tree_size}, **padded([[3]]), max_new_tokens=6, **arguments
    )
    assert out[0, 1] == 7


@pytest.mark.parametrize(
    "processor",
    [
        transformers.RepetitionPenaltyLogitsProcessor(3.0),
        transformers.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=5),
        transformers.MinLengthLogitsProcessor(12, [1, 2, 3, 4, 5, 6]),
    ],
    ids=["penalty", "penalty without the prompt", "minimum length for other ids"],
)
def test_ready_made_processors(processor):
    arguments = {"logits_processor": [processor], "min_new_tokens": 3}
    assert_same_as_generate(tiny_target(), tiny_drafter(), **INPUTS, **arguments)


def test_a_penalty_of_the_callers_sees_the_padding():
    inputs = padded([[3, 1, 4], [5]], pad=6) | {"max_new_tokens": 3}
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1e30)
    target, draft = counting_pair()
    target.lm_head.weight.data += 1  # every logit is positive, so a penalised token loses
    out = assert_same_as_generate(target, draft, **inputs, logits_processor=[penalty])
    assert 6 not in out[1, 3:]


@pytest.mark.parametrize("w", [0.5, 1])
@BOTH
def test_bans_hold_whatever_the_drafter_wants(w, tree_size):
    target, draft = counting_pair()
    arguments = {"do_sample": True, "num_return_sequences": 20, "max_new_tokens": 8, "mixture_weight": w}
    arguments["tree_size"] = tree_size
    for ban in ({"suppress_tokens": [4]}, {"bad_words_ids": [[4]]}, {"eos_token_id": 4, "min_new_tokens": 8}):
        assert 4 not in fast_generate(target, **padded([[0, 1]]), draft_model=draft, **arguments, **ban)


def test_the_callers_warper_comes_before_the_temperature_and_truncation():
    target = tiny_target()
    out = fast_generate(
        target, **INPUTS, draft_model=tiny_drafter(), mixture_weight=0, do_sample=True, temperature=9.0,
        top_p=0.99, min_p=0.0, renormalize_logits=True, logits_processor=[transformers.TopKLogitsWarper(1)],
    )  # fmt: skip
    assert out.tolist() == target.generate(**INPUTS).tolist()


@pytest.mark.parametrize("do_sample", [False, True])
@BOTH
def test_a_grammar_never_sees_a_text_that_it_does_not_allow(do_sample, tree_size):
    answers = [[2, 3, 4, 5, 6, 7, 8, 11], [9, 9, 1, 9, 1, 9, 9, 1, 10, 11]]

    def allowed(row, ids):
        new = ids[2:].tolist()
        assert new[: len(answers[row])] == answers[row][: len(new)]
        return [answers[row][len(new)]] if len(new) < len(answers[row]) else [0]

    target, draft = counting_pair()
    out = fast_generate(
        target, **padded([[0, 1], [0, 1]]), draft_model=draft, verify_window_size=3, max_new_tokens=12,
        prefix_allowed_tokens_fn=allowed, eos_token_id=11, pad_token_id=0, do_sample=do_sample,
        tree_size=tree_size,
    )  # fmt: skip
    assert out[:, 2:].tolist() == [[*answers[0], 0, 0], answers[1]]


def test_a_processor_that_returns_nothing_is_named():
    with pytest.raises(ValueError, match="logits_processor must return scores"):
        fast_generate(
            tiny_target(), **INPUTS, draft_model=tiny_drafter(), logits_processor=[lambda ids, x: None]
        )


class Grammar:
    """Like xgrammar's processor, it takes each call to bring one new token. It allows steps of 1 and 2."""

    def __init__(self):
        self.texts = []

    def __call__(self, ids, scores):
        assert not self.texts or ids[:, :-1].tolist() == self.texts[-1]
        self.texts.append(ids.tolist())
        steps = (torch.arange(scores.shape[1]) - ids[:, -1:]) % 12
        return scores.masked_fill((steps < 1) | (steps > 2), -torch.inf)


@BOTH
def test_a_processor_that_keeps_state_gets_the_calls_that_generate_makes(tree_size):
    target, draft, ours, theirs = tiny_target(), tiny_drafter(), Grammar(), Grammar()
    expected, streamer = target.generate(**INPUTS, logits_processor=[theirs]), Recorder()
    arguments = INPUTS | {"draft_model": draft, "tree_size": tree_size}
    with warns_once("Grammar may keep state.*streamer", "each round makes one token"):
        out = fast_generate(target, **arguments, mixture_weight=0, logits_processor=[ours], streamer=streamer)
    with warns_once("Grammar may keep state.*above 0", "each round makes one token"):
        sampled = fast_generate(target, **arguments, do_sample=True, logits_processor=[grammar := Grammar()])
    assert out.tolist() == expected.tolist() and ours.texts == theirs.texts
    assert streamer.calls[1:-1] == expected[:, 5:].T.tolist()
    assert grammar.texts[-1] == sampled[:, :-1].tolist()


@BOTH
@pytest.mark.parametrize("kind", ["masked", "causal"])
@pytest.mark.parametrize("rows", [1, 2])
def test_at_w_0_it_still_gets_several_tokens_a_round(kind, rows, tree_size):
    (target, draft), ours, theirs = counting_pair(), Grammar(), Grammar()
    if kind == "causal":
        draft, tree_size = CausalDraftModel(counting_pair()[0], None), tree_size or "auto"
    arguments = padded([[0, 1, 2], [6]][:rows]) | {
        "max_new_tokens": 12,
        "eos_token_id": 11,
        "pad_token_id": 0,
    }
    with warns_once(None, "each round makes one token"):
        out = fast_generate(
            target, **arguments, draft_model=draft, mixture_weight=0, tree_size=tree_size,
            logits_processor=[ours], return_dict_in_generate=True,
        )  # fmt: skip
    assert torch.equal(out.sequences, target.generate(**arguments, logits_processor=[theirs]))
    assert ours.texts == theirs.texts and out.stats.rounds < len(ours.texts)


def test_it_gets_no_call_past_a_stop_string():
    target, _, tokenizer = mini_pair()
    draft = CausalDraftModel(copy.deepcopy(target), None)
    arguments = padded([[5, 6]]) | {"max_new_tokens": 30, "do_sample": False, "tokenizer": tokenizer}
    stop = next(
        s for i in target.generate(**arguments)[0, 5:] if (s := tokenizer.decode(i)).isalnum() and s.isascii()
    )
    counts = []
    for generate in (
        target.generate,
        functools.partial(fast_generate, target, draft_model=draft, tree_size=16),
    ):
        counts.append(seen := [])
        generate(
            **arguments,
            stop_strings=stop,
            logits_processor=[lambda ids, x, s=seen: s.append(ids.tolist()) or x],
        )
    assert counts[0] == counts[1] and len(counts[0]) < 30


def test_a_criterion_that_reads_its_state_sees_it_after_each_token():
    (target, draft), grammar = counting_pair(), Grammar()
    arguments = {"logits_processor": [grammar], "stopping_criteria": [lambda *_: len(grammar.texts) == 3]}
    with warns_once("share it with", "each round makes one token"):
        out = fast_generate(
            target, **padded([[0]]), draft_model=draft, mixture_weight=0, max_new_tokens=9, **arguments
        )
    assert out.tolist() == [[0, 1, 2, 3]]


class Forced:
    def __init__(self, ids):
        self.tokens = iter(ids)

    def __call__(self, ids, scores):
        return scores.index_fill(1, torch.tensor(next(self.tokens)), 1e4)


def late(grammar):
    return lambda ids, scores: grammar(ids, scores) if ids.shape[1] > 5 else scores


class Slotted:
    __slots__ = ("counts",)

    def __init__(self, counts):
        self.counts = counts

    def __call__(self, ids, scores):
        return count_and_penalise(self.counts, ids, scores)


def count_and_penalise(counts, ids, scores):
    counts[ids[0, -1]] += 4
    return scores - torch.as_tensor(counts[:12], dtype=scores.dtype)


def each_once():
    seen = set()
    return lambda row, ids: seen.add(int(ids[-1])) or [x for x in range(12) if x not in seen] or [0]


def by_turns(turns):
    return lambda ids, scores: scores.roll(next(turns), -1)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"logits_processor": [Slotted(torch.zeros(400))]},
        lambda: {"logits_processor": [Slotted(np.zeros(400))]},
        lambda: {"logits_processor": [functools.partial(count_and_penalise, torch.zeros(400))]},
        lambda: {"logits_processor": [by_turns(itertools.count())]},
        lambda: {"prefix_allowed_tokens_fn": each_once()},
        lambda: {"logits_processor": [Forced([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7])]},
        lambda: {"logits_processor": [late(Grammar())]},
    ],
    ids=["tensor", "array", "partial", "count", "prefix function", "iterator", "later"],
)
@BOTH
def test_state_may_be_kept_anywhere(arguments, tree_size):
    target, options = (
        tiny_target(),
        {"draft_model": tiny_drafter(), "mixture_weight": 0, "tree_size": tree_size},
    )
    out = fast_generate(target, **INPUTS, **options, **arguments())
    assert out.tolist() == target.generate(**INPUTS, **arguments()).tolist()
