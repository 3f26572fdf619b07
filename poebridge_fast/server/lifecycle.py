"""From a plan to a running server, and its end."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from ..answering.plan import Plan
from ..answering.settings import OPEN_BUDGET, Settings
from ..config import Options
from ..engine.sequence import Sequence
from . import app, capacity
from .answerer import Answerer
from .guard import is_loopback
from .metrics import Metrics
from .reader import Reader
from .worker import Worker

log = logging.getLogger(__name__)
HEADER_SECONDS = 30.0  # for a request's headers to arrive
IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep one, so that they close it first
LAST_WORDS_SECONDS = 3  # after the grace, for the errors to be sent


@dataclass(frozen=True)
class Service:
    """The server's own flags. None leaves a size to the free memory."""

    key: str | None
    origins: list[str]  # of the web pages that may use it
    aliases: list[str]  # other names for the model
    takes_any_name: bool
    slots: int | None
    context: int | None
    max_queue: int
    grace: float  # seconds after a signal, for the open requests to finish


def serve(plan: Plan, listener: socket.socket, service: Service) -> int:
    """The engine keeps the main thread, since a second team of OpenMP threads would slow both."""
    encoder, pair, metrics = plan.encoder, plan.load(), Metrics()
    options, target = pair.options(plan.options), plan.target.name
    slots, context, pool = room = capacity.choose(
        pair, options, encoder.positions, service.slots, service.context
    )
    names = [*service.aliases, target, os.path.basename(os.path.normpath(target))]  # it lists the first
    reader, live = Reader(plan, pair, room, names, service.takes_any_name), encoder.live(context)
    with contextlib.suppress(ValueError):  # such a tokenizer is refused only schemas and logprobs
        _ = pair.vocabulary  # now, and not while a request waits

    def probe(**given: Any) -> tuple[Sequence, Options]:
        own = Settings(max_new_tokens=2, min_new_tokens=0, **given)
        return pair.sequence(live.read_plain([0, 0], own, "the probe"), options), options

    with pair.batching(options, room.sizes) as batcher:
        probes = [probe(), probe(temperature=0), probe(temperature=1, top_p=0.9)]
        batcher.warm_up([sequence for sequence, _ in probes], options, context)
        batcher.submit(*probe())  # so that an engine that cannot run stops the start
        while batcher:
            batcher.step()
        worker = Worker(batcher, metrics, held := slots + service.max_queue)
        answerer = Answerer(reader, pair, worker, metrics, held)
        api = app.build(answerer, reader, metrics, context, service.key, service.origins)
        with (http := _Http(api, listener, service.grace)).running():
            host, port, *_ = listener.getsockname()
            sharing = "" if pool is None else f" and room for {pool} in all"
            log.info(
                f"serving {names[0]} at http://{f'[{host}]' if ':' in host else host}:{port}/v1, "
                f"{slots} at a time, with a context of {context} tokens{sharing}; {_defaults(plan)}"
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


def _defaults(plan: Plan) -> str:
    own = plan.defaults | plan.flags
    names = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]
    names += ["max_new_tokens"] * (own.max_new_tokens != OPEN_BUDGET)
    listed = ", ".join(f"{name} {getattr(own, name):g}" for name in names)
    return f"defaults: {'greedy unless a request asks to sample, ' * (own.do_sample is False)}{listed}"


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn limits only the wait for a request's first byte, and only after an earlier response."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._time_headers(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_headers(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._time_headers(False)

    def _time_headers(self, are_awaited: bool) -> None:
        if are_awaited and self._timer is None:
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif not are_awaited and self._timer is not None:
            self._timer.cancel()
            self._timer = None


class _Http(threading.Thread):
    """uvicorn. At a signal it stops listening, and it ends with its last request, which has a `deadline`."""

    def __init__(self, api: FastAPI, listener: socket.socket, grace: float) -> None:
        super().__init__(daemon=True)
        config = uvicorn.Config(
            api,
            http=_Connection,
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
def bound(host: str, port: int, key: str | None) -> Iterator[socket.socket]:
    """Bound before the weights load, so that a port in use is refused at once. It listens only later."""
    if key is None and not is_loopback(host):
        raise ValueError(f"--host {host} can be reached from other machines, so it needs --api-key")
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
