"""The counter-based uniforms of `poebridge_kernels.sampling.uniforms`, bit for bit."""

from collections.abc import Callable
from functools import partial
from typing import Any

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


def uniforms(
    seed: Tensor, passes: Tensor | None, positions: Tensor, candidates: int, window: int
) -> Uniforms:
    values = uniform_values(
        partial(torch.arange, device=seed.device), seed, passes, positions, candidates, window
    )
    return Uniforms._make((each.double() + 0.5) * 2.0**-52 for each in values)


def uniform_values(
    arange: Callable[[int], Any], seed: Any, passes: Any, positions: Any, candidates: int, window: int
) -> tuple[Any, ...]:
    """The 52 bits of each field of `Uniforms`, from int64 arrays of torch's or of numpy's."""
    rows, purpose, k, i = map(arange, (len(positions), len(Purpose), candidates, window))
    places = positions[:, None, None] + i
    key = _fold(_fold(0, seed), rows)[:, None, None]
    streams = _fold(key, places if passes is None else passes[:, None, None])
    counters = (places << 16) + k[:, None] * len(Purpose) + purpose[:, None, None, None]
    u = _shift(_fold(streams, counters), 12)
    return u[Purpose.DRAFT], u[Purpose.ACCEPT], u[Purpose.CORRECT, :, :, 0], u[Purpose.SELECT, :, 0, 0]
