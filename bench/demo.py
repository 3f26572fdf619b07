"""`make demo`: stream an answer from SmolLM2, and time transformers' own generate() on the same prompt.

`python -m bench.demo OUTPUT` also saves the two speeds as JSON.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from poebridge_fast import fast_generate, load_draft_model, load_target, presets
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json

from .prompts import MEASURED

TOKENS = 96


def main() -> None:
    transformers.logging.set_verbosity_error()
    drafter, target = presets.SMOL
    print(f"== {target}, drafted by {drafter} (a download of 3.7 GB, once)", flush=True)
    model, draft = load_target(target), load_draft_model(drafter)
    tokenizer, question = transformers.AutoTokenizer.from_pretrained(target), MEASURED[0].question
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
        model.device
    )

    def tokens_a_second(label: str, generate: Callable[..., Any]) -> float:
        generate(**inputs, max_new_tokens=TOKENS if model.device.type == "cuda" else 2)  # checks and compiles
        print(f"\n== {label}: {question}", flush=True)
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        began = time.perf_counter()
        output = generate(**inputs, max_new_tokens=TOKENS, streamer=streamer)
        return (output.shape[1] - inputs.input_ids.shape[1]) / (time.perf_counter() - began)

    ours = tokens_a_second("fast_generate()", partial(fast_generate, model, draft_model=draft))
    theirs = tokens_a_second("generate()", model.generate)
    dtype = str(model.dtype).removeprefix("torch.")
    print(
        f"\n== {ours / theirs:.1f} times as fast as generate(), on the same {dtype} weights, prefill included"
    )
    print(f"   ({ours:.1f} against {theirs:.1f} tokens a second)")
    for output in sys.argv[1:]:
        speeds = {"fast_generate": ours, "generate": theirs}
        write_json(Path(output), {"environment": environment(model), "tokens_a_second": speeds})


if __name__ == "__main__":
    main()
