"""`poebridge serve` beside `llama-server`, at 1, 4 and 8 clients: `python -m bench.cpu.serving OUTPUT`.

Each client sends its next request as soon as its last has ended. The servers take turns, on the same prompts,
which nothing was tuned on. llama.cpp's drafting settings are those that `speed.py` found best.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import openai
import torch
import transformers

from poebridge_fast import fast_generate, load_draft_model, presets, release
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from ..prompts import MEASURED, TOPICS
from ..servers import POEBRIDGE, serving
from .batching import ASKS, TASKS
from .llama_cpp import FOLDER, RELEASE, TYPES, LlamaCpp, tuned

DRAFTER, TARGET = presets.SMOL
SLOTS, CONTEXT = 8, 1024
LONE_TOKENS, SHARED_TOKENS = 96, (32, 96)  # one client's budget; the range of several clients'
# A question of each topic that needs no system prompt and no long text.
LONE = [each.question for each in MEASURED[: len(TOPICS)] if each.topic not in ("tools", "summary")]


class Ask(NamedTuple):
    prompt: str
    budget: int


WARM_UP = Ask("Say hello.", 16)
Client = Callable[[Ask], tuple[int, float]]  # gives the new tokens, and the seconds to the first


def turns(clients: int) -> list[list[Ask]]:
    """No prompt comes twice, so a server can reuse only the system prompt and a few words."""
    if clients == 1:
        return [[Ask(prompt, LONE_TOKENS)] for prompt in LONE]
    draw = random.Random(0)
    asks = [
        Ask(ask.format(task), draw.randint(*SHARED_TOKENS)) for task, ask in itertools.product(TASKS, ASKS)
    ]
    size, first = clients * 3 // 2, 0 if clients < SLOTS else 32
    return [asks[first + i * size :][:size] for i in range(2)]


def streamed(api: openai.OpenAI, ask: Ask) -> tuple[int, float]:
    began, first, tokens = time.perf_counter(), 0.0, 0
    for chunk in api.chat.completions.create(
        model=TARGET,
        messages=[{"role": "user", "content": ask.prompt}],
        max_tokens=ask.budget,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if not first and chunk.choices and chunk.choices[0].delta.content:
            first = time.perf_counter() - began
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return tokens, first


@contextlib.contextmanager
def connected(*command: Any) -> Iterator[Client]:
    """A client of a new server, which has answered once."""
    with serving(*command) as server:
        client = partial(streamed, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0))
        client(WARM_UP)
        yield client


def called(model: Any, tokenizer: Any, draft: Any, ask: Ask) -> tuple[int, float]:
    chat = [{"role": "user", "content": ask.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings: dict[str, Any] = {
        "max_new_tokens": ask.budget,
        "do_sample": False,
        "return_dict_in_generate": True,
    }
    stats = fast_generate(model, **inputs, draft_model=draft, reuse_prefix=True, **settings).stats
    return stats.new_tokens, stats.prefill_seconds


def timed(client: Client, asks: list[Ask], clients: int) -> dict[str, Any]:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(map(client, asks) if clients == 1 else pool.map(client, asks))
    tokens, waits = zip(*answers, strict=True)
    return {"tokens": sum(tokens), "seconds": time.perf_counter() - began, "first_token": waits}


def contest(kind: str, peer: LlamaCpp, record: dict[str, Any]) -> None:
    """llama.cpp runs with its best drafting, and without any."""
    (flash, drafting), quantize = tuned(kind), kind.replace("bfloat16", "none")
    theirs = (*peer.server(peer.weights(TARGET, TYPES[kind]), SLOTS, CONTEXT), "-fa")

    def trial(attention: str) -> float:
        with connected(*theirs, attention) as client:
            asks = [Ask(f"Write {n} lines about the sea.", 12) for n in range(SLOTS)]
            return timed(client, asks, SLOTS)["seconds"]

    commands = {
        "ours": (*POEBRIDGE, "--target", TARGET, "--quantize", quantize, "--max-context", CONTEXT),
        "theirs, drafting": (*theirs, flash, *drafting.flags(peer.weights(DRAFTER, drafting.drafter))),
        "theirs": (*theirs, min(("on", "off"), key=trial)),
    }
    model, tokenizer = load_with_tokenizer(TARGET, "cpu", quantize=quantize)
    record["environment"] = environment(model)
    sides: dict[str, Client] = {
        "fast_generate": partial(called, model, tokenizer, load_draft_model(DRAFTER, "cpu"))
    }
    with contextlib.ExitStack() as stack:
        sides["fast_generate"](WARM_UP)
        sides |= {name: stack.enter_context(connected(*command)) for name, command in commands.items()}
        for clients in (1, 4, SLOTS):
            names = [name for name in sides if clients == 1 or name != "fast_generate"]
            for asks in turns(clients):
                names.reverse()  # so that a drift in the machine's speed cancels out
                for name in names:
                    row = {"format": kind, "clients": clients, "side": name} | timed(
                        sides[name], asks, clients
                    )
                    record["rows"].append(row)
                    print(row, flush=True)
    release()


def table(rows: list[dict[str, Any]]) -> str:
    """llama.cpp gets its better server in each cell, for the speed and for the wait alike."""
    lines = [
        "| weights | clients | tokens a second | seconds to the first token | share of `fast_generate` |"
    ]
    lines.append("|---|---:|---:|---:|---:|")
    for (kind, clients), cell in itertools.groupby(rows, lambda row: (row["format"], row["clients"])):
        rates, waits, found = {}, {}, list(cell)
        for side in {row["side"] for row in found}:
            own = [row for row in found if row["side"] == side]
            rates[side] = sum(row["tokens"] for row in own) / sum(row["seconds"] for row in own)
            waits[side] = statistics.median(wait for row in own for wait in row["first_token"])
        ours, theirs = rates["ours"], [side for side in rates if side.startswith("theirs")]
        rate, wait = max(rates[side] for side in theirs), min(waits[side] for side in theirs)
        share = f"{ours / rates['fast_generate']:.2f}" if clients == 1 else ""
        speed = f"{ours:.1f} / {rate:.1f} = {ours / rate:.2f}x"
        lines.append(f"| {kind} | {clients} | {speed} | {waits['ours']:.2f} / {wait:.2f} | {share} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--formats", nargs="+", choices=TYPES, default=["int8"])
    parser.add_argument("--folder", type=Path, default=FOLDER)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    peer = LlamaCpp(args.folder, torch.get_num_threads(), only_avx2=False)
    record: dict[str, Any] = {"llama_cpp_python": RELEASE, "target": TARGET, "rows": []}
    for kind in args.formats:
        contest(kind, peer, record)
        write_json(args.output, record)
    print(table(record["rows"]))


if __name__ == "__main__":
    main()
