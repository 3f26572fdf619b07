"""Faults lose nothing, and what is kept between calls is never stale, shared wrongly or kept for ever."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from poebridge_fast import fast_generate, release
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate
from poebridge_fast.host.engine_cache import MAX_ENGINES, kept_engines

from ..factory import (
    Recorder,
    Trusted,
    counting_pair,
    padded,
    randomised,
    scripted_drafter,
    tiny_drafter,
    tiny_target,
)


def call(target, draft, prompt=(0, 1), **arguments):
    defaults = {"do_sample": True, "seed": 1, "max_new_tokens": 10, "verify_window_size": 3}
    return fast_generate(target, **padded([list(prompt)]), draft_model=draft, **defaults | arguments).tolist()


def fresh(**arguments):
    return call(tiny_target(), tiny_drafter(), **arguments)


def flat_drafter():
    """It runs through its own forward, and is so often wrong that it runs in most rounds."""
    draft = scripted_drafter([0] * 12)
    draft.model.table.data.zero_()
    return draft


def failing(function, error, calls=2):
    """`function`, until it has been called a few times."""
    left = iter(range(calls))

    def wrapper(*arguments, **keywords):
        if next(left, None) is None:
            raise error
        return function(*arguments, **keywords)

    return wrapper


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("source", ["streamer", "criterion", "processor", "trace", "round"])
def test_after_a_fault_the_streamer_is_ended_and_the_next_call_works(monkeypatch, source, error):
    draft = flat_drafter() if source == "round" else tiny_drafter()
    pair, streamer, arguments = (tiny_target(), draft), Recorder(), {}
    expected = call(*pair)
    if source == "streamer":
        streamer.put = failing(streamer.put, error)
    elif source == "criterion":
        arguments["stopping_criteria"] = [failing(lambda ids, scores: False, error)]
    elif source == "processor":
        arguments["logits_processor"] = [failing(lambda ids, scores: scores, error)]
    elif source == "trace":
        arguments["trace"] = failing(id, error)
    else:
        monkeypatch.setattr(draft.model, "forward", failing(draft.model.forward, error))
    with pytest.raises(error):
        call(*pair, streamer=streamer, **arguments)
    monkeypatch.undo()
    assert streamer.calls.count("end") == 1 and streamer.calls[-1] == "end"
    with ThreadPoolExecutor(1) as pool:  # another thread, which a lock left behind would block
        assert pool.submit(call, *pair).result(60) == expected


def test_a_streamer_that_fails_to_end_does_not_hide_the_first_error():
    streamer = Recorder()
    streamer.put, streamer.end = failing(id, OSError), failing(id, KeyError, 0)
    with pytest.raises(OSError):
        fresh(streamer=streamer)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA"),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
    ids=["cuda", "python", "cpu"],
)
def test_out_of_memory_names_what_to_lower_and_frees_what_was_kept(monkeypatch, error):
    draft = flat_drafter()
    pair = tiny_target(), draft
    call(*pair, verify_window_size=2)
    monkeypatch.setattr(draft.model, "forward", failing(draft.model.forward, error))
    with pytest.raises(torch.OutOfMemoryError, match=r"n_parallel_samples \(4\), verify_window_size \(3\)"):
        call(*pair)
    monkeypatch.undo()
    assert kept_engines(pair[0]) == []
    assert call(*pair) == call(tiny_target(), draft)


def break_row(pair, role, value):
    """Spoil the logits that decide the token 5."""
    target, draft = pair
    if role == "drafter":
        draft.model.table.data[5, 2] = value
        return

    def spoil(module, arguments, keywords, out):
        out.logits[..., 2][keywords["input_ids"][:, -out.logits.shape[1] :] == 4] = value

    target.register_forward_hook(Trusted(spoil), with_kwargs=True)


@pytest.mark.filterwarnings("ignore:.*own forward")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("role", ["drafter", "target"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": False},
        {"mixture_weight": 0},
        {"mixture_weight": 1},
        {"repetition_penalty": 1.1},
        {"tree_size": 3},
        {"tree_size": 3, "mixture_weight": 0},
    ],
    ids=str,
)
def test_broken_logits_name_the_model_and_make_up_no_token(role, value, settings):
    pair, streamer = counting_pair(), Recorder()
    break_row(pair, role, value)
    with pytest.raises(RuntimeError, match=f"the {role}'s logits"):
        call(*pair, **settings, streamer=streamer)
    assert streamer.calls == [[[0, 1]], [2], [3], [4], "end"]
    # The same row, in the window but after the end id, decides nothing.
    assert call(*pair, **settings, eos_token_id=4, verify_window_size=8) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("role", ["drafter", "target"])
def test_broken_weights_on_the_built_in_decoder_and_in_the_baselines(role):
    target, draft = tiny_target(), tiny_drafter()
    weight = (target if role == "target" else draft.model).model.layers[0].self_attn.v_proj.weight.data
    sound = weight.clone()
    weight.fill_(math.nan)
    with pytest.raises(RuntimeError, match=f"the {role}'s logits"):
        call(target, draft)
    with pytest.raises(RuntimeError, match=f"the {role}'s logits"):
        if role == "target":
            autoregressive_generate(target, **padded([[1]]), max_new_tokens=3)
        else:
            diffusion_generate(target, **padded([[1]]), draft_model=draft, max_new_tokens=3)
    weight.copy_(sound)
    assert call(target, draft) == fresh()


def test_banning_every_token_is_an_error():
    with pytest.raises(RuntimeError, match="logits processors leave some token"):
        fresh(suppress_tokens=list(range(12)))


CALLS = [
    {"prompt": [1 + i] * (1 + 7 * i), "seed": i, "top_k": 3 * i, "temperature": 0.5 + i / 4, **extra}
    for i, extra in enumerate(
        [
            {},
            {"repetition_penalty": 2.0},
            {"eos_token_id": 3},
            {"suppress_tokens": [1, 2]},
            {"mixture_weight": 0.9},
        ]
    )
]


def test_a_call_leaves_nothing_behind_for_the_next():
    pair = tiny_target(), tiny_drafter()
    assert [call(*pair, **arguments) for arguments in CALLS[::-1]] == [fresh(**a) for a in CALLS[::-1]]


def test_threads_get_what_they_get_alone():
    pair = tiny_target(), tiny_drafter()
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(lambda arguments: call(*pair, **arguments), CALLS * 2))
    assert found == [fresh(**arguments) for arguments in CALLS] * 2


def test_a_streamer_that_waits_holds_up_no_call_on_other_models():
    streamer, found = Recorder(), []
    with ThreadPoolExecutor(1) as pool:
        streamer.put = lambda _: found.append(pool.submit(fresh, max_new_tokens=3).result(60))
        fresh(streamer=streamer, max_new_tokens=3)
    assert found == [fresh(max_new_tokens=3)] * 4


def test_a_call_from_inside_a_call():
    pair, inner = (tiny_target(), tiny_drafter()), []
    assert call(*pair, trace=lambda _: inner.append(call(*pair, seed=2, max_new_tokens=2))) == fresh()
    assert inner[-1] == fresh(seed=2, max_new_tokens=2)


def test_kept_buffers_are_bounded_and_can_be_released():
    target, draft = tiny_target(), tiny_drafter()
    for i in range(50):
        call(target, draft, [1] * (1 + i * 7 % 60), max_new_tokens=1, verify_window_size=1 + i % 7)
    engines = kept_engines(target)
    assert len(engines) == MAX_ENGINES and max(engine.method.capacity for engine in engines) <= 96
    for which in (target, draft, None):
        call(target, draft)
        release(which)
        assert kept_engines(target) == []


@pytest.mark.filterwarnings("ignore:.*own forward")
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("dropped", [0, 1], ids=["target", "drafter"])
def test_a_deleted_model_and_its_weights_are_freed(dropped, family):
    pair = [tiny_target(family=family), tiny_drafter()]
    call(*pair, stopping_criteria=[(lambda held: lambda ids, scores: held is None)(pair[dropped])])
    autoregressive_generate(pair[0], **padded([[1]]), max_new_tokens=1)
    watched = [weakref.ref(x) for x in (pair[dropped], *pair[dropped].parameters())]
    del pair[dropped]
    gc.collect()
    assert not any(ref() is not None for ref in watched)


@pytest.mark.parametrize("role", [0, 1], ids=["target", "drafter"])
@pytest.mark.parametrize("change", ["in place", "new data", "new parameters", "dtype"])
def test_weights_that_change_between_calls_are_not_read_stale(role, change):
    def changed(pair):
        model = (pair[0], pair[1].model)[role]
        other = tiny_target(model.config.vocab_size, seed=9).state_dict()
        if change == "new data":
            randomised(model, 9)
        elif change == "dtype":
            model.bfloat16().load_state_dict(other)
        else:
            model.load_state_dict(other, assign=change == "new parameters")
        return pair

    pair = tiny_target(), tiny_drafter()
    before = call(*pair)
    assert before != call(*changed(pair)) == call(*changed((tiny_target(), tiny_drafter())))


def test_the_target_still_generates_and_saves_afterwards(tmp_path):
    target = tiny_target()
    weights = {name: x.clone() for name, x in target.state_dict().items()}
    expected = target.generate(**padded([[1]]), max_new_tokens=5)
    call(target, tiny_drafter())
    assert torch.equal(target.generate(**padded([[1]]), max_new_tokens=5), expected)
    target.save_pretrained(tmp_path)
    torch.testing.assert_close(type(target).from_pretrained(tmp_path).state_dict(), weights, rtol=0, atol=0)
