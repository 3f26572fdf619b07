"""`poebridge doctor`: what will run on this machine, and whether it is right."""

import argparse
import platform
from importlib import metadata
from typing import Any

from .. import __version__, presets
from ..config import BACKENDS, FORMATS, OPTIONS, TARGET_FORMATS
from . import terminal
from .arguments import ADAPTER_HELP, DTYPES, given


def add_parser(subparsers: Any) -> None:
    about = "print versions and the path that will run, and check each drafter kind and weight format on it"
    parser = subparsers.add_parser("doctor", help=about, description=about)
    parser.add_argument(
        "--target", metavar="NAME", help="check this model instead, without weights, and suggest a drafter"
    )
    parser.add_argument("--adapter", metavar="NAME", help=ADAPTER_HELP)
    parser.add_argument("--draft", metavar="NAME", help="check it with this drafter")
    parser.add_argument("--dtype", choices=DTYPES, help="of that pair (default: auto, the checkpoint's)")
    parser.add_argument(
        "--quantize", choices=TARGET_FORMATS, help="the target's weight format (default: none)"
    )
    parser.add_argument(
        "--draft-quantize", choices=FORMATS, help="the drafter's (default: as in the other commands)"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument(
        "--backend", choices=BACKENDS, default="auto", help=f"{OPTIONS['backend'].help} (default: auto)"
    )
    parser.set_defaults(run=run)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def run(args: argparse.Namespace) -> int:
    if args.target is None and (flags := list(given(args, ("draft", "adapter", "dtype", "quantize")))):
        raise ValueError(f"--{flags[0]} needs --target")
    if args.draft_quantize is not None and args.draft in (None, presets.NO_DRAFTER):
        raise ValueError("--draft-quantize needs a drafter in --draft")
    import torch

    from poebridge_kernels.cpu import program

    from .. import backends, devices
    from ..models.checkpoints.loading import placement
    from ..selfcheck import machine
    from ..selfcheck.tolerance import Skipped

    print(f"{'poebridge_fast':<16}{__version__}\n{'python':<16}{platform.python_version()}")
    for package in ("torch", "triton", "transformers", "flash-attn"):
        print(f"{package:<16}{_version(package)}")
    device, dtype = placement(devices.choose(args.device, "--device"), args.dtype)
    on_gpu = device.type == "cuda"
    described = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}" if on_gpu else str(device)
    print(f"{'device':<16}{described}")
    if cause := devices.why_no_gpu():
        print(f"{'':<16}the GPU is unused: {cause}")
    backend = backends.choose(args.backend, device).name
    captures = on_gpu and backend == "triton"
    if backend == "native":
        others = ", ".join(program.INSTRUCTION_SETS)
        path = f"native kernels for {program.instruction_set()}; this CPU runs {others}"
    elif backend == "triton":
        path = "Triton kernels in CUDA graphs" if captures else "Triton's interpreter"
    else:
        path = "PyTorch"
    if not on_gpu and not backends.has_native():
        lost = (
            "The native kernels were not built. Without them decoding is several times slower,",
            "int8 and int4 are refused, and in half precision a drafter can change a greedy answer.",
            f"To get them, {backends.NATIVE_REMEDY}.",
        )
        path = f"\n{'':<16}".join((path, *lost))
    print(f"{'path':<16}{path}\n", flush=True)

    if args.target is not None:
        from ..selfcheck.pair import describe

        terminal.quiet_libraries()
        draft = None if args.draft == presets.NO_DRAFTER else args.draft
        lines, fits = describe(
            draft, args.target, device, dtype, captures, args.quantize, args.draft_quantize, args.adapter
        )
        print(terminal.printable("\n".join(f"{topic:<16}{text}" for topic, text in lines)))
        return int(not fits)

    failed = False
    for name, check in machine.checks(device, backend):
        try:
            verdict, detail = "ok", check(device, backend)
        except Skipped as reason:
            verdict, detail = "skipped", str(reason)
        except Exception as error:  # a failed compile is a finding too
            failed, verdict, detail = True, "FAILED", str(error) or type(error).__name__
        print(f"{verdict:<9}{name}{': ' + ' '.join(detail.split()) if detail else ''}", flush=True)
    return int(failed)
