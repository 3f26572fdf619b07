"""bfloat16 weights in about 12 bits each, with nothing lost. Only one instruction set multiplies by them.

A weight's high byte is its sign and most of its exponent, and a row has few different ones. So each row has a
table of its 16 commonest, and a weight keeps only its place in that table and its low byte. The rare weight
whose high byte is not there is an exception.

A weight [N, K] is stored as uint8 [panels of 8 outputs, bytes]. A panel holds, in this order:

- its outputs' tables;
- 32-bit words: the number of exceptions, the exceptions in order, and then a word of ones. From its highest
  bit down, an exception has its strip (17 bits), its place in that strip (7 bits) and its high byte;
- up to its last byte, a strip for each 16 columns. A strip is the low bytes [8, 16], and then the places in
  the tables [4, 16], with the first four outputs' in the low nibbles.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..packed import LINE, Format
from .program import INSTRUCTION_SETS, LOSSLESS_SET, instruction_set, pack_into

PANEL, STRIP = 8, 16
TABLE_BYTES, STRIP_BYTES = 2 * LINE, 3 * LINE
MOST_INPUTS = (2**17 - 2) * STRIP
MOST_SHARE = 0.9  # of the plain size; more would not repay the decoding


def is_supported() -> bool:
    return bool(INSTRUCTION_SETS) and instruction_set() == LOSSLESS_SET


def _strips(inputs: int) -> int:
    return -(-inputs // (2 * STRIP)) * 2


def pack(weight: Tensor, empty_like: Callable[[Tensor], Tensor] = torch.empty_like) -> Tensor | None:
    """For finite bfloat16 [N, K]. None if it would not shrink by enough."""
    (outputs, inputs), exceptions = weight.shape, weight.shape[1] // 128
    while inputs <= MOST_INPUTS:
        size = TABLE_BYTES + -(-4 * (exceptions + 2) // LINE) * LINE + _strips(inputs) * STRIP_BYTES
        like = weight.new_empty(-(-outputs // PANEL), size, dtype=torch.uint8)
        if like.nbytes > MOST_SHARE * weight.nbytes:
            break
        out = pack_into(empty_like(like), weight, Format.LOSSLESS)
        exceptions = int(_words(out, inputs)[:, 0].max())
        if exceptions + 2 <= _words(out, inputs).shape[1]:
            return out
    return None


def _words(packed: Tensor, inputs: int) -> Tensor:
    return packed[:, TABLE_BYTES : -_strips(inputs) * STRIP_BYTES].view(torch.int32)


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The bfloat16 weight. It runs in PyTorch."""
    strips = packed[:, -_strips(inputs) * STRIP_BYTES :].unflatten(1, (-1, 3, LINE))
    codes = torch.cat([strips[:, :, 2] & 15, strips[:, :, 2] >> 4], 2)
    places = codes + torch.arange(PANEL).repeat_interleave(STRIP) * 16
    highs = packed[:, :TABLE_BYTES].gather(1, places.flatten(1))
    words = _words(packed, inputs).long()
    panel, i = (torch.arange(words.shape[1]) < words[:, :1]).nonzero(as_tuple=True)
    exceptions = words[panel, i + 1] % 2**32
    highs[panel, exceptions >> 8] = exceptions.byte()
    pairs = torch.stack([strips[:, :, :2].flatten(1), highs], -1)
    weight = pairs.view(torch.bfloat16).view(len(packed), -1, PANEL, STRIP).transpose(1, 2)
    return weight.reshape(len(packed) * PANEL, -1)[:outputs, :inputs]
