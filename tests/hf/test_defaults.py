"""A sequence made from the generation config alone is the one that `fast_generate` makes."""

import pytest
import torch

from poebridge_fast.config import Options
from poebridge_fast.hf.defaults import Defaults
from poebridge_fast.hf.inputs import read_call

from ..factory import tiny_target


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 0.5, "top_p": 0.5, "eos_token_id": 2},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
        {"eos_token_id": [2, 5], "min_new_tokens": 4, "repetition_penalty": 1.2, "suppress_tokens": [1, 6]},
        {"eos_token_id": 2, "min_length": 7},
        {"eos_token_id": 2, "min_length": 7, "min_new_tokens": 0},
        {"eos_token_id": None, "min_new_tokens": 4},
    ],
)
def test_the_configs_values_reach_the_sequence(config):
    target, options = tiny_target(), Options(seed=3)
    vars(target.generation_config).update(config)
    (read,) = read_call(target, torch.tensor([[3, 1, 4]]), None, options, {"max_new_tokens": 9}).sequences
    assert vars(Defaults.of(target).sequence([3, 1, 4], 9, options)) == vars(read)
