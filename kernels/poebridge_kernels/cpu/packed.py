"""The layout of int8 and int4 weights.

A weight [N, K] is padded to panels of 16 outputs and groups of 32 inputs, and stored as uint8 [panels,
bytes]. A panel holds its groups in order. A group is 8 lines of 64 bytes, or 4 for int4, and then the 16
outputs' scales in bfloat16. Line i holds four bytes for each output: its inputs 4i to 4i + 3. In int4 those
are the low nibbles, and the high ones are the inputs 16 further on. A weight is `(level - zero point) *
scale`.
"""

import torch
from torch import Tensor

from .program import Format, Op, Program

PANEL, GROUP = 16, 32
_LINES = {Format.INT8: 8, Format.INT4: 4}


def shape(outputs: int, inputs: int, form: Format) -> tuple[int, int]:
    return -(-outputs // PANEL), -(-inputs // GROUP) * (64 * _LINES[form] + 2 * PANEL)


def pack(weight: Tensor, form: Format) -> Tensor:
    """Round a finite float weight [N, K]."""
    out, program = (
        torch.empty(shape(len(weight), weight.shape[1], form), dtype=torch.uint8, device="cpu"),
        Program(),
    )
    source, packed = program.operand(weight.contiguous()), program.operand(out, form)
    program.add(Op.PACK, weight.shape[1], len(weight), x=source, out=packed)
    program.run(len(out))
    return out


def unpack(packed: Tensor, rows: Tensor, inputs: int, form: Format) -> Tensor:
    """The weight's `rows` [n], as float32 [n, inputs]. It runs in PyTorch, on any device."""
    lines, panel, output = _LINES[form], rows // PANEL, rows % PANEL
    groups = packed.unflatten(1, (-1, 64 * lines + 2 * PANEL))
    levels = groups[..., : 64 * lines].unflatten(2, (lines, PANEL, 4))[panel, :, :, output].flatten(2)
    scales = groups[..., 64 * lines :].view(torch.bfloat16)[panel, :, output]
    if form == Format.INT4:
        levels = torch.cat([levels & 15, levels >> 4], -1)
    values = (levels.float() - (128 if form == Format.INT8 else 8)) * scales[..., None]
    return values.flatten(1)[:, :inputs]
