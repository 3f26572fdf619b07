"""One request's way from its body to the worker and back."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..answering.loaded_pair import LoadedPair
from . import apis, errors
from .access_log import GONE, Record
from .apis.exchange import Exchange
from .errors import ApiError
from .metrics import Metrics
from .reader import Reader
from .request import Json, fields_of
from .worker import Job, Update, Worker

MAX_BODY = 8 * 2**20  # bytes
LARGE_BODY = 2**16  # from which it is read apart from small ones
BODY_SECONDS = 30.0  # for it to arrive
READER_SECONDS = 120.0  # after which a client that has stopped reading its stream counts as gone
KEEP_ALIVE_SECONDS = 5.0  # of silence in a stream
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx

T = TypeVar("T")
Inbox = asyncio.Queue[list[Update] | ApiError]


class Answerer:
    """The route of every API. It holds at most `most_open` requests at a time, from their first byte on.

    It speaks ASGI itself, so that it can stream and watch for a disconnect within one `try`.
    """

    def __init__(
        self, reader: Reader, pair: LoadedPair, worker: Worker, metrics: Metrics, most_open: int
    ) -> None:
        self._reader, self._pair, self._worker, self._metrics = reader, pair, worker, metrics
        self._room = most_open
        # Reading happens in threads, so that it holds up no stream. Slow kinds of it have their own.
        self._threads, self._for_large, self._for_schemas = (ThreadPoolExecutor(n) for n in (4, 2, 2))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._room -= 1
        try:
            if self._room < 0:
                raise errors.busy()
            await self._answer(Request(scope, receive), send)
        except ClientDisconnect:
            scope["record"].status = GONE
        except Exception as fault:
            await apis.error_response(scope, errors.of(fault))(scope, receive, send)
        finally:
            self._room += 1
            self._metrics.responses.labels(scope["record"].status).inc()

    async def _answer(self, http: Request, send: Send) -> None:
        """When its client leaves, it is cancelled, with any of its reading that has not begun."""
        work = asyncio.create_task(self._respond(await _body(http), http, send))
        leaving = asyncio.ensure_future(http.receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            work.result()
        finally:
            work.cancel()
            leaving.cancel()

    async def _respond(self, body: bytes, http: Request, send: Send) -> None:
        reader, scope, record = self._reader, http.scope, http.scope["record"]
        threads = self._threads if len(body) < LARGE_BODY else self._for_large
        exchange = await _reading(threads, self._exchange, body, scope)
        if scope["path"] == apis.COUNTING:
            count = await _reading(threads, reader.count, exchange.request)
            return await apis.json_response({"input_tokens": count})(scope, http.receive, send)
        prompts = await _reading(threads, reader.prompts, exchange.request)
        await _reading(threads, exchange.begin, prompts)
        threads = self._for_schemas if any(each.has_schemas for each in prompts) else threads
        choices = await _reading(threads, reader.choices, exchange.request, prompts)
        loop, inbox = asyncio.get_running_loop(), Inbox()

        def deliver(news: list[Update] | ApiError) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, since its last client has left
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        self._worker.submit(job := Job(choices, deliver, record.began))
        record.exchange = exchange
        try:
            if exchange.request.streams:
                return await _stream(exchange, inbox, record, send)
            async for _ in _rounds(exchange, inbox, record):
                pass
            whole = await loop.run_in_executor(self._threads, exchange.whole)
            await Response(whole, media_type="application/json")(scope, http.receive, send)
        finally:
            self._worker.cancel(job)

    def _exchange(self, body: bytes, scope: Scope) -> Exchange:
        return apis.spoken_by(scope)(fields_of(body), self._reader.names[0], self._pair)


async def _reading(threads: ThreadPoolExecutor, step: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, errors.refusals()(step), *arguments)


async def _body(http: Request) -> bytes:
    body, size = bytearray(), int(http.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in http.stream():
                body += piece
                if max(size, len(body)) > MAX_BODY:
                    raise ApiError(413, f"the body is larger than the limit of {MAX_BODY} bytes")
    except TimeoutError as error:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS:g} seconds") from error
    return bytes(body)


async def _rounds(exchange: Exchange, inbox: Inbox, record: Record) -> AsyncIterator[list[Json] | None]:
    """Each round's events, or None after a silence."""
    while not exchange.is_whole:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                updates = await inbox.get()
        except TimeoutError:
            yield None
            continue
        if isinstance(updates, ApiError):
            raise updates
        events = [event for update in updates for event in exchange.add(update)]
        record.note_tokens()
        yield events


async def _stream(exchange: Exchange, inbox: Inbox, record: Record, send: Send) -> None:
    """Server-sent events. Once they have begun, an error can only be one of them."""

    async def write(text: str, more: bool = True) -> None:
        try:
            async with asyncio.timeout(READER_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError as error:
            raise ClientDisconnect from error

    headers = {"Content-Type": "text/event-stream; charset=utf-8"} | _STREAM_HEADERS
    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})
    error = None
    try:
        await write(exchange.written(exchange.first_events()))
        async for events in _rounds(exchange, inbox, record):
            await write(exchange.keep_alive() if events is None else exchange.written(events))
    except ClientDisconnect:
        raise
    except Exception as fault:
        record.status = (error := errors.of(fault)).status
    await write(exchange.written(exchange.last_events(error), is_last=True), more=False)
