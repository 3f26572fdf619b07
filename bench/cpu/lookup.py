"""The lookup beside transformers' and llama.cpp's: `python -m bench.cpu.lookup OUTPUT`.

All ways take turns, prompt by prompt, and llama.cpp gets its best lookup on each. Seconds leave out the
prefill.

Answers have up to 192 tokens, and nothing was tuned on the prompts. llama.cpp chooses among three lookups,
and transformers has `prompt_lookup_num_tokens=10`. At temperature 2 nothing can be guessed, so the default
stops drafting, which a fixed tree cannot do.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

from poebridge_fast import fast_generate
from poebridge_fast.evaluation.decoding import Answer, Decoding
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import markdown, write_json
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.drafters.lookup import LOOKUP

from ..prompts import MEASURED
from .llama_cpp import FOLDER, LOOKUPS, TYPES, LlamaCpp

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS, ROWS = 192, 16
GREEDY: dict[str, Any] = {"temperature": 0.0}
HOT = {"do_sample": True, "temperature": 2.0, "top_k": 0, "top_p": 1.0}  # noise, which nothing can guess


def _questions(*topics: str) -> list[str]:
    return [each.question for each in MEASURED if each.topic in topics]


SETS = {
    "edits": (_questions("edit"), GREEDY),
    "maths and new code": (_questions("maths", "code")[:4], GREEDY),
    "prose": (_questions("prose"), GREEDY),
    "temperature 2": (_questions("prose")[:1], HOT),
}


def measure(
    model: Any, tokenizer: Any, peer: LlamaCpp, weights: Path, flash: str, question: str, sampling: Any
) -> Any:
    """For each way: its tokens, seconds and rounds."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids, sampling = tokenizer(prompt, return_tensors="pt").input_ids, sampling | {"max_new_tokens": TOKENS}
    grid = [{"mixture_weight": 0, "tree_size": size} for size in ("auto", ROWS)]
    _, *ways = (decoding := Decoding(model, tokenizer, LOOKUP)).methods(grid)
    answers: dict[str, Answer] = {way.label: decoding.answer(way, ids, sampling, 0) for way in ways}
    row = {label: (a.decoded, a.decode_seconds, a.rounds) for label, a in answers.items()}
    runs = [peer.drafted(weights, flash, flags, prompt, TOKENS, sampling) for flags in LOOKUPS]
    return row | {"llama.cpp's lookup": max(runs, key=lambda run: run[0] / run[1])}


def table(rows: list[dict[str, Any]]) -> str:
    def cell(name: str, label: str) -> str:
        tokens, seconds, rounds = map(
            sum, zip(*(r["ways"][label] for r in rows if r["set"] == name), strict=True)
        )
        return f"{tokens / seconds:.1f} ({tokens / rounds:.2f})"

    labels = list(rows[0]["ways"])
    names = dict.fromkeys(row["set"] for row in rows)
    columns = {name: [cell(name, label) for label in labels] for name in names}
    return markdown({"tokens a second (a round)": labels, **columns})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--format", choices=TYPES, default="bfloat16")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for llama.cpp")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    peer, rows = LlamaCpp(args.folder, torch.get_num_threads(), only_avx2=False), []
    model, tokenizer = load_with_tokenizer(TARGET, "cpu", quantize=args.format.replace("bfloat16", "none"))
    fast_generate(model, torch.tensor([[1]]), max_new_tokens=8)  # checks the model, and maps its pages
    weights = peer.weights(TARGET, TYPES[args.format])
    flash = max(("on", "off"), key=lambda flash: peer.rates(weights, flash, [], 32)[0])
    for name, (questions, sampling) in SETS.items():
        for question in questions:
            rows.append(
                {"set": name, "ways": measure(model, tokenizer, peer, weights, flash, question, sampling)}
            )
            write_json(args.output, {"format": args.format, "environment": environment(model), "rows": rows})
    print(table(rows))


if __name__ == "__main__":
    main()
