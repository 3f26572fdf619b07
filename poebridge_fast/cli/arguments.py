"""The flags that subcommands share. Each defaults to None, which means "not given"."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..answering.settings import NAMES, Settings
from ..chat import chats
from ..config import FORMATS, OPTIONS, SAMPLING, SETTINGS, TARGET_FORMATS, Options
from ..presets import NO_DRAFTER, TOY, TOY_BLOCK
from . import defaults

DTYPES = ("auto", "float32", "bfloat16", "float16")
TARGET_HELP = f"the target: a hub name, a folder, a GGUF file, owner/repo:Q4_K_M, or the bundled '{TOY}'"
ADAPTER_HELP = "a LoRA, which is merged into the target before any rounding"


def add_model_arguments(parser: argparse.ArgumentParser, has_presets: bool = False) -> None:
    add = parser.add_argument_group("models").add_argument
    draft = "the preset's, else " * has_presets + f"the target's known drafter, else {NO_DRAFTER}"
    add(
        "--draft",
        metavar="NAME",
        help=f"the drafter: a hub name, a folder, the bundled '{TOY}' or '{TOY_BLOCK}', or "
        f"'{NO_DRAFTER}' for the lookup alone (default: {draft})",
    )
    add("--target", metavar="NAME", help=TARGET_HELP)
    add("--adapter", metavar="NAME", help=ADAPTER_HELP)
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--draft-device", metavar="DEVICE", help="the drafter's (default: as --device)")
    add("--dtype", choices=DTYPES, help="auto is the checkpoint's (default: auto)")
    add("--draft-dtype", choices=DTYPES, help="the drafter's (default: as --dtype)")
    add(
        "--quantize",
        choices=TARGET_FORMATS,
        help="round the target's weights: int8 and int4 run on a CPU or a GPU, and fp8 on a recent "
        "NVIDIA GPU; lossless rounds nothing, and speeds up bfloat16 on some CPUs (default: none)",
    )
    add(
        "--draft-quantize",
        choices=FORMATS,
        help="the drafter's (default: int4 on a CPU, but none for a masked drafter; none on a GPU)",
    )


def add_prompting_arguments(parser: argparse.ArgumentParser, template_is_optional: bool = True) -> Any:
    """Returns their group."""
    add = (group := parser.add_argument_group("prompting")).add_argument
    if template_is_optional:
        add("--no-chat-template", action="store_true", help="give the target the prompt as it is")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the target's own")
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
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(
        f"""{text} is not a JSON object such as '{{"enable_thinking": false}}'"""
    )


def add_decoding_arguments(parser: argparse.ArgumentParser, stated: defaults.Stated = defaults.LIVE) -> None:
    for title, settings, about in (
        ("drafting", OPTIONS, "The flags for candidates apply only above w=0."),
        ("sampling", SAMPLING, None),
    ):
        group = parser.add_argument_group(title, about)
        for name, (kind, meaning, _, _, takes_auto) in settings.items():
            form: dict[str, Any] = {
                "type": size if takes_auto else kind,
                "metavar": "N" if kind is int else "X",
            }
            if kind not in (int, float):
                form = {"action": argparse.BooleanOptionalAction} if kind is bool else {"choices": kind}
            if meaning is not None:
                meaning += "; or 'auto'" * takes_auto + f" (default: {stated[name]})"
                group.add_argument(f"--{name.replace('_', '-')}", help=meaning, **form)


def size(text: str) -> int | str:
    """An argparse type for a number or 'auto'."""
    return text if text == "auto" else int(text)


def given(args: argparse.Namespace, names: Iterable[str] = SETTINGS) -> dict[str, Any]:
    """The decoding flags that were given, as keyword arguments of `fast_generate`."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def settings(args: argparse.Namespace) -> Settings:
    return Settings(**given(args, NAMES))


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


def check_pair_flags(args: argparse.Namespace) -> None:
    """For a command that runs one pair with one set of decoding flags."""
    if args.adapter is not None and args.target is None:
        raise ValueError("--adapter needs --target; or give the adapter as --target, if it names its base")
    if args.draft is not None and args.target is None:
        raise ValueError("--draft needs --target")
    check_model_flags(args)
    check(given(args))


def check_model_flags(args: argparse.Namespace) -> None:
    if args.draft == NO_DRAFTER and (
        names := list(given(args, ("draft_device", "draft_dtype", "draft_quantize")))
    ):
        raise ValueError(f"--{names[0].replace('_', '-')} has no meaning with --draft {NO_DRAFTER}")


def check_new_file(path: Path) -> None:
    if path.exists():
        raise ValueError(f"{path} exists already; remove it or choose another --output")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written: {path.parent} is not a writable folder")


def check(arguments: dict[str, Any]) -> None:
    """Refuse decoding arguments that are out of range, by their flags' names, without importing torch."""
    with by_flag():
        Options(**{name: value for name, value in arguments.items() if name in OPTIONS})
        Settings(**{name: value for name, value in arguments.items() if name in SAMPLING})


@contextlib.contextmanager
def by_flag() -> Iterator[None]:
    """An error that begins with a setting's name gets its flag's."""
    try:
        yield
    except ValueError as error:
        name, _, complaint = str(error).partition(" ")
        raise ValueError(f"--{name.replace('_', '-')} {complaint}") from error
