"""The `poebridge` command: picks the subcommand, and turns whatever goes wrong into one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..checks import naming
from . import chat, compare, doctor, evaluate, generate, quantize, serve, sweep, terminal

COMMANDS = (generate, chat, serve, compare, evaluate, sweep, quantize, doctor)
FAILED, BAD_USAGE = 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        terminal.note(f"error: {message} (see {self.prog} --help)")
        self.exit(BAD_USAGE)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="poebridge", description="Speculative decoding for transformers models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with terminal.noting():
            warnings.filterwarnings("ignore", "CUDA initialization")  # see `devices.why_no_gpu`
            code = _run(argv)
        with naming("standard output"):
            sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten()
        return PIPE_CLOSED
    except Exception as error:
        if sys.flags.dev_mode:  # PYTHONDEVMODE=1 shows the traceback
            raise
        terminal.note(f"error: {_describe(error)}")
        _drop_unwritten()
        return FAILED


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:  # --help, --version or bad usage
        return int(stop.code or 0)
    return args.run(args)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | TypeError | RuntimeError | OSError | ImportError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error} (PYTHONDEVMODE=1 shows the traceback)"


def _drop_unwritten() -> None:
    """Python flushes again as it exits, and would complain of a stream that takes no more."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
