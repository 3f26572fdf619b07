"""A GGUF's metadata and its table of tensors, over all of its parts. Each tensor is checked to be there."""

import functools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .... import compat
from ..files import first_line

_NEEDED: Any = object()
_ALIGNMENT = 32  # unless the metadata names another


class Raw(NamedTuple):
    """A tensor as it is stored: rows of blocks."""

    path: Path
    shape: tuple[int, ...]  # in PyTorch's order
    kind: str  # ggml's name
    offset: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def blocks(self, rows: np.ndarray) -> np.ndarray:
        """A copy, [rows, row_bytes]. The file stays mapped no longer, since its pages would count as ours."""
        first, last = int(rows.min()), int(rows.max())
        shape, offset = (last + 1 - first, self.row_bytes), self.offset + first * self.row_bytes
        return np.asarray(np.memmap(self.path, np.uint8, "r", offset, shape))[rows - first]


class Header(NamedTuple):
    metadata: dict[str, Any]  # the first part's. A list of strings, such as the tokens, is only its length
    tensors: dict[str, Raw]

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    def own(self, key: str, default: Any = _NEEDED) -> Any:
        """A key of the file's architecture. One that is needed and missing raises a KeyError."""
        key = f"{self.architecture}.{key}"
        return self.metadata[key] if default is _NEEDED else self.metadata.get(key, default)

    def by_layer(self, key: str, default: Any = _NEEDED) -> list[Any]:
        value = self.own(key, default)
        return value if isinstance(value, list) else [value] * self.own("block_count")


def header_of(paths: list[Path], name: str) -> Header:
    parts = [_part(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
    metadata, tensors = parts[0].metadata, {key: raw for each in parts for key, raw in each.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ValueError(
            f"{name} is one of {count} parts: name them as llama.cpp does, with -00001-of-{count:05}.gguf"
        )
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ValueError(f"the parts of {name} do not belong together: they lack tensors, or repeat some")
    return Header(metadata, tensors)


@functools.lru_cache(maxsize=16)
def _part(path: Path, _changed: int, size: int) -> Header:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    with open(path, "rb") as file:
        start = file.read(8)
    if start[:4] != b"GGUF":
        raise ValueError(
            f"{path} is no GGUF file: it begins with {start!r}. Give any other checkpoint's folder"
        )
    if len(start) == 8 and (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise ValueError(
            f"{path} is a GGUF of version {version}, or is big-endian; versions 2 and 3 are read"
        )
    try:
        metadata, table, end = compat.gguf_header(str(path))
        alignment, tensors = metadata.get("general.alignment", _ALIGNMENT), {}
        data = end + -end % alignment
    except (struct.error, ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is truncated or damaged in its header: {first_line(error)}") from error
    for name, shape, code, offset in table:
        if code not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{path} stores {name} in ggml's type {code}, which the gguf package does not know"
            )
        weights, block_bytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType(code)]
        if name in tensors or not shape or not all(shape) or shape[-1] % weights:
            raise ValueError(
                f"{path} is damaged: {name} comes twice, or {kind.name} cannot hold {list(shape)}"
            )
        tensors[name] = Raw(path, shape, kind.name, data + offset, shape[-1] // weights * block_bytes)
    if (needed := max((x.offset + x.rows * x.row_bytes for x in tensors.values()), default=0)) > size:
        raise ValueError(f"{path} is truncated: it has {size:,} of its {needed:,} bytes")
    return Header(metadata, tensors)
