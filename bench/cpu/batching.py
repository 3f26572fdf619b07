"""A prompt file on the scheduler, beside fixed batches: `python -m bench.cpu.batching OUTPUT`.

Each answer is held to a length from 10 to 300 tokens, so that both ways make the very same tokens.

There are 64 prompts, eight at a time, for SmolLM2-1.7B in bfloat16 with its drafter. The lengths are spread
evenly in their logarithm, and the time includes the prefills.

The scheduler gains less on a CPU than one might expect. A fixed batch pays nothing for its finished rows, and
drafts deeper for the others, while eight full slots are bound by arithmetic. Each new prompt's prefill also
reads the weights apart from the rounds.
"""

import argparse
import itertools
import random
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from poebridge_fast import presets
from poebridge_fast.answering.encoder import Encoder
from poebridge_fast.answering.loaded_pair import LoadedPair, Placed
from poebridge_fast.answering.settings import Settings
from poebridge_fast.batch.answering import Answerer, Chat, Outcome
from poebridge_fast.batch.prompts import FilePrompt
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.hf import call
from poebridge_fast.hf.inputs import read_call
from poebridge_fast.host.batcher import Sizes

SHORTEST, LONGEST = 10, 300
GREEDY = Settings(**presets.SAMPLING) | Settings(temperature=0)
ASKS = (
    "Write a Python function that {}.",
    "Explain how a program {}.",
    "List some mistakes to avoid in code that {}.",
    "Tell a short story about a robot that {}.",
)
TASKS = (
    "sorts a list", "reverses a string", "counts the words in a file", "finds prime numbers",
    "adds two fractions",
    "checks a password", "converts Celsius to Fahrenheit", "plays noughts and crosses", "removes duplicates",
    "draws a triangle", "reads a table", "guesses a number", "multiplies matrices", "finds a path in a maze",
    "tells the time", "shuffles a deck of cards",
)  # fmt: skip


def workload() -> list[FilePrompt]:
    """As in a real file, short answers are common and long ones rare: lengths are even in their logarithm."""
    texts = [ask.format(task) for task, ask in itertools.product(TASKS, ASKS)]
    lengths = [round(SHORTEST * (LONGEST / SHORTEST) ** (i / (len(texts) - 1))) for i in range(len(texts))]
    random.Random(0).shuffle(lengths)
    budgets = (Settings(max_new_tokens=n, min_new_tokens=n) for n in lengths)
    return [FilePrompt(text, "a prompt", budget) for text, budget in zip(texts, budgets, strict=True)]


def scheduled(
    pair: LoadedPair, encoder: Encoder, prompts: list[FilePrompt], slots: int, **options: Any
) -> list[str]:
    done: list[Outcome] = []
    chats = (Chat(i, each) for i, each in enumerate(prompts))
    Answerer(pair, encoder, pair.options(options), done.append).answer(chats, Sizes(slots, LONGEST, 0))
    return [each.answer["completion"] for each in sorted(done, key=lambda each: each.number)]


def fixed(pair: LoadedPair, encoder: Encoder, prompts: list[FilePrompt], slots: int) -> list[str]:
    """A row that has ended costs nothing here either, but waits for the rest of its batch."""
    texts = []
    for first in range(0, len(prompts), slots):
        batch = [encoder(each) for each in prompts[first : first + slots]]
        inputs = pair.tokenizer.pad(
            {"input_ids": [each.ids for each in batch]}, padding_side="left", return_tensors="pt"
        )
        width, lengths = (
            inputs.input_ids.shape[1],
            torch.tensor([each.budget for each in batch]),
        )
        out = _to_lengths(pair, inputs, lengths)
        texts += pair.tokenizer.batch_decode(out[:, width:], skip_special_tokens=True)
    return texts


def _to_lengths(pair: LoadedPair, inputs: Any, lengths: torch.Tensor) -> torch.Tensor:
    """`fast_generate`, with a budget for each row. A stopping criterion would end the rows late."""
    arguments = {
        "attention_mask": inputs.attention_mask,
        "max_new_tokens": LONGEST,
        "min_new_tokens": LONGEST,
    }
    read = read_call(pair.model, inputs.input_ids, pair.tokenizer, pair.options({}), arguments)
    sequences = [
        replace(each, max_new_tokens=n) for each, n in zip(read.sequences, lengths.tolist(), strict=True)
    ]
    return call.run(pair.model, pair.tokenizer, replace(read, sequences=sequences), pair.draft)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--quantize")
    parser.add_argument("--slots", type=int, default=8)
    args = parser.parse_args()
    pair = LoadedPair(
        Placed(presets.SMOL[0], "cpu", None), Placed(presets.SMOL[1], "cpu", None, args.quantize)
    )
    encoder, prompts = Encoder(presets.SMOL[1], GREEDY, chat_template=True), workload()
    half = len(prompts) // 2
    turns = [  # the fixed batches go first and last, so that a drift in the machine's speed cancels out
        ("fixed batches", partial(fixed, pair, encoder, prompts[:half], args.slots)),
        ("scheduler", partial(scheduled, pair, encoder, prompts, args.slots)),
        ("scheduler, no drafts", partial(scheduled, pair, encoder, prompts, args.slots, tree_size=1)),
        ("fixed batches", partial(fixed, pair, encoder, prompts[half:], args.slots)),
    ]
    scheduled(
        pair, encoder, [replace(prompts[0], settings=Settings(max_new_tokens=4))], 1
    )  # checks the model
    seconds, texts = defaultdict[str, float](float), defaultdict[str, list[str]](list)
    for name, way in turns:
        began = time.perf_counter()
        texts[name] += way()
        seconds[name] += time.perf_counter() - began
        print(dict(seconds), flush=True)
    tokens = sum(each.settings.max_new_tokens or 0 for each in prompts)
    record = {
        "quantize": args.quantize,
        "slots": args.slots,
        "tokens": tokens,
        "seconds": seconds,
        "same_text": all(each == texts["scheduler"] for each in texts.values()),
    }
    write_json(args.output, record | {"environment": environment(pair.model)})


if __name__ == "__main__":
    main()
