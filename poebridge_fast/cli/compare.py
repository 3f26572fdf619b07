"""`poebridge compare`: is a drafter worth it on these prompts?"""

import argparse
import itertools
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from .. import checks, presets
from ..batch.prompts import FilePrompt, read_prompts
from ..config import SAMPLING
from ..evaluation import report
from ..toy.problems import held_out_problems
from . import arguments, defaults, terminal

if TYPE_CHECKING:  # bad flags do not wait for torch
    from ..evaluation.comparison import Comparison

SWEPT = ("tree_size", "mixture_weight")
MAX_NEW_TOKENS, WEIGHT = 128, 0.3
# Of a record's settings, those that generate() has too.
_COMPARABLE = (*SAMPLING, "do_sample", "system_prompt", "chat_template_kwargs", "stop")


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


def compare(
    args: argparse.Namespace,
    defaults: dict[str, Any],
    prompts: list[FilePrompt],
    grid: list[dict[str, Any]],
    needs_bridge: bool,
) -> None:
    """Results are saved after each method, so a stop loses only the one in hand."""
    from ..evaluation.comparison import Comparison
    from ..evaluation.decoding import Decoding
    from ..evaluation.environment import environment
    from .plan import plan_of

    for prompt in prompts:
        if names := sorted(prompt.settings.given.keys() - _COMPARABLE):
            raise ValueError(
                f'{prompt.origin} has "{names[0]}", which generate() lacks, so it cannot be compared'
            )
    plan = plan_of(args, defaults)
    encoded = [prompt.encoded(plan.encoder) for prompt in prompts]
    plan.encoder.warn_of_losses()
    if any(prompt.later_turns or prompt.settings.stop for prompt in prompts):
        terminal.note("warning: only first turns are compared, and stop strings are not applied")
    pair = plan.load()
    points = [
        plan.options | x for x in grid if pair.draft.is_model or needs_bridge or not x["mixture_weight"]
    ]
    pair.draft.check(pair.model)  # now, and not after the baselines have run

    cases = []
    for each in encoded:
        sampling = {name: x for name, x in each.settings.given.items() if name in SAMPLING}
        cases.append((list(each.ids), sampling | {"do_sample": True, "max_new_tokens": each.budget}))
    decoding = Decoding(pair.model, pair.tokenizer, pair.draft)
    comparison, field = Comparison(decoding, cases, args.seed), list(decoding.methods(points))
    keywords = {  # of `fast_generate`, by label
        x.label: point
        | {"tree_size": x.options.tree_size or 0, "verify_window_size": x.options.verify_window_size}
        for x, point in zip(field[-len(points) :], points, strict=True)
    }
    record: dict[str, Any] = plan.provenance | {"environment": (machine := environment(pair.model))}
    settings = record["settings"] | plan.settings().given
    record["settings"] = {name: x for name, x in settings.items() if name not in grid[0] and x is not None}
    record["prompts"] = [prompt.content for prompt in prompts]
    try:
        for number, method in enumerate(field, 1):
            with tqdm(total=len(cases), desc=f"[{number}/{len(field)}] {method.label}", unit="prompt") as bar:
                try:
                    comparison.run(method, bar.update)
                except Exception as error:  # transformers turns down many pairs, each in its own way
                    if method.is_ours or number == 1:
                        raise
                    bar.close()
                    terminal.note(f"warning: {method.label} is left out, since it fails: {error}")
            if args.output is not None:
                report.write_json(
                    args.output, record | {"results": _results(comparison, keywords, pair.tokenizer)}
                )
    finally:
        if comparison.results:
            weights = arguments.as_flags(
                {name: x for name, x in settings.items() if "quantize" in name and x}
            )
            about = ", ".join(filter(None, (machine["device"], machine["dtype"], weights)))
            print(f"prompts: {len(cases)}, one at a time; {about}\n")
            print(comparison.table())
    print(f"\n{_advice(comparison, keywords, pair.draft.is_model)}")


def _results(comparison: "Comparison", keywords: dict[str, Any], tokenizer: Any) -> list[dict[str, Any]]:
    return [
        asdict(row)
        | {
            "arguments": keywords.get(method.label, {}),
            "answers": [
                {
                    "completion": tokenizer.decode(a.tokens, skip_special_tokens=True),
                    "tokens": len(a.tokens),
                    "seconds": a.seconds,
                }
                for a in answers
            ],
        }
        for method, row, answers in comparison.results
    ]


def _advice(comparison: "Comparison", keywords: dict[str, Any], has_drafter: bool) -> str:
    best, row = comparison.fastest_exact()
    if not best.is_ours:
        return f"Nothing exact is faster here than transformers' {best.label}."
    lead = f"The fastest exact setting, at {row.speed_up:.2f} times generate()'s speed, on these weights:"
    if best.label not in keywords:
        return f"{lead} no drafts.\n  baselines.autoregressive_generate(model, **inputs)"
    listed = ", ".join(f"{name}={value!r}" for name, value in keywords[best.label].items())
    call = f"fast_generate(model, **inputs, {'draft_model=draft, ' * has_drafter}{listed})"
    return f"{lead}\n  {call}\n  {arguments.as_flags(keywords[best.label])}"
