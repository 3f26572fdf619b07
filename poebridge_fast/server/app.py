"""The routes, and one request's way from its body to the worker and back."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..answering.loaded_pair import LoadedPair
from . import errors
from .errors import ApiError
from .guard import Guard
from .metrics import Metrics
from .request import Reader
from .response import Answer
from .worker import Choice, Job, Update, Worker

MAX_BODY = 8 * 2**20  # bytes
LARGE_BODY = 2**16  # from which it is read apart from small ones
BODY_SECONDS = 30.0  # for it to arrive
READER_SECONDS = 120.0  # after which a client that has stopped reading its stream counts as gone
KEEP_ALIVE_SECONDS = 5.0  # of silence in a stream
_GONE = 499  # the usual status for a request whose client has left
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx


class Completions:
    """Answers both kinds of request. It holds at most `most_open` at a time, from their first byte on."""

    def __init__(
        self, reader: Reader, pair: LoadedPair, worker: Worker, metrics: Metrics, most_open: int
    ) -> None:
        self._reader, self._pair, self._worker, self._metrics = reader, pair, worker, metrics
        self._room = most_open
        # Reading happens in threads, so that it holds up no stream. Slow kinds of it have their own.
        self._threads, self._for_large, self._for_schemas = (ThreadPoolExecutor(n) for n in (4, 2, 2))

    async def serve(self, is_chat: bool, scope: Scope, receive: Receive, send: Send) -> None:
        self._room, status = self._room - 1, 200
        try:
            if self._room < 0:
                raise errors.busy()
            status = await self._answer(is_chat, Request(scope, receive), send)
        except ClientDisconnect:
            status = _GONE
        except Exception as fault:
            status = (error := errors.of(fault)).status
            await _error_response(error)(scope, receive, send)
        finally:
            self._room += 1
            self._metrics.responses.labels(status).inc()

    async def _answer(self, is_chat: bool, http: Request, send: Send) -> int:
        """When its client leaves, it is cancelled, with any of its reading that has not begun."""
        began, body = time.perf_counter(), await _body(http)
        work = asyncio.create_task(self._respond(body, is_chat, began, http, send))
        leaving = asyncio.ensure_future(http.receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            leaving.cancel()

    async def _respond(self, body: bytes, is_chat: bool, began: float, http: Request, send: Send) -> int:
        loop, (answer, choices) = asyncio.get_running_loop(), await self._read(body, is_chat)
        inbox: asyncio.Queue[list[Update] | Exception] = asyncio.Queue()

        def deliver(news: list[Update] | ApiError) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, since its last client has left
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        self._worker.submit(job := Job(choices, deliver, began))
        try:
            if answer.streams:
                return await _stream(answer, inbox, send)
            async for _ in _chunks(answer, inbox):
                pass
            whole = await loop.run_in_executor(self._threads, answer.whole)
            await Response(whole, media_type="application/json")(http.scope, http.receive, send)
            return 200
        finally:
            self._worker.cancel(job)

    async def _read(self, body: bytes, is_chat: bool) -> tuple[Answer, list[Choice]]:
        run = asyncio.get_running_loop().run_in_executor
        threads = self._threads if len(body) < LARGE_BODY else self._for_large
        request = await run(threads, self._reader.read, body, is_chat)
        threads = self._for_schemas if any(each.has_schemas for each in request.prompts) else threads
        choices = await run(threads, self._reader.choices, request)
        return Answer(request, self._reader.names[0], self._pair), choices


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


async def _chunks(
    answer: Answer, inbox: asyncio.Queue[list[Update] | Exception]
) -> AsyncIterator[list[Any] | None]:
    """Each round's, or None after a silence."""
    while not answer.is_whole:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                updates = await inbox.get()
        except TimeoutError:
            yield None
            continue
        if isinstance(updates, Exception):
            raise updates
        yield [chunk for update in updates for chunk in answer.add(update)]


async def _stream(answer: Answer, inbox: asyncio.Queue[list[Update] | Exception], send: Send) -> int:
    """Server-sent events. Once they have begun, an error can only be one of them. Return its status."""

    async def write(text: str, more: bool = True) -> None:
        try:
            async with asyncio.timeout(READER_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError as error:
            raise ClientDisconnect from error

    headers = {"Content-Type": "text/event-stream; charset=utf-8"} | _STREAM_HEADERS
    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})
    try:
        await write(_events(answer.first_chunks()))
        async for chunks in _chunks(answer, inbox):
            await write(": keep-alive\n\n" if chunks is None else _events(chunks))
        status, last = 200, answer.last_chunks()
    except ClientDisconnect:
        raise
    except Exception as fault:
        status, last = (error := errors.of(fault)).status, [error.body()]
    await write(f"{_events(last)}data: [DONE]\n\n", more=False)
    return status


def _events(chunks: Iterable[Any]) -> str:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)


def _json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half a character from the request."""
    return Response(json.dumps(body), status, headers, "application/json")


def _error_response(error: ApiError) -> Response:
    return _json_response(error.body(), error.status, {"Retry-After": "1"} if error.status == 503 else None)


class _Endpoint:
    """A route that speaks ASGI itself, so that it can stream and watch for a disconnect within one `try`."""

    def __init__(self, completions: Completions, is_chat: bool) -> None:
        self._serve = partial(completions.serve, is_chat)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def build(
    completions: Completions,
    reader: Reader,
    metrics: Metrics,
    context: int,
    key: str | None,
    origins: Sequence[str],
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.add_route("/v1/chat/completions", _Endpoint(completions, is_chat=True), ["POST"])  # type: ignore[arg-type]
    app.router.add_route("/v1/completions", _Endpoint(completions, is_chat=False), ["POST"])  # type: ignore[arg-type]
    card = {"object": "model", "created": int(time.time()), "owned_by": "poebridge", "max_model_len": context}

    @app.get("/v1/models")
    async def models() -> Response:
        return _json_response({"object": "list", "data": [{"id": reader.names[0]} | card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        reader.check_model(name)
        return _json_response({"id": reader.names[0]} | card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return _json_response({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return _error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions and /v1/completions; GET /v1/models, /health and /metrics"
        return _error_response(ApiError(error.status_code, f"{error.detail}. The routes are {routes}"))

    app.add_middleware(Guard, key=key, origins=origins)
    if origins:  # outside the guard, since a preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app
