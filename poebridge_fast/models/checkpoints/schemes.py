"""How each maker's tensors hold a quantised weight [N, K], which is `(level - zero point) * scale`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Read = Callable[..., Tensor]  # a module's stored tensor with this name; or, given slices, a part of it
FLOATS = ("F64", "F32", "BF16", "F16")
_ALL = slice(None)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies


class Expected(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    kinds: tuple[str, ...]  # as safetensors names them


def _nibbles(words: Tensor) -> Tensor:
    """int32 [..., n] as uint8 [..., 8n], the lowest first."""
    pairs = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], -1)


def _pieces(n: int, size: int | None) -> int:
    return 1 if size is None else -(-n // size)


@dataclass(frozen=True)
class Scheme(ABC):
    group: int | None  # the inputs that share a scale; None for all

    @abstractmethod
    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        """The tensors that it needs: first the levels, and then the scales."""

    @abstractmethod
    def levels(self, read: Read, rows: slice) -> Tensor:
        """uint8 [rows, K], perhaps with padding after K. The rows start at a multiple of 8."""

    @abstractmethod
    def scales(self, read: Read, outputs: int) -> Tensor:
        """[N, groups], like the next."""

    def zeros(self, read: Read, outputs: int) -> Tensor | None:
        return None

    @property
    def spare(self) -> tuple[str, ...]:
        """Tensors that may be stored beside those, and that we have no use for."""
        return ()

    @property
    def implied_zeros(self) -> dict[torch.dtype, int]:
        """If it is symmetric: by dtype, the value of each zero point that may be stored all the same."""
        return {}


class Awq(Scheme):
    """AWQ's GEMM layout. All is transposed, and a word holds eight outputs."""

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups, words = _pieces(inputs, self.group), _pieces(outputs, 8)
        return {
            "qweight": Expected(((inputs, words),), ("I32",)),
            "scales": Expected(((groups, outputs),), FLOATS),
            "qzeros": Expected(((groups, words),), ("I32",)),
        }

    def levels(self, read: Read, rows: slice) -> Tensor:
        words = read("qweight", _ALL, slice(rows.start // 8, _pieces(rows.stop, 8)))
        return self._by_output(words)[: rows.stop - rows.start]

    def scales(self, read: Read, outputs: int) -> Tensor:
        return read("scales").T

    def zeros(self, read: Read, outputs: int) -> Tensor:
        return self._by_output(read("qzeros"))[:outputs]

    def _by_output(self, words: Tensor) -> Tensor:
        by_word = _nibbles(words.T).unflatten(1, (-1, 8))
        return torch.stack([by_word[..., place] for place in _AWQ_NIBBLES], 1).flatten(0, 1)


@dataclass(frozen=True)
class PackedInt4(Scheme):
    """compressed-tensors' pack-quantized. A word holds eight inputs' levels, or eight outputs' zeros."""

    is_symmetric: bool

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = _pieces(inputs, self.group)
        zeros = {"weight_zero_point": Expected(((_pieces(outputs, 8), groups),), ("I32",))}
        return {
            "weight_packed": Expected(((outputs, _pieces(inputs, 8)),), ("I32",)),
            "weight_scale": Expected(((outputs, groups),), FLOATS),
            **({} if self.is_symmetric else zeros),
        }

    def levels(self, read: Read, rows: slice) -> Tensor:
        return _nibbles(read("weight_packed", rows))

    def scales(self, read: Read, outputs: int) -> Tensor:
        return read("weight_scale")

    def zeros(self, read: Read, outputs: int) -> Tensor:
        if self.is_symmetric:
            return torch.full_like(self.scales(read, outputs), 8, dtype=torch.uint8)
        return _nibbles(read("weight_zero_point").T).T[:outputs]

    @property
    def spare(self) -> tuple[str, ...]:
        return ("weight_shape",)

    @property
    def implied_zeros(self) -> dict[torch.dtype, int]:
        """Packed, a zero point of 0 is the nibble 8."""
        return {torch.int8: 0, torch.int32: 0x88888888 - 2**32} if self.is_symmetric else {}


@dataclass(frozen=True)
class Float8(Scheme):
    """A level is a float8_e4m3fn, and has no zero point."""

    height: int | None  # the outputs that share a scale; None for all
    scale_name: str = "weight_scale"
    rounds_inputs: bool = True  # its makers multiply in FP8

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        grid = (_pieces(outputs, self.height), _pieces(inputs, self.group))
        flat = (grid[:1], ()) if grid == (1, 1) else (grid[:1],) if self.group is None else ()
        return {
            "weight": Expected(((outputs, inputs),), ("F8_E4M3",)),
            self.scale_name: Expected((grid, *flat), FLOATS),
        }

    def levels(self, read: Read, rows: slice) -> Tensor:
        return read("weight", rows).view(torch.uint8)

    def scales(self, read: Read, outputs: int) -> Tensor:
        grid = read(self.scale_name).reshape(_pieces(outputs, self.height), -1)
        return grid[torch.arange(outputs, device=grid.device) // (self.height or outputs)]

    @property
    def spare(self) -> tuple[str, ...]:
        """Where we round an input at all, each row gets a scale of its own."""
        return ("input_scale", "activation_scale", "input_scale_ub", "input_zero_point", "weight_shape")

    @property
    def implied_zeros(self) -> dict[torch.dtype, int]:
        return dict.fromkeys(
            (torch.float8_e4m3fn, torch.int8, torch.float16, torch.bfloat16, torch.float32), 0
        )
