"""`poebridge eval`: accuracy and speed of each method on one task. `poebridge sweep` builds on this."""

import argparse
import importlib.util
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from .. import checks, config
from ..answering.settings import Settings
from ..config import OPTIONS, Options
from ..evaluation import report
from ..evaluation.methods import FIXED_TREE, METHODS, Method, tree_defaults
from ..presets import NO_DRAFTER, PRESETS, SAMPLING, TOY, TOY_BLOCK, Setup
from . import arguments, terminal, torchrun
from .defaults import SCORING


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "eval",
        help="compare the methods' accuracy and speed on an lm-eval task",
        description="Compare the methods' accuracy and speed on an lm-eval task. "
        "With no task named: the bundled toy pair on its held-out problems.",
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        metavar="NAME",
        help=f"any of {', '.join(METHODS)} (default: all that the drafter can do)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="a new JSON file for the results")
    add_shared_arguments(parser)
    parser.set_defaults(run=run)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("task")
    either = group.add_mutually_exclusive_group().add_argument
    either("--preset", choices=PRESETS, help="a task with its models and prompts (default: toy)")
    either("--task", metavar="NAME", help="any lm-eval task or group that generates text")
    add = group.add_argument
    add("--include-path", type=Path, metavar="FOLDER", help="where your own task's YAML is")
    add("--metric", metavar="NAME", help="the metric or filter to show (default: the task's first)")
    add("--limit", type=int, metavar="N", help="problems from each task (default: the preset's, else all)")
    add("--batch-size", type=int, metavar="N", help="problems in a call (default: 1; 20 for toy)")
    add(
        "--num-fewshot",
        type=int,
        metavar="N",
        help="worked examples in each prompt (default: the preset's, else the task's)",
    )
    add("--system-prompt", metavar="TEXT", help="goes before each prompt (default: the preset's)")
    add("--chat-template", action=argparse.BooleanOptionalAction, help="use the target's (default: on)")
    add("--tokens-per-step", type=int, default=2, metavar="N", help="of the drafter alone (default: 2)")
    add("--allow-code-execution", action="store_true", help="let the task run the code that models write")
    arguments.add_model_arguments(parser, has_presets=True)
    arguments.add_decoding_arguments(parser, SCORING)
    parser.set_defaults(seed=0, chat_template_args=None)


def run(args: argparse.Namespace) -> int:
    arguments.check(arguments.given(args))
    kind, defaults = drafter_of(args)
    options = Options(**defaults | arguments.given(args, OPTIONS))
    names = runnable(args.methods, METHODS, kind)
    return compare(args, [Method.named(name, options, args.tokens_per_step) for name in names])


def drafter_of(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Its kind, and that kind's `tree_defaults`. For a target alone, this fills in `args.draft`."""
    arguments.check_model_flags(args)
    has_preset = args.preset is not None or (args.task is None and args.target in (None, TOY))
    if args.draft is None and (has_preset or args.target is None):  # every preset's is masked
        return "masked", {}
    from .. import devices
    from ..models.drafters.lookup import LOOKUP
    from . import drafter_choice

    if args.draft is None:  # a drafter that nobody asked for must not turn thinking off
        (args.draft, drafter, _), args.chat_template_args = drafter_choice.choose(args, args.target), {}
    else:
        drafter = drafter_choice.DrafterConfig.named(args.draft, args.target)
    weights = args.mixture_weight if isinstance(args.mixture_weight, list) else [args.mixture_weight or 0]
    if args.draft == NO_DRAFTER:
        with arguments.by_flag():
            LOOKUP.options(mixture_weight=max(weights))
    device = devices.choose(args.device, "--device").type
    return drafter.spec.kind, tree_defaults(drafter.defaults((device, device), FIXED_TREE))


def runnable(named: Sequence[str] | None, default: Sequence[str], kind: str) -> Sequence[str]:
    barred = [] if kind == "masked" else ["drafter", *(["bridge-k1", "bridge"] * (kind == "lookup"))]
    if refused := [name for name in named or () if name in barred]:
        needed = "a masked drafter" if refused[0] == "drafter" else "a drafter"
        found = f"--draft is {NO_DRAFTER}" if kind == "lookup" else f"--draft is a {kind} one"
        raise ValueError(f"the method {refused[0]!r} needs {needed}, but {found}")
    return [name for name in default if name not in barred] if named is None else named


def compare(
    args: argparse.Namespace,
    methods: Sequence[Method],
    draw: Callable[[Sequence[report.Result], str], None] | None = None,
) -> int:
    """Score each method and print the table. Results are saved and drawn after each, so a stop loses one."""
    methods = list({method.label: method for method in methods}.values())
    setup = _setup(args)
    sampling = {**SAMPLING, **Settings(**arguments.given(args, config.SAMPLING)).given}
    sampling.pop("max_new_tokens", None)  # the setup holds it
    if args.output is not None:
        arguments.check_new_file(args.output)
    require("lm_eval", "accelerate")

    from ..evaluation import runner, tasks
    from ..evaluation.environment import environment
    from ..evaluation.harness import PoeBridgeLM

    terminal.quiet_libraries()
    logging.getLogger("lm_eval.api.task").setLevel(logging.ERROR)  # it advises on flags of lm-eval's command
    loaded = tasks.load(setup.task, args.include_path, args.allow_code_execution)
    runner.configure(loaded, setup, sampling)
    assert setup.target is not None
    draft = setup.draft if any(method.uses_drafter for method in methods) else None
    lm = PoeBridgeLM(
        setup.target,
        draft,
        method=methods[0].name,
        batch_size=setup.batch_size,
        chat_template_args=args.chat_template_args,
        **arguments.given(args, ("dtype", "draft_dtype", "quantize", "draft_quantize", "adapter")),
        **_places(args, (setup.target,) if draft is None else (draft, setup.target)),
    )
    if setup.chat_template and not lm.tokenizer.chat_template:
        raise ValueError(f"{setup.target} has no chat template; pass --no-chat-template")
    if setup.limit is not None and setup.limit < lm.world_size:
        raise ValueError(
            f"--limit {setup.limit} leaves some of the {lm.world_size} processes with no problem"
        )

    machine = environment(lm.model, "lm-eval") | {"processes": lm.world_size}
    record = {"setup": asdict(setup), "sampling": sampling, "environment": machine}
    record |= arguments.given(args, ("quantize", "draft_quantize", "adapter"))
    results: list[report.Result] = []
    try:
        for number, method in enumerate(methods, 1):
            if lm.rank == 0:
                terminal.note(f"[{number}/{len(methods)}] {method.label}")
            if (result := runner.score(lm, method, loaded, setup, args.metric)) is None:
                continue
            results.append(result)
            title = (
                f"{setup.task}: {result.problems} problems, {result.metric.removesuffix(',none')}, "
                f"batch size {setup.batch_size}, {machine['device']}"
            )
            if args.output is not None:
                report.save(args.output, record, results)
            if draw is not None:
                draw(results, title)
    finally:
        if results:
            print(terminal.printable(f"{title}\n\n{report.table(results)}"))
    if lm.world_size > 1:
        lm.accelerator.end_training()  # closes the process group
    return 0


def _places(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """The model's `device` and `draft_device`. Models that cannot fit are refused."""
    from .. import devices
    from .placement import place

    if torchrun.launched():  # accelerate gives each process one device, so there is only the fit to check
        place(args, names, torchrun.local_rank(), len(devices.gpus()) or 1)
        return arguments.given(args, ("device", "draft_device"))
    placed = place(args, names)
    draft, target = placed[0].device, placed[-1].device
    return {"device": target, "draft_device": None if draft == target else draft}


def require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"this command needs {module}: pip install '.[eval]' in the project's clone")


def _setup(args: argparse.Namespace) -> Setup:
    base = PRESETS[args.preset or "toy"] if args.task is None else Setup(args.task)
    setup = replace(base, **arguments.given(args, tuple(field.name for field in fields(Setup))))
    if setup.target is None:
        raise ValueError("--task needs --target")
    for name, low in (("limit", 1), ("batch_size", 1), ("num_fewshot", 0)):
        if (value := getattr(setup, name)) is not None:
            checks.integer(f"--{name.replace('_', '-')}", value, low)
    if (
        args.task is None
        and args.preset is None
        and {setup.draft, setup.target} - {TOY, TOY_BLOCK, NO_DRAFTER}
    ):
        terminal.note(
            "warning: no --task or --preset was given, so these models are scored on the toy pair's "
            f"problems, with up to {setup.max_new_tokens} new tokens"
        )
    return setup
