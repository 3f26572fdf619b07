"""What a useless drafter costs under tree_size="auto": `python -m bench.cpu.poor_drafter OUTPUT`.

It is SmolLM2-135M with its layers reversed, beside the fastest target, where its steps weigh the most.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path
from typing import Any

from poebridge_fast import fast_generate, load_draft_model, presets
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

TURNS, TOKENS = 24, 32  # many short answers, so that both sides meet the same changes in the machine's speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    model, tokenizer = load_with_tokenizer(presets.SMOL[1], "cpu", quantize="int4")
    draft = load_draft_model(presets.SMOL[0], "cpu")
    draft.model.model.layers = draft.model.model.layers[::-1]
    ways: dict[str, Any] = {
        "plain": autoregressive_generate,
        "drafted": partial(fast_generate, draft_model=draft, prompt_lookup_num_tokens=0),
    }
    totals = {
        name: dict.fromkeys(("new_tokens", "decode_seconds", "rounds", "draft_passes"), 0) for name in ways
    }
    for turn, question in zip(range(TURNS), itertools.cycle(presets.PROMPTS)):
        inputs = tokenizer(question, return_tensors="pt")
        for name in sorted(ways, reverse=turn % 2 == 1):
            budget = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
            stats = ways[name](model, **inputs, **budget, return_dict_in_generate=True).stats
            totals[name] = {key: total + getattr(stats, key) for key, total in totals[name].items()}
    ratio = totals["plain"]["decode_seconds"] / totals["drafted"]["decode_seconds"]
    print(f"{ratio:.3f} of plain decoding's speed: {totals}")
    write_json(output, {"environment": environment(model), "share_of_plain_speed": ratio, **totals})


if __name__ == "__main__":
    main()
