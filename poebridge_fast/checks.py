"""Checks whose errors name the argument, or the file."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any


def integer(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    _within(name, value, low, high)


def number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    _within(name, value, low, high)


def token_ids(name: str, value: Any, alone: bool) -> None:
    """A collection of ids; with `alone`, a single id will do as well."""
    ids = plain(value)
    ids = [ids] if alone and isinstance(ids, int) else ids
    if not isinstance(ids, Iterable) or not all(isinstance(plain(i), int) for i in ids):
        raise TypeError(f"{name} must be {'a token id or ' * alone}a list of token ids, not {value!r}")


def functions(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise TypeError(f"{name} must be a list of callables, not {value!r}")


def plain(value: Any) -> Any:
    """numpy's and torch's numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


@contextlib.contextmanager
def naming(file: str | os.PathLike[str]) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say where."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(file)
        raise


def _within(name: str, value: Any, low: float, high: float) -> None:
    if not low <= value <= high or value == math.inf:
        bounds = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
