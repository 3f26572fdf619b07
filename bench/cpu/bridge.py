"""What the bridge buys on SmolLM2-1.7B: `python -m bench.cpu.bridge OUTPUT`.

Accuracy is over all the problems. Seconds are over the first few, one answer at a time, with the ways taking
turns. A rerun adds what OUTPUT lacks.

It takes about 75 minutes on two cores, at top-p 0.95. Seconds are whole calls, with a prefill of about 95
tokens, over the first 15 problems. The bridge and the "exact" row of docs/bridge.md use a fixed tree of 6
rows and depth 5. At w=0, its tokens a round are without the lookup, and its seconds with it. At w=0.3 and
K=1, the bridge makes 8% more tokens a round, and its answers are 10% shorter.

transformers runs on the same quantised weights and matmuls, with 4 draft tokens, at 0.44 of our default's
speed. Its ensemble mode mixes probabilities, so it lets through digits that the target rules out. That loses
22 points at w=0.1, and is no faster. Exact ways whose accuracy is not measured get the fixed tree's in the
chart.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from poebridge_fast import fast_generate, load_draft_model, presets
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from . import bridge_report
from .word_problems import Problem, problems

PROBLEMS, TIMED, BATCH = 200, 15, 20
SYSTEM = "Solve it in two short lines."
EXAMPLE = [
    {"role": "user", "content": "Al has 14 bags of 12 nuts and eats 9. How many are left?"},
    {"role": "assistant", "content": "The bags hold 14 * 12 = 168 nuts.\nSo 168 - 9 = 159 are left."},
]
SAMPLING: dict[str, Any] = {
    "do_sample": True,
    "temperature": 0.2,
    "top_p": 0.95,
    "top_k": 0,
    "max_new_tokens": 96,
}
TREE: dict[str, Any] = {"tree_size": 6, "verify_window_size": 5}
ASSISTANT_TOKENS = 4  # transformers' default of 20 takes it several times as long


class Way(NamedTuple):
    name: str  # "exact", "bridge" or "transformers"
    w: float = 0.0
    candidates: int = 1
    is_sized: bool = False  # or else it has the fixed tree

    @property
    def label(self) -> str:
        if self.name == "exact":
            return "exact, default" if self.is_sized else "exact, fixed tree"
        return f"{self.name}, w={self.w:g}" + f", K={self.candidates}" * (self.name == "bridge")


SCORED = [
    Way("exact"),
    *(Way("bridge", w, k) for w in (0.3, 0.5, 0.7) for k in (1, 4)),
    Way("transformers", 0.1),
]
# These two sample from the target exactly, so their accuracy is that of the first way.
WAYS = [*SCORED, Way("exact", is_sized=True), Way("transformers")]


class Solver:
    def __init__(self) -> None:
        self.model, self._tokenizer = load_with_tokenizer(presets.SMOL[1], "cpu", quantize="int8")
        self._draft, self._tokenizer.padding_side = load_draft_model(presets.SMOL[0], "cpu"), "left"
        self._draft.model.generation_config.num_assistant_tokens = ASSISTANT_TOKENS

    def solve(self, way: Way, batch: list[Problem], seed: int, **more: Any) -> dict[str, list[int]]:
        """Whether each answer is right, and its tokens; for ours, also the rounds of all of them."""
        chats = [
            [{"role": "system", "content": SYSTEM}, *EXAMPLE, {"role": "user", "content": each.question}]
            for each in batch
        ]
        inputs = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_tensors="pt", padding=True
        )
        arguments, rounds = {**inputs, **SAMPLING, "return_dict_in_generate": True}, []
        if way.name == "transformers":
            torch.manual_seed(seed)
            ensemble = {"assistant_ensemble_weight": 1 - way.w} if way.w else {}
            out = self.model.generate(**arguments, assistant_model=self._draft.model, **ensemble)
        else:
            arguments |= {"mixture_weight": way.w, "n_parallel_samples": way.candidates, "seed": seed}
            tree = {} if way.is_sized else TREE
            out = fast_generate(self.model, draft_model=self._draft, **arguments, **tree, **more)
            rounds = [out.stats.sequence_rounds]
        new = out.sequences[:, inputs.input_ids.shape[1] :]
        texts = self._tokenizer.batch_decode(new, skip_special_tokens=True)
        lengths = ((new != self._tokenizer.eos_token_id).sum(1) + 1).clamp(max=new.shape[1])
        right = [int(each.is_solved_by(text)) for each, text in zip(batch, texts, strict=True)]
        return {"right": right, "tokens": lengths.tolist(), "rounds": rounds}


def score(solver: Solver, way: Way, row: dict[str, list[Any]], first: int) -> None:
    """Our ways share a batch's prefill. transformers' assistant takes one prompt at a time."""
    step = 1 if way.name == "transformers" else BATCH
    for start in range(max(first, len(row["right"])), first + BATCH, step):
        batch = problems(PROBLEMS)[start : start + step]
        for name, values in solver.solve(way, batch, start, reuse_prefix=True).items():
            row[name] += values


def time_turn(solver: Solver, rows: dict[str, Any], number: int) -> None:
    """Whole calls, with their prefills."""
    for way in WAYS:
        if len(rows[way.label]["seconds"]) == number:
            began = time.perf_counter()
            solver.solve(way, problems(PROBLEMS)[number : number + 1], number)
            rows[way.label]["seconds"].append(time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON file; the chart goes beside it")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    record = json.loads(args.output.read_text()) if args.output.exists() else {"ways": {}}
    rows, solver = record["ways"], Solver()
    for way in WAYS:
        rows.setdefault(way.label, {"right": [], "tokens": [], "rounds": [], "seconds": []})
    for first in range(0, PROBLEMS, BATCH):
        for way in SCORED:
            score(solver, way, rows[way.label], first)
        write_json(args.output, record)
    solver.solve(WAYS[-2], problems(1), 0)  # checks the models, and times their first passes
    record.setdefault("environment", environment(solver.model))
    for number in range(TIMED):
        time_turn(solver, rows, number)
        write_json(args.output, record)
    print(bridge_report.table(rows))
    bridge_report.chart(rows).savefig(args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
