"""Noticing logits processors that keep state. They are right only if called once for each token, in order."""

import functools
import inspect
import itertools
from collections import deque
from typing import Any

import numpy as np
import torch
import transformers

from .. import compat

# generate() builds these from its settings. Some fill a cache on their first call, which changes no result.
_STATELESS = (transformers.NoBadWordsLogitsProcessor, transformers.SequenceBiasLogitsProcessor)
DEPTH, BREADTH = 3, 32  # how far a snapshot looks, so that it stays cheap beside a tokenizer or a model
MOST_ENTRIES = 2**20  # of an array whose values are compared


def name_of(processor: Any) -> str:
    return getattr(processor, "__qualname__", type(processor).__name__)


def snapshot(processor: Any) -> Any:
    """Differs from an earlier one if the processor has changed its attributes, or what it closes over."""
    return None if type(processor) in _STATELESS else _snapshot(processor, DEPTH)


def _snapshot(x: Any, depth: int) -> Any:
    if x is None or isinstance(x, int | float | str | np.generic | itertools.count):
        return repr(x)
    if isinstance(x, torch.Tensor):
        version = compat.version(x)
        is_read = x.numel() <= (MOST_ENTRIES if version is None else BREADTH)
        return x.shape, version, is_read and _bytes_of(x)
    if isinstance(x, np.ndarray):
        return x.shape, x.size <= MOST_ENTRIES and x.tobytes()
    if inspect.ismethod(x):
        return _snapshot(x.__self__, depth)
    if inspect.isfunction(x):
        parts: Any = inspect.getclosurevars(x).nonlocals.values()
    elif isinstance(x, functools.partial):
        parts = (x.func, *x.args, *x.keywords.values())
    elif isinstance(x, dict | list | tuple | set | deque):
        parts = x.values() if isinstance(x, dict) else x
    else:
        state: Any = object.__getstate__(x)  # its attributes, and beside them any slots
        parts = [
            part
            for group in (state if isinstance(state, tuple) else [state])
            for part in (group or {}).values()
        ]
    looks = depth > 0 and (depth == DEPTH or len(parts) <= BREADTH)
    return type(x), len(parts), looks and [_snapshot(part, depth - 1) for part in parts]


def _bytes_of(x: torch.Tensor) -> bytes:
    flat = x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()
