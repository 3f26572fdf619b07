"""`poebridge generate`: one prompt, or a file of them. Bad flags and files do not wait for torch."""

import argparse
import contextlib
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import checks
from ..answering.prompt import Prompt
from ..batch.answers import open_answers
from ..batch.prompts import read_prompts
from ..batch.records import STANDARD_STREAM
from ..batch.work_queue import WorkQueue
from ..config import MAX_BATCH
from . import arguments, defaults, terminal, torchrun

if TYPE_CHECKING:
    from ..answering.plan import Plan
    from ..batch.provenance import Inherited

BATCH_SIZE = 8


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "generate",
        help="answer a prompt, or a file of prompts",
        usage="%(prog)s (PROMPT | --input FILE --output FILE) [--target NAME [--draft NAME]] [options]",
        description="Answer a prompt, or a file of prompts. With no models named: the paper's pair "
        "if the GPUs hold it (a download of about 30 GB), or else SmolLM2-1.7B with SmolLM2-135M (3.7 GB). "
        "The toy target, and RoBERTa with GPT-2, have some defaults of their own.",
    )
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="its answer is streamed to stdout")
    parser.add_argument("--trace", action="store_true", help="show every round's candidates")
    add = arguments.add_prompting_arguments(parser).add_argument
    add("--stop", action="append", metavar="TEXT", help="end an answer before this text; may be repeated")
    add = arguments.add_input_arguments(parser).add_argument
    add("--output", metavar="FILE", help="JSON Lines; a rerun adds the answers that it lacks; - is stdout")
    add("--batch-size", type=int, metavar="N", help=f"prompts at a time in a process (default: {BATCH_SIZE})")
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser, defaults.GENERATE)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.input is None:
        _run_one(args, Prompt(args.prompt, "the prompt"))
    else:
        _run_file(args)
    return 0


def _check(args: argparse.Namespace) -> None:
    if (args.prompt is None) == (args.input is None):
        raise ValueError("give either a PROMPT, or --input FILE and --output FILE")
    if (args.input is None) != (args.output is None):
        raise ValueError("--input and --output go together")
    arguments.check_pair_flags(args)
    if args.input is not None and args.trace:
        raise ValueError("--trace shows one PROMPT, not --input")
    if args.input is None and torchrun.launched():
        raise ValueError("one PROMPT cannot be shared out over processes: give --input and --output")
    arguments.check_input_flags(args)
    if "" in (args.stop or ()):
        raise ValueError("--stop is empty")
    if args.batch_size is not None:
        checks.integer("--batch-size", args.batch_size, 1, MAX_BATCH)


def _run_one(args: argparse.Namespace, prompt: Prompt) -> None:
    """Stream the answer, or show its rounds."""
    from ..host.batcher import Sizes
    from .plan import plan_of
    from .streaming import Printer
    from .trace_view import TraceView

    plan = plan_of(args)
    encoded = plan.encoder(prompt)
    plan.encoder.warn_of_losses()
    pair = plan.load()
    printer, options = Printer(pair.reply(encoded), is_silent=args.trace), pair.options(plan.options)
    sequence = pair.sequence(encoded, options)
    with pair.batching(options, Sizes(1, encoded.budget, sequence.sampling.temperature)) as batcher:
        batcher.submit(sequence, options, TraceView(pair.tokenizer, sequence.prompt) if args.trace else None)
        printer.follow(batcher)
    if printer.error is not None:
        raise RuntimeError(printer.error)
    if args.trace:
        print(f"\n{terminal.printable(printer.said.content, sys.stdout.encoding)}", flush=True)
    terminal.note(printer.summary())


def _run_file(args: argparse.Namespace) -> None:
    queue = WorkQueue() if torchrun.launched() else None
    if queue is not None and queue.rank > 0:
        from ..batch.job import follow

        follow(partial(_plan, args), queue)
        return
    with contextlib.nullcontext() if queue is None else contextlib.closing(queue):
        flags = arguments.settings(args)
        is_resumed = args.output != STANDARD_STREAM and os.path.exists(args.output)
        prompts = read_prompts(args.input, args.prompt_field or (), args.last_assistant, flags, is_resumed)
        if is_resumed and args.input != STANDARD_STREAM and os.path.samefile(args.input, args.output):
            raise ValueError(f"--output {args.output} is the input file")
        with open_answers(args.output, prompts) as answers:
            from ..batch.job import lead

            lead(partial(_plan, args), prompts, answers, args.batch_size or BATCH_SIZE, queue)


def _plan(args: argparse.Namespace, inherited: "Inherited") -> "Plan":
    from .plan import plan_of

    flags = inherited.flags | arguments.given(args, inherited.flags)
    flags["no_chat_template"] = args.no_chat_template or inherited.flags.get("no_chat_template", False)
    return plan_of(
        argparse.Namespace(**vars(args) | flags), inherited.defaults, keeps_thinking=inherited.thinks
    )
