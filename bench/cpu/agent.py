"""A coding agent's conversation, beside `llama-server`: `python -m bench.cpu.agent OUTPUT`.

`agent_script.py` has the requests. The servers take turns, request by request, with one chat template. Ours
has its default settings. llama.cpp gets the attention that is faster at this depth, and replays the whole
conversation with its lookup, and with a drafter as well; the better of those counts.
"""

import argparse
import contextlib
import itertools
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import openai
import torch
import transformers

from poebridge_fast import presets
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import markdown, write_json

from ..servers import POEBRIDGE, serving
from .agent_script import INSTRUCTION_TOKENS, Ask, conversation
from .llama_cpp import FLASH, FOLDER, LOOKUPS, RELEASE, TYPES, LlamaCpp, tuned

DRAFTER, TARGET = presets.SMOL
KIND, CONTEXT = "int8", 8192
SLOTS = 2  # llama.cpp's: one for the conversation and one for side requests, each with the whole context
# By default a side request takes the conversation's slot, whose cache is first copied, up to 8 GB of them.
APART = ("--slot-prompt-similarity", 0.8, "--cache-ram", 0)
# llama.cpp's copy. SmolLM2's own template has the same turns, but no tools.
TEMPLATE = "Qwen-Qwen2.5-7B-Instruct.jinja"
WARM_UP = Ask(True, {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16})


def best_attention(peer: LlamaCpp, weights: Path) -> tuple[str, dict[str, list[float]]]:
    """By the time for a turn that reads 256 tokens and makes 32, after the instructions."""
    rates = {flash: peer.rates(weights, flash, [256], 32, INSTRUCTION_TOKENS) for flash in FLASH}
    return min(FLASH, key=lambda flash: 256 / rates[flash][0] + 32 / rates[flash][1]), rates


def timed(url: str, ask: Ask) -> dict[str, Any]:
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as api:
        began = time.perf_counter()
        reply = api.chat.completions.create(model="any", temperature=0, **ask.body)
    seconds, usage, message = time.perf_counter() - began, reply.usage, reply.choices[0].message
    counts = {"prompt": usage.prompt_tokens, "cached": usage.prompt_tokens_details.cached_tokens}
    calls = [each.function.name for each in message.tool_calls or ()]
    return {
        "is_side": ask.is_side,
        "seconds": seconds,
        **counts,
        "new": usage.completion_tokens,
        "calls": calls,
    }


def table(sides: dict[str, list[dict[str, Any]]]) -> str:
    """A turn's old tokens are the whole of the last turn's prompt."""
    lines = []
    for name, rows in sides.items():
        turns = [row for row in rows if not row["is_side"]]
        share = min(row["cached"] / last["prompt"] for last, row in itertools.pairwise(turns))
        seconds, first = sum(row["seconds"] for row in rows), turns[0]["seconds"]
        read, made = sum(row["prompt"] - row["cached"] for row in rows), sum(row["new"] for row in rows)
        lines.append(
            [name, f"{seconds:.0f}", f"{first:.0f}", f"{read:,}", f"{made:,}", f"{min(share, 1):.1%}"]
        )
    head = [
        "server",
        "seconds",
        "of those, the first turn",
        "tokens read",
        "tokens made",
        "least share cached",
    ]
    return markdown(dict(zip(head, zip(*lines, strict=True), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    args = parser.parse_args()
    peer = LlamaCpp(args.folder, torch.get_num_threads(), only_avx2=False)
    weights, template = peer.weights(args.target, TYPES[KIND]), peer.source / "models/templates" / TEMPLATE
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.target, chat_template=template.read_text())
    flash, rates = best_attention(peer, weights)
    theirs = (*peer.server(weights, SLOTS, CONTEXT), "-fa", flash, "--chat-template-file", template, *APART)
    drafting = replace(tuned(KIND)[1], copies=True)
    ours = ("--target", args.target, "--quantize", KIND, "--chat-template", template, "--any-model-name")
    commands = {
        "ours": (*POEBRIDGE, *ours),
        "llama.cpp, lookup": (*theirs, *LOOKUPS[1]),
        "llama.cpp, drafter and lookup": (*theirs, *drafting.flags(peer.weights(DRAFTER, drafting.drafter))),
    }
    sides: dict[str, list[dict[str, Any]]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(serving(*command)).url for name, command in commands.items()}
        for url in urls.values():
            timed(url, WARM_UP)
        names = list(commands)
        for ask in conversation(tokenizer):
            if not ask.is_side:
                names.reverse()  # so that a drift in the machine's speed cancels out
            for name in names:
                sides[name].append(timed(urls[name], ask))
                print(name, sides[name][-1], flush=True)
    machine = environment(SimpleNamespace(device=torch.device("cpu"), dtype=KIND))
    settings = {"target": args.target, "llama_cpp_python": RELEASE, "flash_attention": flash, "rates": rates}
    write_json(args.output, {"environment": machine, **settings, "sides": sides})
    print(table(sides))


if __name__ == "__main__":
    main()
