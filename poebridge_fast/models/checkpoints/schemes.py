"""How each maker's tensors hold a quantised weight [N, K], which is `(level - zero point) * scale`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Read = Callable[..., Tensor]  # a module's stored tensor with this name; or, given slices, a part of it
FLOATS = ("F64", "F32", "BF16", "F16")
_ALL = slice(None)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies


class Expected(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    kinds: tuple[str, ...]  # as safetensors names them


def fields_of(words: Tensor, bits: int = 4) -> Tensor:
    """int32 [..., n] as uint8 [..., 8n], the lowest first; or as [..., 4n], with 8 bits."""
    found = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    found = torch.stack([found & 15, found >> 4], -1) if bits == 4 else found
    return found.view(*words.shape[:-1], -1)


def words_of(nibbles: Tensor) -> Tensor:
    """The reverse, for 4 bits."""
    padded = F.pad(nibbles, (0, -nibbles.shape[-1] % 8))
    pairs = (padded[..., ::2] | padded[..., 1::2] << 4).flatten()
    return pairs.view(torch.int32).view(*nibbles.shape[:-1], -1)


def _pieces(n: int, size: int | None) -> int:
    return 1 if size is None else -(-n // size)


@dataclass(frozen=True)
class Scheme(ABC):
    group: int | None  # the inputs that share a scale; None for all
    bits: int = field(default=4, kw_only=True)  # of a level
    is_ours: bool = field(default=False, kw_only=True)  # `quantize` rounded it, and it returns to that format
    needs_order: bool = field(default=False, kw_only=True)  # the config says that its inputs have an order
    order_name: ClassVar[str | None] = None  # of the tensor that may give each input's group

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
        by_word = fields_of(words.T).unflatten(1, (-1, 8))
        return torch.stack([by_word[..., place] for place in _AWQ_NIBBLES], 1).flatten(0, 1)


@dataclass(frozen=True)
class Gptq(Scheme):
    """All is transposed. A word holds several inputs' levels, or several outputs' zeros."""

    zero_offset: int  # the first version stores each zero point less one, and so a 0 as the highest level
    order_name = "g_idx"

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups, in_word = _pieces(inputs, self.group), 32 // self.bits
        return {
            "qweight": Expected(((_pieces(inputs, in_word), outputs),), ("I32",)),
            "scales": Expected(((groups, outputs),), FLOATS),
            "qzeros": Expected(((groups, _pieces(outputs, in_word)),), ("I32",)),
        }

    def levels(self, read: Read, rows: slice) -> Tensor:
        return fields_of(read("qweight", _ALL, rows).T, self.bits)

    def scales(self, read: Read, outputs: int) -> Tensor:
        return read("scales").T

    def zeros(self, read: Read, outputs: int) -> Tensor:
        return (fields_of(read("qzeros"), self.bits).T[:outputs] + self.zero_offset) & 2**self.bits - 1


@dataclass(frozen=True)
class PackedInts(Scheme):
    """compressed-tensors' pack-quantized. A word holds several inputs' levels, or eight outputs' zeros."""

    is_symmetric: bool
    order_name = "weight_g_idx"

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = _pieces(inputs, self.group)
        zeros = {"weight_zero_point": Expected(((_pieces(outputs, 8), groups),), ("I32",))}
        return {
            "weight_packed": Expected(((outputs, _pieces(inputs, 32 // self.bits)),), ("I32",)),
            "weight_scale": Expected(((outputs, groups),), FLOATS),
            **({} if self.is_symmetric else zeros),
        }

    def levels(self, read: Read, rows: slice) -> Tensor:
        return fields_of(read("weight_packed", rows), self.bits)

    def scales(self, read: Read, outputs: int) -> Tensor:
        return read("weight_scale")

    def zeros(self, read: Read, outputs: int) -> Tensor:
        if self.is_symmetric:
            return torch.full_like(self.scales(read, outputs), 2 ** (self.bits - 1), dtype=torch.uint8)
        return fields_of(read("weight_zero_point").T).T[:outputs]

    @property
    def spare(self) -> tuple[str, ...]:
        return ("weight_shape",)

    @property
    def implied_zeros(self) -> dict[torch.dtype, int]:
        """Packed, a zero point of 0 is the middle level."""
        middles = 0x88888888 if self.bits == 4 else 0x80808080
        return {torch.int8: 0, torch.int32: middles - 2**32} if self.is_symmetric else {}


class Multiplied(PackedInts):
    """An embedding in our int8. Few runtimes read a packed one, so it is stored as a plain bfloat16 weight.

    That rounds each product by less than half a level, so dividing by the scales gives the levels back.
    """

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {
            "weight": Expected(((outputs, inputs),), ("BF16",)),
            "weight_scale": Expected(((outputs, _pieces(inputs, self.group)),), ("BF16",)),
        }

    def levels(self, read: Read, rows: slice) -> Tensor:
        weight, scales = read("weight", rows), read("weight_scale", rows).float()[..., None]
        if missing := -weight.shape[1] % (self.group or 1):
            weight = F.pad(weight, (0, missing))
        weight = weight.unflatten(1, (scales.shape[1], -1))
        values = weight.float().div_(scales).nan_to_num_(0).round_().clamp_(-128, 127)
        levels = values.to(torch.int8)
        if values.mul_(scales).bfloat16().sub_(weight).count_nonzero():
            raise ArithmeticError(
                "has changed since its scales were saved. Delete this file to load it as it is"
            )
        return levels.view(torch.uint8).bitwise_xor_(128).flatten(1)


@dataclass(frozen=True)
class Float8(Scheme):
    """A level is a float8_e4m3fn, and has no zero point."""

    height: int | None  # the outputs that share a scale; None for all
    scale_name: str = "weight_scale"
    rounds_inputs: bool = True  # its makers multiply in FP8
    bits: int = field(default=8, kw_only=True)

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
