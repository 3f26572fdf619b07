"""A tree that follows each node's parent, against one of marginals: `python -m bench.dspark OUTPUT`.

The toy DSpark drafter is the toy block drafter with a Markov head, so the two differ in nothing else. At w=0
a seed gives one text on both trees, and only the rounds differ. Intervals are 95%, by resampling problems.

Under greedy decoding, following the parent gives 8.5% more tokens a round at 32 rows, and 17.9% more at 64.
At 16 rows it gains nothing, since one path through the block fills the tree. It takes a step for each level,
so its rounds cost more.
"""

import itertools
from typing import Any

import numpy as np
import torch

from poebridge_fast import load_draft_model, toy
from poebridge_fast.evaluation.decoding import Decoding

from .toy import study

TREES = {"marginal": toy.BLOCK_DRAFT, "conditioned": toy.DSPARK_DRAFT}
TREE_SIZES = (16, 32, 64)
RESAMPLES = 10_000


def ratio(above: np.ndarray, below: np.ndarray) -> dict[str, Any]:
    """Of two sums over the problems."""
    picks = np.random.default_rng(0).integers(len(above), size=(RESAMPLES, len(above)))
    ends = np.quantile(above[picks].sum(1) / below[picks].sum(1), [0.025, 0.975])
    return {"value": float(above.sum() / below.sum()), "interval": ends.tolist()}


def measure(model: Any, tokenizer: Any, prompts: list[torch.Tensor]) -> study.Rows:
    drafts = {tree: load_draft_model(name, dtype="float32", quantize="none") for tree, name in TREES.items()}
    for sampling, size in itertools.product(study.SAMPLINGS, TREE_SIZES):
        row: dict[str, Any] = {"temperature": sampling["temperature"], "tree_size": size}
        answers, rounds = {}, {}
        for tree, draft in drafts.items():
            options = {"mixture_weight": 0, "tree_size": size, "prompt_lookup_num_tokens": 0}
            *_, ours = (decoding := Decoding(model, tokenizer, draft)).methods([options])
            answers[tree] = [
                decoding.answer(ours, prompt, sampling, seed) for seed, prompt in enumerate(prompts)
            ]
            tokens, rounds[tree] = np.array([(each.decoded, each.rounds) for each in answers[tree]]).T
            row[tree] = ratio(tokens, rounds[tree])
        row["gain"] = ratio(rounds["marginal"], rounds["conditioned"])
        row["same_text"] = sum(a.tokens == b.tokens for a, b in zip(*answers.values(), strict=True))
        yield row


if __name__ == "__main__":
    study.run(__doc__, measure)
