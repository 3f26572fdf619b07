"""The formats that a linear map's weight can have, and how a backend multiplies by each."""

import functools
import importlib.util
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels import packed
from poebridge_kernels.cpu import ops
from poebridge_kernels.cpu.program import FLOAT_FORMATS
from poebridge_kernels.experts import Stack
from poebridge_kernels.layout import Activation
from poebridge_kernels.packed import Format

from ... import backends
from ...backends import Backend, pytorch


class FormatError(ValueError):
    """The device cannot run a format."""


@dataclass(frozen=True)
class Linear:
    """The tensors of a linear map or an embedding."""

    format: "WeightFormat"
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the model around it
    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    order: Tensor | None = None  # int32: the input that each column takes, if they were sorted by group

    def __call__(self, x: Any, backend: Backend) -> Tensor:
        """x comes from one of the format's `Inputs`."""
        return self.format.multiply(self.in_order(x), self, backend)

    def in_order(self, x: Any) -> Any:
        """x as the weight's columns take it. A CUDA graph can hold the gather."""
        return x if self.order is None else x.index_select(-1, self.order)

    def has_order_of(self, other: "Linear") -> bool:
        if self.order is None or other.order is None or self.order.is_meta:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    def embed(self, ids: Tensor, backend: Backend) -> Tensor:
        """The weight's rows `ids`, as a new float tensor."""
        return self.format.rows(ids, self, backend)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those whose first axis runs over the outputs."""
        return {name: x for name in ("weight", "bias", "scale") if (x := getattr(self, name)) is not None}

    def stack(self, experts: int) -> Stack:
        """For one that holds so many experts' outputs."""
        return self.format.stack(self, Stack(self.weight, experts, self.outputs // experts))

    def from_output(self, start: int) -> "Linear":
        rest: dict[str, Any] = {name: tensor[start:] for name, tensor in self.tensors.items()}
        rest["weight"] = self.weight[start // self.format.panel :]
        return replace(self, outputs=self.outputs - start, **rest)


class Inputs(NamedTuple):
    """The steps before a layer's matmuls. Each gives its result in the form that the matmuls take."""

    norm: Callable[[Tensor | None, Tensor, Tensor, float, bool, Tensor | None, float, Tensor | None], Any]
    swiglu: Callable[[Tensor, Tensor, Activation], Any]
    cast: Callable[[Tensor], Any]


class WeightFormat(ABC):
    name: str
    bits: float  # for each weight, with its share of the scales
    panel = 1  # the outputs in one row of the stored weight
    speed_up = 1  # of a GPU's arithmetic, over bfloat16

    @property
    def free_rows(self) -> int:
        """Up to this many rows, a GPU's pass costs little more than reading the weights.

        It is an estimate: 128 in bfloat16. Fewer bytes hide less arithmetic.
        """
        return 2 ** int(math.log2(8 * self.bits * self.speed_up))

    @abstractmethod
    def multiply(self, x: Any, linear: Linear, backend: Backend) -> Tensor: ...

    @abstractmethod
    def rows(self, ids: Tensor, linear: Linear, backend: Backend) -> Tensor: ...

    def inputs(self, backend: Backend) -> Inputs:
        return Inputs(backend.add_rms_norm, backend.swiglu, lambda x: x)

    def stack(self, linear: Linear, plain: Stack) -> Stack:
        return plain

    def native(self, weight: Tensor) -> Format | None:
        """What the native library calls it; None if that cannot run it."""
        return None

    def check_runs_on(self, device: torch.device) -> None:  # noqa: B027
        """Raise a `FormatError` if it cannot run there at all."""

    def join(self, linears: Sequence[Linear]) -> Linear | None:
        """One map with the outputs of all, if their tensors follow each other in memory."""
        first = linears[0]
        if any(
            each.format is not self
            or each.tensors.keys() != first.tensors.keys()
            or each.outputs % self.panel
            or not each.has_order_of(first)
            for each in linears
        ):
            return None
        whole: dict[str, Any] = {
            name: joined([each.tensors[name] for each in linears]) for name in first.tensors
        }
        if any(tensor is None for tensor in whole.values()):
            return None
        return replace(first, outputs=sum(each.outputs for each in linears), **whole)

    def __reduce__(self) -> Any:
        """There is one of each, in copies of a model too."""
        return self.name.upper()


class Plain(WeightFormat):
    """float32, bfloat16 or float16, as transformers lays it out."""

    name, bits = "plain", 16

    def multiply(self, x: Tensor, linear: Linear, backend: Backend) -> Tensor:
        return backend.matmul(x, linear.weight, linear.bias)

    def rows(self, ids: Tensor, linear: Linear, backend: Backend) -> Tensor:
        return F.embedding(ids, linear.weight)

    def native(self, weight: Tensor) -> Format | None:
        return FLOAT_FORMATS.get(weight.dtype)


class Quantized(WeightFormat):
    """Its tensors are stored as integers, which `to(dtype)` leaves alone."""

    @property
    @abstractmethod
    def for_head(self) -> "Quantized | None":
        """The format of the embedding and the head beside such layers. None leaves them as they are."""

    @abstractmethod
    def empty(self, outputs: int, inputs: int) -> dict[str, Tensor]:
        """A `Linear`'s weight and any scale, on the meta device. Raises if it cannot have these sizes."""

    def nbytes(self, outputs: int, inputs: int) -> int:
        return sum(tensor.nbytes for tensor in self.empty(outputs, inputs).values())

    @abstractmethod
    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        """Those tensors, for some whole panels of a float weight."""

    def check_loads_on(self, device: torch.device) -> None:
        """Raise a `FormatError` if it would be of no use there."""
        self.check_runs_on(device)


class Packed(Quantized):
    """Only the weights are quantised, with a scale for each group. See `poebridge_kernels.packed`."""

    panel = packed.PANEL

    def __init__(self, name: str, form: Format) -> None:
        self.name, self.form, packing = name, form, packed.PACKINGS[form]
        self.bits = packing.bits + 8 * packing.scale_bytes / packing.group

    @property
    def for_head(self) -> Quantized | None:
        return None

    def empty(self, outputs: int, inputs: int) -> dict[str, Tensor]:
        return {
            "weight": torch.empty(packed.shape(outputs, inputs, self.form), dtype=torch.uint8, device="meta")
        }

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError(f"{self.name} holds a checkpoint's own levels; see `packed.from_levels`")

    def multiply(self, x: Tensor, linear: Linear, backend: Backend) -> Tensor:
        backend = pytorch if backend.name == "native" and self.native(linear.weight) is None else backend
        return backend.matmul_packed(x, linear.weight, self.form, linear.outputs, linear.bias)

    def rows(self, ids: Tensor, linear: Linear, backend: Backend) -> Tensor:
        return backend.embed_packed(ids, linear.weight, self.form, linear.inputs)

    def stack(self, linear: Linear, plain: Stack) -> Stack:
        return plain._replace(form=self.form)

    def native(self, weight: Tensor) -> Format | None:
        return None if self.form == Format.E4M3_128 else self.form


class Integers(Packed):
    """Our own rounding to int8 or int4."""

    @property
    def for_head(self) -> Quantized:
        return INT8  # a head in 4 bits would cost far more accuracy than it saves time

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        """The host rounds for every device, so all hold the same bytes."""
        if weight.is_meta:
            return self.empty(*weight.shape)
        return {"weight": ops.pack(weight.cpu(), self.form)}

    def check_loads_on(self, device: torch.device) -> None:
        if device.type == "cuda" and importlib.util.find_spec("triton") is None:
            raise FormatError(
                f"quantize={self.name!r} needs the triton package on a GPU, which exists for Linux only: "
                "load the model on the CPU, or unquantised"
            )
        if not backends.has_native():
            raise FormatError(
                f"quantize={self.name!r} needs the native CPU kernels; {backends.NATIVE_REMEDY}"
            )


class Fp8(Quantized):
    """Weights and activations each have one scale a row."""

    name, bits, speed_up = "fp8", 8, 2
    MULTIPLE = 16  # of every width in a scaled matmul

    @property
    def for_head(self) -> None:
        return None

    def empty(self, outputs: int, inputs: int) -> dict[str, Tensor]:
        if outputs % self.MULTIPLE or inputs % self.MULTIPLE:
            raise ValueError(f"quantize='fp8' needs widths that are multiples of {self.MULTIPLE}")
        return self.pack(torch.empty(outputs, inputs, device="meta"))

    def nbytes(self, outputs: int, inputs: int) -> int:
        """Even for sizes that it cannot have, so that loading is what refuses them."""
        return outputs * (inputs + torch.float32.itemsize)

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        values, scales = pytorch.quantize(weight)
        return {"weight": values.view(torch.uint8), "scale": scales[:, 0].view(torch.int32)}

    def inputs(self, backend: Backend) -> Inputs:
        return Inputs(backend.add_rms_norm_fp8, backend.swiglu_fp8, backend.quantize)

    def multiply(self, x: Any, linear: Linear, backend: Backend) -> Tensor:
        return backend.matmul_fp8(x, *self._viewed(linear), linear.bias, linear.dtype)

    def rows(self, ids: Tensor, linear: Linear, backend: Backend) -> Tensor:
        weight, scale = self._viewed(linear)
        return weight[ids].float() * scale[ids, None]

    def stack(self, linear: Linear, plain: Stack) -> Stack:
        weight, scale = self._viewed(linear)
        return plain._replace(weight=weight, scale=scale)

    def check_runs_on(self, device: torch.device) -> None:
        if device.type != "cuda":
            return
        capability = torch.cuda.get_device_capability(device)
        if torch.version.hip or capability < (8, 9):
            raise FormatError(
                "quantize='fp8' needs an NVIDIA GPU of compute capability 8.9 or later (RTX 4090, L4, "
                f"H100), but {device} is a {torch.cuda.get_device_name(device)}; load the model without it"
            )
        # There PyTorch's matmul ignores the current stream, so it races with our kernels and graphs miss it.
        if capability == (8, 9) and torch.__version__ < "2.12.0a0":
            raise FormatError(
                f"quantize='fp8' needs torch 2.12 or later on a {torch.cuda.get_device_name(device)}, but "
                f"this is {torch.__version__}: upgrade it, or use quantize='int8'"
            )
        if (failure := _fp8_failure(device)) is not None:
            raise FormatError(
                f"quantize='fp8' does not work on {device} with torch {torch.__version__} ({failure}): "
                "load the model without it"
            )

    def _viewed(self, linear: Linear) -> tuple[Tensor, Tensor]:
        assert linear.scale is not None
        return linear.weight.view(torch.float8_e4m3fn), linear.scale.view(torch.float32)


@functools.cache
def _fp8_failure(device: torch.device) -> str | None:
    """Why one small matmul fails. Some builds of PyTorch lack the kernel, such as those for Windows."""
    try:
        with backends.on(device):
            ones = pytorch.quantize(torch.ones(128, 128, device=device))
            y = pytorch.matmul_fp8(ones, ones.values, ones.scales[:, 0], None, torch.float32)
            return None if ((y - 128).abs() <= 1).all() else "a trial matmul gave wrong numbers"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return str(error).strip().partition("\n")[0]


PLAIN, FP8 = Plain(), Fp8()
INT8, INT4 = Integers("int8", Format.INT8), Integers("int4", Format.INT4)
# For checkpoints that are stored quantised: AWQ, GPTQ and W4A16, and FP8 in blocks.
AFFINE4_32, AFFINE4_128 = Packed("affine4_32", Format.AFFINE4_32), Packed("affine4_128", Format.AFFINE4_128)
E4M3_128 = Packed("e4m3_128", Format.E4M3_128)
QUANTIZED: dict[str, Quantized] = {each.name: each for each in (INT8, INT4, FP8)}


def joined(parts: Sequence[Tensor]) -> Tensor | None:
    """One view over `parts`, if they follow each other in one storage."""
    first, offset = parts[0], parts[0].storage_offset()
    for part in parts:
        if (
            part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
            or part.storage_offset() != offset
        ):
            return None
        offset += part.numel()
    return first.detach().as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())
