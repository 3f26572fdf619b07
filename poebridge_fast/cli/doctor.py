"""`poebridge doctor`: what will run on this machine, and whether it is right."""

import argparse
import platform
from importlib import metadata
from typing import Any

from .. import __version__
from ..config import BACKENDS


def add_parser(subparsers: Any) -> None:
    about = "print versions and the path that will run, and check it against the reference"
    parser = subparsers.add_parser("doctor", help=about, description=about)
    parser.add_argument("--device", help="default: the first GPU, else the CPU")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.set_defaults(run=run)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def run(args: argparse.Namespace) -> int:
    import torch

    from .. import backends
    from ..models.loading import placement
    from ..selfcheck import machine

    print(f"{'poebridge_fast':<16}{__version__}\n{'python':<16}{platform.python_version()}")
    for package in ("torch", "triton", "transformers", "flash-attn"):
        print(f"{package:<16}{_version(package)}")
    device = placement(args.device, None)[0]
    on_gpu = device.type == "cuda"
    described = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}" if on_gpu else str(device)
    print(f"{'device':<16}{described}")
    backend = backends.choose(args.backend, device).name
    captures = on_gpu and backend == "triton"
    path = (
        "Triton kernels in CUDA graphs"
        if captures
        else "Triton's interpreter"
        if backend == "triton"
        else "PyTorch"
    )
    print(f"{'path':<16}{path}\n", flush=True)

    failed = False
    for name, check, applies in (
        ("sampling equals the reference", machine.sampling, True),
        ("trees equal the reference", machine.trees, True),
        ("greedy output equals generate()'s", machine.greedy, True),
        ("graphs equal eager", machine.replay, captures),
    ):
        try:
            if applies:
                check(device, backend)
            print(f"ok       {name}" if applies else f"skipped  {name}: this path has no graphs", flush=True)
        except Exception as error:  # a failed compile is a finding too
            failed = True
            print(f"FAILED   {name}: {' '.join(str(error).split()) or type(error).__name__}", flush=True)
    return int(failed)
