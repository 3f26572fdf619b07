"""Why a request gets no answer. Each API writes that in its own form."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

from ..answering.encoder import TooLongError

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Around the reading of a request, where these errors are the client's."""
    try:
        yield
    except TooLongError as error:
        raise ApiError(400, str(error), "context_length_exceeded") from error
    except RecursionError as error:
        raise ApiError(400, "the request is nested too deeply") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise ApiError(400, str(error)[:1000]) from error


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
