"""Products of float32 tiles on the tensor cores, which take 16-bit operands.

A tile's parts are its value in bfloat16, and what that rounding lost. Three products of parts have 16 bits of
precision, and float32's range. Where the dtype of the parts is float32, a tile is its own only part.
"""

import triton
import triton.language as tl


@triton.jit
def parts_of(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    if dtype == tl.float32:
        return (x,)
    else:
        high = x.to(dtype)
        return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    if len(a) == 1:
        return tl.dot(a[0], b[0], input_precision="ieee")
    else:
        return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])))


@triton.jit
def transposed(parts: tl.tuple) -> tl.tuple:
    if len(parts) == 1:
        return (tl.trans(parts[0]),)
    else:
        return tl.trans(parts[0]), tl.trans(parts[1])


@triton.jit
def _cells(ptr: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """In memory, a row's parts follow each other, and take the room that it would in float32."""
    STRIDE: tl.constexpr = COLUMNS * 32 // dtype.primitive_bitwidth
    return ptr.to(tl.pointer_type(dtype)) + (rows[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def load_parts(ptr: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    cells = _cells(ptr, rows, COLUMNS, dtype)
    if dtype == tl.float32:
        return (tl.load(cells),)
    else:
        return tl.load(cells), tl.load(cells + COLUMNS)


@triton.jit
def store_parts(ptr: tl.tensor, parts: tl.tuple) -> None:
    cells = _cells(ptr, tl.arange(0, parts[0].shape[0]), parts[0].shape[1], parts[0].dtype)
    for index in tl.static_range(len(parts)):
        tl.store(cells + index * parts[0].shape[1], parts[index])
