"""`poebridge compare`: is a drafter worth it on these prompts? Its flags, and what needs no model."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from .. import checks, presets
from ..batch.prompts import FilePrompt, read_prompts
from ..toy.problems import held_out_problems
from . import arguments, defaults

SWEPT = ("tree_size", "mixture_weight")
MAX_NEW_TOKENS, WEIGHT = 128, 0.3


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="time generate(), assisted generation, exact decoding and the bridge on your prompts",
        description="Time generate(), transformers' assisted generation, plain decoding on this engine, "
        "exact decoding and the bridge, one prompt at a time. It is greedy unless a sampling flag is given.",
        conflict_handler="resolve",  # the lists replace the shared flags that take one value
    )
    add = arguments.add_input_arguments(parser).add_argument
    add(
        "--limit",
        type=int,
        metavar="N",
        help="use the first N prompts; without --input, of six built-in ones",
    )
    add("--output", type=Path, metavar="FILE", help="a new JSON file for the figures and the completions")
    arguments.add_prompting_arguments(parser)
    arguments.add_model_arguments(parser)
    own = {"temperature": 0.0, "max_new_tokens": MAX_NEW_TOKENS, "seed": 0}
    arguments.add_decoding_arguments(parser, defaults.GENERATE | own)
    add = parser.add_argument_group("settings to compare", "Each takes several values.").add_argument
    add(
        "--tree-size",
        type=arguments.size,
        nargs="+",
        metavar="N",
        help=f"rows of one tree, or 'auto'; 0 is windows (default: {defaults.GENERATE['tree_size']})",
    )
    add(
        "--mixture-weight",
        type=float,
        nargs="+",
        metavar="w",
        help=f"beside 0, which always runs (default: {WEIGHT}, if there is a drafter)",
    )
    parser.set_defaults(run=run, seed=0)


def run(args: argparse.Namespace) -> int:
    if args.target is None:
        raise ValueError("compare needs --target")
    arguments.check_model_flags(args)
    weights = list(dict.fromkeys([0.0, *(args.mixture_weight or [WEIGHT])]))
    sizes = list(dict.fromkeys(args.tree_size or [None]))
    fixed = argparse.Namespace(**vars(args) | dict.fromkeys(SWEPT))
    grid = [dict(zip(SWEPT, (size, w), strict=True)) for w, size in itertools.product(weights, sizes)]
    for point in grid:
        arguments.check(arguments.given(fixed) | point)
    if args.output is not None:
        arguments.check_new_file(args.output)
    prompts = _prompts(fixed)

    from .compare_report import compare

    budget = {} if args.target == presets.TOY else {"max_new_tokens": MAX_NEW_TOKENS}
    own = {"do_sample": False} | budget
    compare(fixed, own, prompts, grid, needs_bridge=args.mixture_weight is not None)
    return 0


def _prompts(args: argparse.Namespace) -> list[FilePrompt]:
    flags = arguments.settings(args)
    if args.limit is not None:
        checks.integer("--limit", args.limit, 1)
    if args.input is not None:
        return read_prompts(args.input, args.prompt_field or (), args.last_assistant, flags)[: args.limit]
    arguments.check_input_flags(args)
    texts = list(presets.PROMPTS)
    if args.target == presets.TOY:  # it knows only its own problems
        texts = [problem.question for problem in held_out_problems()[: args.limit or len(texts)]]
    return [FilePrompt(text, f"built-in prompt {n}") for n, text in enumerate(texts[: args.limit], 1)]
