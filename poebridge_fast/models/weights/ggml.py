"""The weight types of GGUF files, moved into packed formats with every level and scale unchanged.

ggml stores a row as blocks of 32 or 256 weights. Here the blocks of a panel's 16 rows are first laid side by
side, a word of four bytes at a time. From then on a line of 16 words stands for four bytes of a block, and
shifts and masks work on whole lines.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels import packed
from poebridge_kernels.packed import PANEL, Format

from .formats import Packed

_BYTES = 0x01010101  # times a byte, that byte four times
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Ggml(Packed):
    def __init__(self, form: Format) -> None:
        super().__init__(form.name.lower(), form)


# Pickle finds a format by its name, in the module of its class.
Q8_0, Q4_0, Q5_0 = Ggml(Format.Q8_0), Ggml(Format.Q4_0), Ggml(Format.Q5_0)
Q4_K, Q5_K, Q6_K = Ggml(Format.Q4_K), Ggml(Format.Q5_K), Ggml(Format.Q6_K)


class _Blocks(NamedTuple):
    data: np.ndarray  # uint8 [panels, 16, blocks, the bytes of one]

    def words(self, start: int, end: int) -> Tensor:
        """These bytes of each block, as int32 [panels, blocks, lines, 16]."""
        return self._field(start, end, np.int32)

    def float16(self, start: int, count: int = 1) -> Tensor:
        """[panels, blocks, count, 16]"""
        return self._field(start, start + 2 * count, np.int16).view(torch.float16)

    def _field(self, start: int, end: int, dtype: Any) -> Tensor:
        """Unlike PyTorch, NumPy reads words that are not aligned."""
        return torch.from_numpy(self.data[..., start:end].view(dtype).transpose(0, 2, 3, 1).copy())


def _fields(words: Tensor, bits: int, lines: int) -> Tensor:
    """Each byte's fields of so many bits, the lowest first: one from each of `lines` lines, then the next."""
    parts = words.unflatten(2, (-1, 1, lines))
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device="cpu")[:, None, None]
    return (parts >> shifts).bitwise_and_((2**bits - 1) * _BYTES).flatten(2, 4)


def _bytes(words: Tensor) -> Tensor:
    """From lines of words to int8 [panels, blocks, four for each line, 16]."""
    return words.view(torch.int8).unflatten(3, (PANEL, 4)).mT.flatten(2, 3)


def _pairs(first: Tensor, second: Tensor, units: Tensor) -> Tensor:
    """Stored scales, from int8 [panels, blocks, 8, 16] twice and float16 [panels, blocks, 2, 16]."""
    return torch.cat([torch.stack([first, second], -1).flatten(2), units.view(torch.int8).flatten(2)], 2)


def _minima(blocks: _Blocks) -> Tensor:
    """Q4_K's and Q5_K's scales and minima have 6 bits. Those of the first four runs are the low bits of a
    word each. The others have their nibbles in a third word, and their top bits above the first runs'.
    """
    words = blocks.words(4, 16)
    early = words[:, :, :2] & 63 * _BYTES
    late = _fields(words[:, :, 2:], 4, 1) | words[:, :, :2] >> 2 & 48 * _BYTES
    scales, minima = (_bytes(each) for each in torch.stack([early, late], 3).unbind(2))
    return _pairs(scales, -minima, blocks.float16(0, 2))


def _halves(scales: Tensor, unit: Tensor) -> Tensor:
    """From an int8 scale for each 16 weights."""
    return _pairs(scales[:, :, ::2], scales[:, :, 1::2], unit.repeat(1, 1, 2, 1))


def _q8_0(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    return blocks.words(2, 34).view(torch.uint8).bitwise_xor_(128).view(torch.int32), blocks.float16(0)


def _q4_0(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    return _fields(blocks.words(2, 18), 4, 4), blocks.float16(0)


def _iq4_nl(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    """Q4_0's block, whose nibbles pick from a table."""
    codes, scales = _q4_0(blocks)
    levels = (np.array(_IQ4_VALUES) + 128).astype(np.uint8).take(codes.view(torch.uint8).numpy())
    return torch.from_numpy(levels).view(torch.int32), scales


def _q5_0(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    """Bit i of one word is the top bit of weight i. The product moves a nibble's bits to a byte each."""
    nibbles = blocks.words(2, 6) >> torch.arange(0, 32, 4, dtype=torch.int32, device="cpu")[:, None] & 15
    return _fields(blocks.words(6, 22), 4, 4) | nibbles * 0x02040810 & 16 * _BYTES, blocks.float16(0)


def _q4_k(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    return _fields(blocks.words(16, 144), 4, 8), _minima(blocks)


def _q5_k(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    return _fields(blocks.words(48, 176), 4, 8) | _fields(blocks.words(16, 48), 1, 8) << 4, _minima(blocks)


def _q6_k(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    levels = _fields(blocks.words(0, 128), 4, 16) | _fields(blocks.words(128, 192), 2, 8) << 4
    return levels, _halves(_bytes(blocks.words(192, 208)), blocks.float16(208))


def _q3_k(blocks: _Blocks) -> tuple[Tensor, Tensor]:
    """Its levels have their zero at 4, and its 6-bit scales at 32."""
    levels = _fields(blocks.words(32, 96), 2, 8) | _fields(blocks.words(0, 32), 1, 8) << 2
    scales = _fields(blocks.words(96, 104), 4, 2) | _fields(blocks.words(104, 108), 2, 1) << 4
    return levels + (32 - 4) * _BYTES, _halves(_bytes(scales) - 32, blocks.float16(108))


class _Type(NamedTuple):
    format: Ggml  # whose group is one block
    size: int  # of a block, in bytes
    floats: slice  # the bytes of a block that are float16
    read: Callable[
        [_Blocks], tuple[Tensor, Tensor]
    ]  # lines of levels in order, and the scales as we store them


_TYPES = {
    "Q8_0": _Type(Q8_0, 34, slice(0, 2), _q8_0),
    "Q4_0": _Type(Q4_0, 18, slice(0, 2), _q4_0),
    "Q5_0": _Type(Q5_0, 22, slice(0, 2), _q5_0),
    "IQ4_NL": _Type(Q8_0, 18, slice(0, 2), _iq4_nl),
    "Q3_K": _Type(Q6_K, 110, slice(108, 110), _q3_k),
    "Q4_K": _Type(Q4_K, 144, slice(0, 4), _q4_k),
    "Q5_K": _Type(Q5_K, 176, slice(0, 4), _q5_k),
    "Q6_K": _Type(Q6_K, 210, slice(208, 210), _q6_k),
}
FORMATS: dict[str, Packed] = {kind: each.format for kind, each in _TYPES.items()}  # by ggml's name


def _by_block(blocks: Tensor, kind: str) -> Tensor:
    size = _TYPES[kind].size
    if blocks.shape[1] % size:
        raise ValueError(f"a row of {blocks.shape[1]} bytes is not made of {kind}'s blocks of {size}")
    return blocks.contiguous().unflatten(1, (-1, size))


def repack(blocks: Tensor, kind: str) -> Tensor:
    """From a file's rows, uint8 [rows, bytes] on the CPU, to their weight in `FORMATS[kind]`."""
    blocks = _by_block(blocks, kind)
    if missing := -len(blocks) % PANEL:
        blocks = F.pad(blocks, (0, 0, 0, 0, 0, missing))
    levels, scales = _TYPES[kind].read(_Blocks(blocks.unflatten(0, (-1, PANEL)).numpy()))
    return packed.from_lines(levels.unflatten(2, (-1, packed.RUN // 4)), scales, FORMATS[kind].form)


def scale_extremes(blocks: Tensor, kind: str) -> Tensor:
    """The lowest and the highest float16 in a file's rows. If those are finite, so is every weight."""
    floats = _by_block(blocks, kind).numpy()[..., _TYPES[kind].floats].view(np.int16)
    return torch.stack(torch.from_numpy(floats.copy()).view(torch.float16).float().aminmax())
