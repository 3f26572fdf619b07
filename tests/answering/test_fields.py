"""The table of fields, and how layers of settings decide between sampling and greedy decoding."""

import pytest

from poebridge_fast.answering import fields
from poebridge_fast.answering.settings import OPEN_BUDGET, Settings

GREEDY_CONFIG = Settings(do_sample=False, temperature=0.6, top_p=1.0, top_k=50)


def read(given):
    return fields.read(fields.flattened(given), "it")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"num_predict": 7}, {"max_new_tokens": 7}),
        ({"n_predict": -1}, {"max_new_tokens": OPEN_BUDGET}),
        ({"max_tokens": 9, "max_completion_tokens": 7.0}, {"max_new_tokens": 7}),
        ({"options": {"num_predict": 7, "num_gpu": 1}}, {"max_new_tokens": 7}),
        ({"sampling_params": {"top_k": -1}}, {"top_k": 0}),
        ({"stop": "a", "stop_sequences": ["b"]}, {"stop": ["a", "b"]}),
        ({"stop_token_ids": [3]}, {"stop_token_ids": [3]}),
        ({"random_seed": -2, "temperature": 1}, {"seed": 2**64 - 2, "temperature": 1}),
        ({"reasoning_budget": 0}, {"thinking_budget": 0}),
        ({"sampling_params": {"regex": "a"}}, {"response_format": {"type": "regex", "regex": "a"}}),
        ({"structured_outputs": {"choice": ["a"]}}, {"response_format": {"type": "choice", "choice": ["a"]}}),
        ({"cache_salt": "s"}, {"cache_salt": "s"}),
    ],
    ids=str,
)
def test_other_servers_names_are_honoured(given, wanted):
    assert read(given).given == wanted and fields.refused(fields.flattened(given)) == []


@pytest.mark.parametrize(
    "given",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"ebnf": 'root ::= "a"'},
        {"grammar": 'root ::= "a"'},
        {"format": "json"},
        {"options": {"mirostat": 2}},
        {"sampling_params": {"ebnf": "a"}},
        {"include_stop_str_in_output": True},
        {"skip_special_tokens": False},
    ],
    ids=str,
)
def test_what_would_change_the_answer_is_refused(given):
    flat = fields.flattened(given)
    assert fields.refused(flat) == list(flat) and len(flat) == 1


def test_a_refusal_names_our_nearest_field():
    assert fields.refused({"repeat_penalty": 1.1}) and '"repetition_penalty"' in fields.remedy(
        "repeat_penalty"
    )
    for name in fields.FIELDS:
        for ours in fields.remedy(name).split('"')[1::2]:
            assert fields.FIELDS[name].setting is None and fields.FIELDS[ours].setting


@pytest.mark.parametrize("choices", [[1, 2], ["", "a"]], ids=str)
def test_a_bad_choice_is_told_what_a_choice_needs(choices):
    with pytest.raises(ValueError, match='"guided_choice" must give a choice of one or more strings'):
        read({"guided_choice": choices})


def test_a_neutral_value_is_neither_a_setting_nor_refused():
    for name, rule in fields.FIELDS.items():
        for value in (None, *rule.neutral):
            assert (read({name: value}), fields.refused(fields.flattened({name: value}))) == (Settings(), [])


@pytest.mark.parametrize("name", [name for name, rule in fields.FIELDS.items() if rule.setting is not None])
def test_a_value_of_any_type_is_read_or_named(name):
    for value in ("95%", True, -3, 1.5, 10**400, float("nan"), [None], [[]], {"a": []}):
        try:
            assert read({name: value}).given or value in fields.FIELDS[name].neutral
        except ValueError as error:
            assert str(error).startswith(f'it: "{name}" ')


@pytest.mark.parametrize(
    ("given", "temperature"),
    [
        ({}, 0),
        ({"max_tokens": 5, "repetition_penalty": 1.2, "seed": -1}, 0),
        ({"top_p": 0.9}, 0.6),
        ({"top_k": 5}, 0.6),
        ({"min_p": 0.1}, 0.6),
        ({"seed": 1}, 0.6),
        ({"do_sample": True}, 0.6),
        ({"temperature": 0.3}, 0.3),
        ({"top_p": 0.9, "seed": 1, "temperature": 0}, 0),
        ({"top_p": 0.9, "seed": 1, "do_sample": False}, 0),
    ],
    ids=str,
)
def test_any_sampling_setting_means_sampling(given, temperature):
    assert (GREEDY_CONFIG | read(given) | Settings()).settled().temperature == temperature
