"""The weights of a checkpoint that is stored quantised, and holding them in our formats with no rounding."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from poebridge_kernels import packed

from ..weights.formats import (
    AFFINE4_32,
    AFFINE4_128,
    E4M3_128,
    FP8,
    FormatError,
    Packed,
    Quantized,
    WeightFormat,
)
from ..weights.quantized import pieces_of
from .checkpoint import Checkpoint, Stored
from .quantization_config import Layout, OtherLayoutError
from .schemes import FLOATS, Float8, Scheme

_ORDERS = ("g_idx", "weight_g_idx")
_CACHE_SCALES = re.compile(r"\.self_attn\.(\w+\.)?(q|k|v|kv|prob)_scale$")  # our cache is not quantised


@dataclass(frozen=True)
class StoredWeight:
    checkpoint: Checkpoint
    stored: Mapping[str, Stored]
    module: str  # as the checkpoint spells it
    scheme: Scheme
    outputs: int
    inputs: int

    @property
    def needed(self) -> list[str]:
        """The levels' name, the scales', and any zero points'."""
        return [f"{self.module}.{name}" for name in self.scheme.expected(self.outputs, self.inputs)]

    @property
    def spare(self) -> list[str]:
        """The tensors that may be stored beside those, and that would change no weight."""
        names = [*self.scheme.spare, *filter(self._is_in_order, _ORDERS)]
        if self._has("weight_zero_point"):
            zeros = self._read("weight_zero_point")
            if (implied := self.scheme.implied_zeros.get(zeros.dtype)) is not None:
                names += ["weight_zero_point"] * bool((zeros.double() == implied).all())
        return [f"{self.module}.{name}" for name in names]

    @property
    def has_levels(self) -> bool:
        levels = self.stored.get(self.needed[0])
        return levels is not None and levels.kind not in FLOATS

    @property
    def is_there(self) -> bool:
        """Whether any of its tensors is, other than a plain weight."""
        found = {name: self.stored[name].kind for name in self.needed if name in self.stored}
        return any(not name.endswith(".weight") or kind.startswith("F8") for name, kind in found.items())

    @property
    def unusable(self) -> list[str]:
        expected = self.scheme.expected(self.outputs, self.inputs).values()
        return [
            name
            for name, (shapes, kinds) in zip(self.needed, expected, strict=True)
            if (found := self.stored.get(name)) is None
            or found.shape not in shapes
            or found.kind not in kinds
        ]

    def held(self, form: Quantized, device: torch.device) -> Iterator[dict[str, Tensor]]:
        """Its tensors in that format, a piece at a time."""
        for levels, scales, zeros in self._pieces(device):
            if not isinstance(form, Packed):
                yield {"weight": levels, "scale": scales.flatten().view(torch.int32)}
                continue
            if zeros is not None and (scales.view(torch.int32) & 15).any():
                raise OtherLayoutError(
                    f"to 4 bits with float32 scales, and {self.needed[1]} would lose its lowest 4 bits"
                )
            groups = self._groups(packed.PACKINGS[form.form].group, device)
            zeros = None if zeros is None else zeros[:, groups]
            yield {"weight": packed.from_levels(levels, scales[:, groups], zeros, form.form)}

    def widened(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """An FP8 weight, as a plain one."""
        whole = torch.empty(self.outputs, self.inputs, dtype=dtype, device=device)
        groups = self._groups(1, device)
        for rows, (levels, scales, _) in zip(pieces_of(*whole.shape), self._pieces(device), strict=True):
            whole[rows] = levels.view(torch.float8_e4m3fn).float().mul_(scales[:, groups])
        return whole

    def _groups(self, step: int, device: torch.device) -> Tensor:
        """The stored group of every `step`-th input."""
        return torch.arange(0, self.inputs, step, device=device) // (self.scheme.group or self.inputs)

    def _is_in_order(self, name: str) -> bool:
        """Whether this list of each input's group leaves the inputs in their order. -1 stands for unset."""
        if not self._has(name):
            return False
        groups = self._read(name).long()
        return torch.equal(groups, self._groups(1, groups.device)) or bool((groups == -1).all())

    def _has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.stored

    def _read(self, name: str, *part: slice) -> Tensor:
        name = f"{self.module}.{name}"
        return self.checkpoint.read(name, self.stored[name], *part)

    def _pieces(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Some rows' levels, float32 scales and zero points. It checks their values."""
        scales = self.scheme.scales(self._read, self.outputs).to(device, torch.float32).contiguous()
        zeros = self.scheme.zeros(self._read, self.outputs)
        self._check(self.needed[1], torch.stack(scales.aminmax()))
        if zeros is not None and len(self.needed) > 2:
            self._check(self.needed[2], torch.stack(zeros.float().aminmax()))
        peaks = []
        for rows in pieces_of(self.outputs, self.inputs):
            levels = self.scheme.levels(self._read, rows)[:, : self.inputs].to(device)
            peaks.append((levels & 127).max())
            yield levels, scales[rows], None if zeros is None else zeros[rows].to(device)
        # As FP8, the greatest of these bytes is 0 or NaN just if all levels are 0 or any is NaN.
        self._check(self.needed[0], torch.stack(peaks).max().cpu().view(torch.float8_e4m3fn).float())

    def _check(self, name: str, extremes: Tensor) -> None:
        self.checkpoint.check_extremes(torch.float32, {name: extremes}, [name])


def find(
    model: Any, checkpoint: Checkpoint, stored: Mapping[str, Stored], layout: Layout
) -> dict[str, StoredWeight]:
    """By the model's own names. The tensors decide, since configs often leave out what was not quantised.

    The checkpoint is told of the redundant tensors that were seen on the way.
    """
    found, spare = {}, set(filter(_CACHE_SCALES.search, stored))
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding):
            continue
        names, (outputs, inputs) = checkpoint.spellings(name, model.base_model_prefix), module.weight.shape
        schemes = layout.schemes(
            [*names, type(module).__name__] if isinstance(module, nn.Embedding) else names
        )
        ways = (StoredWeight(checkpoint, stored, n, each, outputs, inputs) for n in names for each in schemes)
        if not (there := [each for each in ways if each.is_there]):
            continue
        if layout.ignores(names) and not any(each.has_levels for each in there):  # scales of a plain weight
            spare.update(key for each in there for key in (*each.needed[1:], *each.spare))
        elif isinstance(module, nn.Embedding):
            raise OtherLayoutError(f"even in {name}, which is an embedding")
        else:
            found[name] = min(there, key=lambda each: len(each.unusable))
            spare.update(found[name].spare)
    if ordered := next((name for name in stored if name.endswith("g_idx") and name not in spare), None):
        raise OtherLayoutError(f"in activation order ({ordered})")
    checkpoint.read_apart |= spare
    return found


def declared(model: Any, checkpoint: Checkpoint, layout: Layout) -> dict[str, Scheme]:
    """The modules that are quantised, going by the config alone."""
    spelt = {name: checkpoint.spellings(name, model.base_model_prefix) for name in _own_linears(model)}
    schemes = {name: layout.schemes(names) for name, names in spelt.items() if not layout.ignores(names)}
    return {name: each[0] for name, each in schemes.items() if each}


def formats_of(model: Any, schemes: Mapping[str, Scheme]) -> dict[str, Quantized]:
    """The decoder gives all layers' matmuls their input in one form. So `FP8`, which rounds that input, is
    for all of them or none. `E4M3_128` holds the same weights, and can stand beside any other format.
    """

    def suits_fp8(name: str) -> bool:
        scheme, sizes = schemes.get(name), model.get_submodule(name).weight.shape
        by_row = isinstance(scheme, Float8) and scheme.group is None and scheme.rounds_inputs
        return by_row and not any(size % FP8.MULTIPLE for size in sizes)

    layers = [name for name in _own_linears(model) if name != "lm_head"]
    found: dict[str, Quantized] = {
        name: E4M3_128 if isinstance(each, Float8) else AFFINE4_32 if (each.group or 0) % 128 else AFFINE4_128
        for name, each in schemes.items()
    }
    return found | (dict.fromkeys(layers, FP8) if all(map(suits_fp8, layers)) else {})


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
    embedding = model.get_input_embeddings().weight
    return [
        name for name, m in model.named_modules() if isinstance(m, nn.Linear) and m.weight is not embedding
    ]
