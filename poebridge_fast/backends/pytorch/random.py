"""The counter-based uniforms of `poebridge_kernels.sampling.uniforms`, bit for bit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Purpose
from poebridge_kernels.outputs import Uniforms


def _signed(constant: int) -> int:
    return constant - 2**64


def _shift(z: Any, bits: int) -> Any:
    """A logical right shift, since torch has no unsigned 64-bit arithmetic."""
    return (z >> bits) & (2 ** (64 - bits) - 1)


def _fold(key: Any, counter: Any) -> Any:
    """Output number `counter` of the SplitMix64 generator whose state is `key`."""
    z = key + (counter + 1) * _signed(0x9E3779B97F4A7C15)
    z = (z ^ _shift(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _shift(z, 31)


def keys_of(seeds: Sequence[int], streams: Sequence[int]) -> np.ndarray:
    """The int64 key of each seed and stream, which are unsigned."""
    seed, stream = (np.array(each, dtype=np.uint64).view(np.int64) for each in (seeds, streams))
    return _fold(_fold(0, seed), stream)


def uniforms(keys: Tensor, passes: Tensor, positions: Tensor, candidates: int, window: int) -> Uniforms:
    arange = partial(torch.arange, device=keys.device)
    values = uniform_values(arange, keys, passes, positions, candidates, window)
    return Uniforms._make((each.double() + 0.5) * 2.0**-52 for each in values)


def uniform_values(
    arange: Callable[[int], Any], keys: Any, passes: Any, positions: Any, candidates: int, window: int
) -> tuple[Any, ...]:
    """The 52 bits of each field of `Uniforms`, from int64 arrays of torch's or of numpy's."""
    purpose, k, i = map(arange, (len(Purpose), candidates, window))
    places, passes = positions[:, None, None] + i, passes[:, None, None]
    streams = _fold(keys[:, None, None], passes + (passes < 0) * (places - passes))
    counters = (places << 16) + (passes >= 0) * k[:, None] * len(Purpose) + purpose[:, None, None, None]
    u = _shift(_fold(streams, counters), 12)
    return u[Purpose.DRAFT], u[Purpose.ACCEPT], u[Purpose.CORRECT, :, :, 0], u[Purpose.SELECT, :, 0, 0]
