"""Why a request gets no answer."""

from typing import Any


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def busy() -> ApiError:
    return ApiError(503, "the server's queue is full: try again later", "server_busy")


def stopping() -> ApiError:
    return ApiError(503, "the server is shutting down", "server_stopping")
