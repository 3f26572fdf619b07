"""`poebridge generate PROMPT`: stream the answer, or show its rounds."""

import argparse
import sys
import time

from . import terminal
from .plan import Plan
from .prompts import Prompt
from .streaming import PlainStreamer
from .trace_view import TraceView


def run(args: argparse.Namespace, prompt: Prompt) -> None:
    plan = Plan(args)
    encoded = plan.encoder(prompt)
    plan.encoder.warn_of_losses()
    runner = plan.load()
    began = time.perf_counter()
    if args.trace:
        (completion,), tally = runner([encoded], trace=TraceView(runner.tokenizer, encoded.ids))
        print(f"\n{terminal.printable(completion.text, sys.stdout.encoding)}", flush=True)
    else:
        _, tally = runner([encoded], streamer=PlainStreamer(runner.completion(encoded)))
    terminal.note(tally.summary(time.perf_counter() - began))
