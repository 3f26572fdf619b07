"""Where generation ends: budgets, end ids, stop strings and stopping criteria, exact to the token."""

import pytest
import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteria, StoppingCriteriaList

from poebridge_fast import fast_generate

from ..factory import (
    Recorder,
    assert_same_as_generate,
    counting_pair,
    padded,
    scripted_drafter,
    shared_mini_pair,
    tiny_target,
)

COUNT = padded([[0, 1]])


@pytest.mark.parametrize(("window", "lookahead"), [(4, 8), (4, 3), (4, 6)])
@pytest.mark.parametrize("budget", [1, 3, 4, 5, 19])
def test_a_drafter_that_is_always_right_fills_the_budget_exactly(budget, window, lookahead):
    target, prompt = tiny_target(), padded([[3, 1, 4]])
    expected = target.generate(**prompt, max_new_tokens=budget)
    out = fast_generate(
        target, **prompt, draft_model=scripted_drafter(expected[0].tolist()), mixture_weight=0,
        verify_window_size=window, max_lookahead=lookahead, max_new_tokens=budget,
        return_dict_in_generate=True,
    )  # fmt: skip
    passes = [min(lookahead, budget - start) for start in range(0, budget, lookahead)]
    rounds = sum(-(-size // window) for size in passes)
    assert out.sequences.tolist() == expected.tolist()
    stats = out.stats
    assert (stats.new_tokens, stats.rounds, stats.draft_passes) == (budget, rounds, len(passes))
    assert (stats.tokens_per_round, stats.zero_weight_rounds) == (budget / rounds, 0)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True}], ids=["greedy", "four candidates"])
def test_nothing_after_an_end_id_in_a_chunk_is_returned_streamed_or_counted(sampling):
    (target, draft), streamer = counting_pair(), Recorder()
    out = fast_generate(
        target, **COUNT, draft_model=draft, max_new_tokens=20, eos_token_id=4, streamer=streamer,
        return_dict_in_generate=True, **sampling,
    )  # fmt: skip
    assert out.sequences.tolist() == [[0, 1, 2, 3, 4]]
    assert streamer.calls == [[[0, 1]], [2], [3], [4], "end"]
    assert (out.stats.new_tokens, out.stats.rounds) == (3, 1)


@pytest.mark.parametrize(
    ("ends", "made"),
    [(5, 4), ([5], 4), ([11, 5], 4), (torch.tensor([11, 5]), 4), (0, 11), (None, 14), (500, 14), (-1, 14)],
    ids=str,
)
def test_every_form_of_end_ids(ends, made):
    target, draft = counting_pair()
    target.generation_config.eos_token_id = 3
    out = assert_same_as_generate(target, draft, **COUNT, max_new_tokens=14, eos_token_id=ends)
    assert out.shape[1] == 2 + made


@pytest.mark.parametrize("pad", [None, 0, 11])
def test_rows_of_a_batch_stop_on_their_own_and_are_padded(pad):
    inputs = padded([[0, 1], [0, 1, 2, 3, 4], [5]])
    out = assert_same_as_generate(
        *counting_pair(), **inputs, max_new_tokens=9, eos_token_id=6, pad_token_id=pad
    )
    assert out[2, 5:].tolist() == [6, *[6 if pad is None else pad] * 4]


def test_end_ids_and_a_mask_in_the_prompt_stop_nothing():
    target, draft, tokenizer = shared_mini_pair()
    turns = [{"role": role, "content": "hello"} for role in ("user", "assistant", "user")]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
    prompt += [290, draft.mask_id, 292]
    out = assert_same_as_generate(target, draft, **padded([prompt]), max_new_tokens=6)
    sampled = fast_generate(target, **padded([prompt]), draft_model=draft, max_new_tokens=6)
    for found in (out, sampled):
        assert found[0, :-6].tolist() == prompt


@pytest.mark.parametrize("first", [1, 3, 4], ids=["inside a chunk", "across two", "starting one"])
def test_stop_strings(first):
    target, draft, tokenizer = shared_mini_pair()
    letters = [i for token, i in tokenizer.get_vocab().items() if not (token.isascii() and token.isalpha())]
    arguments = {"do_sample": False, "max_new_tokens": 12, "suppress_tokens": letters}
    arguments |= {"repetition_penalty": 5.0, **tokenizer("Say:", return_tensors="pt")}
    free, width = target.generate(**arguments)[0].tolist(), arguments["input_ids"].shape[1]
    stop = tokenizer.decode(free[width + first : width + first + 2])
    arguments |= {"stop_strings": ["never said", stop], "tokenizer": tokenizer}
    out = assert_same_as_generate(target, scripted_drafter(free, 304), **arguments)
    assert out.shape[1] == width + first + 2
    del arguments["tokenizer"]  # the one saved with the target will do
    assert torch.equal(fast_generate(target, draft_model=draft, mixture_weight=0, **arguments), out)


class StopsAt(StoppingCriteria):
    def __init__(self, token):
        self.token, self.calls = token, []

    def __call__(self, input_ids, scores, **kwargs):
        self.calls.append(input_ids.tolist())
        return input_ids[:, -1] == self.token


@pytest.mark.parametrize("ends", [None, 9], ids=["no end id, so no padding", "an end id"])
def test_criteria_and_streamers_get_the_very_calls_that_generate_makes(ends):
    target, draft = counting_pair()
    arguments = padded([[0, 1], [4], [0, 1, 2, 3, 4, 5, 6, 7]]) | {"max_new_tokens": 15, "eos_token_id": ends}
    theirs, ours = ({"stopping_criteria": [StopsAt(6)], "streamer": Recorder()} for _ in range(2))
    expected = target.generate(**arguments, **theirs)
    out = fast_generate(target, draft_model=draft, **arguments, **ours, return_dict_in_generate=True)
    assert out.sequences.tolist() == expected.tolist()
    assert ours["stopping_criteria"][0].calls == theirs["stopping_criteria"][0].calls
    assert ours["streamer"].calls == theirs["streamer"].calls
    assert out.stats.new_tokens == (3 * 11 if ends is None else 5 + 2 + 2)


@pytest.mark.parametrize(
    ("criteria", "length"),
    [
        ([lambda ids, scores, **_: ids.shape[1] >= 5], 5),
        ([MaxLengthCriteria(7)], 7),
        ([MaxLengthCriteria(7), MaxLengthCriteria(4)], 4),
        ([EosTokenCriteria(5)], 6),
    ],
    ids=["a plain bool", "a length", "two lengths", "an end id"],
)
def test_ready_made_and_plain_criteria(criteria, length):
    arguments = {"stopping_criteria": StoppingCriteriaList(criteria), "pad_token_id": 0, "max_new_tokens": 9}
    assert assert_same_as_generate(*counting_pair(), **COUNT, **arguments).shape[1] == length


def test_max_time():
    assert assert_same_as_generate(*counting_pair(), **COUNT, max_new_tokens=9, max_time=0).shape[1] == 3


@pytest.mark.parametrize(
    "lengths",
    [{}, {"max_length": 9}, {"max_length": 30, "max_new_tokens": 3}, {"eos_token_id": 3, "min_new_tokens": 3},
     {"eos_token_id": [3, 4], "min_length": 4}],
    ids=str,
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_lengths(lengths):
    assert_same_as_generate(*counting_pair(), **COUNT, **lengths)
