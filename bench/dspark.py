"""A tree that follows each node's parent, against one of marginals: `python -m bench.dspark OUTPUT`.

The toy DSpark drafter is the toy block drafter with a Markov head, so the two differ in nothing else. At w=0
a seed gives one text on both trees, and only the rounds differ. Intervals are 95%, by resampling problems.

Under greedy decoding, following the parent gives 8.5% more tokens a round at 32 rows, and 17.9% more at 64.
At 16 rows it gains nothing, since one path through the block fills the tree. It takes a step for each level,
so its rounds cost more.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from poebridge_fast import load_draft_model, presets, toy
from poebridge_fast.evaluation import report
from poebridge_fast.evaluation.contenders import contenders
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.models.loading import load_with_tokenizer
from poebridge_fast.toy.checkpoints import chat_prompt
from poebridge_fast.toy.problems import held_out_problems

TREES = {"marginal": toy.BLOCK_DRAFT, "conditioned": toy.DSPARK_DRAFT}
TREE_SIZES = (16, 32, 64)
RESAMPLES = 10_000


def ratio(above: np.ndarray, below: np.ndarray) -> dict[str, Any]:
    """Of two sums over the problems."""
    picks = np.random.default_rng(0).integers(len(above), size=(RESAMPLES, len(above)))
    ends = np.quantile(above[picks].sum(1) / below[picks].sum(1), [0.025, 0.975])
    return {"value": float(above.sum() / below.sum()), "interval": ends.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--limit", type=int, default=100, help="problems (default: %(default)s)")
    args = parser.parse_args()
    model, tokenizer = load_with_tokenizer(toy.TARGET, dtype="float32")
    drafts = {tree: load_draft_model(name, dtype="float32", quantize="none") for tree, name in TREES.items()}
    texts = [tokenizer.encode(chat_prompt(p.question)) for p in held_out_problems()[: args.limit]]
    prompts, rows = [torch.tensor([text], device=model.device) for text in texts], []
    for temperature, size in itertools.product((0, presets.SAMPLING["temperature"]), TREE_SIZES):
        sampling = presets.settings(presets.TOY_BLOCK, presets.TOY) | {"temperature": temperature}
        row: dict[str, Any] = {"temperature": temperature, "tree_size": size}
        answers, rounds = {}, {}
        for tree, draft in drafts.items():
            options = {"mixture_weight": 0, "tree_size": size, "prompt_lookup_num_tokens": 0}
            *_, ours = contenders(model, tokenizer, draft, [options])
            answers[tree] = [ours.answer(prompt, sampling, seed) for seed, prompt in enumerate(prompts)]
            tokens, rounds[tree] = np.array([(each.decoded, each.rounds) for each in answers[tree]]).T
            row[tree] = ratio(tokens, rounds[tree])
        row["gain"] = ratio(rounds["marginal"], rounds["conditioned"])
        row["same_text"] = sum(a.tokens == b.tokens for a, b in zip(*answers.values(), strict=True))
        rows.append(row)
        print(row, flush=True)
    report.write_json(
        args.output, {"problems": len(prompts), "environment": environment(model), "rows": rows}
    )


if __name__ == "__main__":
    main()
