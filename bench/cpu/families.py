"""Experts, a recurrent hybrid and Gemma 4 beside llama.cpp: `python -m bench.cpu.families OUTPUT`.

The two sides take turns. llama.cpp gets the better of flash attention on and off, apart for decoding and for
the prefill. Its decoding is llama-bench's, which samples nothing, and ours is a whole call's.

Granite has its real weights, and we run with our defaults, which draft by lookup. On each prompt llama.cpp
gets the best of its three lookups and of plain decoding. Seconds leave out the prefill.

The other two have random weights, so they decode plainly. The hybrid's round is a tree of 8 rows with 4
leaves, of which it keeps 4 rows. It counts against a round of one row, each with its head and its commit.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from poebridge_fast import backends, fast_generate, load_target, release
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine.paths import tree_of
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import markdown, write_json
from poebridge_fast.models.decoder.cache import Room
from poebridge_fast.models.decoder.native_decoder import decoder_for
from poebridge_fast.models.fallback import route
from poebridge_fast.models.families.borrowing import borrow
from poebridge_kernels.cpu import program
from poebridge_kernels.layout import TreeLayout

from ..prompts import CODE_EDITS, MEASURED, TUNING, Prompt
from . import random_models
from .llama_cpp import FLASH, FOLDER, LOOKUPS, RELEASE, TYPES, LlamaCpp
from .ours import decoded, prefilled

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS, FORMATS = (GRANITE, *random_models.SHAPES), ("bfloat16", "int8", "int4")
TOKENS, EDIT_TOKENS, PLAIN_TOKENS, PREFILL = 96, 256, 32, 2048
TURNS, ROUND_TURNS = 3, 15
NEW_TEXT = ("maths", "code", "prose", "german", "spanish")
TREE = [(0,), (0, 1), (0, 2), (0, 3), (0, 1, 4), (0, 1, 5), (0, 2, 6), (0, 1, 4, 7)]

Row = dict[str, Any]


def _round_cost(model: Any) -> float:
    """The median over turns. A turn is a plain round and a tree's, each after one of its own kind."""
    decoder = decoder_for(borrow(model), backends.native, Room(1, 1024, round_rows=len(TREE)))
    zero, length = torch.zeros(1, dtype=torch.int64), 0

    def seconds(size: int) -> float:
        nonlocal length
        tree, _ = tree_of(TREE[:size], 1, zero.device)
        kept = torch.arange(int(tree.depths.max()) + 1)
        layout = TreeLayout(size, zero, zero + length, tree.sizes, length + size, tree, size)
        began, length = time.perf_counter(), length + len(kept)
        decoder.logits(decoder.hidden(tree.tokens + 100, layout, backends.native.attend, drafts=True))
        decoder.cache.commit(backends.native, layout.prefix_len, kept[None], zero + len(kept))
        return time.perf_counter() - began

    turns = [[seconds(size) for size in (1, 1, len(TREE), len(TREE))] for _ in range(ROUND_TURNS)]
    return median(turn[3] / turn[1] for turn in turns)


class Contest:
    """Both sides, for one model and format. Each entry of a row is tokens and seconds."""

    def __init__(self, name: str, kind: str, peer: LlamaCpp, folder: Path) -> None:
        source = name if name == GRANITE else str(random_models.checkpoint(name, folder))
        self._peer, self._weights = peer, peer.weights(source, TYPES[kind])
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = load_target(source, "cpu", quantize=None if kind == "bfloat16" else kind)
        decoded(fast_generate, self.model, self._inputs(TUNING[0].question), 2)  # checks the model
        if reason := route.read(self.model).route.own_forward:
            raise RuntimeError(f"{name} is not on the fast path: {reason}")
        self.flash = max(FLASH, key=lambda flash: peer.rates(self._weights, flash, [], 16)[0])

    def plain(self) -> Row:
        inputs, own = self._inputs("Once upon a time"), {"eos_token_id": None, "pad_token_id": 0}
        ours, _ = decoded(autoregressive_generate, self.model, inputs, PLAIN_TOKENS + 1, **own)
        (rate,) = self._peer.rates(self._weights, self.flash, [], PLAIN_TOKENS)
        return {"test": "plain", "ours": ours, "theirs": (PLAIN_TOKENS, PLAIN_TOKENS / rate)}

    def prefill(self) -> Row:
        first, ours, second = (
            self._peer.rates(self._weights, flash, [PREFILL], 0)[0]
            if flash
            else prefilled(self.model, PREFILL)
            for flash in (FLASH[0], None, FLASH[1])
        )
        return {"test": "prefill", "ours": (PREFILL, ours), "theirs": (PREFILL, PREFILL / max(first, second))}

    def answer(self, test: str, prompt: str, tokens: int) -> Row:
        runs = [self._peer.drafted(self._weights, self.flash, LOOKUPS[0], prompt, tokens, {})[:2]]
        ours, rounds = decoded(fast_generate, self.model, self._inputs(prompt), tokens)
        runs += [
            self._peer.drafted(self._weights, self.flash, x, prompt, tokens, {})[:2] for x in LOOKUPS[1:]
        ]
        (plain,) = self._peer.rates(self._weights, self.flash, [], 16, len(self._tokenizer.encode(prompt)))
        best = max(plain, *(made / seconds for made, seconds in runs))
        row = {"test": test, "ours": ours, "theirs": (ours[0], ours[0] / best), "rounds": rounds}
        return row | {"theirs_plain": (ours[0], ours[0] / plain)}

    def answers(self, new: list[Prompt], edits: list[Prompt]) -> Iterator[Row]:
        for test, prompts, tokens in (("new text", new, TOKENS), ("code edits", edits, EDIT_TOKENS)):
            yield from (self.answer(test, each.text(self._tokenizer), tokens) for each in prompts)

    def _inputs(self, text: str) -> Any:
        return self._tokenizer(text, return_tensors="pt")


def table(record: Row) -> str:
    def cell(rows: list[Row]) -> str:
        if rows and "cost" in rows[0]:
            return f"{rows[0]['cost']:.2f}"
        ours, theirs = (
            sum(x[side][0] for x in rows) / sum(x[side][1] for x in rows) for side in ("ours", "theirs")
        )
        return f"{ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}"

    cases = list(dict.fromkeys((row["model"], row["test"]) for row in record["rows"]))
    columns = {"tokens a second: ours / llama.cpp's": [", ".join(case) for case in cases]}
    for kind in dict.fromkeys(row["format"] for row in record["rows"]):
        own = [row for row in record["rows"] if row["format"] == kind]
        columns[kind] = [cell([x for x in own if (x["model"], x["test"]) == case]) for case in cases]
    return markdown(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tuning", action="store_true", help="the tuning prompts, and no prefill")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    peer = LlamaCpp(FOLDER, torch.get_num_threads(), False)
    record: Row = {"instruction_set": program.instruction_set(), "llama_cpp_python": RELEASE, "rows": []}
    new = [each for each in (TUNING if args.tuning else MEASURED) if each.topic in NEW_TEXT][
        : 2 * len(NEW_TEXT)
    ]
    edits = [each for each in TUNING if each.topic == "edit"] if args.tuning else CODE_EDITS
    for name, kind in itertools.product(args.models, args.formats):
        contest = Contest(name, kind, peer, FOLDER)
        record["environment"] = environment(contest.model)
        rows = itertools.chain(
            contest.answers(new, edits) if name == GRANITE else (),
            (contest.plain() for _ in range(TURNS)),
            () if args.tuning else [contest.prefill()],
            [{"test": "a round of 8 rows", "cost": _round_cost(contest.model)}] if "Qwen" in name else (),
        )
        for row in rows:
            record["rows"].append({"model": name, "format": kind} | row)
            print(record["rows"][-1], flush=True)
            write_json(args.output, record)
        del contest, rows
        release()
    print(table(record))


if __name__ == "__main__":
    main()
