"""The layout of packed weights, which the native kernels and Triton's both read.

A weight [N, K] is padded to panels of 16 outputs and to whole groups of inputs, and stored as uint8 [panels,
bytes]. A panel holds its groups in order. A group is the levels of one or more runs of 32 inputs, and then
the 16 outputs' scales. A run has a line of 64 bytes for each bit of a level. With 8 bits, line i holds four
bytes for each output: its inputs 4i to 4i + 3. With fewer, the first four lines hold the levels' lowest 4
bits: those of the same inputs in their low nibbles, and of the inputs 16 further on in the high ones. The n
lines after those hold the remaining n bits: for inputs 4i to 4i + 3 in line i % n, from bit i - i % n of
each byte.

A weight is `(level - zero point) * scale`. Unless `Scales` says otherwise, the zero point is the middle
level.
"""

import functools
from enum import IntEnum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL, RUN, LINE = 16, 32, 64


class Format(IntEnum):
    """How a tensor is stored. The native library's `program.h` has the same codes."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4
    AFFINE4_32 = 5
    AFFINE4_128 = 6
    E4M3_128 = 7  # for a GPU only
    LOSSLESS = 8  # see `cpu.lossless`
    Q8_0 = 9
    Q4_0 = 10
    Q5_0 = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14


class Scales(IntEnum):
    """What follows a group's levels."""

    BFLOAT16 = auto()
    FLOAT16 = auto()
    # A float32, whose lowest 4 bits hold the zero point. A scale that came from 16 bits leaves those empty.
    AFFINE = auto()
    E4M3 = auto()  # a float32. A level is a float8_e4m3fn, and there is no zero point
    # In the last two, each run has a pair of values for each output: int8 [runs, 16, 2], which count in units
    # of the float16 [2, 16] that follow.
    MINIMA = auto()  # a weight is `level * first + second`
    HALVES = auto()  # the pair is the scales of the run's first and last 16 inputs


class Packing(NamedTuple):
    bits: int  # of a level
    group: int  # the inputs whose scales are stored together
    scales: Scales

    @property
    def has_pairs(self) -> bool:
        return self.scales in (Scales.MINIMA, Scales.HALVES)

    @property
    def short_scales(self) -> torch.dtype | None:
        """Their dtype, if a group has one scale of 16 bits."""
        return {Scales.BFLOAT16: torch.bfloat16, Scales.FLOAT16: torch.float16}.get(self.scales)

    @property
    def scale_bytes(self) -> int:
        """Of a group, for one output."""
        if self.has_pairs:
            return 2 * self.group // RUN + 4
        return 2 if self.short_scales else 4

    @property
    def level_bytes(self) -> int:
        """Of a group in a panel, like the next."""
        return PANEL * self.group * self.bits // 8

    @property
    def group_bytes(self) -> int:
        return self.level_bytes + PANEL * self.scale_bytes


# The first two are our own rounding. The others hold a checkpoint's levels and scales as they were stored.
PACKINGS = {
    Format.INT8: Packing(8, 32, Scales.BFLOAT16),
    Format.INT4: Packing(4, 32, Scales.BFLOAT16),
    Format.AFFINE4_32: Packing(4, 32, Scales.AFFINE),
    Format.AFFINE4_128: Packing(4, 128, Scales.AFFINE),
    Format.E4M3_128: Packing(8, 128, Scales.E4M3),
    Format.Q8_0: Packing(8, 32, Scales.FLOAT16),
    Format.Q4_0: Packing(4, 32, Scales.FLOAT16),
    Format.Q5_0: Packing(5, 32, Scales.FLOAT16),
    Format.Q4_K: Packing(4, 256, Scales.MINIMA),
    Format.Q5_K: Packing(5, 256, Scales.MINIMA),
    Format.Q6_K: Packing(6, 256, Scales.HALVES),
}


def shape(outputs: int, inputs: int, form: Format) -> tuple[int, int]:
    packing = PACKINGS[form]
    return -(-outputs // PANEL), -(-inputs // packing.group) * packing.group_bytes


def from_lines(levels: Tensor, scales: Tensor, form: Format) -> Tensor:
    """Lay out levels [panels, groups, runs, 8, 16], four to an int32 and in lines as if they had 8 bits.

    The scales are [panels, groups, ...], as they are stored.
    """
    bits, lines = PACKINGS[form].bits, levels.view(torch.uint8)
    if high := bits % 4:
        fields = (lines >> 4).unflatten(3, (-1, high)).unbind(3)
        highs = functools.reduce(torch.bitwise_or, (each << i * high for i, each in enumerate(fields)))
        lines = torch.cat([lines[..., :4, :] & 15 | lines[..., 4:, :] << 4, highs], 3)
    elif bits == 4:
        lines = lines[..., :4, :] | lines[..., 4:, :] << 4
    return torch.cat([lines.flatten(2), scales.flatten(2).contiguous().view(torch.uint8)], 2).flatten(1)


def from_levels(levels: Tensor, scales: Tensor, zeros: Tensor | None, form: Format) -> Tensor:
    """Lay out uint8 levels [N, K], with scales and zero points [N, groups], in a format of float32 scales."""
    group = PACKINGS[form].group
    words = scales.float().contiguous().view(torch.int32)
    words = words if zeros is None else words & -16 | zeros.int()
    words = F.pad(words, (0, 0, 0, -len(words) % PANEL)).unflatten(0, (-1, PANEL)).transpose(1, 2)
    levels = F.pad(levels, (0, -levels.shape[1] % group, 0, -len(levels) % PANEL)).contiguous()
    runs = levels.view(torch.int32).view(-1, PANEL, words.shape[1], group // RUN, RUN // 4)
    return from_lines(runs.movedim(1, -1).contiguous(), words, form)


def unpack(packed: Tensor, rows: Tensor, inputs: int, form: Format) -> Tensor:
    """The weight's `rows` [n], as float32 [n, inputs]. It runs in PyTorch, on any device."""
    packing, panel, output = PACKINGS[form], rows // PANEL, rows % PANEL
    groups = packed.unflatten(1, (-1, packing.group_bytes))
    lines = groups[..., : packing.level_bytes].unflatten(2, (-1, packing.bits, PANEL, 4))
    levels, stored = _levels(lines[panel, :, :, :, output]), groups[..., packing.level_bytes :]
    middle = 2 ** (packing.bits - 1)
    if packing.has_pairs:
        pairs = stored[..., : -4 * PANEL].view(torch.int8).unflatten(2, (-1, PANEL, 2))[panel, :, :, output]
        units = stored[..., -4 * PANEL :].view(torch.float16).unflatten(2, (1, 2, PANEL))
        scales = (pairs * units[panel, :, :, :, output].float())[..., None]
    else:
        scales = stored.view(packing.short_scales or torch.int32)[panel, :, output][..., None, None, None]
    if packing.scales == Scales.MINIMA:
        values = levels * scales[..., :1, :] + scales[..., 1:, :]
    elif packing.scales == Scales.AFFINE:
        values = (levels - (scales & 15)) * (scales & -16).view(torch.float32)
    elif packing.scales == Scales.E4M3:
        values = levels.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)
    else:
        values = (levels.float() - middle) * scales
    return values.flatten(1)[:, :inputs]


def _levels(lines: Tensor) -> Tensor:
    """From one output's bytes of runs [..., bits, 4] to their levels [..., 2, 16], by halves."""
    if (bits := lines.shape[-2]) < 8:
        nibbles, highs = lines[..., :4, :], lines[..., 4:, :]
        lines = torch.cat([nibbles & 15, nibbles >> 4], -2)
        if high := bits - 4:
            lines |= (torch.cat([highs >> bit for bit in range(0, 8, high)], -2) & 2**high - 1) << 4
    return lines.flatten(-2).unflatten(-1, (2, RUN // 2))
