"""The program that `trial` starts. It answers each line of its input, and exits if one costs too much."""

import json
import os
import random
import re
import string
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

MOST_MEMORY = 2**29  # bytes
_STACK = 2**21  # bytes: less than a thread of the caller has, so that what fits here fits there
_WALK = 24  # tokens


def limits(**changes: Any) -> LLParserLimits:
    """A row of the parser has four items for each optional key. Verbose errors would quote the text."""
    return LLParserLimits(max_items_in_row=2**13, verbose_errors=False, **changes)


class _Words:
    """A vocabulary of bytes and random words, in place of a model's."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self) -> None:
        draw, letters = random.Random(0), (string.ascii_lowercase, string.digits, string.printable[:95])
        words = ("".join(draw.choices(letters[n % 5 % 3], k=2 + n % 9)).encode() for n in range(3000))
        self.tokens = [*(bytes([n]) for n in range(256)), b"\xff<end>", b"\xff<tag>", *dict.fromkeys(words)]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _error(tokens: LLTokenizer, grammar: str, fuel: int) -> str:
    own, draw = limits(step_lexer_fuel=fuel) if fuel else limits(), random.Random(0)
    matcher = LLMatcher(tokens, re.sub(r"<\[\d+\]>", "<[257]>", grammar), log_level=0, limits=own)
    mask = matcher.compute_logit_bias()
    for _ in range(_WALK if fuel else 0):
        if matcher.is_stopped():
            break
        matcher.consume_token(max(mask.find(200, draw.randrange(len(mask))), 0) or mask.rfind(200))
        mask = matcher.compute_logit_bias()
    return matcher.get_error()


def main() -> None:
    threading.stack_size(_STACK)
    tokens, thread, memory = LLTokenizer(TokenizerWrapper(_Words())), ThreadPoolExecutor(1), psutil.Process()
    print(flush=True)
    for line in sys.stdin:
        (grammar, seconds, fuel), began = json.loads(line), time.process_time()
        work = thread.submit(_error, tokens, grammar, fuel)
        while not wait([work], timeout=0.02).done:
            if time.process_time() - began > seconds or memory.memory_info().rss > MOST_MEMORY:
                os._exit(1)
        print(json.dumps([work.result(), time.process_time() - began]), flush=True)


if __name__ == "__main__":
    main()
