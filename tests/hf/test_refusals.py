"""Bad calls raise, by name, before either model runs."""

import math

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from poebridge_fast import config, fast_generate
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate
from poebridge_fast.hf import arguments as supported

from ..factory import (
    Recorder,
    assert_same_as_generate,
    padded,
    tiny_drafter,
    tiny_target,
)

IDS = torch.tensor([[3, 1, 4]])


@pytest.fixture(scope="module")
def pair():
    return tiny_target(max_position_embeddings=64), tiny_drafter(context=32)


class NoModelRuns(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.embedding:
            pytest.fail("a model ran")
        return function(*args, **(kwargs or {}))


@pytest.fixture
def refuses(pair):
    def check(pattern, **arguments):
        streamer = Recorder()
        call = {"model": pair[0], "draft_model": pair[1], "input_ids": IDS, "max_new_tokens": 4}
        with NoModelRuns(), pytest.raises((ValueError, TypeError), match=pattern):
            fast_generate(**call | {"streamer": streamer} | arguments)
        assert "streamer" in arguments or streamer.calls[-1] == "end"

    return check


BAD_VALUES = {
    "mixture_weight": [-0.1, 1.1, math.nan, "0.3", True],
    "n_parallel_samples": [0, 2.0, config.MAX_CANDIDATES + 1],
    "verify_window_size": [0, "wide", config.MAX_WINDOW + 1],
    "tree_size": [-1, 8.0, "auto", True, config.MAX_TREE_SIZE + 1],
    "max_lookahead": [0, None, config.MAX_LOOKAHEAD + 1],
    "high_temperature": [-1, math.nan, math.inf],
    "n_low_temp_samples": [-1, 5],
    "anneal_temp": ["no", None],
    "kv_window": [-1, 1.5],
    "selection": ["best"],
    "seed": [-1, 2**64, 0.5],
    "backend": ["cuda"],
    "attention": ["eager", "triton"],
    "reuse_prefix": [None, "yes"],
    "trace": [[], True],
    "streamer": [print],
    "tokenizer": ["gpt2"],
    "generation_config": [{"top_k": 1}],
    "temperature": [-1, math.nan, math.inf, "hot"],
    "top_k": [-1, 0.5],
    "top_p": [-0.1, 1.5, math.nan],
    "min_p": [-0.1, 1.5, math.nan],
    "repetition_penalty": [0, -1.0, math.nan],
    "max_new_tokens": [0, -1, 2.5],
    "min_new_tokens": [-1],
    "num_return_sequences": [0, config.MAX_BATCH + 1],
    "max_time": [-1, math.nan],
    "do_sample": ["False"],
    "eos_token_id": ["</s>", [1, None], 1.5],
    "pad_token_id": ["<pad>"],
    "suppress_tokens": [3, ["a"]],
    "logits_processor": [print, [3]],
    "stopping_criteria": [print, ["stop"]],
    "stop_strings": [["no tokenizer is known"]],
    "input_ids": [None, "text", [[1, 2]], IDS[:, :0], IDS[:0], IDS[0], IDS.float(), -IDS, IDS + 8],
    "attention_mask": [[[1, 1, 1]], IDS, IDS * 0, torch.ones(1, 2), torch.tensor([[1, 0, 1]])],
}
UNSUPPORTED = {
    "num_beams": 2, "penalty_alpha": 0.6, "typical_p": 0.5, "top_h": 0.4, "epsilon_cutoff": 0.1,
    "guidance_scale": 2.0, "output_hidden_states": True,
    "cache_implementation": "static", "prompt_lookup_num_tokens": 3, "token_healing": True,
}  # fmt: skip


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values(refuses, name):
    for value in BAD_VALUES[name]:
        refuses(name, **{name: value})


def test_every_refused_setting_and_argument(refuses):
    for name in (*supported.REFUSED, *supported.REFUSED_ARGUMENTS):
        refuses(f"{name}.* is not supported", **{name: UNSUPPORTED.get(name, 7)})


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_settings_in_either_config(refuses, name):
    target, config = tiny_target(), transformers.GenerationConfig()
    setattr(config, name, UNSUPPORTED[name])
    refuses(name, generation_config=config)
    target.generation_config = config
    refuses(name, model=target)


def test_the_advice_for_an_unsupported_setting_works():
    target = tiny_target()
    target.generation_config.num_beams = 3
    with pytest.raises(ValueError, match="pass num_beams=1"):
        fast_generate(target, IDS, draft_model=tiny_drafter())
    assert_same_as_generate(target, tiny_drafter(), input_ids=IDS, max_new_tokens=3, num_beams=1)


def test_values_that_change_nothing_pass(pair):
    neutral = {"guidance_scale": 1.0, "disable_compile": True, "use_cache": False, "output_scores": False}
    for cache in ("dynamic", "hybrid"):
        out = fast_generate(
            pair[0], IDS, draft_model=pair[1], mixture_weight=0, max_new_tokens=3, cache_implementation=cache,
            **neutral,
        )  # fmt: skip
        assert torch.equal(out, pair[0].generate(IDS, max_new_tokens=3))


def test_misspelt_names_get_a_suggestion(refuses, pair):
    refuses("'temprature'; did you mean 'temperature'", temprature=1.0)
    refuses("'mixture_wieght'; did you mean 'mixture_weight'", mixture_wieght=1.0)
    with pytest.raises(TypeError, match=r"argument 'mixture_weight'$"):
        autoregressive_generate(pair[0], IDS, mixture_weight=0.3)


def test_a_tokenizers_output_passed_whole(refuses):
    refuses(r"\*\*inputs", input_ids=transformers.BatchEncoding(padded([[1]])))


def test_right_padding(refuses):
    ids = torch.tensor([[3, 1, 4], [5, 0, 0]])
    refuses("padding_side", input_ids=ids, attention_mask=ids > 0)
    refuses("padding_side", input_ids=ids, pad_token_id=0)


def test_too_long_for_the_target(refuses):
    refuses("64 positions", max_new_tokens=62)
    refuses("max_length", max_new_tokens=None, max_length=3)


def test_a_masked_drafters_context_refuses_nothing(pair):
    assert_same_as_generate(*pair, {"max_lookahead": 256}, input_ids=IDS, max_new_tokens=40)


def test_the_targets_last_position_is_usable_and_padding_takes_none():
    target = tiny_target(family="gpt2", max_position_embeddings=16)
    inputs = padded([[3, 1, 4], [5]])
    inputs = {name: torch.nn.functional.pad(x, (9, 0)) for name, x in inputs.items()}
    assert_same_as_generate(target, tiny_drafter(context=9), **inputs, max_new_tokens=13)


def test_swapped_or_wrong_models(refuses, pair):
    target, draft = pair
    refuses("swapped", model=draft, draft_model=target)
    refuses("load_draft_model", draft_model=target)
    refuses("load_draft_model", draft_model="Dream-org/Dream-v0-Instruct-7B")
    refuses("causal LM", model="gpt2")
    refuses("causal LM", model=target.model)


def test_the_drafter_alone_takes_no_penalty(pair):
    diffusion_generate(pair[0], IDS, draft_model=pair[1], max_new_tokens=1, eos_token_id=1, min_new_tokens=0)
    for name, value in (("repetition_penalty", 1.1), ("tokens_per_step", 0)):
        with pytest.raises(ValueError, match=name):
            diffusion_generate(pair[0], IDS, draft_model=pair[1], max_new_tokens=4, **{name: value})


@pytest.mark.parametrize("name", ["mixture_weight", "seed", "temprature", "colour"])
def test_a_config_cannot_hide_a_setting(refuses, name):
    refuses(name, generation_config=transformers.GenerationConfig(**{name: 0}))


def test_a_checkpoints_config_may_hold_notes_but_no_typos_or_options():
    model, draft = tiny_target(), tiny_drafter()
    model.generation_config.chat_format = "chatml"
    config = transformers.GenerationConfig(max_new_tokens=3)
    assert fast_generate(model, IDS, config, draft_model=draft).shape == (1, 6)
    for name in ("temprature", "mixture_weight"):
        setattr(model.generation_config, name, 0)
        with pytest.raises(ValueError, match=name):
            fast_generate(model, IDS, config, draft_model=draft)
        delattr(model.generation_config, name)


def test_hints_point_the_right_way(refuses):
    refuses("first argument", verifier_model=None)
    refuses("'stop_strings'", stop=["."])


def test_settings_with_no_meaning_on_a_tree(refuses, pair):
    refuses("verify_window_size 'auto' has no meaning on a tree", tree_size=8, verify_window_size="auto")
    refuses("selection 'logit_gap' has no meaning on a tree", tree_size=8, selection="logit_gap")
    refuses("tree_size is not read from", generation_config=transformers.GenerationConfig(tree_size=8))
    with pytest.raises(TypeError, match="tree_size"):
        autoregressive_generate(pair[0], IDS, tree_size=8)
