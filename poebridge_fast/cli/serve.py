"""`poebridge serve`: its flags, and the checks that need neither torch nor a model."""

import argparse
import importlib.util
import os
import re
from typing import Any

from .. import checks
from ..answering.settings import OPEN_BUDGET
from . import arguments

KEY_VARIABLE = "POEBRIDGE_API_KEY"
MAX_SLOTS = 1024


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve a model through OpenAI's and Anthropic's APIs",
        usage="%(prog)s --target NAME [--draft NAME] [options]",
        description="Serve a model through OpenAI's and Anthropic's APIs. The sampling and prompting flags "
        "are defaults, which a request can override. Without --max-new-tokens, a chat's answer may fill the "
        "context, and /v1/completions makes 16 tokens.",
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs --api-key (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"the key that clients must send (default: ${KEY_VARIABLE})")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from here use it, such as http://localhost:3000; may be repeated (default: none)",
    )
    add(
        "--served-model-name",
        action="append",
        default=[],
        metavar="NAME",
        help="another name for the model; may be repeated, and the first is listed (default: the target's)",
    )
    add("--any-model-name", action="store_true", help="answer to every name, since agents send their own")
    add("--batch-size", type=int, metavar="N", help="answers at a time (default: 8, or what memory holds)")
    add(
        "--max-context",
        type=int,
        metavar="N",
        help="tokens of a prompt with its answer (default: the target's limit, or what memory holds)",
    )
    add(
        "--max-queue", type=int, default=256, metavar="N", help="answers that may wait (default: %(default)s)"
    )
    add(
        "--grace",
        type=float,
        default=25,
        metavar="SECONDS",
        help="after SIGTERM or Ctrl-C, for the open requests to finish (default: %(default)s)",
    )
    arguments.add_prompting_arguments(parser)
    arguments.add_model_arguments(parser)
    arguments.add_decoding_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    arguments.check_pair_flags(args)
    checks.integer("--port", args.port, 0, 65535)
    checks.integer("--max-queue", args.max_queue, 0)
    checks.number("--grace", args.grace, 0)
    if args.batch_size is not None:
        checks.integer("--batch-size", args.batch_size, 1, MAX_SLOTS)
    if args.max_context is not None:
        checks.integer("--max-context", args.max_context, 16)
    for origin in args.allow_origin:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise ValueError(f"--allow-origin {origin} is not one origin, such as http://localhost:3000")
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise ValueError(f"--api-key or ${KEY_VARIABLE} is empty, or has spaces or letters outside ASCII")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ImportError("poebridge serve needs the extra 'serve': in a clone, pip install \".[serve]\"")
    from ..server import lifecycle
    from .plan import plan_of

    service = lifecycle.Service(
        key,
        args.allow_origin,
        args.served_model_name,
        args.any_model_name,
        args.batch_size,
        args.max_context,
        args.max_queue,
        args.grace,
    )
    with lifecycle.bound(args.host, args.port, key) as listener:
        return lifecycle.serve(plan_of(args, budget=OPEN_BUDGET), listener, service)
