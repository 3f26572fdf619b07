"""What the benchmarks of the toy's trained drafters share: their flags, prompts and results file."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from poebridge_fast import presets, toy
from poebridge_fast.evaluation import report
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.toy.problems import chat_prompt, held_out_problems

Rows = Iterator[dict[str, Any]]
SAMPLINGS = [
    presets.settings(presets.TOY_BLOCK, presets.TOY) | {"temperature": temperature}
    for temperature in (0, presets.SAMPLING["temperature"])
]


def run(description: str | None, measure: Callable[[Any, Any, list[torch.Tensor]], Rows]) -> None:
    """`measure` gets the target, its tokenizer and the prompts."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", type=Path)
    parser.add_argument("--limit", type=int, default=100, help="problems (default: %(default)s)")
    args = parser.parse_args()
    model, tokenizer = load_with_tokenizer(toy.TARGET, dtype="float32")
    texts = [tokenizer.encode(chat_prompt(p.question)) for p in held_out_problems()[: args.limit]]
    rows = []
    for row in measure(model, tokenizer, [torch.tensor([text], device=model.device) for text in texts]):
        rows.append(row)
        print(row, flush=True)
    report.write_json(args.output, {"problems": len(texts), "environment": environment(model), "rows": rows})
