"""Describing a pass to the native library, and running it. The structures mirror `src/program.h`."""

import ctypes
import importlib.util
import itertools
import os
import struct
import warnings
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..packed import Format

INTERFACE = 5  # as in program.h
HEAD_MULTIPLE = 32  # a cache pads its heads to this, with zeros: the widest `SPAN`
STATE_STRIP = 32  # a delta rule's state is padded to this, both ways, as in delta_rule.h
FORCING_VARIABLE = "POEBRIDGE_CPU"  # names the instruction set to use
LOSSLESS_SET = "avx512_bf16"  # the only one that reads `Format.LOSSLESS`


FLOAT_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.bfloat16: Format.BFLOAT16,
    torch.float16: Format.FLOAT16,
}


class Op(IntEnum):
    """What a step does to each row of the pass. Activations are float32, with `count` parts of `width`."""

    EMBED = 0  # out = weight[the row's token]
    COPY = auto()  # out = x; or x[weight], if there is that list of int32
    UNZIP = auto()  # out = the even parts of x, and then the odd ones
    BIAS = auto()  # x += weight
    ADD = auto()  # x += y; times the sigmoid of the row's one value in `weight`, if there is that
    SCALE = auto()  # x *= weight's one value, or else `scale`
    CAP = auto()  # x = scale * tanh(x / scale)
    NORM = auto()  # out = RMSNorm(x) * weight, part by part
    ROTATE = auto()  # the start of each part of x, by weight[the row's position]: cosines, and then sines
    STORE = auto()  # the key heads in x go to the row's cache position, in the cache plane `out`
    JOT = auto()  # x goes to the row's place in the journal `out`
    GATE = auto()  # x = activation(x) * y
    PREPARE = auto()  # x becomes the input of the matmuls that follow, in the form that suits `weight`
    TOP = auto()  # out = the `count` highest of log_softmax(x), and then their ids; the lowest id wins a tie
    PACK = auto()  # out = x [count, width], in its format. The pass has a row for each panel
    MIX = auto()  # out = the sum of the row's experts, by their probabilities in y, times weight[expert]
    MATMUL = auto()  # out = weight [count, width] @ the input
    ATTEND = auto()  # x's parts, over the key plane y and the value plane `weight`, along `links`
    DELTA_RULE = auto()  # over x, with the convolution `weight`; `delta_rule.h` lists `more`
    # These two and MIX follow each other. y holds each row's choices, from TOP.
    EXPERTS_IN = auto()  # each chosen expert's weight [count, width] @ x, which gives its gate and its up
    EXPERTS_OUT = auto()  # each one's weight [count, width] @ (activation(gate) * up)


class Traits(NamedTuple):
    """What only some steps have."""

    key_heads: int = 0
    capacity: int = 0  # a cache's positions, for each sequence and head
    window: int = (
        0  # if positive, a row sees only keys that lie fewer positions before it; or a convolution's taps
    )
    slides: bool = False  # the cache begins at the row's `origin`
    pooled: bool = False  # the cache has one slot, in which the row's sequence begins at its `pool_start`
    causal: bool = False  # a row sees no cache position after its own, whatever its `end`
    centred: bool = False  # a norm scales by 1 + weight
    activation: int = 0
    value_width: int = 0  # of a delta rule's heads
    experts: int = 0
    choices: int = 0  # of experts, for each row
    renormalises: bool = False  # their probabilities
    eps: float = 0
    scale: float = 0  # for attention's scores, 0 stands for 1 / sqrt(width)


# One token of a pass. It sees the cache positions from `start` up to `end`. If its own lies past those, it
# also sees that one, then links[sequence, cache_pos], and so on back to `end`.
_ROW_FIELDS = (
    "token",
    "sequence",
    "cache_pos",
    "position",
    "start",
    "end",
    "origin",
    "pool_start",
    "journal",
)
ROW = np.dtype([(name, np.int64) for name in _ROW_FIELDS])


def rows_of(**fields: np.ndarray) -> np.ndarray:
    """Fields that are left out are 0."""
    rows = np.zeros(len(fields["token"]), ROW)
    for name, values in fields.items():
        rows[name] = values
    return rows


class Operand(NamedTuple):
    tensor: int = -1  # its place in the program's table
    offset: int = 0  # bytes

    def at(self, column: int) -> "Operand":
        """Further along a row of float32."""
        return Operand(self.tensor, self.offset + 4 * column)


class Fetching(NamedTuple):
    """How a matmul fetches its weights ahead of their use. It changes no result."""

    streams: int = 0  # far-apart places in the matrix that are read at once: 1 or 4; or 0, to guess all three
    distance: int = 0  # in bytes, over all streams
    cache: int = 0  # the level that they go to: 1 or 2


GUESSED = (Fetching(), Fetching())  # for few rows, and for many
_NONE = Operand()
_STEP = struct.Struct("15q2d26q")
_MORE = 5  # operands
_TENSOR = struct.Struct("3q")


class Pass(NamedTuple):
    steps: bytes
    tensors: bytes
    rows: bytes
    step_count: int
    row_count: int
    threads: int


class _Pass(ctypes.Structure):
    _fields_ = tuple(zip(Pass._fields, 3 * [ctypes.c_char_p] + 3 * [ctypes.c_int64], strict=True))


def _load() -> Any:
    """None if the install had no C compiler with OpenMP, or if the library was built for other structures."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    if not hasattr(library, "poebridge_interface") or library.poebridge_interface() != INTERFACE:
        stale = f"{spec.origin} was built from another version of its source, so it is not used"
        warnings.warn(f"{stale}: install this package again", stacklevel=1)
        return None
    library.poebridge_instruction_set.restype = ctypes.c_char_p
    return library


def _names() -> Iterable[bytes]:
    return itertools.takewhile(bool, map(_library.poebridge_instruction_set, itertools.count()))


_library = _load()
INSTRUCTION_SETS = tuple(name.decode() for name in _names()) if _library else ()  # this CPU's, the best first


def instruction_set() -> str:
    name = os.environ.get(FORCING_VARIABLE) or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"{FORCING_VARIABLE} is {name!r}, but this CPU has {', '.join(INSTRUCTION_SETS)}")
    return name


class Program:
    """Steps over a table of tensors, which it keeps alive. The library trusts their shapes."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.table, self.steps = bytearray(), bytearray()
        self._is_lossless = False

    def __len__(self) -> int:
        return len(self.steps) // _STEP.size

    def operand(self, tensor: Tensor, form: Format | None = None) -> Operand:
        """Its rows are the last axis but one, and each is contiguous."""
        self.tensors.append(tensor.detach())  # a parameter's `data` can be replaced
        self.table += _entry(tensor, form)
        self._is_lossless |= form == Format.LOSSLESS
        return Operand(len(self.tensors) - 1)

    def parameter(self) -> Operand:
        """An operand that each run binds."""
        return self.operand(torch.empty(0, device="cpu"))

    def add(
        self,
        op: Op,
        width: int,
        count: int = 1,
        *,
        x: Operand = _NONE,
        y: Operand = _NONE,
        out: Operand = _NONE,
        weight: Operand = _NONE,
        links: Operand = _NONE,
        more: Sequence[Operand] = (),
        fetching: tuple[Fetching, Fetching] = GUESSED,
        **traits: Any,
    ) -> None:
        tuples = itertools.chain(x, y, out, weight, links, *more, *[_NONE] * (_MORE - len(more)), *fetching)
        self.steps += _STEP.pack(op, width, count, *Traits(**traits), *tuples)

    def run(
        self,
        rows: np.ndarray | int,  # of dtype `ROW`; or their number, if no step needs to know more
        steps: slice = slice(None),
        bound: Mapping[Operand, Tensor] = {},  # tensors that take operands' places in this run
    ) -> None:
        if self._is_lossless and instruction_set() != LOSSLESS_SET:
            raise ValueError(f"lossless weights need {FORCING_VARIABLE}={LOSSLESS_SET}: load the model again")
        count, described = (rows, b"") if isinstance(rows, int) else (len(rows), rows.tobytes())
        table, tensors = self.table.copy(), self.tensors.copy()
        for (place, _), tensor in bound.items():
            table[place * _TENSOR.size : (place + 1) * _TENSOR.size], tensors[place] = _entry(tensor), tensor
        first, end, _ = steps.indices(len(self))
        if count:
            chosen = bytes(self.steps[first * _STEP.size : end * _STEP.size])
            sizes = (end - first, count, torch.get_num_threads())
            execute(Pass(chosen, bytes(table), described, *sizes), tensors)


def pack_into(out: Tensor, weight: Tensor, form: Format) -> Tensor:
    """Fill `out`, which has a row for each of the format's panels, and return it."""
    program = Program()
    source = program.operand(weight.contiguous())
    program.add(Op.PACK, weight.shape[1], len(weight), x=source, out=program.operand(out, form))
    program.run(len(out))
    return out


def _entry(tensor: Tensor, form: Format | None = None) -> bytes:
    assert tensor.is_cpu and (tensor.stride(-1) == 1 or tensor.shape[-1] <= 1)
    stride = tensor.stride(-2) * tensor.itemsize if tensor.ndim > 1 else 0
    return _TENSOR.pack(
        tensor.data_ptr(), stride, FLOAT_FORMATS.get(tensor.dtype, 0) if form is None else form
    )


def execute(described: Pass, tensors: list[Tensor]) -> None:
    """The one call into the library, which works on the memory of `tensors`. It releases the GIL."""
    if _library.poebridge_run(INSTRUCTION_SETS.index(instruction_set()), ctypes.byref(_Pass(*described))):
        raise MemoryError(f"the native kernels found no memory for a pass over {described.row_count} rows")
