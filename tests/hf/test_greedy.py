"""Greedy output at w=0 is generate()'s, token for token, on real checkpoints and the mini pair."""

import copy

import pytest
import torch

from poebridge_fast import load_draft_model
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from .. import hub
from ..factory import assert_same_as_generate, mini_pair, tiny_drafter

PROMPTS = ["The capital of France is", "One, two, three, four, five, six, seven,"]


@pytest.mark.slow
@pytest.mark.download
def test_gpt2_drafted_by_roberta():
    target, tokenizer = load_with_tokenizer(hub.require("openai-community/gpt2"), "cpu")
    draft = load_draft_model(hub.require("FacebookAI/roberta-base"), "cpu")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    rounds = []
    assert_same_as_generate(target, draft, {"trace": rounds.append}, **inputs, max_new_tokens=10)
    assert any(r.candidates[0].kept for r in rounds), "the two vocabularies should line up"


@pytest.mark.download
def test_smollm2_through_its_chat_template():
    target, tokenizer = load_with_tokenizer(hub.require("HuggingFaceTB/SmolLM2-135M-Instruct"), "cpu")
    draft = tiny_drafter(len(tokenizer), tokenizer=copy.deepcopy(tokenizer))
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}],
        add_generation_prompt=True, return_tensors="pt", return_dict=True,
    )  # fmt: skip
    out = assert_same_as_generate(target, draft, **inputs, max_new_tokens=16)
    assert "Paris" in tokenizer.decode(out[0])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [{"verify_window_size": 32, "max_lookahead": 256}, {"verify_window_size": "auto"}, {"kv_window": 2}],
    ids=["the paper's", "auto", "kv_window"],
)
def test_the_mini_pair_with_its_own_repetition_penalty(where, options):
    target, draft, tokenizer = mini_pair(where, torch.float32)
    inputs = tokenizer(PROMPTS[1], return_tensors="pt").to(where)
    assert_same_as_generate(target, draft, options, **inputs, max_new_tokens=30)
