"""Single steps of the native library, as functions of CPU tensors."""

import torch
from torch import Tensor

from .. import packed
from ..packed import Format
from .fetching import fastest
from .program import FLOAT_FORMATS, Op, Program, pack_into, rows_of


def _floats(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, summed in float32, with no gradient."""
    if weight.dtype not in FLOAT_FORMATS:
        return torch.nn.functional.linear(x, weight, bias)
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"a weight of {weight.shape[1]} inputs was given {x.shape[-1]}")
    return multiply(x, weight.contiguous(), FLOAT_FORMATS[weight.dtype], len(weight), bias)


def matmul_packed(x: Tensor, weight: Tensor, form: Format, outputs: int, bias: Tensor | None) -> Tensor:
    if weight.shape != packed.shape(outputs, x.shape[-1], form):
        raise ValueError(f"this packed weight does not take {x.shape[-1]} inputs")
    if form == Format.E4M3_128:  # a model was moved here from a GPU; the library cannot read it
        return matmul(x, packed.unpack(weight, torch.arange(outputs), x.shape[-1], form), bias)
    return multiply(x, weight, form, outputs, bias)


def multiply(x: Tensor, weight: Tensor, form: Format, outputs: int, bias: Tensor | None) -> Tensor:
    """For a weight whose sizes are known to fit."""
    program, rows = Program(), _floats(x)
    out, matrix = rows.new_empty(len(rows), outputs), program.operand(weight, form)
    program.add(Op.PREPARE, x.shape[-1], x=program.operand(rows), weight=matrix)
    program.add(
        Op.MATMUL, x.shape[-1], outputs, weight=matrix, out=program.operand(out), fetching=fastest(form)
    )
    program.run(len(rows))
    return (out if bias is None else out.add_(bias)).to(x.dtype).view(*x.shape[:-1], outputs)


def pack(weight: Tensor, form: Format) -> Tensor:
    """Round a finite float weight [N, K] to int8 or int4."""
    if form not in (Format.INT8, Format.INT4):
        raise ValueError(f"{form.name} holds a checkpoint's own levels, so nothing is rounded to it")
    out = weight.new_empty(packed.shape(len(weight), weight.shape[1], form), dtype=torch.uint8)
    return pack_into(out, weight, form)


def embed_packed(ids: Tensor, weight: Tensor, form: Format, inputs: int) -> Tensor:
    """The weight's rows `ids`, in float32."""
    program, rows = Program(), rows_of(token=ids.flatten().numpy())
    if len(rows) and not 0 <= rows["token"].min() <= rows["token"].max() < len(weight) * packed.PANEL:
        raise IndexError("a token id lies outside the embedding")
    if form == Format.E4M3_128:
        return packed.unpack(weight, ids.flatten(), inputs, form).view(*ids.shape, inputs)
    out = weight.new_empty(len(rows), inputs, dtype=torch.float32)
    program.add(Op.EMBED, inputs, weight=program.operand(weight, form), out=program.operand(out))
    program.run(rows)
    return out.view(*ids.shape, inputs)


def likeliest(logits: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """For rows [R, V]: the n likeliest tokens, the lowest id first in a tie, and their log-probabilities.

    Those are NaN throughout a row that holds NaN, +inf or nothing finite.
    """
    program, rows = Program(), _floats(logits)
    out = rows.new_empty(len(rows), 2 * n)
    program.add(Op.TOP, rows.shape[1], n, x=program.operand(rows), out=program.operand(out))
    program.run(len(rows))
    return out[:, n:].long(), out[:, :n]
