"""One line for each request: its route, its status, its counts and its speed. Never any of its text."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .apis.exchange import Exchange

log = logging.getLogger(__name__)
GONE = 499  # the usual status for a request whose client has left
_POLLED = ("/health", "/metrics")  # they are logged only if they fail


@dataclass
class Record:
    """A route finds its own in `scope["record"]`."""

    began: float = field(default_factory=time.perf_counter)
    status: int = GONE  # a stream's can change after its headers have gone out
    exchange: Exchange | None = None  # once it has begun
    first: tuple[float, int] | None = None  # when its first tokens came, and how many

    def note_tokens(self) -> None:
        if self.first is None and self.exchange is not None:
            self.first = time.perf_counter(), self.exchange.usage.new

    def __str__(self) -> str:
        now = time.perf_counter()
        parts = [f"{self.status} in {now - self.began:.2f} s"]
        if self.exchange is not None:
            prompt, cached, new, _ = self.exchange.usage
            parts.append(f"{prompt} prompt tokens ({cached} cached), {new} new")
            if self.first is not None:
                then, early = self.first
                parts.append(f"the first after {then - self.began:.2f} s")
                parts += [f"then {(new - early) / (now - then):.1f} tokens/s"] * (new > early)
        return ", ".join(parts)


class AccessLog:
    """A path is the client's text too, so only the known `routes` are named."""

    def __init__(self, app: ASGIApp, routes: Collection[str]) -> None:
        self._app, self._routes = app, {*routes, *_POLLED}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, is_logged = scope["path"], False
        record = scope["record"] = Record()

        def write() -> None:
            nonlocal is_logged
            if not is_logged and not (path in _POLLED and record.status == 200):
                log.info("%s: %s", path if path in self._routes else "another path", record)
            is_logged = True

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            elif not message.get("more_body"):  # so the line is there once the client has its answer
                write()
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            write()
