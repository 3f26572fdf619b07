"""`poebridge chat`: its flags, and the checks that need neither torch nor a model."""

import argparse
from typing import Any

from . import arguments


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "chat",
        help="talk to a model in the terminal",
        usage="%(prog)s --target NAME [--draft NAME] [options]",
        description="Talk to a model in the terminal. Ctrl-C ends an answer, and Ctrl-D the chat. "
        "Without --max-new-tokens, an answer may fill the context.",
    )
    arguments.add_prompting_arguments(parser, template_is_optional=False)
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser)
    parser.set_defaults(run=run, no_chat_template=False)


def run(args: argparse.Namespace) -> int:
    arguments.check_pair_flags(args)
    from .conversation import converse

    converse(args)
    return 0
