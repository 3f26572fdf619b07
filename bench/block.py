"""The toy block drafter's tokens a round, here and in transformers: `python -m bench.block OUTPUT`.

transformers makes an answer's first token in its prefill, which is left out, and we make it in a round. So
ours are counted twice: as a call runs them, and from a first token that the target alone has drawn.

From the second token on, a greedy window gives the same chunks as transformers: 10.36 tokens a round. A tree
gains little until it has 256 rows, where it makes 11.51. A chunk ends where the target picks the next
phrasing at random, and a position's row of `d` cannot depend on that pick. So a small tree adds a token or
two, but seldom saves a round.
"""

from typing import Any

import torch

from poebridge_fast import load_draft_model, toy
from poebridge_fast.evaluation.decoding import Decoding, Sampling
from poebridge_fast.evaluation.methods import Method

from .toy import study

TREE_SIZES = (0, 16, 64, 256)


def tokens_per_round(
    decoding: Decoding, method: Method, prompts: list[torch.Tensor], sampling: Sampling
) -> float:
    answers = [decoding.answer(method, prompt, sampling, seed) for seed, prompt in enumerate(prompts)]
    return sum(answer.decoded for answer in answers) / sum(answer.rounds for answer in answers)


def measure(model: Any, tokenizer: Any, prompts: list[torch.Tensor]) -> study.Rows:
    draft = load_draft_model(toy.BLOCK_DRAFT, dtype="float32", quantize="none")
    grid = [{"mixture_weight": 0, "tree_size": size, "prompt_lookup_num_tokens": 0} for size in TREE_SIZES]
    plain, *others = (decoding := Decoding(model, tokenizer, draft)).methods(grid)
    for sampling in study.SAMPLINGS:
        firsts = (
            decoding.answer(plain, x, sampling | {"max_new_tokens": 1}, seed)
            for seed, x in enumerate(prompts)
        )
        begun = [torch.cat([x, x.new_tensor([a.tokens])], 1) for x, a in zip(prompts, firsts, strict=True)]
        for method in (each for each in others if each.uses_drafter):
            row: dict[str, Any] = {"temperature": sampling["temperature"], "method": method.label}
            row["tokens_per_round"] = tokens_per_round(decoding, method, prompts, sampling)
            if method.is_ours:
                row["after_first_token"] = tokens_per_round(decoding, method, begun, sampling)
            yield row


if __name__ == "__main__":
    study.run(__doc__, measure)
