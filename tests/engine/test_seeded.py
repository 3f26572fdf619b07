"""A seed keeps its tokens and statistics from release to release, on both backends and for every method.

`python -m tests.engine.test_seeded` records them anew, for a change that is meant to alter them.
"""

import json
from pathlib import Path

import pytest
import torch

from poebridge_fast import fast_generate
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate

from ..factory import MINI_PADDING, padded, shared_mini_pair

RECORDED = Path(__file__).parents[1] / "data" / "seeded.json"
COUNTS = ("new_tokens", "rounds", "draft_passes", "zero_weight_rounds", "sequence_rounds")
BUDGETS = {"torch": 40, "triton": 4}  # the interpreter is slow
WINDOWS = {"mixture_weight": 0.8, "n_parallel_samples": 2, "verify_window_size": 2, "max_lookahead": 5}
CASES = {
    "windows": (fast_generate, {**WINDOWS, "top_k": 0, "repetition_penalty": 1.0, "kv_window": 1}),
    "windows, truncated": (fast_generate, {**WINDOWS, "top_k": 20, "top_p": 0.9, "min_new_tokens": 3}),
    "plain": (autoregressive_generate, {"top_k": 0, "min_p": 0.05}),
    "diffusion": (diffusion_generate, {"max_lookahead": 3, "repetition_penalty": 1.0}),
}


def run(name, backend):
    (generate, arguments), (target, draft, _) = CASES[name], shared_mini_pair()
    out = generate(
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
    return {"sequences": out.sequences.tolist()} | {count: getattr(out.stats, count) for count in COUNTS}


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_what_was_recorded(name, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("recorded in the interpreter")
    assert run(name, backend) == json.loads(RECORDED.read_text())[f"{name}; {backend}"]


if __name__ == "__main__":
    lines = (f'"{name}; {b}": {json.dumps(run(name, b))}' for name in CASES for b in BUDGETS)
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
