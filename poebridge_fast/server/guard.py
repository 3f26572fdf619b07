"""Who may reach the API. It comes before everything else, and reads no body."""

import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .apis import error_response
from .errors import ApiError


def is_loopback(host: str | None) -> bool:
    """By its spelling alone, since a name's address can change."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    """It keeps out web pages, which can send requests even to loopback.

    A browser names the page's origin. A page that has rebound its own name to this address gives that name as
    the host instead. That needs no check if there is a key, which the page lacks.
    """

    def __init__(self, app: ASGIApp, key: str | None, origins: Sequence[str]) -> None:
        self._app, self._key, self._origins = app, key, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (error := self._refusal(scope["path"], Headers(scope=scope))) is None:
            return await self._app(scope, receive, send)
        await error_response(scope, error)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if any(origin not in self._origins for origin in headers.getlist("origin")):
            return ApiError(
                403, "web pages may not use this server, unless --allow-origin names their origin"
            )
        if self._key is None:
            if not is_loopback(_host_name(headers.get("host", ""))):
                return ApiError(
                    403, "without --api-key, the server must be addressed as localhost or 127.0.0.1"
                )
        elif path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            keys = [headers.get("x-api-key", ""), given if scheme.lower() == "bearer" else ""]
            if not any(secrets.compare_digest(x.strip().encode("latin-1"), self._key.encode()) for x in keys):
                message = "send the server's key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'"
                return ApiError(401, message, "invalid_api_key")
        return None


def _host_name(header: str) -> str | None:
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None
