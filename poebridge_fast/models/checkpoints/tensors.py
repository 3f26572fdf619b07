"""Reading parts of a safetensors file's tensors, without keeping the file open.

An open file's pages count as this process's memory. But `safe_open` parses the whole header each time, which
is too slow to repeat for each of thousands of experts. So each tensor's offset is noted once.
"""

import json
import math
import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}  # fmt: skip
_LENGTH_BYTES = 8  # before the header


class Stored(NamedTuple):
    file: str
    shape: tuple[int, ...]
    kind: str  # as safetensors names it
    offset: int = 0  # of its first byte in the file

    def at(self, index: int) -> "Stored":
        """Along its first axis."""
        size = math.prod(self.shape[1:]) * DTYPES[self.kind].itemsize
        return self._replace(shape=self.shape[1:], offset=self.offset + index * size)


def header(folder: Path, file: str) -> dict[str, Stored]:
    with safe_open(folder / file, "pt") as checked, open(folder / file, "rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        entries, start = json.loads(stream.read(length)), _LENGTH_BYTES + length
        found = ((name, entries[name]) for name in checked.keys())  # noqa: SIM118
        return {
            name: Stored(file, tuple(x["shape"]), x["dtype"], start + x["data_offsets"][0])
            for name, x in found
        }


def read(folder: Path, stored: Stored, *part: slice) -> Tensor:
    """A copy of the tensor, or of a slice of each of its first axes."""
    dtype, shape, offset = DTYPES[stored.kind], stored.shape, stored.offset
    if part:
        first, last, _ = part[0].indices(shape[0])
        shape, offset, part = (last - first, *shape[1:]), stored.at(first).offset, (slice(None), *part[1:])
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)[part]
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with open(folder / stored.file, "rb") as stream:
        pages = mmap.mmap(stream.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=offset - lead)
    # As bytes, since a file need not align its tensors.
    mapped = torch.frombuffer(pages, dtype=torch.uint8, offset=lead).view(*shape, dtype.itemsize)
    return mapped[part].clone(memory_format=torch.contiguous_format).view(dtype)[..., 0]
