"""`poebridge generate PROMPT`: stream the answer, or show its rounds."""

import argparse
import sys
import time

from ..batch.prompts import Prompt
from ..hf.call import ending
from . import terminal
from .plan import Plan
from .streaming import PlainStreamer
from .trace_view import TraceView


def run(args: argparse.Namespace, prompt: Prompt) -> None:
    plan = Plan(args)
    encoded = plan.encoder(prompt)
    plan.encoder.warn_of_losses()
    pair = plan.load()
    began, inputs = time.perf_counter(), pair.read(encoded)
    if args.trace:
        completion, tally = pair.answer_alone(encoded, inputs, trace=TraceView(pair.tokenizer, encoded.ids))
        print(f"\n{terminal.printable(completion.text, sys.stdout.encoding)}", flush=True)
    else:
        with ending(streamer := PlainStreamer(pair.completion(encoded))):
            _, tally = pair.answer_alone(encoded, inputs, streamer=streamer)
    terminal.note(tally.summary(time.perf_counter() - began))
