"""SmolLM2-1.7B beside llama.cpp: `make bench-cpu`. The two sides take turns, prompt by prompt.

There are 24 prompts on eight topics, which nothing was tuned on (see `prompts.toml`). Each gets up to 64 new
tokens after the prefill, or 16 in plain decoding. We run with our defaults. The memory's bandwidth is
measured before each prompt, and `report.py` makes the tables.

llama.cpp is built from llama-cpp-python 0.3.38. On the tuning prompts it gets the best of flash attention on
and off, of four drafting settings, and of a Q8_0 or Q4_0 drafter. Its lookup runs beside the drafter, unless
that is clearly slower. On each measured prompt it also gets the faster of drafting and not drafting.

--quick has one prompt of each topic and half the tokens, and llama.cpp keeps the settings of the committed
full run. On two cores with AVX2, it takes about four minutes for each of --formats. --more adds sampling, and
a text of 4,000 tokens. With --target, both sides draft by lookup. POEBRIDGE_CPU=avx2 holds both to AVX2.
With --formats Q4_K_M, both sides run the very same file.
"""

import argparse
import functools
import itertools
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from poebridge_fast import fast_generate, load_draft_model, load_target, presets, release
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_kernels.cpu import program

from ..prompts import MEASURED, TOPICS, TUNING, Prompt
from . import limits, report
from .llama_cpp import (
    FLASH,
    FOLDER,
    LOOKUPS,
    RELEASE,
    SAME_FILE,
    TYPES,
    Drafting,
    LlamaCpp,
    counterparts,
    their_type,
    tuned,
)
from .ours import decoded, prefilled

DRAFTER, TARGET = presets.SMOL
TOKENS, PLAIN_TOKENS, PREFILL, LONG = 64, 16, 256, 4000
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "top_k": 0, "seed": 0}
# What llama.cpp may choose from. A p_min above 0 lets its drafter stop when it is unsure.
DRAFTINGS = [Drafting("Q8_0", *each) for each in ((3, 0.0), (7, 0.0), (7, 0.6), (15, 0.8))]
LOOKUP = LOOKUPS[-1]  # short copies, which suit new text
CLEARLY = 1.15  # the ratio of two short trials that is more than noise
LONG_QUESTION = "Explain in detail how this licence lets me use the software."


Row = dict[str, Any]


class Contest:
    """Both sides, for one type of llama.cpp's weights. Each method gives a row for each of our `kinds`."""

    def __init__(self, target: str, kinds: list[str], peer: LlamaCpp, draft: Any, is_quick: bool) -> None:
        self._peer, self._draft, self._weights = peer, draft, peer.weights(target, their_type(kinds[0]))
        self._tokenizer, self.models = transformers.AutoTokenizer.from_pretrained(target), {}
        for kind in kinds:
            name, quantize = (
                (self._weights, None) if kind == SAME_FILE else (target, kind.replace("bfloat16", "none"))
            )
            self.models[kind] = load_target(name, "cpu", quantize=quantize)
            self._ours(kind, TUNING[0].text(self._tokenizer), 8, draft_model=draft)  # checks the model
        self.drafting: Any = LOOKUP
        if is_quick and draft is not None:
            self.flash, self.drafting = tuned(kinds[0])
        else:
            self.flash = max(FLASH, key=lambda flash: peer.rates(self._weights, flash, [], 16)[0])
            self.drafting = LOOKUP if draft is None else self._best_drafting()

    def _best_drafting(self) -> Drafting:
        """On the topics that gain the most, since on the others it may do without."""

        @functools.cache
        def rate(how: Drafting, *topics: str) -> float:
            texts = (each.text(self._tokenizer) for each in TUNING if each.topic in topics)
            runs = [self._theirs(text, 32, how, {}) for text in texts]
            return sum(tokens for tokens, _ in runs) / sum(seconds for _, seconds in runs)

        best = max(DRAFTINGS, key=lambda how: rate(how, "maths", "code"))
        best = max(best, replace(best, drafter="Q4_0"), key=lambda how: rate(how, "maths", "code"))
        copying = replace(best, copies=True)
        return best if rate(best, "edit") > CLEARLY * rate(copying, "edit") else copying

    def answers(self, asked: Prompt, tokens: int, sampling: dict[str, Any]) -> dict[str, Row]:
        """Each entry is tokens and seconds, after the prefill."""
        prompt, rows = asked.text(self._tokenizer), {kind: Row(topic=asked.topic) for kind in self.models}
        # Plain decoding costs the same for any text, so neither side reads the prompt for it.
        for kind, row in rows.items():
            row["ours_plain"], _ = self._ours(kind, "Once upon a time", PLAIN_TOKENS + 1, **sampling)
        (making,) = self._peer.rates(self._weights, self.flash, [], PLAIN_TOKENS)
        for kind, row in rows.items():
            drafted = self._ours(kind, prompt, tokens, draft_model=self._draft, **sampling)
            row["ours_drafted"], row["rounds"] = drafted
        theirs = {
            "theirs_plain": (PLAIN_TOKENS, PLAIN_TOKENS / making),
            "theirs_drafted": self._theirs(prompt, tokens, self.drafting, sampling),
        }
        return {kind: row | theirs for kind, row in rows.items()}

    def prefill(self) -> dict[str, Row]:
        rows = {
            kind: {"ours_prefill": (PREFILL, prefilled(model, PREFILL))}
            for kind, model in self.models.items()
        }
        (rate,) = self._peer.rates(self._weights, self.flash, [PREFILL], 0)
        return {kind: row | {"theirs_prefill": (PREFILL, PREFILL / rate)} for kind, row in rows.items()}

    def long_context(self) -> dict[str, Row]:
        """After a long text, whose prefills put minutes between the two sides' rounds."""
        licence = (Path(__file__).parents[2] / "LICENSE").read_text()
        copies = LONG // len(self._tokenizer.encode(licence))
        prompt = Prompt("long", f"{licence * copies}\n{LONG_QUESTION}").text(self._tokenizer)
        length = len(self._tokenizer.encode(prompt))
        self.flash = max(
            FLASH, key=lambda flash: self._peer.rates(self._weights, flash, [], 16, length // 5)[0]
        )
        (plain,) = self._peer.rates(self._weights, self.flash, [], PLAIN_TOKENS, length)
        theirs = {
            "context": length,
            "flash_attention": self.flash,
            "theirs_plain": (PLAIN_TOKENS, PLAIN_TOKENS / plain),
        }
        rows = {kind: Row(ours_plain=self._ours(kind, prompt, PLAIN_TOKENS)[0]) for kind in self.models}
        for kind, row in rows.items():
            row["ours_drafted"], row["rounds"] = self._ours(kind, prompt, TOKENS, draft_model=self._draft)
        theirs["theirs_drafted"] = self._theirs(prompt, TOKENS, self.drafting, {})
        return {kind: row | theirs for kind, row in rows.items()}

    def about(self, kind: str) -> Row:
        sizes = {
            "ours_bytes": sum(p.nbytes for p in self.models[kind].parameters()),
            "theirs_bytes": self._weights.stat().st_size,
        }
        drafting = asdict(self.drafting) if isinstance(self.drafting, Drafting) else self.drafting
        return sizes | {"flash_attention": self.flash, "drafting": drafting}

    def _ours(self, kind: str, prompt: str, tokens: int, **arguments: Any) -> tuple[tuple[int, float], int]:
        generate: Any = fast_generate if "draft_model" in arguments else autoregressive_generate
        return decoded(
            generate, self.models[kind], self._tokenizer(prompt, return_tensors="pt"), tokens, **arguments
        )

    def _theirs(self, prompt: str, tokens: int, how: Any, sampling: dict[str, Any]) -> tuple[int, float]:
        flags = how if self._draft is None else how.flags(self._peer.weights(DRAFTER, how.drafter))
        return self._peer.drafted(self._weights, self.flash, flags, prompt, tokens, sampling)[:2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON file; the chart goes beside it")
    parser.add_argument("--target", help="another model, with no drafter")
    parser.add_argument("--formats", nargs="+", choices=[*TYPES, SAME_FILE], default=list(counterparts()))
    parser.add_argument("--quick", action="store_true", help="eight prompts, and shorter answers")
    parser.add_argument("--more", action="store_true", help="sampling too, and a long text")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for llama.cpp and its weights")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    forced = os.environ.get(program.FORCING_VARIABLE) == "avx2"
    peer, bandwidth = LlamaCpp(args.folder, torch.get_num_threads(), forced), limits.bandwidth(args.folder)
    target, draft = args.target or TARGET, None if args.target else load_draft_model(DRAFTER, "cpu")
    record: dict[str, Any] = {"instruction_set": program.instruction_set(), "llama_cpp_python": RELEASE}
    record |= {"target": target, "has_drafter": draft is not None, "formats": {}, "rows": []}

    def add(test: str, rows: dict[str, Row], **more: float) -> None:
        for kind, row in rows.items():
            record["rows"].append({"format": kind, "test": test, **row, **more})
            print(record["rows"][-1], flush=True)
        write_json(args.output, record)

    for _, kinds in itertools.groupby(args.formats, their_type):
        contest = Contest(target, list(kinds), peer, draft, args.quick)
        for kind in contest.models:
            record["environment"] = environment(contest.models[kind])
            record["formats"][kind] = contest.about(kind)
        for number, prompt in enumerate(MEASURED[: len(TOPICS)] if args.quick else MEASURED):
            before = bandwidth()
            add(
                "greedy", contest.answers(prompt, TOKENS // 2 if args.quick else TOKENS, {}), bandwidth=before
            )
            if number % len(TOPICS) == 0:
                add("prefill", contest.prefill())
            if args.more and number < len(TOPICS):
                add("sampled", contest.answers(prompt, TOKENS, SAMPLED))
        if args.more:
            add("long", contest.long_context())
        del contest
        release()
    print(report.tables(record))
    if draft is not None:
        report.chart(record).savefig(args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
