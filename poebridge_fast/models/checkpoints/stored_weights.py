"""The weights of a checkpoint that is stored quantised, and holding them in our formats with no rounding."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from poebridge_kernels import packed

from ... import compat
from ..weights import panels
from ..weights.formats import (
    AFFINE4_32,
    AFFINE4_128,
    E4M3_128,
    FP8,
    INT4,
    INT8,
    FormatError,
    Packed,
    Quantized,
    WeightFormat,
)
from ..weights.ggml import Q8_0
from ..weights.quantized import pieces_of
from . import places
from .checkpoint import Checkpoint
from .places import Place
from .quantization_config import Layout, OtherLayoutError
from .schemes import FLOATS, Float8, Gptq, Multiplied, Scheme
from .tensors import Stored

T = TypeVar("T")
_ORDERS = ("g_idx", "weight_g_idx")
_CACHE_SCALES = re.compile(r"\.self_attn\.(\w+\.)?(q|k|v|kv|prob)_scale$")  # our cache is not quantised


@dataclass(frozen=True)
class StoredWeight:
    """A matrix, or one expert's rows of it."""

    checkpoint: Checkpoint
    stored: Mapping[str, Stored]
    place: Place
    scheme: Scheme
    inputs: int
    has_bias: bool  # in the model

    @property
    def outputs(self) -> int:
        return self.place.outputs

    @cached_property
    def needed(self) -> list[str]:
        """The levels' name, the scales', and any zero points'."""
        return list(map(self.place.name, self.scheme.expected(self.outputs, self.inputs)))

    @property
    def spare(self) -> list[str]:
        """The tensors that may be stored beside those, and that would change no weight."""
        names = [*self.scheme.spare, *filter(self._is_in_order, _ORDERS)]
        if not self.has_bias and self._has("bias") and not self._read("bias").any():  # as AutoGPTQ stores
            names.append("bias")
        if self._has("weight_zero_point"):
            zeros = self._read("weight_zero_point")
            if (implied := self.scheme.implied_zeros.get(zeros.dtype)) is not None:
                names += ["weight_zero_point"] * bool((zeros.double() == implied).all())
        return [name for name in map(self.place.name, names) if name in self.stored]

    @property
    def has_levels(self) -> bool:
        levels = self.stored.get(self.needed[0])
        return levels is not None and levels.kind not in FLOATS

    @property
    def is_there(self) -> bool:
        """Whether any of its tensors is, other than a plain weight."""
        found = {name: self.stored[name].kind for name in self.needed if name in self.stored}
        return any(name != self.place.name("weight") or kind[:2] == "F8" for name, kind in found.items())

    @property
    def unusable(self) -> list[str]:
        expected = self.scheme.expected(self.outputs, self.inputs).values()
        return [
            name
            for name, (shapes, kinds) in zip(self.needed, expected, strict=True)
            if (found := self.stored.get(name)) is None
            or found.shape not in [(*self.place.experts, *shape) for shape in shapes]
            or found.kind not in kinds
        ]

    @cached_property
    def order(self) -> Tensor | None:
        """The inputs sorted by their groups, as int32. None if they are stored in that order."""
        if (name := self.scheme.order_name) is None:
            return None
        key = self.place.name(name)
        if not self._has(name):
            if self.scheme.needs_order:
                raise ValueError(f"{self.checkpoint.name} is incomplete: its activation order needs {key}")
            return None
        found, size = self.stored[key], self.scheme.group or self.inputs
        if found.shape != (*self.place.experts, self.inputs) or found.kind not in ("I32", "I64"):
            shape = f"{found.kind} {list(found.shape)}"
            raise self.checkpoint.damaged(found.file, f"{key} is {shape}, not {self.inputs} integers")
        if self._is_in_order(name):
            return None
        groups, order = self._read(name).long().sort(stable=True)
        if not torch.equal(groups, self._groups(1, groups.device)):
            cause = f"{key} does not put {size} inputs in each group, counting the groups from 0"
            raise self.checkpoint.damaged(found.file, cause)
        return order.int()

    def held(self, form: Quantized, device: torch.device) -> Iterator[dict[str, Tensor]]:
        """Its tensors in that format, a piece at a time. Any `order` is that of their columns."""
        for levels, scales, zeros in self._pieces(device, as_bytes=form is INT4):
            if not isinstance(form, Packed):
                yield {"weight": levels, "scale": scales.flatten().view(torch.int32)}
                continue
            if (size := packed.PACKINGS[form.form].group) != self.scheme.group:
                groups = self._groups(size, device)
                scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
            self._check_held(form, scales, zeros)
            if packed.PACKINGS[form.form].short_scales:
                yield {"weight": panels.from_rows(levels, scales, form.form)}
            else:
                yield {"weight": packed.from_levels(levels, scales, zeros, form.form)}

    def widen_into(self, whole: Tensor) -> None:
        """As a plain weight."""
        groups, pieces = self._groups(1, whole.device), self._pieces(whole.device)
        columns = slice(None) if self.order is None else self.order.argsort().to(whole.device)
        for rows, (levels, scales, zeros) in zip(pieces_of(*whole.shape), pieces, strict=True):
            values = (
                levels.view(torch.float8_e4m3fn).float()
                if zeros is None
                else levels.float() - zeros[:, groups]
            )
            whole[rows] = values.mul_(scales[:, groups])[:, columns]

    def _check_held(self, form: Packed, scales: Tensor, zeros: Tensor | None) -> None:
        if zeros is None:
            return
        bits, name, short = self.scheme.bits, self.needed[1], packed.PACKINGS[form.form].short_scales
        if short is None:
            if (scales.view(torch.int32) & 15).any():
                raise OtherLayoutError(
                    f"to 4 bits with float32 scales, and {name} would lose its lowest 4 bits"
                )
        elif not torch.equal(scales.to(short).float(), scales):
            raise OtherLayoutError(f"to {bits} bits with scales that {short} cannot hold, such as {name}")
        elif len(self.needed) > 2 and (zeros != 2 ** (bits - 1)).any():
            raise OtherLayoutError(f"to {bits} bits with zero points ({self.needed[2]})")

    def _groups(self, step: int, device: torch.device) -> Tensor:
        """The stored group of every `step`-th input."""
        return torch.arange(0, self.inputs, step, device=device) // (self.scheme.group or self.inputs)

    def _is_in_order(self, name: str) -> bool:
        """Whether this list of each input's group leaves the inputs in their order."""
        if not self._has(name):
            return False
        groups = self._read(name).long()
        is_unset = not isinstance(self.scheme, Gptq) and bool((groups == -1).all())
        return is_unset or torch.equal(groups, self._groups(1, groups.device))

    def _has(self, name: str) -> bool:
        return self.place.name(name) in self.stored

    def _read(self, name: str, *part: slice) -> Tensor:
        name = self.place.name(name)
        return self.checkpoint.read(name, self.place.within(self.stored[name]), *part)

    def _pieces(
        self, device: torch.device, as_bytes: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Some rows' levels, float32 scales and zero points. It checks their values.

        `as_bytes` leaves our own int4 with two levels in each byte, which loads much faster.
        """
        scales = self.scheme.scales(self._read, self.outputs).to(device, torch.float32).contiguous()
        zeros = self.scheme.zeros(self._read, self.outputs)
        self._check(self.needed[1], torch.stack(scales.aminmax()))
        if zeros is not None and len(self.needed) > 2:
            self._check(self.needed[2], torch.stack(zeros.float().aminmax()))
        greatest = 0
        for rows in pieces_of(self.outputs, self.inputs):
            if as_bytes:
                levels = self._read("weight_packed", rows).view(torch.uint8).to(device)
            else:
                levels = self._levels(rows).to(device)
            levels = levels if self.order is None else levels.index_select(1, self.order.to(device))
            greatest = max(greatest, int((levels & 127 if zeros is None else levels).max()))
            yield levels, scales[rows], None if zeros is None else zeros[rows].to(device)
        # As FP8, the greatest of these bytes is 0 or NaN just if all levels are 0 or any is NaN.
        peak = torch.tensor(greatest, dtype=torch.uint8, device="cpu")
        self._check(self.needed[0], (peak.view(torch.float8_e4m3fn) if zeros is None else peak).float())

    def _levels(self, rows: slice) -> Tensor:
        try:
            return self.scheme.levels(self._read, rows)[:, : self.inputs]
        except ArithmeticError as error:
            raise self.checkpoint.damaged(
                self.stored[self.needed[1]].file, f"{self.needed[0]} {error}"
            ) from error

    def _check(self, name: str, extremes: Tensor) -> None:
        self.checkpoint.check_extremes(torch.float32, {name: extremes}, [name])


def find(
    model: Any, checkpoint: Checkpoint, stored: Mapping[str, Stored], layout: Layout
) -> dict[str, list[StoredWeight]]:
    """Each quantised module's parts. The tensors decide, since configs often leave out what they skipped.

    The checkpoint is told of the redundant tensors that were seen on the way.
    """
    found, spare = {}, set(filter(_CACHE_SCALES.search, stored))
    owners = {key.rpartition(".")[0] for key in stored} | stored.keys()  # a bare weight is its own
    for name, module in model.named_modules():
        if not isinstance(weight := getattr(module, "weight", None), Tensor) or weight.ndim != 2:
            continue
        ways = list(places.ways(model, checkpoint, name))
        names = [way[-1].module for way in ways]
        schemes = layout.schemes(
            [*names, type(module).__name__] if isinstance(module, nn.Embedding) else names
        )
        traits = weight.shape[1], getattr(module, "bias", None) is not None
        choices = (
            [[StoredWeight(checkpoint, stored, place, each, *traits) for each in schemes] for place in way]
            for way in ways
            if any(place.module in owners for place in way)
        )
        there = (each for each in choices if any(x.is_there for part in each for x in part))
        parts = [min(part, key=lambda x: (not x.is_there, len(x.unusable))) for part in next(there, ())]
        if not parts:
            continue
        if not any(part.has_levels for part in parts) and layout.ignores(names):  # scales of a plain weight
            spare.update(key for part in parts for key in (*part.needed[1:], *part.spare))
        elif isinstance(module, nn.Embedding) and not isinstance(parts[0].scheme, Multiplied):
            raise OtherLayoutError(f"even in {name}, which is an embedding")
        else:
            if places.is_stack(model, name):
                _check_stack(name, parts)
            found[name], usable = parts, [part for part in parts if not part.unusable]
            spare.update(key for part in usable for key in part.spare)
            spare.update(
                part.place.name(x) for part in parts if part.unusable for x in _ORDERS
            )  # it is refused
            for part in (part for part in usable if part.order is not None):
                if places.is_stack(model, name) or part.scheme.is_ours:
                    raise OtherLayoutError(f"in activation order even in {part.place.module}")
                spare.add(part.place.name(str(part.scheme.order_name)))
    orders = {name for name in stored if name.endswith("g_idx")} - spare
    if orders := orders - compat.declared_unused(model, orders):
        raise OtherLayoutError(f"in activation order ({min(orders)})")
    checkpoint.read_apart |= spare
    return _with_tied_head(model, found)


def _with_tied_head(model: Any, found: dict[str, T]) -> dict[str, T]:
    """A head that is tied to a quantised embedding shares its tensors."""
    head = getattr(getattr(model, "lm_head", None), "weight", None)
    tied = [x for name, x in found.items() if model.get_submodule(name).weight is head]
    return found | {"lm_head": tied[0]} if tied else found


def _check_stack(name: str, parts: list[StoredWeight]) -> None:
    """A layer's experts are one matrix, so they must have one format, and fill whole panels of it."""
    for part in parts:
        if not part.is_there and part.place.name("weight") in part.stored:
            raise OtherLayoutError(f"in only some experts of a layer, and not in {part.place.module}")
    if len({isinstance(part.scheme, Float8) for part in parts}) > 1:
        raise OtherLayoutError(f"both to FP8 and to 4 bits within {name}")
    if len({(part.scheme.bits, part.scheme.is_ours) for part in parts}) > 1:
        raise OtherLayoutError(f"to several formats within {name}")
    if parts[0].outputs % packed.PANEL:
        raise OtherLayoutError(
            f"in experts of {parts[0].outputs} outputs ({name}), which is no multiple of {packed.PANEL}"
        )


def declared(model: Any, checkpoint: Checkpoint, layout: Layout) -> dict[str, list[Scheme]]:
    """The modules that are quantised, going by the config alone."""
    spelt = {
        name: [way[-1].module for way in places.ways(model, checkpoint, name)] for name in _own_linears(model)
    }
    schemes = {name: layout.schemes(names) for name, names in spelt.items() if not layout.ignores(names)}
    for name in (name for name, module in model.named_modules() if isinstance(module, nn.Embedding)):
        schemes[name] = [each for each in layout.schemes([name]) if isinstance(each, Multiplied)]
    return _with_tied_head(model, {name: each[:1] for name, each in schemes.items() if each})


def formats_of(model: Any, schemes: Mapping[str, Collection[Scheme]]) -> dict[str, Quantized]:
    """From the schemes of each module's parts. A router that is no `nn.Linear` gets none, and is widened."""
    modules = {name: model.get_submodule(name) for name in schemes}
    return {
        name: _format_of(schemes[name], module.weight.shape, name == "lm_head")
        for name, module in modules.items()
        if isinstance(module, nn.Linear | nn.Embedding)
    }


def _format_of(schemes: Collection[Scheme], sizes: torch.Size, is_head: bool) -> Quantized:
    """`FP8` rounds a matmul's input too. `E4M3_128` holds the same weights, and takes its input as it is."""
    if not (floats := [each for each in schemes if isinstance(each, Float8)]):
        if any(each.bits == 8 for each in schemes):
            return Q8_0 if any(isinstance(each, Gptq) for each in schemes) else INT8  # by their usual scales
        if all(each.is_ours for each in schemes):  # others' stay affine, whose inputs a CPU rounds less
            return INT4
        return AFFINE4_32 if any((each.group or 0) % 128 for each in schemes) else AFFINE4_128
    by_row = all(each.group is None and each.rounds_inputs for each in floats)
    return FP8 if by_row and not is_head and not any(size % FP8.MULTIPLE for size in sizes) else E4M3_128


def is_widened(form: WeightFormat, device: torch.device) -> bool:
    """Whether stored weights of this format become plain ones there, for want of an FP8 matmul."""
    if form not in (FP8, E4M3_128):
        return False
    try:
        FP8.check_runs_on(device)
    except FormatError:
        return True
    return device.type == "cpu"


def _own_linears(model: Any) -> list[str]:
    """Those that share their weight with no embedding."""
    embedding = getattr(model.get_input_embeddings(), "weight", None)  # a drafter may borrow its target's
    return [
        name for name, m in model.named_modules() if isinstance(m, nn.Linear) and m.weight is not embedding
    ]
