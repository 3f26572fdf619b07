"""Moving levels and scales between the panels of `poebridge_kernels.packed` and plain rows.

In a row the levels follow each other. With 4 bits a byte holds two, the first in its low nibble.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels import packed
from poebridge_kernels.packed import PACKINGS, PANEL, RUN, Format

# Each pair is a distance, and the bits of a second word that change places with those so much higher in a
# first. Together they turn the nibbles aaaaaaaa and bbbbbbbb into abababab twice.
_RIFFLE = ((4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF))


def from_rows(levels: Tensor, scales: Tensor, form: Format) -> Tensor:
    """Panels of a format with `short_scales`, from uint8 rows of levels and scales [N, groups]."""
    packing, (count, groups) = PACKINGS[form], scales.shape
    columns, rows = groups * RUN * packing.bits // 8 - levels.shape[1], -count % PANEL
    if columns or rows:  # as rounding pads them: with the middle level, and scales of 0
        levels = F.pad(levels, (0, columns, 0, rows), value=0x88 if packing.bits == 4 else 0x80)
        scales = F.pad(scales, (0, 0, 0, rows))
    words = levels.contiguous().view(torch.int32).view(-1, PANEL, groups, packing.bits).permute(0, 2, 3, 1)
    out = levels.new_empty(packed.shape(count, groups * RUN, form))
    lines = _lines(out, form)[:, :, 0]
    if packing.bits == 4:
        # A line pairs each level of a run's first half with the one at its place in the second.
        halves = _swapped(words.unflatten(2, (2, 2)).movedim(2, 0), _RIFFLE)
        lines.unflatten(2, (2, 2)).copy_(halves.movedim(0, 3))
    else:
        lines.copy_(words)
    assert packing.short_scales is not None
    _scale_bytes(out, form).view(packing.short_scales).copy_(scales.unflatten(0, (-1, PANEL)).transpose(1, 2))
    return out


def level_rows(panels: Tensor, form: Format) -> Tensor:
    """The levels as int32 [N, words], with the padding of both axes."""
    lines = _lines(panels, form)
    if PACKINGS[form].bits == 4:
        lines = _swapped(lines.unflatten(3, (2, 2)).movedim(4, 0), _RIFFLE[::-1]).movedim(0, 3).flatten(3, 4)
    return lines.permute(0, 4, 1, 2, 3).reshape(len(panels) * PANEL, -1)


def scale_rows(panels: Tensor, form: Format) -> tuple[Tensor, Tensor | None]:
    """float32 scales [N, groups], and uint8 zero points if the format stores them. N has its padding."""
    short = PACKINGS[form].short_scales
    stored = _scale_bytes(panels, form).view(short or torch.int32)
    rows = stored.transpose(1, 2).reshape(len(panels) * PANEL, -1)
    if short:
        return rows.float(), None
    if PACKINGS[form].bits == 8:
        return rows.view(torch.float32), None
    return (rows & -16).view(torch.float32), (rows & 15).byte()


def _lines(panels: Tensor, form: Format) -> Tensor:
    """A view of the levels, as int32 [panels, groups, runs, lines, outputs]."""
    packing = PACKINGS[form]
    levels = panels.unflatten(1, (-1, packing.group_bytes))[..., : packing.level_bytes]
    return levels.view(torch.int32).unflatten(2, (packing.group // RUN, -1, PANEL))


def _scale_bytes(panels: Tensor, form: Format) -> Tensor:
    packing = PACKINGS[form]
    return panels.unflatten(1, (-1, packing.group_bytes))[..., packing.level_bytes :]


def _swapped(pairs: Tensor, swaps: tuple[tuple[int, int], ...]) -> Tensor:
    """A copy of the words [2, ...]."""
    first, second = words = pairs.clone(memory_format=torch.contiguous_format)
    differing = torch.empty_like(first)
    for distance, mask in swaps:
        torch.bitwise_right_shift(first, distance, out=differing).bitwise_xor_(second).bitwise_and_(mask)
        second.bitwise_xor_(differing)
        first.bitwise_xor_(differing.bitwise_left_shift_(distance))
    return words
