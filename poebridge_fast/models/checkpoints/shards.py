"""Writing safetensors files a piece at a time. The library's own writer needs a whole shard in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from .tensors import DTYPES

_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
_ALIGNMENT = 8  # bytes; the header's length takes as many
_PIECE_VALUES = 2**22


class Planned(NamedTuple):
    """A tensor that is made only when it is written."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Tensor]]  # along its first axis

    @classmethod
    def of(cls, tensor: Tensor) -> "Planned":
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor.detach().flatten().split(_PIECE_VALUES))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write(folder: Path, tensors: Mapping[str, Planned], max_shard_size: int | str) -> None:
    """As model.safetensors, or as shards with an index."""
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda each: each.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        # With the widest first, every tensor is aligned.
        widest_first = sorted(names, key=lambda name: -tensors[name].dtype.itemsize)
        write_file(folder / file, {name: tensors[name] for name in widest_first})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def write_file(path: Path, tensors: Mapping[str, Planned]) -> None:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, each in tensors.items():
        start, end = end, end + each.nbytes
        entries[name] = {"dtype": _KINDS[each.dtype], "shape": each.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(_ALIGNMENT, "little") + header)
        for name, each in tensors.items():
            pieces = (torch.empty(x.shape, dtype=each.dtype, device="cpu").copy_(x) for x in each.pieces())
            size = sum(file.write(piece.flatten().view(torch.uint8).numpy().data) for piece in pieces)
            assert size == each.nbytes, name
