"""`poebridge compare`, once its flags are checked: load the pair, run the contenders, and report."""

import argparse
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from ..engine.request import Request
from ..evaluation import report
from ..evaluation.comparison import Comparison
from ..evaluation.contenders import contenders
from ..evaluation.environment import environment
from ..models.pair import check_pair
from . import arguments, terminal
from .plan import Plan
from .prompts import Prompt
from .runner import Runner
from .settings import from_flags

_SAMPLING = (*arguments.SETTINGS, "do_sample")


def compare(args: argparse.Namespace, prompts: list[Prompt], grid: list[dict[str, Any]]) -> None:
    """Results are saved after each contender, so a stop loses only the one in hand."""
    plan = Plan(args)
    encoded = [plan.encoder(prompt) for prompt in prompts]
    plan.encoder.warn_of_losses()
    if any(prompt.later_turns or prompt.settings.get("stop") for prompt in prompts):
        terminal.note("warning: only first turns are compared, and stop strings are not applied")
    runner = plan.load()
    fixed = {
        name: x for name, x in encoded[0].settings.items() if name in arguments.OPTIONS and name != "seed"
    }
    points = [fixed | point for point in grid]
    for point in points:
        options = runner.draft.options(runner.model.device, **point)
        point["tree_size"], point["verify_window_size"] = options.tree_size or 0, options.verify_window_size
        for each in encoded:  # now, and not after the baselines have run
            check_pair(
                runner.model, runner.draft, Request([each.ids], each.settings["max_new_tokens"], options)
            )

    cases = [
        (each.ids, {name: x for name, x in each.settings.items() if name in _SAMPLING}) for each in encoded
    ]
    comparison = Comparison(runner.model, runner.tokenizer, cases, args.seed)
    record: dict[str, Any] = plan.provenance | {"environment": (machine := environment(runner.model))}
    settings = record["settings"] | from_flags(args)
    record["settings"] = {name: x for name, x in settings.items() if name not in grid[0] and x is not None}
    record["prompts"] = [prompt.content for prompt in prompts]
    field = list(contenders(runner.model, runner.tokenizer, runner.draft, points))
    try:
        for number, contender in enumerate(field, 1):
            with tqdm(
                total=len(cases), desc=f"[{number}/{len(field)}] {contender.label}", unit="prompt"
            ) as bar:
                try:
                    comparison.run(contender, bar.update)
                except Exception as error:  # transformers turns down many pairs, each in its own way
                    if contender.is_ours or number == 1:
                        raise
                    bar.close()
                    terminal.note(f"warning: {contender.label} is left out, since it fails: {error}")
            if args.output is not None:
                report.write_json(args.output, record | {"results": _results(comparison, runner)})
    finally:
        if comparison.results:
            weights = arguments.as_flags(
                {name: x for name, x in settings.items() if "quantize" in name and x}
            )
            about = ", ".join(filter(None, (machine["device"], machine["dtype"], weights)))
            print(f"prompts: {len(cases)}, one at a time; {about}\n")
            print(comparison.table())
    print(f"\n{_advice(comparison)}")


def _results(comparison: Comparison, runner: Runner) -> list[dict[str, Any]]:
    return [
        asdict(row)
        | {
            "arguments": contender.arguments,
            "answers": [
                {
                    "completion": runner.tokenizer.decode(a.tokens, skip_special_tokens=True),
                    "tokens": len(a.tokens),
                    "seconds": a.seconds,
                }
                for a in answers
            ],
        }
        for contender, row, answers in comparison.results
    ]


def _advice(comparison: Comparison) -> str:
    best, row = comparison.fastest_exact()
    if not best.is_ours:
        return f"Nothing exact is faster here than transformers' {best.label}."
    lead = f"The fastest exact setting, at {row.speed_up:.2f} times generate()'s speed, on these weights:"
    if not best.arguments:
        return f"{lead} no drafter.\n  baselines.autoregressive_generate(model, **inputs)"
    keywords = ", ".join(f"{name}={value!r}" for name, value in best.arguments.items())
    call = f"fast_generate(model, **inputs, draft_model=draft, {keywords})"
    return f"{lead}\n  {call}\n  {arguments.as_flags(best.arguments)}"
