"""From the flags to a running server, and its end."""

import argparse
import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from ..answering import settings
from ..answering.encoder import OPEN_BUDGET
from ..cli import arguments, terminal
from ..cli.plan import Plan
from ..config import Options
from ..engine.sequence import Sequence
from ..host.batcher import Sizes
from . import app, capacity
from .guard import is_loopback
from .metrics import Metrics
from .request import Reader
from .worker import Worker

IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep one, so that they close it first
LAST_WORDS_SECONDS = 3  # after the grace, for the errors to be sent


def serve(args: argparse.Namespace, key: str | None) -> int:
    """The engine keeps the main thread, since a second team of OpenMP threads would slow both."""
    if key is None and not is_loopback(args.host):
        raise ValueError(f"--host {args.host} can be reached from other machines, so it needs --api-key")
    with _bound(args.host, args.port) as listener:
        plan = Plan(args, budget={"max_new_tokens": OPEN_BUDGET})
        own, pair = plan.encoder, plan.load()
        slots, context = capacity.choose(
            pair, pair.options(plan.settings), own.positions, args.batch_size, args.max_context
        )
        encoder, metrics = own.live(context, pair.switches), Metrics()
        has_budget = args.max_new_tokens is not None
        reader = Reader(encoder, arguments.given(args, settings.PROMPTING), _names(args, plan), has_budget)
        with contextlib.suppress(ValueError):  # such a tokenizer is refused only schemas and logprobs
            _ = pair.vocabulary  # now, and not while a request waits

        def probe(**given: float) -> tuple[Sequence, Options]:
            own = {"max_new_tokens": 2, "min_new_tokens": 0} | given
            inputs = pair.read(encoder.plain([0, 0], own, "the probe"))
            return inputs.sequences[0], inputs.workload.options

        with pair.batching(plan.settings, Sizes(slots, context, temperature=1)) as batcher:
            probes = [probe(), probe(temperature=0), probe(temperature=1, top_p=0.9)]
            batcher.warm_up([sequence for sequence, _ in probes], probes[0][1], context)
            worker = Worker(batcher, metrics, held := slots + args.max_queue, probe)
            worker.check()
            while worker.is_checking:
                worker.turn()
            completions = app.Completions(reader, pair, worker, metrics, held)
            http = _Http(
                app.build(completions, reader, metrics, context, key, args.allow_origin), listener, args.grace
            )
            with http.running():
                host, port, *_ = listener.getsockname()
                terminal.note(
                    f"serving {reader.names[0]} at http://{f'[{host}]' if ':' in host else host}:{port}/v1, "
                    f"{slots} at a time, with a context of {context} tokens"
                )
                while http.is_alive() and time.monotonic() < http.deadline:
                    worker.turn()
                worker.is_closed, end = True, time.monotonic() + LAST_WORDS_SECONDS
                while http.is_alive() and time.monotonic() < end:
                    worker.turn()
    if http.signal is None:
        raise RuntimeError("the HTTP server has stopped by itself")
    if http.signal == signal.SIGINT:
        raise KeyboardInterrupt
    return 0


class _Http(threading.Thread):
    """uvicorn. At a signal it stops listening, and it ends with its last request, which has a `deadline`."""

    def __init__(self, api: FastAPI, listener: socket.socket, grace: float) -> None:
        super().__init__(daemon=True)
        config = uvicorn.Config(
            api,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        self._server, self._listener, self._grace = uvicorn.Server(config), listener, grace
        self.signal: int | None = None
        self.deadline = math.inf

    def run(self) -> None:
        self._server.run([self._listener])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = {
            number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            self.start()
            while self.is_alive() and not self._server.started:
                time.sleep(0.01)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        """A second one ends the grace."""
        self.deadline = min(self.deadline, time.monotonic() + self._grace * (self.signal is None))
        self.signal, self._server.should_exit = self.signal or number, True


@contextlib.contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Bound before the weights load, so that a port in use is refused at once. It listens only later."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)  # by the protocol, asyncio knows to set TCP_NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from error
    with listener:
        yield listener


def _names(args: argparse.Namespace, plan: Plan) -> list[str]:
    """The first is the one that it lists."""
    target = plan.names[1]
    return [*args.served_model_name, target, os.path.basename(os.path.normpath(target))]
