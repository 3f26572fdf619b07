"""A chat's boundaries, a gap to fill, and a thought's budget."""

import pytest
import transformers

from poebridge_fast.answering.encoder import Encoder
from poebridge_fast.answering.prompt import Prompt
from poebridge_fast.answering.settings import Settings
from poebridge_fast.chat.dialect import THOUGHTS
from poebridge_fast.chat.thought_budget import PATIENCE, ThoughtBudget

from ..cli.test_cli import TARGET, edited_target
from ..server.scripted import TEMPLATE

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TARGET)


def encoder(target=TARGET, template=TEMPLATE):
    return Encoder(str(target), Settings(max_new_tokens=9), template).live(2000)


def test_a_chats_boundaries_are_those_that_later_prompts_share(tokenizer):
    messages = [
        {"role": "system", "content": "user a"},
        {"role": "user", "content": " a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "a\n"},
        {"role": "assistant", "content": "", "reasoning_content": "a", "tool_calls": [CALL]},
        {"role": "tool", "content": "a"},
    ]
    encoded = encoder()(Prompt(messages, "it"))
    system, user, last = (tokenizer.decode(encoded.ids[:n]) for n in encoded.boundaries)
    assert system.rstrip().endswith("<|im_start|>user") and system.count("<|im_start|>") == 2
    assert user.endswith("b<|im_end|>\n<|im_start|>user\na") and last.endswith("<|im_start|>tool\na")
    later = encoder()(Prompt([*messages, {"role": "user", "content": "c"}], "it")).ids
    assert [later[:n] == encoded.ids[:n] for n in encoded.boundaries] == [True, True, False]


def test_a_template_that_reads_the_texts_has_no_boundaries():
    template = "{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}"
    assert encoder(template=template)(Prompt("a", "it")).boundaries == ()


def test_a_suffix_takes_the_tokenizers_own_tokens(tmp_path):
    target = edited_target(tmp_path, "tokenizer_config.json", extra_special_tokens=FIM)
    own = transformers.AutoTokenizer.from_pretrained(target)
    encoded = encoder(target).read_plain("def {f", Settings(stop_token_ids=[5]), "it", suffix="}\n")
    assert own.decode(encoded.ids) == "<|fim_prefix|>def {f<|fim_suffix|>}\n<|fim_middle|>"
    assert {5, *own.convert_tokens_to_ids([*FIM, "<|endoftext|>"])} == set(encoded.settings.stop_token_ids)
    with pytest.raises(ValueError, match="needs a tokenizer with tokens for filling in"):
        encoder().read_plain("a", Settings(), "it", suffix="b")


def test_a_budget_of_0_turns_thinking_off():
    forms = [encoder()(Prompt("a", "it", Settings(thinking_budget=n))).form for n in (0, 1)]
    assert [each.thought for each in forms] == [None, THOUGHTS[0]]


@pytest.mark.parametrize(
    ("is_open", "text", "added"),
    [
        (False, "\n<think>a", "</think>"),
        (True, "a", "</think>"),
        (True, "a</think>b", ""),
        (False, "No thought, but <think>", ""),
        (False, "<thi", None),
        (True, "a</th", None),
        (False, "\n" * (PATIENCE + 2), ""),
    ],
)
def test_a_thought_is_closed_only_while_it_is_open(tokenizer, is_open, text, added):
    found = ThoughtBudget(tokenizer, THOUGHTS[0], is_open, 1)(
        [x for each in text for x in tokenizer.encode(each)]
    )
    assert (None if found is None else tokenizer.decode(found)) == added


def test_a_thought_is_not_closed_inside_a_character(tokenizer):
    budget, made = ThoughtBudget(tokenizer, THOUGHTS[0], True, 1), tokenizer.encode("a語")
    assert budget(made[:-1]) is None and budget(made)
