"""`poebridge sweep`: accuracy against speed over a grid of settings."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checks import naming
from ..config import MAX_CANDIDATES, OPTIONS, SELECTIONS, Options
from ..evaluation.methods import BASELINES, LADDERS, Method, grid
from ..evaluation.report import Result
from . import arguments, evaluate
from .defaults import SCORING

WEIGHTS = (0.3, 0.6, 0.9)
SWEPT = ("mixture_weight", "n_parallel_samples", "verify_window_size", "tree_size", "selection")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "sweep",
        help="plot accuracy against speed over a grid of settings",
        description="Score every combination of the grid's values on an lm-eval task, and plot accuracy "
        "against speed. With no task named: the bundled toy pair on its held-out problems.",
        conflict_handler="resolve",  # the grid's flags replace the shared ones that take one value
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("sweep.json"),
        metavar="FILE",
        help="a new JSON file for the results; the plot goes beside it as .png (default: %(default)s)",
    )
    group = parser.add_argument_group("grid", "Each takes several values.")
    evaluate.add_shared_arguments(parser)

    def add(flag: str, default: list[Any] | str, meaning: str, **options: Any) -> None:
        """A default that depends on the drafter is given in words."""
        stated, values = (default, None) if isinstance(default, str) else (_listed(default), default)
        text = f"{meaning} (default: {stated})"
        group.add_argument(flag, default=values, help=text, **{"nargs": "+", **options})

    weights, depth = f"{_listed(WEIGHTS)}; 0 with no drafter", SCORING["verify_window_size"]
    add("--mixture-weight", weights, "the drafter's share in the bridge", type=float, metavar="w")
    add("--n-parallel-samples", [1, 4], "candidates in a round", type=int, metavar="K")
    add("--verify-window-size", depth, "positions in a round, or 'auto'", type=arguments.size, metavar="W")
    add("--tree-size", SCORING["tree_size"], "rows of one tree; 0 is K windows", type=int, metavar="N")
    add("--ladder", ["mixed"], "whether the candidates' temperatures rise", choices=LADDERS)
    add("--selection", ["resample"], "how the winner is chosen", choices=SELECTIONS)
    baselines = "target speculative; a masked drafter: all"
    add(
        "--baselines",
        baselines,
        f"any of {_listed(BASELINES)}, or none",
        choices=BASELINES,
        nargs="*",
        metavar="NAME",
    )
    parser.set_defaults(run=run)


def _listed(values: Sequence[Any]) -> str:
    return " ".join(map(str, values))


def run(args: argparse.Namespace) -> int:
    picture = args.output.with_suffix(".png")
    if picture == args.output:
        raise ValueError("--output names the JSON file; the plot goes beside it")
    arguments.check_new_file(picture)
    evaluate.require("matplotlib")

    def draw(results: Sequence[Result], title: str) -> None:
        from ..evaluation import plot

        with naming(picture):
            plot.figure(results, title).savefig(picture)

    return evaluate.compare(args, methods(args), draw)


def methods(args: argparse.Namespace) -> list[Method]:
    kind, defaults = evaluate.drafter_of(args)
    if args.mixture_weight is None:
        args.mixture_weight = [0.0] if kind == "lookup" else WEIGHTS
    windows = args.verify_window_size or [defaults.get("verify_window_size", Options.verify_window_size)]
    tree_sizes = args.tree_size or [defaults.get("tree_size", 0)]
    given = arguments.given(args) | {"verify_window_size": windows, "tree_size": tree_sizes}
    for values in itertools.product(*(given[name] for name in SWEPT)):
        arguments.check({**given, **dict(zip(SWEPT, values, strict=True)), "n_low_temp_samples": 1})
    fixed = arguments.given(args, tuple(name for name in OPTIONS if name not in SWEPT))
    base = Options(
        n_parallel_samples=MAX_CANDIDATES, **fixed
    )  # the grid cuts n_low_temp_samples down to each K
    points = grid(
        base,
        weights=args.mixture_weight,
        candidates=args.n_parallel_samples,
        windows=windows,
        tree_sizes=tree_sizes,
        ladders=args.ladder,
        selections=args.selection,
        greedy=args.temperature == 0,
    )
    alone = replace(
        base,
        n_parallel_samples=1,
        n_low_temp_samples=1,
        verify_window_size=windows[0],
        tree_size=tree_sizes[0],
    )
    baselines = evaluate.runnable(args.baselines, BASELINES, kind)
    return [*(Method.named(name, alone, args.tokens_per_step) for name in baselines), *points]
