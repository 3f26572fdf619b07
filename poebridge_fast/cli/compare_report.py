"""`poebridge compare`, once its flags are checked: load the pair, run the contenders, and report."""

import argparse
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from ..answering.loaded_pair import LoadedPair
from ..batch.prompts import FilePrompt
from ..config import SAMPLING
from ..evaluation import report
from ..evaluation.comparison import Comparison
from ..evaluation.contenders import contenders
from ..evaluation.environment import environment
from ..models.drafters.lookup import LOOKUP
from . import arguments, terminal
from .plan import plan_of

_COMPARABLE = (
    *SAMPLING,
    "do_sample",
    "system_prompt",
    "chat_template_kwargs",
    "stop",
)  # of a record's settings


def compare(
    args: argparse.Namespace,
    defaults: dict[str, Any],
    prompts: list[FilePrompt],
    grid: list[dict[str, Any]],
    needs_bridge: bool,
) -> None:
    """Results are saved after each contender, so a stop loses only the one in hand."""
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
    points = [plan.options | x for x in grid if pair.draft or needs_bridge or not x["mixture_weight"]]
    for point in points:
        options = (pair.draft or LOOKUP).options(pair.model.device, **point)
        point["tree_size"], point["verify_window_size"] = options.tree_size or 0, options.verify_window_size
    (pair.draft or LOOKUP).check(pair.model)  # now, and not after the baselines have run

    cases = []
    for each in encoded:
        sampling = {name: x for name, x in each.settings.given.items() if name in SAMPLING}
        cases.append((list(each.ids), sampling | {"do_sample": True, "max_new_tokens": each.budget}))
    comparison = Comparison(pair.model, pair.tokenizer, cases, args.seed)
    record: dict[str, Any] = plan.provenance | {"environment": (machine := environment(pair.model))}
    settings = record["settings"] | plan.settings().given
    record["settings"] = {name: x for name, x in settings.items() if name not in grid[0] and x is not None}
    record["prompts"] = [prompt.content for prompt in prompts]
    field = list(contenders(pair.model, pair.tokenizer, pair.draft, points))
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
                report.write_json(args.output, record | {"results": _results(comparison, pair)})
    finally:
        if comparison.results:
            weights = arguments.as_flags(
                {name: x for name, x in settings.items() if "quantize" in name and x}
            )
            about = ", ".join(filter(None, (machine["device"], machine["dtype"], weights)))
            print(f"prompts: {len(cases)}, one at a time; {about}\n")
            print(comparison.table())
    print(f"\n{_advice(comparison, pair)}")


def _results(comparison: Comparison, pair: LoadedPair) -> list[dict[str, Any]]:
    return [
        asdict(row)
        | {
            "arguments": contender.arguments,
            "answers": [
                {
                    "completion": pair.tokenizer.decode(a.tokens, skip_special_tokens=True),
                    "tokens": len(a.tokens),
                    "seconds": a.seconds,
                }
                for a in answers
            ],
        }
        for contender, row, answers in comparison.results
    ]


def _advice(comparison: Comparison, pair: LoadedPair) -> str:
    best, row = comparison.fastest_exact()
    if not best.is_ours:
        return f"Nothing exact is faster here than transformers' {best.label}."
    lead = f"The fastest exact setting, at {row.speed_up:.2f} times generate()'s speed, on these weights:"
    if not best.arguments:
        return f"{lead} no drafts.\n  baselines.autoregressive_generate(model, **inputs)"
    keywords = ", ".join(f"{name}={value!r}" for name, value in best.arguments.items())
    call = f"fast_generate(model, **inputs, {'draft_model=draft, ' * bool(pair.draft)}{keywords})"
    return f"{lead}\n  {call}\n  {arguments.as_flags(best.arguments)}"
