"""Moving levels and scales between the panels of `poebridge_kernels.packed` and plain rows.

In a row the levels follow each other. With 4 bits a byte holds two, the first in its low nibble.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels import packed
from poebridge_kernels.packed import PACKINGS, PANEL, RUN, Format

# Each pair is a distance, and the bits that change places with those so much higher. Together they turn a
# word of the nibbles aaaabbbb into abababab.
_RIFFLE = ((8, 0x0000FF00), (4, 0x00F000F0))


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
        # A row's word has two lines' nibbles in its halves, and the word two further on has their partners.
        low, high = words.contiguous().chunk(2, 2)
        lines[:, :, 0::2] = _swapped(low & 0xFFFF | high << 16, _RIFFLE)
        lines[:, :, 1::2] = _swapped(low >> 16 & 0xFFFF | high & -0x10000, _RIFFLE)
    else:
        lines.copy_(words)
    assert packing.short_scales is not None
    _scale_bytes(out, form).view(packing.short_scales).copy_(scales.unflatten(0, (-1, PANEL)).transpose(1, 2))
    return out


def level_rows(panels: Tensor, form: Format) -> Tensor:
    """The levels as int32 [N, words], with the padding of both axes."""
    lines = _lines(panels, form)
    if PACKINGS[form].bits == 4:
        parted = _swapped(lines.clone(memory_format=torch.contiguous_format), _RIFFLE[::-1])
        even, odd = parted[..., 0::2, :], parted[..., 1::2, :]
        lines = torch.cat([even & 0xFFFF | odd << 16, even >> 16 & 0xFFFF | odd & -0x10000], -2)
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


def _swapped(words: Tensor, swaps: tuple[tuple[int, int], ...]) -> Tensor:
    """In place."""
    for distance, mask in swaps:
        differing = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
        words.bitwise_xor_(differing).bitwise_xor_(differing.bitwise_left_shift_(distance))
    return words
