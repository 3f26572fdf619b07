"""`poebridge quantize`: round a target once, and save it."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import presets
from ..config import FORMATS
from ..models.checkpoints import destination
from . import terminal
from .arguments import ADAPTER_HELP, DTYPES

TERMINATED = 143  # what a shell reports for SIGTERM


def add_parser(subparsers: Any) -> None:
    about = "round a target's weights and save them as compressed-tensors, so that later loads are quick"
    parser = subparsers.add_parser("quantize", help=about, description=about)
    add = parser.add_argument
    add("--target", required=True, metavar="NAME", help=f"a hub name, a folder, or '{presets.TOY}'")
    add("--adapter", metavar="NAME", help=ADAPTER_HELP)
    add("--quantize", required=True, choices=[x for x in FORMATS if x != "none"], help="the weights' format")
    add("--output", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    add("--overwrite", action="store_true", help="replace a checkpoint there, if it holds nothing else")
    add("--dtype", choices=DTYPES, help="of the norms and the cache (default: auto, the checkpoint's)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    name = presets.target_path(args.target)
    destination.check(args.output, Path(name), args.overwrite, "--overwrite")
    from ..models.checkpoints.checkpoint import Checkpoint
    from ..models.checkpoints.loading import load_with_tokenizer
    from . import downloads

    terminal.quiet_libraries()
    if notice := downloads.notice([args.target]):
        terminal.note(notice)
    if Checkpoint(name, args.adapter).is_quantized:
        raise ValueError(f"{args.target} is quantised already: give it to the other commands as it is")
    model, tokenizer = load_with_tokenizer(
        name, "cpu", args.dtype, quantize=args.quantize, adapter=args.adapter
    )
    with _unwinding_on_sigterm():
        model.save_pretrained(args.output, overwrite=args.overwrite, tokenizer=tokenizer)
    size = sum(file.stat().st_size for file in args.output.iterdir())
    terminal.note(f"saved {size / 1e6:,.1f} MB in {args.output}")
    return 0


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that the unfinished files are removed, as they are after Ctrl-C."""
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
