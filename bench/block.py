"""The toy block drafter's tokens a round, here and in transformers: `python -m bench.block OUTPUT`.

transformers makes an answer's first token in its prefill, which is left out. So our rounds begin after a
first token too, drawn from the target alone.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

from poebridge_fast import load_draft_model, presets, toy
from poebridge_fast.evaluation import report
from poebridge_fast.evaluation.contenders import contenders
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.models.loading import load_target
from poebridge_fast.toy.checkpoints import chat_prompt
from poebridge_fast.toy.problems import held_out_problems

TREE_SIZES = (0, 16, 64, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--limit", type=int, default=300, help="problems (default: %(default)s)")
    args = parser.parse_args()
    (model, tokenizer), draft = load_target(toy.TARGET), load_draft_model(toy.BLOCK_DRAFT)
    problems = held_out_problems()[: args.limit]
    prompts = [
        torch.tensor([tokenizer.encode(chat_prompt(p.question))], device=model.device) for p in problems
    ]
    grid = [{"mixture_weight": 0, "tree_size": size} for size in TREE_SIZES]
    plain, *others = contenders(model, tokenizer, draft, grid)
    rows: list[dict[str, Any]] = []
    for temperature in (0, presets.SAMPLING["temperature"]):
        sampling = presets.settings(presets.TOY_BLOCK, presets.TOY) | {"temperature": temperature}
        for contender in (each for each in others if each.arguments or not each.is_ours):
            tokens = rounds = 0
            for seed, prompt in enumerate(prompts):
                if contender.is_ours:
                    first = plain.answer(prompt, sampling | {"max_new_tokens": 1}, seed).tokens
                    prompt = torch.cat([prompt, prompt.new_tensor([first])], 1)
                answer = contender.answer(prompt, sampling, seed)
                tokens, rounds = tokens + answer.decoded, rounds + answer.rounds
            rows.append(
                {"temperature": temperature, "method": contender.label, "tokens_per_round": tokens / rounds}
            )
            print(rows[-1], flush=True)
    report.write_json(
        args.output, {"problems": len(prompts), "environment": environment(model), "rows": rows}
    )


if __name__ == "__main__":
    main()
