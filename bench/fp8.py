"""What `quantize="fp8"` costs in tokens a round: `python -m bench.fp8 OUTPUT`. It reads no clock.

It runs in float32 on a CPU, at temperature 0.2 and top-p 0.95; a GPU rounds the matmuls' sums further.
Tokens a round move by under 2%.
"""

import argparse
from pathlib import Path
from typing import Any

from poebridge_fast import fast_generate, load_draft_model, presets, toy
from poebridge_fast.evaluation import report
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.toy.problems import held_out_problems

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
TREE = {"mixture_weight": 0, "tree_size": 64}
# The drafter, the target, and the settings to try.
TOY: dict[str, tuple[str, str, list[dict[str, Any]]]] = {
    "toy, masked": (toy.DRAFT, toy.TARGET, [{"mixture_weight": 0.3, "tree_size": 0}, TREE]),
    "toy, block": (toy.BLOCK_DRAFT, toy.TARGET, [TREE]),
}
REAL = {
    "SmolLM2, 135M for 360M": (
        SMOL.format("135M"),
        SMOL.format("360M"),
        [{"mixture_weight": 0, "tree_size": 4}],
    )
}


def answers(
    model: Any, tokenizer: Any, draft: Any, questions: list[str], options: dict[str, Any]
) -> list[Any]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    return [
        fast_generate(
            model,
            **tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
                model.device
            ),
            draft_model=draft,
            do_sample=True,
            seed=seed,
            prompt_lookup_num_tokens=0,
            max_new_tokens=toy.MAX_NEW_TOKENS,
            return_dict_in_generate=True,
            **presets.SAMPLING | options,
        )
        for seed, chat in enumerate(chats)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--limit", type=int, default=100, help="prompts (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="leave out the pair that needs a download")
    args, rows = parser.parse_args(), []
    for name, (draft_name, target_name, settings) in (TOY if args.toy else TOY | REAL).items():
        model, tokenizer = load_with_tokenizer(target_name, dtype="float32")
        drafts = [load_draft_model(draft_name, dtype="float32", quantize=how) for how in ("none", "fp8")]
        questions = [p.question for p in held_out_problems()] if name in TOY else list(presets.PROMPTS)
        for options in settings:
            runs = [answers(model, tokenizer, draft, questions[: args.limit], options) for draft in drafts]
            row = {"pair": name, **options, "prompts": len(runs[0])}
            for label, run in zip(("tokens_per_round", "with_fp8"), runs, strict=True):
                row[label] = sum(a.stats.new_tokens for a in run) / sum(a.stats.rounds for a in run)
            row["same_texts"] = sum(
                a.sequences.tolist() == b.sequences.tolist() for a, b in zip(*runs, strict=True)
            )
            rows.append(row)
            print(row, flush=True)
            report.write_json(args.output, {"environment": environment(model), "rows": rows})


if __name__ == "__main__":
    main()
