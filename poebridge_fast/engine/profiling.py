"""Named ranges for `torch.profiler`."""

import contextlib

import torch

_NO_RANGE = contextlib.nullcontext()


def record_function(name: str) -> contextlib.AbstractContextManager[object]:
    """PyTorch's own would cost a CPU's round half a millisecond, even with no profiler running."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _NO_RANGE
