"""The routes."""

import time
from collections.abc import Sequence

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from . import apis
from .access_log import AccessLog
from .answerer import Answerer
from .apis import error_response, json_response
from .errors import ApiError
from .guard import Guard
from .metrics import Metrics
from .reader import Reader


def build(
    answerer: Answerer,
    reader: Reader,
    metrics: Metrics,
    context: int,
    key: str | None,
    origins: Sequence[str],
) -> FastAPI:
    app, card = (
        FastAPI(openapi_url=None, redirect_slashes=False),
        (reader.names[0], context, int(time.time())),
    )
    for path in apis.BY_PATH:
        app.router.add_route(path, answerer, ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models(http: Request) -> Response:
        api = apis.spoken_by(http.scope)
        return json_response(api.model_list(api.model_card(*card)))

    @app.get("/v1/models/{name:path}")
    async def model(http: Request, name: str) -> Response:
        reader.check_model(name)
        return json_response(apis.spoken_by(http.scope).model_card(*card))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(http: Request, error: ApiError) -> Response:
        return error_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(apis.BY_PATH)}; and GET /v1/models, /health and /metrics"
        return error_response(
            http.scope, ApiError(error.status_code, f"{error.detail}. The routes are {routes}")
        )

    app.add_middleware(Guard, key=key, origins=origins)
    if origins:  # outside the guard, since a preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(AccessLog, routes=[*apis.BY_PATH, "/v1/models"])
    return app
