"""The layout of packed weights, which the native kernels and Triton's both read.

A weight [N, K] is padded to panels of 16 outputs and to whole groups of inputs, and stored as uint8 [panels,
bytes]. A panel holds its groups in order. A group is the levels of one or more runs of 32 inputs, and then
the 16 outputs' scales. A run is 8 lines of 64 bytes, or 4 lines for 4 bits. Line i holds four bytes for each
output: its inputs 4i to 4i + 3. With 4 bits those are the low nibbles, and the high ones are the inputs 16
further on. A weight is `(level - zero point) * scale`.
"""

from enum import IntEnum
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


class Packing(NamedTuple):
    bits: int  # of a level
    group: int  # the inputs that share a scale
    # With 2 bytes, a scale is bfloat16, and the zero point is the middle level. With 4, it is float32; beside
    # 4-bit levels its lowest 4 bits, which a scale from 16 bits leaves empty, hold the zero point instead.
    scale_bytes: int

    @property
    def level_bytes(self) -> int:
        """Of a group in a panel, like the next."""
        return PANEL * self.group * self.bits // 8

    @property
    def group_bytes(self) -> int:
        return self.level_bytes + PANEL * self.scale_bytes


# The first two are our own rounding. The others hold a checkpoint's levels and scales as they were stored.
PACKINGS = {
    Format.INT8: Packing(8, 32, 2),
    Format.INT4: Packing(4, 32, 2),
    Format.AFFINE4_32: Packing(4, 32, 4),
    Format.AFFINE4_128: Packing(4, 128, 4),
    Format.E4M3_128: Packing(8, 128, 4),  # a level is a float8_e4m3fn, and there is no zero point
}


def shape(outputs: int, inputs: int, form: Format) -> tuple[int, int]:
    packing = PACKINGS[form]
    return -(-outputs // PANEL), -(-inputs // packing.group) * packing.group_bytes


def from_levels(levels: Tensor, scales: Tensor, zeros: Tensor | None, form: Format) -> Tensor:
    """Lay out uint8 levels [N, K], with scales and zero points [N, groups], in a format of float32 scales."""
    bits, group, _ = PACKINGS[form]
    words = scales.float().contiguous().view(torch.int32)
    words = words if zeros is None else words & -16 | zeros.int()
    levels = F.pad(levels, (0, -levels.shape[1] % group, 0, -len(levels) % PANEL))
    runs = levels.view(-1, PANEL, words.shape[1], group // RUN, RUN)
    runs = runs[..., :16] | runs[..., 16:] << 4 if bits == 4 else runs
    lines = runs.unflatten(-1, (-1, 4)).permute(0, 2, 3, 4, 1, 5).flatten(2)
    words = F.pad(words, (0, 0, 0, -len(words) % PANEL)).unflatten(0, (-1, PANEL)).transpose(1, 2)
    return torch.cat([lines, words.contiguous().view(torch.uint8)], 2).flatten(1)


def unpack(packed: Tensor, rows: Tensor, inputs: int, form: Format) -> Tensor:
    """The weight's `rows` [n], as float32 [n, inputs]. It runs in PyTorch, on any device."""
    packing, panel, output = PACKINGS[form], rows // PANEL, rows % PANEL
    groups = packed.unflatten(1, (-1, packing.group_bytes))
    lines = groups[..., : packing.level_bytes].unflatten(2, (packing.group // RUN, -1, PANEL, 4))
    levels = lines[panel, :, :, :, output].flatten(3)
    levels = (torch.cat([levels & 15, levels >> 4], -1) if packing.bits == 4 else levels).flatten(2)
    kind = torch.bfloat16 if packing.scale_bytes == 2 else torch.int32
    scales = groups[..., packing.level_bytes :].view(kind)[panel, :, output][..., None]
    if packing.scale_bytes == 2:
        values = (levels.float() - 2 ** (packing.bits - 1)) * scales
    elif packing.bits == 4:
        values = (levels - (scales & 15)) * (scales & -16).view(torch.float32)
    else:
        values = levels.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)
    return values.flatten(1)[:, :inputs]
