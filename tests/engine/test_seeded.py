"""A seed keeps its tokens and statistics from release to release, on both backends and for every method.

`TRITON_INTERPRET=1 python -m tests.engine.test_seeded` records them anew, after a change that is meant to
alter them.
"""

import json
from itertools import product
from pathlib import Path

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model, toy
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.toy.problems import chat_prompt

from ..factory import MINI_PADDING, padded, shared_mini_pair

RECORDED = Path(__file__).parents[1] / "data" / "seeded.json"
COUNTS = ("new_tokens", "rounds", "draft_passes", "zero_weight_rounds", "sequence_rounds")
BUDGETS = {"torch": 40, "triton": 4}  # the interpreter is slow
WINDOWS = {"mixture_weight": 0.8, "n_parallel_samples": 2, "verify_window_size": 2, "max_lookahead": 5}
CASES = {
    "windows": (fast_generate, {**WINDOWS, "top_k": 0, "repetition_penalty": 1.0, "kv_window": 1}),
    "windows, truncated": (fast_generate, {**WINDOWS, "top_k": 20, "top_p": 0.9, "min_new_tokens": 3}),
    "tree": (fast_generate, {"mixture_weight": 0.8, "tree_size": 4, "verify_window_size": 2}),
    "plain": (autoregressive_generate, {"top_k": 0, "min_p": 0.05}),
    "diffusion": (diffusion_generate, {"max_lookahead": 3, "repetition_penalty": 1.0}),
}
# The toy's drafters are trained, so their guesses are often kept. It is too large for Triton's interpreter.
TREES = {
    "tree, lookup": (None, {}),
    "tree, block": (toy.BLOCK_DRAFT, {}),
    "tree, causal, bridge": (toy.TARGET, {"mixture_weight": 0.6, "n_parallel_samples": 2}),
    "tree, dspark, bridge": (toy.DSPARK_DRAFT, {"mixture_weight": 0.6}),
    "tree, masked, bridge": (toy.DRAFT, {"mixture_weight": 0.6, "n_parallel_samples": 2}),
}


def on_a_tree(name, backend):
    """Its size is fixed, since the rounds of one that sizes itself follow the clock."""
    (draft, options), (target, tokenizer) = TREES[name], load_with_tokenizer(toy.TARGET, "cpu", "float32")
    chats = [chat_prompt(each) for each in (toy.EXAMPLE, toy.EXAMPLE.replace("9 pens", "12 coins"))]
    return fast_generate(
        target,
        **padded([tokenizer.encode(chat) for chat in chats]),
        **options,
        draft_model=draft and load_draft_model(draft, "cpu", "float32", quantize="none"),
        tree_size=8,
        verify_window_size=3,
        temperature=1.5,
        seed=11,
        max_new_tokens=24,
        backend=backend,
        return_dict_in_generate=True,
    )


def on_the_mini_pair(name, backend):
    (generate, arguments), (target, draft, _) = CASES[name], shared_mini_pair()
    return generate(
        target,
        **padded([[7, 200, 31, 5], [44, 9]]),
        **arguments,
        **({} if generate is autoregressive_generate else {"draft_model": draft}),
        **({} if generate is diffusion_generate else {"suppress_tokens": MINI_PADDING}),  # random, so likely
        do_sample=True,
        temperature=2.0,
        seed=11,
        max_new_tokens=BUDGETS[backend],
        backend=backend,
        return_dict_in_generate=True,
    )


def run(name, backend):
    out = (on_a_tree if name in TREES else on_the_mini_pair)(name, backend)
    return {"sequences": out.sequences.tolist()} | {count: getattr(out.stats, count) for count in COUNTS}


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_what_was_recorded(name, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("recorded in the interpreter")
    assert run(name, backend) == json.loads(RECORDED.read_text())[f"{name}; {backend}"]


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("name", TREES)
def test_so_it_does_on_trees_whose_guesses_are_kept(name, backend):
    """The native kernels draw as PyTorch does, so they share its record."""
    found = run(name, backend)
    assert found == json.loads(RECORDED.read_text())[f"{name}; torch"]
    assert found["sequence_rounds"] < found["new_tokens"]


if __name__ == "__main__":
    cases = [*product(CASES, BUDGETS), *product(TREES, ["torch"])]
    lines = (f'"{name}; {b}": {json.dumps(run(name, b))}' for name, b in cases)
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
