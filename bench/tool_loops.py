"""Agent loops on a real model: `python -m bench.tool_loops OUTPUT --target NAME [the server's flags]`.

Each of 20 questions needs a number that only a tool knows, and four need two. The model has three greedy
turns, with thinking off. A loop is `answered` if it ends in words rather than in a call, and `used` if those
words hold every number that the question needs. Try new wordings with `--practice`, which asks other
questions. OUTPUT keeps the records of other targets.
"""

import argparse
import json
import re
import urllib.request
import zlib
from pathlib import Path
from typing import Any

from poebridge_fast.evaluation.report import write_json

from .servers import POEBRIDGE, Server, serving

TURNS, TOKENS = 3, 80
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
        },
    }
    for name, description, key in [
        ("get_weather", "Get the current temperature in a city.", "city"),
        ("get_stock", "Get how many units of a product are in our warehouse.", "product"),
    ]
]
# A question's subjects are in brackets.
QUESTIONS = (
    "What is the weather in [Paris]?",
    "How warm is it in [Cairo] right now?",
    "Tell me the temperature in [Lima].",
    "I am flying to [Oslo] today. What is the temperature there?",
    "Current temperature in [Tokyo], please.",
    "Check the weather in [Nairobi] for me.",
    "How many degrees is it in [Toronto]?",
    "My sister lives in [Madrid]. How hot is it there at the moment?",
    "How many [hammer]s do we have in stock?",
    "Check the stock of [laptop]s.",
    "A customer wants [candle]s. How many are in the warehouse?",
    "What is our inventory of [helmet]s?",
    "How many units of [coffee] are left?",
    "Tell me how many [chair]s we have.",
    "Look up the stock level for [printer]s, please.",
    "I need the number of [blanket]s in our warehouse.",
    "What are the temperatures in [Berlin] and in [Dublin]?",
    "How many [pencil]s and how many [notebook]s are in stock?",
    "What is the weather in [Seoul], and how many [umbrella]s do we have?",
    "Check our stock of [heater]s, and then the temperature in [Helsinki].",
)
PRACTICE = (
    "Weather in [Rome]?",
    "Is it cold in [Vienna] now? Give me the temperature.",
    "Do we have any [ladder]s? How many?",
    "Count the [towel]s in the warehouse.",
    "Give me the temperature in [Athens] and the stock of [fan]s.",
    "Which is warmer, [Porto] or [Riga]? Give both temperatures.",
    "Find the stock of [broom]s. After that, find the stock of [bucket]s.",
)
_CALL_AS_TEXT = re.compile(r'tool_call|"name"|"arguments"|^\W*$')


def number(subject: str) -> int:
    return 11 + zlib.crc32(subject.lower().encode()) % 29


def result(call: dict[str, Any], subjects: list[str]) -> dict[str, Any]:
    asked = [subject for subject in subjects if subject.lower() in call["arguments"].lower()]
    key = {"get_weather": "celsius", "get_stock": "units"}.get(call["name"])
    return {key: number(asked[0])} if key and asked else {"error": "not found"}


def loop(server: Server, question: str) -> dict[str, Any]:
    subjects = re.findall(r"\[(\w+)\]", question)
    messages: list[dict[str, Any]] = [{"role": "user", "content": re.sub(r"[][]", "", question)}]
    settings = {"tools": TOOLS, "temperature": 0, "max_tokens": TOKENS, "enable_thinking": False}
    called, words = list[str](), ""
    for _ in range(TURNS):
        body = json.dumps({"messages": messages, **settings}).encode()
        with urllib.request.urlopen(f"{server.url}/v1/chat/completions", body) as response:
            messages.append(message := json.load(response)["choices"][0]["message"])
        if not message.get("tool_calls"):
            words = message["content"] or ""
            break
        for call in message["tool_calls"]:
            called.append("{name}({arguments})".format(**call["function"]))
            content = json.dumps(result(call["function"], subjects))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
    answered = not _CALL_AS_TEXT.search(words)
    has_numbers = {str(number(subject)) for subject in subjects} <= set(re.findall(r"\d+", words))
    used = answered and bool(called) and has_numbers
    row = {"question": question, "calls": called, "words": words, "answered": answered, "used": used}
    print(json.dumps(row), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--practice", action="store_true")
    args, flags = parser.parse_known_args()
    with serving(*POEBRIDGE, "--target", args.target, *flags) as server:
        loops = [loop(server, question) for question in (PRACTICE if args.practice else QUESTIONS)]
    counts = {name: sum(each[name] for each in loops) for name in ("answered", "used")}
    records = json.loads(args.output.read_text()) if args.output.exists() else {}
    write_json(args.output, records | {args.target: {"flags": flags, **counts, "loops": loops}})
    print(args.target, counts)


if __name__ == "__main__":
    main()
