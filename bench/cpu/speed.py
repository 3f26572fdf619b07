"""SmolLM2-1.7B beside llama.cpp: `make bench-cpu`. The two sides take turns, prompt by prompt.

With --target, both sides draft by lookup, on three prompts. POEBRIDGE_CPU=avx2 holds both to AVX2.

There are six prompts, two each of maths, code and chat, with 96 new tokens after the prefill, or 32 in plain
decoding. Sampling uses three prompts. Our lookup is off beside the drafter. The results also have rows for
each topic, for sampling, for a text of 4,000 tokens, and for the share of the bandwidth, which bandwidth.c
measures before each prompt. `report.py` makes their tables.

llama.cpp is built from llama-cpp-python 0.3.38. It gets the best of flash attention on and off, of four
drafting settings, and of a Q8_0 or Q4_0 drafter. On each prompt it also gets the faster of drafting and not
drafting.

In the committed results, other tenants moved the bandwidth between 22 and 51 GB/s, and the ratios with the
drafter move by up to a fifth between runs. So bfloat16's can fall just below its aim of 2. Zen 3 is bound by
arithmetic: AVX2 has no bfloat16 or VNNI dot product, so only about three rows are free. The aim for the
prefill is llama.cpp's speed.

The figures with --target are rough, with thinking off and one lookup setting for llama.cpp. Short answers
give the lookup little to find. For SmolLM3-3B in int8 it reads as slower than plain decoding, but twelve
answers of 32 tokens in strict turns gave it 1.03 of that speed.
"""

import argparse
import itertools
import os
import subprocess
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from poebridge_fast import fast_generate, load_draft_model, presets, release
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.models.loading import load_with_tokenizer
from poebridge_kernels.cpu import program

from . import report
from .llama_cpp import LOOKUPS, RELEASE, TYPES, Drafting, LlamaCpp

DRAFTER, TARGET = presets.SMOL
TOKENS, PLAIN_TOKENS, PREFILL, LONG = 96, 32, 256, 4000
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "top_k": 0, "seed": 0}
# What llama.cpp may choose from. A p_min above 0 lets its drafter stop when it is unsure.
DRAFTINGS = [Drafting("Q8_0", *each) for each in ((3, 0.0), (7, 0.0), (7, 0.6), (15, 0.8))]
LOOKUP = LOOKUPS[-1]  # short copies, which suit new text
FLASH = ("on", "off")
LONG_QUESTION = "Explain in detail how this licence lets me use the software."


class Contest:
    """Both sides, for one format of the target's weights."""

    def __init__(self, target: str, kind: str, peer: LlamaCpp, draft: Any, bandwidth: Path) -> None:
        self.kind, self._peer, self._draft, self._bandwidth = kind, peer, draft, bandwidth
        self._weights = peer.weights(target, TYPES[kind])
        self.model, self._tokenizer = load_with_tokenizer(
            target, "cpu", quantize=None if kind == "bfloat16" else kind
        )
        self.flash = max(FLASH, key=lambda flash: peer.rates(self._weights, flash, [], 16)[0])
        self.drafting = LOOKUP if draft is None else self._best_drafting()
        self._ours(
            self._chat(presets.PROMPTS[0]), 8, draft_model=draft
        )  # checks the model, and maps its pages

    def _best_drafting(self) -> Drafting:
        """On a maths prompt and a code prompt, which gain the most."""

        def rate(how: Drafting) -> float:
            runs = [self._theirs(self._chat(prompt), 32, how, {}) for prompt in presets.PROMPTS[:2]]
            return sum(tokens for tokens, _ in runs) / sum(seconds for _, seconds in runs)

        rates = {how: rate(how) for how in DRAFTINGS}
        best = max(rates, key=rates.__getitem__)
        smaller = Drafting("Q4_0", best.n_max, best.p_min)
        return smaller if rate(smaller) > rates[best] else best

    def answers(self, question: str, sampling: dict[str, Any]) -> dict[str, Any]:
        """Each entry is tokens and seconds, after the prefill."""
        prompt = self._chat(question)
        length = len(self._tokenizer.encode(prompt))
        row: dict[str, Any] = {
            "bandwidth": float(subprocess.check_output([self._bandwidth, str(torch.get_num_threads())]))
        }
        row["ours_plain"], _, _ = self._ours(prompt, PLAIN_TOKENS, **sampling)
        reading, making = self._peer.rates(self._weights, self.flash, [length], PLAIN_TOKENS)
        row |= {"theirs_plain": (PLAIN_TOKENS, PLAIN_TOKENS / making), "theirs_first_token": length / reading}
        row["ours_drafted"], row["ours_first_token"], row["rounds"] = self._ours(
            prompt, TOKENS, draft_model=self._draft, **sampling
        )
        row["theirs_drafted"] = self._theirs(prompt, TOKENS, self.drafting, sampling)
        return row

    def prefill(self) -> dict[str, Any]:
        ids, began = torch.randint(100, 10000, (1, PREFILL)), time.perf_counter()
        autoregressive_generate(self.model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
        ours = time.perf_counter() - began
        (rate,) = self._peer.rates(self._weights, self.flash, [PREFILL], 0)
        return {"ours_prefill": (PREFILL, ours), "theirs_prefill": (PREFILL, PREFILL / rate)}

    def long_context(self) -> dict[str, Any]:
        """After a long text, whose prefills put minutes between the two sides' rounds."""
        licence = (Path(__file__).parents[2] / "LICENSE").read_text()
        copies = LONG // len(self._tokenizer.encode(licence))
        prompt = self._chat(f"{licence * copies}\n{LONG_QUESTION}")
        length = len(self._tokenizer.encode(prompt))
        self.flash = max(
            FLASH, key=lambda flash: self._peer.rates(self._weights, flash, [], 16, length // 5)[0]
        )
        (plain,) = self._peer.rates(self._weights, self.flash, [], PLAIN_TOKENS, length)
        row: dict[str, Any] = {
            "context": length,
            "flash_attention": self.flash,
            "theirs_plain": (PLAIN_TOKENS, PLAIN_TOKENS / plain),
        }
        row["ours_plain"], _, _ = self._ours(prompt, PLAIN_TOKENS)
        row["ours_drafted"], row["ours_first_token"], row["rounds"] = self._ours(
            prompt, TOKENS, draft_model=self._draft
        )
        row["theirs_drafted"] = self._theirs(prompt, TOKENS, self.drafting, {})
        return row

    def about(self) -> dict[str, Any]:
        sizes = {
            "ours_bytes": sum(p.nbytes for p in self.model.parameters()),
            "theirs_bytes": self._weights.stat().st_size,
        }
        drafting = asdict(self.drafting) if isinstance(self.drafting, Drafting) else self.drafting
        return sizes | {"flash_attention": self.flash, "drafting": drafting}

    def _chat(self, question: str) -> str:
        chat = [{"role": "user", "content": question}]
        return self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )

    def _ours(self, prompt: str, tokens: int, **arguments: Any) -> tuple[tuple[int, float], float, int]:
        """The tokens after the first with their seconds; the seconds to the first; the rounds."""
        generate: Any = fast_generate if "draft_model" in arguments else autoregressive_generate
        inputs, clock = self._tokenizer(prompt, return_tensors="pt"), _Clock()
        stats = generate(
            self.model,
            **inputs,
            max_new_tokens=tokens,
            streamer=clock,
            return_dict_in_generate=True,
            **{"do_sample": False} | arguments,
        ).stats
        first, last = clock.times[2], clock.times[-1]
        return (stats.new_tokens - 1, last - first), first - clock.times[0], stats.rounds - 1

    def _theirs(self, prompt: str, tokens: int, how: Any, sampling: dict[str, Any]) -> tuple[int, float]:
        flags = how if self._draft is None else how.flags(self._peer.weights(DRAFTER, how.drafter))
        return self._peer.drafted(self._weights, self.flash, flags, prompt, tokens, sampling)[:2]


class _Clock:
    """A streamer. It notes its own start, and when the prompt and each token come."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing waits for it."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON file; the chart goes beside it")
    parser.add_argument("--target", help="another model, with no drafter")
    parser.add_argument("--formats", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument(
        "--long", nargs="*", choices=TYPES, default=["int4"], help="those to try after 4,000 tokens"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("build/llama.cpp"), help="for llama.cpp and its weights"
    )
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    args.folder.mkdir(parents=True, exist_ok=True)
    forced = os.environ.get(program.FORCING_VARIABLE) == "avx2"
    peer, bandwidth = LlamaCpp(args.folder, torch.get_num_threads(), forced), args.folder / "bandwidth"
    source = Path(__file__).with_name("bandwidth.c")
    subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", bandwidth], check=True)
    target, draft = args.target or TARGET, None if args.target else load_draft_model(DRAFTER, "cpu")
    record: dict[str, Any] = {"instruction_set": program.instruction_set(), "llama_cpp_python": RELEASE}
    record |= {"target": target, "has_drafter": draft is not None, "formats": {}, "rows": []}

    def add(contest: Contest, test: str, row: dict[str, Any]) -> None:
        record["rows"].append({"format": contest.kind, "test": test, **row})
        print(record["rows"][-1], flush=True)
        write_json(args.output, record)

    for kind in args.formats:
        contest = Contest(target, kind, peer, draft, bandwidth)
        record["environment"], record["formats"][kind] = environment(contest.model), contest.about()
        for number, (topic, question) in enumerate(zip(itertools.cycle(report.TOPICS), presets.PROMPTS)):
            add(contest, "greedy", {"topic": topic, **contest.answers(question, {})})
            if draft is None and number == len(report.TOPICS) - 1:
                add(contest, "prefill", contest.prefill())
                break
            if draft is not None and number < len(report.TOPICS):
                add(contest, "sampled", {"topic": topic, **contest.answers(question, SAMPLED)})
            elif len(report.TOPICS) <= number < len(presets.PROMPTS) - 1:
                add(contest, "prefill", contest.prefill())
        if draft is not None and kind in args.long:
            add(contest, "long", contest.long_context())
        release()
    print(report.tables(record))
    if draft is not None:
        report.chart(record).savefig(args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
