"""The flags that subcommands share. Each defaults to None, which means "not given"."""

import argparse
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..config import ATTENTIONS, BACKENDS, BOUNDS, FORMATS, SELECTIONS, Options, check_settings
from ..presets import TOY, TOY_BLOCK
from . import chats
from .records import parsed

DTYPES = ("auto", "float32", "bfloat16", "float16")
OPTIONS = tuple(field.name for field in fields(Options))
SETTINGS = tuple(name for name in BOUNDS if name not in OPTIONS)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    add(
        "--draft",
        metavar="NAME",
        help=f"the drafter: a hub name, a folder, or the bundled '{TOY}' or '{TOY_BLOCK}'",
    )
    add("--target", metavar="NAME", help=f"the target: a hub name, a folder, or '{TOY}' for the bundled one")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--draft-device", metavar="DEVICE", help="the drafter's (default: as --device)")
    add("--dtype", choices=DTYPES, help="auto is the checkpoint's (default: auto)")
    add("--draft-dtype", choices=DTYPES, help="the drafter's (default: as --dtype)")
    add(
        "--quantize",
        choices=FORMATS,
        help="round the target's weights: int8 or int4 on a CPU (default: none)",
    )
    add(
        "--draft-quantize",
        choices=FORMATS,
        help="the drafter's (default: int4 for a causal or block drafter on a CPU, else none)",
    )


def add_prompting_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns their group."""
    add = (group := parser.add_argument_group("prompting")).add_argument
    add("--no-chat-template", action="store_true", help="give the target the prompt as it is")
    add("--system-prompt", metavar="TEXT", help="the system message of every chat")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""the chat template's arguments, such as '{"enable_thinking": false}'""",
    )
    return group


def add_input_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns their group."""
    add = (group := parser.add_argument_group("prompt files")).add_argument
    add("--input", metavar="FILE", help="JSON Lines, a JSON array, CSV, or a prompt a line; - is stdin")
    add(
        "--prompt-field",
        action="append",
        metavar="NAME",
        help='the field or column to send, if not "prompt" or "messages"; repeat it to join several',
    )
    add(
        "--last-assistant", choices=chats.LAST_ASSISTANT, help="what to do where a chat ends on the assistant"
    )
    return group


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := parsed(text), dict):
        raise argparse.ArgumentTypeError(
            f"""{text} is not a JSON object such as '{{"enable_thinking": false}}'"""
        )
    return value


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    about = "The paper's settings are in brackets. A block or causal drafter defaults to an exact auto tree."
    add = parser.add_argument_group("PoE-Bridge", about).add_argument
    add(
        "--mixture-weight",
        type=float,
        metavar="w",
        help="the drafter's share in the bridge; 0 is exact [0.3]",
    )
    add("--n-parallel-samples", type=int, metavar="K", help="candidates in a round [4]")
    add(
        "--verify-window-size",
        type=size,
        metavar="W",
        help="positions in a round, or 'auto'; a tree's greatest depth [32]",
    )
    add(
        "--tree-size", type=size, metavar="N", help="rows of each round's tree, or 'auto'; 0 is K windows [0]"
    )
    add("--max-lookahead", type=int, metavar="N", help="the most masks in a drafter pass [256]")
    add("--high-temperature", type=float, metavar="T", help="the last candidate's; 0 for no rise [0.7]")
    add("--n-low-temp-samples", type=int, metavar="N", help="candidates that use --temperature [1]")
    add("--anneal-temp", action=argparse.BooleanOptionalAction, help="the others rise evenly [on]")
    add("--kv-window", type=int, metavar="N", help="cache the drafter's text but for N tokens [no cache]")
    add("--selection", choices=SELECTIONS, help="how the winner is chosen [resample]")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--backend", choices=BACKENDS, help="auto is Triton on a GPU and native on a CPU")
    add("--attention", choices=ATTENTIONS, help="the decoder's attention kernel")

    add = parser.add_argument_group("sampling", "As in transformers' generate().").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="the token budget")
    add("--min-new-tokens", type=int, metavar="N", help="no end of text before this many")
    add("--temperature", type=float, metavar="T", help="0 is greedy [0.2]")
    add("--top-p", type=float, metavar="P", help="1 is off [0.95]")
    add("--top-k", type=int, metavar="N", help="0 is off [0]")
    add("--min-p", type=float, metavar="P", help="0 is off [0]")
    add("--repetition-penalty", type=float, metavar="X", help="1 is off [1]")


def size(text: str) -> int | str:
    """An argparse type for a number or 'auto'."""
    return text if text == "auto" else int(text)


def given(args: argparse.Namespace, names: tuple[str, ...] = OPTIONS + SETTINGS) -> dict[str, Any]:
    """The decoding flags that were given, as keyword arguments of `fast_generate`."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def as_flags(options: dict[str, Any]) -> str:
    """The reverse of `given`."""
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        flags.append(f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag} {value}")
    return " ".join(flags)


def check_input_flags(args: argparse.Namespace) -> None:
    """Refuse those that have no meaning without a prompt file."""
    if args.input is None:
        for name in given(args, ("batch_size", "prompt_field", "last_assistant")):
            raise ValueError(f"--{name.replace('_', '-')} needs --input")


def check_new_file(path: Path) -> None:
    if path.exists():
        raise ValueError(f"{path} exists already; remove it or choose another --output")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written: {path.parent} is not a writable folder")


def check(arguments: dict[str, Any]) -> None:
    """Refuse decoding arguments that are out of range, by their flags' names, without importing torch."""
    try:
        Options(**{name: value for name, value in arguments.items() if name in OPTIONS})
        check_settings(**{name: value for name, value in arguments.items() if name in SETTINGS})
    except ValueError as error:
        name, _, complaint = str(error).partition(" ")
        raise ValueError(f"--{name.replace('_', '-')} {complaint}") from error
