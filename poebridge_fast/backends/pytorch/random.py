"""The counter-based uniforms of `poebridge_kernels.sampling.uniforms`, bit for bit."""

import torch
from torch import Tensor

from poebridge_kernels.layout import Purpose
from poebridge_kernels.outputs import Uniforms


def _signed(constant: int) -> int:
    return constant - 2**64


def _shift(z: Tensor, bits: int) -> Tensor:
    """A logical right shift, since torch has no unsigned 64-bit arithmetic."""
    return (z >> bits) & (2 ** (64 - bits) - 1)


def _fold(key: Tensor | int, counter: Tensor) -> Tensor:
    """Output number `counter` of the SplitMix64 generator whose state is `key`."""
    z = key + (counter + 1) * _signed(0x9E3779B97F4A7C15)
    z = (z ^ _shift(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _shift(z, 31)


def uniforms(
    seed: Tensor, passes: Tensor | None, positions: Tensor, candidates: int, window: int
) -> Uniforms:
    sizes = (len(positions), len(Purpose), candidates, window)
    rows, purpose, k, i = (torch.arange(n, device=seed.device) for n in sizes)
    places = positions[:, None, None] + i
    key = _fold(_fold(0, seed), rows)[:, None, None]
    streams = _fold(key, places if passes is None else passes[:, None, None])
    counters = (places << 16) + k[:, None] * len(Purpose) + purpose[:, None, None, None]
    u = (_shift(_fold(streams, counters), 12).double() + 0.5) * 2.0**-52
    return Uniforms(
        u[Purpose.DRAFT], u[Purpose.ACCEPT], u[Purpose.CORRECT, :, :, 0], u[Purpose.SELECT, :, 0, 0]
    )
