"""Tokens a round and accuracy against the target's rows, for windows and trees: `python -m bench.rows`.

It counts tokens and reads no clock, so the device does not matter. `toy` answers held-out problems, and
`small` is roberta-base drafting for gpt2, which has no task to be right about.

Run it as `python -m bench.rows toy OUTPUT`, for 300 problems, or with `small`, for 20 openings of 32 new
tokens. K is 4, or 1 at w=0, and a tree is at most 32 deep.

At the paper's 128 rows and w=0.3, a tree gives 1.24 times the windows' tokens a round on the toy pair, at the
same accuracy, and 1.53 times on the small pair. On both, even the smallest exact tree beats the paper's
windows. At a high w, however, selection restores less accuracy on a tree, and less still on a larger one: at
w=0.95 and 128 rows the toy pair gets 70% right, against 90% on windows. Use windows or a small tree there.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from poebridge_fast import fast_generate, load_draft_model, presets, toy
from poebridge_fast.evaluation.scoring import last_boxed
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.toy.problems import chat_prompt, held_out_problems

OPENINGS = (
    "The history of the city begins",
    "When the committee met on Tuesday, it",
    "To make bread at home, you first need to",
    "The river rose overnight, and by morning",
    "Scientists have long known that the brain",
    "In the second half of the match, the visitors",
    "The company said in a statement that it",
    "She opened the door and saw",
    "A computer program is a list of",
    "The new law, which takes effect in January,",
    "If you have never been to the mountains,",
    "The war ended in the spring of",
    "Most doctors agree that sleep",
    "Prices fell sharply last week after",
    "The film tells the story of a young",
    "One of the hardest things about learning a language is",
    "The museum will be closed for",
    "According to the report, more than half of",
    "He had worked at the factory for twenty years when",
    "The first thing to know about the solar system is",
)
COLOURS = {0.0: "#1b6ca8", 0.3: "#e69f00", 0.95: "#c0392b"}  # by w


@dataclass(frozen=True)
class Study:
    models: tuple[str, str]
    prompts: int
    batch: int
    rows: tuple[int, ...]
    weights: tuple[float, ...]
    arguments: dict[str, Any]


STUDIES = {
    "toy": Study(
        (toy.DRAFT, toy.TARGET),
        300,
        20,
        (16, 32, 64, 128, 256),
        (0.0, 0.3, 0.95),
        {"max_new_tokens": toy.MAX_NEW_TOKENS},
    ),
    "small": Study(presets.SMALL, len(OPENINGS), 1, (32, 128), (0.0, 0.3), {"max_new_tokens": 32}),
}


def settings(study: Study) -> Iterator[dict[str, Any]]:
    """At w=0 one candidate runs, so its window is as wide as the rows."""
    for w in study.weights:
        candidates = 4 if w else 1
        for rows in study.rows:
            shared = {"mixture_weight": w, "n_parallel_samples": candidates}
            yield {"rows": rows, **shared, "verify_window_size": rows // candidates, "tree_size": 0}
            yield {"rows": rows, **shared, "verify_window_size": 32, "tree_size": rows}


def measure(name: str, study: Study, limit: int | None) -> Iterator[dict[str, Any]]:
    draft, (model, tokenizer) = (
        load_draft_model(study.models[0], dtype="float32"),
        load_with_tokenizer(study.models[1], dtype="float32"),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    problems = held_out_problems() if name == "toy" else []
    prompts = ([chat_prompt(problem.question) for problem in problems] or list(OPENINGS))[
        : limit or study.prompts
    ]
    for setting in settings(study):
        options = {key: value for key, value in setting.items() if key != "rows"}
        texts, tokens, rounds = [], 0, 0
        for start in range(0, len(prompts), study.batch):
            inputs = tokenizer(
                prompts[start : start + study.batch], padding=True, padding_side="left", return_tensors="pt"
            )
            out = fast_generate(
                model,
                **inputs.to(model.device),
                draft_model=draft,
                do_sample=True,
                seed=start,
                pad_token_id=tokenizer.pad_token_id,
                return_dict_in_generate=True,
                **presets.SAMPLING | study.arguments | options,
            )
            texts += tokenizer.batch_decode(out.sequences[:, inputs.input_ids.shape[1] :])
            tokens, rounds = tokens + out.stats.new_tokens, rounds + out.stats.sequence_rounds
        right = [
            last_boxed(text) == str(problem.answer) for text, problem in zip(texts, problems, strict=False)
        ]
        accuracy = round(100 * sum(right) / len(right), 1) if right else None
        yield {
            **setting,
            "prompts": len(prompts),
            "tokens_per_round": round(tokens / rounds, 2),
            "accuracy": accuracy,
        }


def plot(results: list[dict[str, Any]]) -> Figure:
    measures = {"tokens_per_round": "tokens a round", "accuracy": "accuracy in %"}
    measures = {key: label for key, label in measures.items() if results[0][key] is not None}
    figure = Figure(figsize=(2.2 + 4.4 * len(measures), 3.8), dpi=110, layout="constrained")
    for axes, (key, label) in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures.items(), strict=True
    ):
        lines: dict[tuple[float, int, bool], list[dict[str, Any]]] = {}
        for r in results:
            lines.setdefault((r["mixture_weight"], r["n_parallel_samples"], r["tree_size"] > 0), []).append(r)
        for (w, k, is_tree), line in lines.items():
            name = f"{'tree' if is_tree else 'windows'}, w={w:g}, K={k}"
            axes.plot(
                [r["rows"] for r in line],
                [r[key] for r in line],
                "o-" if is_tree else "s--",
                color=COLOURS[w],
                label=name,
                markersize=4,
            )
        rows = sorted({r["rows"] for r in results})
        axes.set(xscale="log", xlabel="target rows a round", ylabel=label)
        axes.set_xticks(rows, map(str, rows))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("output", type=Path, help="a JSON file; the plot goes beside it as .png")
    parser.add_argument("--limit", type=int, help="fewer prompts, as a smoke test")
    args = parser.parse_args()
    results = []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for result in measure(args.study, STUDIES[args.study], args.limit):
        results.append(result)
        print(json.dumps(result), flush=True)
        args.output.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
    plot(results).savefig(args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
