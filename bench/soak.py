"""A soak of the server on loopback: `python -m bench.soak OUTPUT`. It exits with 1 if a good request is lost.

Sixteen clients send mixed requests, of which a tenth are bad or abandoned, and a twentieth have a hostile
schema. Each good one is seeded, and must get the answer that it got when it was sent alone.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from poebridge_fast import toy
from poebridge_fast.evaluation.report import write_json

from .hostile_schemas import COSTLY, TOO_LARGE
from .servers import POEBRIDGE, Server, serving

CLIENTS, SAMPLES = 16, 10  # of the server's memory
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "maximum": 99, "minimum": 0}},
    "required": ["n"],
}
TOOL = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "stream": {"stream": True},
    "n": {"n": 3, "stream": True},
    "stop": {"stop": ["=", "boxed"]},
    "logprobs": {"logprobs": True, "top_logprobs": 3},
    "penalties": {"presence_penalty": 0.5, "logit_bias": {"20": 2}},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
    "tool": {"tools": [TOOL], "tool_choice": "required", "stream": True},
    "bridge": {"mixture_weight": 0.3},
}
BAD: tuple[dict[str, Any] | bytes, ...] = (
    b'{"messages": [',
    b"[" * 100_000,
    {"n": 10**6},
    {"temperature": -1},
    {"model": "another"},
    {"messages": [{"role": "user", "content": "word " * 50_000}]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": []}, "strict": True}}},
    {"chat_template": "{{ 1 }}"},
)
HOSTILE = TOO_LARGE | COSTLY


def with_schema(name: str, is_strict: bool, is_tool: bool) -> dict[str, Any]:
    """As a tool's, most schemas would make the prompt too long, so only short ones are sent that way."""
    if is_tool and len(json.dumps(HOSTILE[name])) < 400:
        function = {"name": "f", "parameters": HOSTILE[name], "strict": is_strict}
        return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    wanted = {"name": "x", "schema": HOSTILE[name], "strict": is_strict}
    return {"response_format": {"type": "json_schema", "json_schema": wanted}}


def body_of(kind: str, number: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": toy.EXAMPLE.replace("9", str(9 + number))}]
    return {"messages": messages, "seed": number, "temperature": 0.7, "max_tokens": 48} | KINDS[kind]


def send(server: Server, body: dict[str, Any] | bytes, lines: int | None = None) -> tuple[int, str]:
    """With `lines`, it hangs up after reading so many, or before the response if that is 0."""
    connection = HTTPConnection(server.url.removeprefix("http://"))
    try:
        connection.request(
            "POST", "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body)
        )
        if lines == 0:
            return 0, ""
        response = connection.getresponse()
        read = response.read() if lines is None else b"".join(response.readline() for _ in range(lines))
        return response.status, read.decode()
    finally:
        connection.close()


def said(text: str) -> Any:
    """Each choice's text, calls and ending, however a stream was cut into chunks."""
    events = [line[6:] for line in text.splitlines() if line.startswith("data: {")] or [text]
    found: dict[int, str] = {}
    for choice in (choice for event in events for choice in json.loads(event)["choices"]):
        part = choice.get("delta", choice.get("message"))
        calls = "".join(text for call in part.get("tool_calls", ()) for text in call["function"].values())
        pieces = (part.get("content"), calls, choice["finish_reason"], choice["logprobs"])
        found[choice["index"]] = found.get(choice["index"], "") + "".join(str(x) for x in pieces if x)
    return found


def soak(server: Server, requests: int, variants: int) -> dict[str, Any]:
    draw, memory = random.Random(0), psutil.Process(server.pid).memory_info
    good = [(kind, number) for kind in KINDS for number in range(variants)]
    alone = {each: said(send(server, body_of(*each))[1]) for each in good}

    def hostile(name: str, number: int, way: int) -> str:
        """One that is within the limits may be answered, if the client waits."""
        body = body_of("plain", number) | with_schema(name, way % 2 == 0, way % 3 == 0)
        status, text = send(server, body, lines=0 if way % 5 == 4 else None)
        if status == 0 or (status == 400 and "schema" in text) or (status == 200 and name in COSTLY):
            return "hostile"
        print(f"lost {name}: {status} {text[:2000]}", file=sys.stderr)
        return "lost"

    def one(plan: tuple[float, tuple[str, int], int]) -> str:
        luck, case, pick = plan
        if luck < 0.05:
            bad = BAD[pick % len(BAD)]
            status, _ = send(server, bad if isinstance(bad, bytes) else body_of("plain", case[1]) | bad)
            return "refused" if 400 <= status < 500 else "lost"
        if luck < 0.1:
            endless = {"stream": True, "ignore_eos": True, "max_tokens": 1500}
            send(server, body_of("plain", case[1]) | endless, lines=pick % 6)
            return "abandoned"
        if luck < 0.15:
            return hostile(list(HOSTILE)[pick % len(HOSTILE)], case[1], pick // len(HOSTILE))
        status, text = send(server, body_of(*case))
        if status == 200 and '"error"' not in text and said(text) == alone[case]:
            return "answered"
        print(f"lost {case}: {status} {text[:2000]}, but alone {alone[case]}", file=sys.stderr)
        return "lost"

    plans = [(draw.random(), draw.choice(good), draw.randrange(1000)) for _ in range(requests)]
    outcomes, megabytes = Counter[str](), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, outcome in enumerate(pool.map(one, plans), 1):
            outcomes[outcome] += 1
            if done % max(1, requests // SAMPLES) == 0:
                megabytes.append(round(memory().rss / 1e6, 1))
    send(server, body_of(*good[0]))  # by its end, the server has seen every hang-up
    left = sum(server.metric(f"poebridge_{state}_sequences") for state in ("running", "waiting"))
    return {
        "requests": requests,
        "lost": 0,
        **outcomes,
        "left_running": left,
        "resident_megabytes": megabytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with serving(*POEBRIDGE, "--target", "toy", "--device", "cpu") as server:
        record = soak(server, args.requests, variants=max(1, args.requests // 200))
    write_json(args.output, record)
    print(record)
    sys.exit(bool(record["lost"] or record["left_running"]))


if __name__ == "__main__":
    main()
