"""generate()'s contract: inputs, the precedence of settings, batches, streamers, seeds and the result."""

import threading

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, TextIteratorStreamer, TextStreamer, set_seed

from poebridge_fast import fast_generate, warm_up
from poebridge_fast.host.engine_cache import kept_engines

from ..factory import (
    Recorder,
    assert_same_as_generate,
    padded,
    shared_mini_pair,
    tiny_drafter,
    tiny_target,
)

PROMPT = padded([[3, 1, 4]])


def sampled(target, draft, **arguments):
    defaults = {"do_sample": True, "max_new_tokens": 12, "verify_window_size": 4}
    return fast_generate(target, draft_model=draft, **PROMPT | defaults | arguments).tolist()


def test_every_way_to_pass_a_prompt():
    target, draft, ids = tiny_target(), tiny_drafter(), PROMPT["input_ids"]
    arguments = {"draft_model": draft, "mixture_weight": 0, "max_new_tokens": 5}
    for out in (
        fast_generate(target, ids, **arguments),
        fast_generate(target, inputs=ids, **arguments),
        fast_generate(target, input_ids=ids.int(), attention_mask=ids > 0, **arguments),
        fast_generate(target, ids, attention_mask=None, past_key_values=None, num_beams=1, **arguments),
    ):
        assert out.tolist() == target.generate(ids, max_new_tokens=5).tolist()
    assert ids.tolist() == [[3, 1, 4]]


def test_a_missing_mask_is_inferred_from_the_pad_id():
    ids = torch.tensor([[0, 0, 5], [3, 1, 4]])
    assert_same_as_generate(tiny_target(), tiny_drafter(), input_ids=ids, pad_token_id=0, max_new_tokens=6)


@pytest.mark.parametrize(
    ("arguments", "made"),
    [
        ({}, 3),
        ({"generation_config": GenerationConfig(max_new_tokens=5)}, 5),
        ({"generation_config": GenerationConfig(max_new_tokens=5), "max_new_tokens": 9}, 9),
        ({"generation_config": GenerationConfig(repetition_penalty=0.5), "max_new_tokens": 9}, 9),
        ({"repetition_penalty": None, "max_new_tokens": 9}, 9),
    ],
)
def test_keywords_beat_a_passed_config_which_beats_the_models(arguments, made):
    target = tiny_target()
    target.generation_config.update(max_new_tokens=3, repetition_penalty=3.0)
    configs = [target.generation_config, arguments.get("generation_config", GenerationConfig())]
    before = [config.to_dict() for config in configs]
    assert assert_same_as_generate(target, tiny_drafter(), **PROMPT, **arguments).shape[1] == 3 + made
    assert [config.to_dict() for config in configs] == before


def test_the_models_sampling_settings_apply():
    target, draft, _ = shared_mini_pair()
    own = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}
    assert sampled(target, draft, seed=1) == sampled(target, draft, seed=1, **own)
    assert sampled(target, draft, seed=1) != sampled(target, draft, seed=1, top_k=0, top_p=1.0)


def test_top_k_is_50_by_default():
    pair = tiny_target(100), tiny_drafter(100)
    assert sampled(*pair, seed=1) == sampled(*pair, seed=1, top_k=50) != sampled(*pair, seed=1, top_k=None)


@pytest.mark.parametrize(
    "setting", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str
)
def test_settings_that_leave_one_token_are_greedy(setting):
    target = tiny_target()
    expected = target.generate(**PROMPT, max_new_tokens=12).tolist()
    assert sampled(target, tiny_drafter(), mixture_weight=0, **setting) == expected


def test_numpy_numbers_and_whole_floats_mean_what_they_say(backend, device):
    pair = tiny_target().to(device), tiny_drafter().to(device)
    plain = {
        "verify_window_size": 2,
        "max_lookahead": 2,
        "n_parallel_samples": 2,
        "max_new_tokens": 1,
        "seed": 3,
    }
    plain |= {
        "kv_window": 1,
        "top_k": 5,
        "mixture_weight": 0.5,
        "temperature": 2.0,
        "repetition_penalty": 2.0,
    }
    other = {name: np.int64(x) if isinstance(x, int) else np.float32(x) for name, x in plain.items()}
    assert sampled(*pair, backend=backend, **other | {"temperature": 2}) == sampled(
        *pair, backend=backend, **plain
    )


@pytest.mark.parametrize("w", [0, 0.5])
def test_a_prompt_gives_the_same_greedy_tokens_alone_and_padded_in_a_batch(w):
    target, draft, tokenizer = shared_mini_pair()
    prompts = ["a", "The quick brown fox jumps over", "the lazy dog"]

    def new_tokens(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        out = fast_generate(
            target, **inputs, draft_model=draft, mixture_weight=w, do_sample=False, max_new_tokens=10,
            verify_window_size=2, max_lookahead=5,
        )  # fmt: skip
        assert torch.equal(out[:, :-10], inputs.input_ids)
        return out[:, -10:].tolist()

    assert new_tokens(prompts) == [new_tokens([prompt])[0] for prompt in prompts]


def test_num_return_sequences_repeats_each_prompt_in_place():
    out = sampled(tiny_target(), tiny_drafter(), **padded([[1], [2, 3]]), num_return_sequences=3)
    assert [row[:2] for row in out] == [[0, 1]] * 3 + [[2, 3]] * 3
    assert len({tuple(row) for row in out}) == 6


def test_seeds():
    pair = tiny_target(), tiny_drafter()
    assert sampled(*pair, seed=2**64 - 1) == sampled(*pair, seed=2**64 - 1) != sampled(*pair, seed=0)
    set_seed(7)
    first, second = sampled(*pair), sampled(*pair)
    set_seed(7)
    assert sampled(*pair) == first != second
    state = torch.get_rng_state()
    sampled(*pair, seed=1), sampled(*pair, do_sample=False)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_result_as_a_dict():
    out = fast_generate(
        tiny_target(), **padded([[1], [2, 3]]), draft_model=tiny_drafter(), max_new_tokens=7,
        return_dict_in_generate=True,
    )  # fmt: skip
    assert out["sequences"] is out.sequences is out[0] and out.sequences.shape == (2, 9)
    assert out.scores is None
    stats = out.stats
    assert stats.new_tokens == 14 and stats.rounds <= stats.sequence_rounds <= 2 * stats.rounds
    assert stats.tokens_per_second == 14 / (stats.prefill_seconds + stats.decode_seconds)


def test_text_streamers(capsys):
    target, draft, tokenizer = shared_mini_pair()
    arguments = {**tokenizer("Hello", return_tensors="pt"), "do_sample": False, "max_new_tokens": 12}
    target.generate(**arguments, streamer=TextStreamer(tokenizer))
    expected = capsys.readouterr().out
    arguments |= {"draft_model": draft, "mixture_weight": 0}
    fast_generate(target, **arguments, streamer=TextStreamer(tokenizer))
    assert capsys.readouterr().out == expected

    streamer = TextIteratorStreamer(tokenizer, timeout=60)
    thread = threading.Thread(target=fast_generate, args=(target,), kwargs=arguments | {"streamer": streamer})
    thread.start()
    assert "".join(streamer) + "\n" == expected
    thread.join()


def test_the_callers_grad_mode_does_not_matter():
    target, draft = tiny_target(), tiny_drafter()
    with torch.inference_mode():
        first = sampled(target, draft, seed=1, **padded([[3, 1, 4]]), bad_words_ids=[[1, 2]])
    with torch.enable_grad():
        assert sampled(target, draft, seed=1, bad_words_ids=[[1, 2]]) == first
        assert torch.is_grad_enabled()


def test_the_default_device_does_not_matter():
    pair, arguments = (tiny_target(), tiny_drafter()), {"seed": 1, "repetition_penalty": 1.2}
    with torch.device("meta"):
        out = sampled(*pair, **arguments, streamer=Recorder())
    assert out == sampled(*pair, **arguments)


def test_it_can_stand_in_for_the_models_own_method():
    target, draft = tiny_target(), tiny_drafter()
    expected = sampled(target, draft, seed=1)
    target.generate = lambda **arguments: sampled(target, draft, **arguments)
    assert target.generate(seed=1) == expected


@pytest.mark.parametrize("setting", [{"early_stopping": True}, {"length_penalty": 1.2}], ids=str)
def test_the_settings_of_a_beam_search_are_ignored_with_one_beam(setting):
    target = tiny_target()
    assert_same_as_generate(target, tiny_drafter(), **PROMPT, max_new_tokens=5, **setting)
    vars(target.generation_config).update(setting)
    assert_same_as_generate(target, tiny_drafter(), **PROMPT, max_new_tokens=5)
    with pytest.raises(ValueError, match="num_beams"):
        fast_generate(target, **PROMPT, max_new_tokens=5, num_beams=2)


def test_warm_up_takes_a_calls_arguments_and_leaves_its_engine_ready():
    target, draft, streamer = tiny_target(), tiny_drafter(), Recorder()
    arguments = {"max_new_tokens": 12, "verify_window_size": 4, "do_sample": True, "seed": 1}
    warm_up(target, **PROMPT, draft_model=draft, **arguments, streamer=streamer, trace=print)
    engines = kept_engines(target)
    assert sampled(target, draft, **arguments) == sampled(tiny_target(), tiny_drafter(), **arguments)
    assert len(engines) == 1 and kept_engines(target) == engines and streamer.calls == []
