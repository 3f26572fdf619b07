"""The flags that subcommands share. Each defaults to None, which means "not given"."""

import argparse
from dataclasses import fields
from typing import Any

from ..config import ATTENTIONS, BACKENDS, BOUNDS, SELECTIONS, Options, check_settings
from ..presets import TOY

DTYPES = ("auto", "float32", "bfloat16", "float16")
OPTIONS = tuple(field.name for field in fields(Options))
SETTINGS = tuple(name for name in BOUNDS if name not in OPTIONS)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    add("--draft", metavar="NAME", help=f"the drafter: a hub name, a folder, or '{TOY}' for the bundled one")
    add("--target", metavar="NAME", help=f"the target: a hub name, a folder, or '{TOY}' for the bundled one")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--draft-device", metavar="DEVICE", help="the drafter's (default: as --device)")
    add("--dtype", choices=DTYPES, help="auto is the checkpoint's (default: auto on a GPU, float32 on a CPU)")
    add("--draft-dtype", choices=DTYPES, help="the drafter's (default: as --dtype)")


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("PoE-Bridge", "The paper's settings are in brackets.").add_argument
    add(
        "--mixture-weight",
        type=float,
        metavar="w",
        help="the drafter's share in the bridge; 0 is exact [0.3]",
    )
    add("--n-parallel-samples", type=int, metavar="K", help="candidates in a round [4]")
    add(
        "--verify-window-size",
        type=window,
        metavar="W",
        help="positions in a round, or 'auto'; a tree's greatest depth [32]",
    )
    add("--tree-size", type=int, metavar="N", help="score one tree of N rows a round; 0 is K windows [0]")
    add("--max-lookahead", type=int, metavar="N", help="the most masks in a drafter pass [256]")
    add("--high-temperature", type=float, metavar="T", help="the last candidate's; 0 for no rise [0.7]")
    add("--n-low-temp-samples", type=int, metavar="N", help="candidates that use --temperature [1]")
    add("--anneal-temp", action=argparse.BooleanOptionalAction, help="the others rise evenly [on]")
    add("--kv-window", type=int, metavar="N", help="cache the drafter's text but for N tokens [no cache]")
    add("--selection", choices=SELECTIONS, help="how the winner is chosen [resample]")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--backend", choices=BACKENDS, help="auto is Triton on a GPU and PyTorch elsewhere")
    add("--attention", choices=ATTENTIONS, help="the decoder's attention kernel")

    add = parser.add_argument_group("sampling", "As in transformers' generate().").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="the token budget")
    add("--min-new-tokens", type=int, metavar="N", help="no end of text before this many")
    add("--temperature", type=float, metavar="T", help="0 is greedy [0.2]")
    add("--top-p", type=float, metavar="P", help="1 is off [0.95]")
    add("--top-k", type=int, metavar="N", help="0 is off [0]")
    add("--min-p", type=float, metavar="P", help="0 is off [0]")
    add("--repetition-penalty", type=float, metavar="X", help="1 is off [1]")


def window(text: str) -> int | str:
    """An argparse type for --verify-window-size."""
    return text if text == "auto" else int(text)


def given(args: argparse.Namespace, names: tuple[str, ...] = OPTIONS + SETTINGS) -> dict[str, Any]:
    """The decoding flags that were given, as keyword arguments of `fast_generate`."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def check(arguments: dict[str, Any]) -> None:
    """Refuse decoding arguments that are out of range, by their flags' names, without importing torch."""
    try:
        Options(**{name: value for name, value in arguments.items() if name in OPTIONS})
        check_settings(**{name: value for name, value in arguments.items() if name in SETTINGS})
    except ValueError as error:
        name, _, complaint = str(error).partition(" ")
        raise ValueError(f"--{name.replace('_', '-')} {complaint}") from error
