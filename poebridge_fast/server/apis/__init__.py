"""The APIs. Each reads a body into a `Request`, and writes a reply's events and errors in its own form."""

import json

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from ..errors import ApiError
from .completions import ChatCompletion, TextCompletion
from .exchange import Exchange
from .messages import MessageExchange
from .responses import ResponseExchange

COUNTING = "/v1/messages/count_tokens"
BY_PATH: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": ResponseExchange,
    "/v1/messages": MessageExchange,
    COUNTING: MessageExchange,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def spoken_by(scope: Scope) -> type[Exchange]:
    """The API of a request to any path."""
    is_anthropics = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    return BY_PATH.get(scope["path"], MessageExchange if is_anthropics else ChatCompletion)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half a character from the request."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(scope: Scope, error: ApiError) -> Response:
    return json_response(spoken_by(scope).error_body(error), error.status, _ERROR_HEADERS.get(error.status))
