"""Why a request gets no answer."""

import logging
import traceback
from typing import Any

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def of(fault: Exception) -> ApiError:
    """Of an unforeseen one, only the place is logged: its message could quote a prompt."""
    if isinstance(fault, ApiError):
        return fault
    place = traceback.extract_tb(fault.__traceback__)[-1]
    log.error("a request failed with %s at %s:%s", type(fault).__name__, place.filename, place.lineno)
    return ApiError(500, f"the request failed with {type(fault).__name__}")


def busy() -> ApiError:
    return ApiError(503, "the server's queue is full: try again later", "server_busy")


def stopping() -> ApiError:
    return ApiError(503, "the server is shutting down", "server_stopping")
