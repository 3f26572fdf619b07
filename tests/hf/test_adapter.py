"""model.generate(custom_generate=poe_bridge(...))."""

import pytest
import torch
from transformers import DynamicCache, StopStringCriteria, pipeline

from poebridge_fast import fast_generate, poe_bridge

from ..factory import Recorder, mini_pair, padded, shared_mini_pair, tiny_drafter, tiny_target

OPTIONS = {"mixture_weight": 0.4, "verify_window_size": 3, "seed": 1}
INPUTS = padded([[3, 1, 4], [5]]) | {"max_new_tokens": 8}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        padded([[3, 1, 4]]),
        {"do_sample": True, "temperature": 0.5, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "eos_token_id": 7, "no_repeat_ngram_size": 2},
    ],
    ids=["greedy", "no padding", "sampled", "processors"],
)
def test_it_gives_and_streams_what_fast_generate_does(arguments):
    target, draft, arguments = tiny_target(), tiny_drafter(), INPUTS | arguments
    theirs, ours, rounds = Recorder(), Recorder(), []
    expected = fast_generate(target, draft_model=draft, **OPTIONS, **arguments, streamer=theirs)
    method = poe_bridge(draft, **OPTIONS, trace=rounds.append)
    out = target.generate(**arguments, custom_generate=method, streamer=ours, return_dict_in_generate=True)
    assert torch.equal(out.sequences, expected) and ours.calls == theirs.calls
    assert len(rounds) == out.stats.sequence_rounds


def test_stop_strings_work_as_a_criterion_as_a_setting_and_in_a_pipeline():
    target, draft, tokenizer = shared_mini_pair()
    arguments = {**tokenizer("Hi", return_tensors="pt"), "custom_generate": poe_bridge(draft, **OPTIONS)}
    new = target.generate(**arguments, max_new_tokens=12)[0, 2:]
    last = next(i for i, token in enumerate(new) if tokenizer.decode(token).isascii())
    criteria = [StopStringCriteria(tokenizer, tokenizer.decode(new[last]))]
    out = target.generate(**arguments, max_new_tokens=12, stopping_criteria=criteria)
    assert out[0, 2:].tolist() == new[: last + 1].tolist() and last < 11
    stop = {"stop_strings": [tokenizer.decode(new[last])], "tokenizer": tokenizer}
    assert torch.equal(target.generate(**arguments, max_new_tokens=12, **stop), out)
    pipe = pipeline("text-generation", target, tokenizer=tokenizer)
    (piped,) = pipe(
        "Hi", custom_generate=arguments["custom_generate"], max_new_tokens=12, return_tensors=True, **stop
    )
    assert piped["generated_token_ids"] == out[0].tolist()


def test_stop_strings_use_the_tokenizer_that_generate_was_given():
    target, draft, tokenizer = mini_pair()
    tokenizer.add_tokens(["<new>"])
    target.lm_head.bias = torch.nn.Parameter(torch.eye(304)[293] * 999)
    arguments = padded([[5]]) | {"max_new_tokens": 5, "stop_strings": "<new>", "tokenizer": tokenizer}
    assert target.generate(**arguments, custom_generate=poe_bridge(draft, mixture_weight=0)).tolist() == [
        [5, 293]
    ]


@pytest.mark.parametrize(
    "name", ["num_beams", "typical_p", "output_attentions", "past_key_values", "position_ids",
             "assistant_model", "inputs_embeds", "attention_mask"],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_is_unsupported_raises_by_name_and_ends_the_streamer(name):
    target, streamer = tiny_target(), Recorder()
    value = {
        "num_beams": 2, "typical_p": 0.5, "output_attentions": True, "past_key_values": DynamicCache(),
        "position_ids": torch.tensor([[4, 5, 6]]), "assistant_model": target,
        "inputs_embeds": torch.zeros(1, 3, 32), "attention_mask": torch.tensor([[1, 1, 0]]),
    }[name]  # fmt: skip
    arguments = INPUTS | padded([[3, 1, 4]]) | {name: value, "streamer": streamer}
    with pytest.raises(ValueError, match="num_beams|beam search" if name == "num_beams" else name):
        target.generate(**arguments, custom_generate=poe_bridge(tiny_drafter()))
    assert streamer.calls[-1:] in (["end"], [])  # generate() may refuse before it begins to stream


def test_bad_options_raise_at_once():
    for name, value in (("mixture_weight", 2), ("temperature", 0.5)):
        with pytest.raises((TypeError, ValueError), match=name):
            poe_bridge(tiny_drafter(), **{name: value})
    with pytest.raises(TypeError, match="load_draft_model"):
        poe_bridge(tiny_target())
