"""The tensors that a checkpoint stores as floats: finding, checking and reading them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from poebridge_kernels.cpu.program import FLOAT_FORMATS

from ... import compat
from ..weights.huge_pages import allocator
from ..weights.quantized import pieces_of
from ..weights.stacked import stack_experts
from . import places
from .checkpoint import Checkpoint, matrices
from .schemes import FLOATS
from .tensors import Stored

Source = list[tuple[str, Stored]]  # the stored tensors that hold equally many of one tensor's rows, in order


class FloatWeights:
    """For a model on the meta device: its parameters and saved buffers, but for those that are `skipped`."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, stored: Mapping[str, Stored], skipped: Collection[str]
    ) -> None:
        self._model, self._checkpoint, self._stored, self._dtype = model, checkpoint, stored, model.dtype
        self.aliases: dict[Tensor, list[str]] = {}  # each tensor's names, since it may be tied
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name not in skipped and name not in checkpoint.read_apart:
                self.aliases.setdefault(tensor, []).append(name)
        self.used: set[str] = set()
        self.unusable: set[str] = set()  # missing or misshapen
        self.untied: list[tuple[str, str]] = []  # stored copies that differ from their originals
        self._sources: dict[str, Source] = {}
        # By the stored name. Small tensors would pin the holes that pieces leave, and so the heap would grow.
        self._extremes: dict[str, list[float]] = {}
        for tensor, names in self.aliases.items():
            if places.is_stack(model, module := names[0].rpartition(".")[0]):
                self._find_experts(module, tensor)
            else:
                self._find(names, tensor)

    def key_of(self, name: str) -> str:
        """The first stored tensor that holds the model's tensor with this name."""
        return self._sources[name][0][0]

    def read(self, name: str, rows: slice) -> Tensor:
        """Some rows of the model's tensor with this name. It refuses what is not finite."""
        source = self._sources[name]
        height, pieces = source[0][1].shape[0], []
        for index in range(rows.start // height, -(-rows.stop // height)):
            (key, stored), first = source[index], index * height
            pieces.append(
                piece := self._read(key, stored, slice(max(rows.start - first, 0), rows.stop - first))
            )
            ends = torch.stack(piece.to(self._dtype).aminmax())
            if not ends.isfinite().all():
                self._checkpoint.check_extremes(self._dtype, {key: ends}, ())
            both = [*ends.tolist(), *self._extremes.get(key, ())]
            self._extremes[key] = [min(both), max(both)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def whole(self, name: str, like: Tensor, device: torch.device) -> Tensor:
        """All of it, in the model's dtype."""
        like = torch.empty_like(like, dtype=self._dtype)
        tensor = (
            allocator(like.nbytes, device)(like) if like.ndim > 1 else torch.empty_like(like, device=device)
        )
        for rows in pieces_of(len(like), like[0].numel()):
            tensor[rows] = self.read(name, rows)
        return tensor

    def warn_of_zeros(self) -> None:
        """Once all are read."""
        large = matrices({names[0]: tensor for tensor, names in self.aliases.items()})
        keys = {key for name in large for key, _ in self._sources[name] if key in self._extremes}
        extremes = {key: torch.tensor(self._extremes[key], device="cpu") for key in keys}
        self._checkpoint.check_extremes(self._dtype, extremes, keys)

    def _find(self, names: list[str], tensor: Tensor) -> None:
        spelt = (each for name in names for each in places.spellings(self._model, self._checkpoint, name))
        found = [key for key in dict.fromkeys(spelt) if key in self._stored]
        self.used.update(found)
        if not found or not all(self._is_usable(key, tensor.shape) for key in found):
            self.unusable.add(names[0])
            return
        self._sources |= {name: [(found[0], self._stored[found[0]])] for name in names}
        for copy in found[1:]:
            pieces = pieces_of(len(tensor), tensor[0].numel())
            pairs = (
                [self._read(key, self._stored[key], rows) for key in (copy, found[0])] for rows in pieces
            )
            if not all(torch.equal(*pair) for pair in pairs):
                self.untied.append((copy, found[0]))

    def _find_experts(self, module: str, tensor: Tensor) -> None:
        ways = places.ways(self._model, self._checkpoint, module)
        way = next((way for way in ways if any(place.name("weight") in self._stored for place in way)), None)
        if way is None:
            self.unusable.add(module)
            return
        keys, shape = [place.name("weight") for place in way], (way[0].outputs, tensor.shape[1])
        self.used.update(keys)
        if unusable := {key for key in keys if not self._is_usable(key, (*way[0].experts, *shape))}:
            self.unusable |= unusable
        else:
            parts = zip(keys, way, strict=True)
            self._sources[f"{module}.weight"] = [
                (key, place.within(self._stored[key])) for key, place in parts
            ]

    def _is_usable(self, key: str, shape: tuple[int, ...]) -> bool:
        """Anything but a wide float must be levels that have lost their scales."""
        found = self._stored.get(key)
        return found is not None and found.shape == shape and found.kind in FLOATS

    def _read(self, key: str, stored: Stored, rows: slice) -> Tensor:
        piece = self._checkpoint.read(key, stored, rows)
        return piece if piece.dtype in FLOAT_FORMATS else piece.float()


def check_experts(model: Any, checkpoint: Checkpoint, stored: Mapping[str, Stored]) -> None:
    """For a meta model. transformers joins whichever experts it finds, and names none that is amiss."""
    others = model.state_dict().keys()
    stack_experts(model)
    experts = FloatWeights(model, checkpoint, stored, others)
    unused = set(filter(places.ONE_EXPERT.search, stored)) - experts.used
    unused -= compat.declared_unused(model, unused)
    checkpoint.check_tensors(model.base_model_prefix, stored, experts.unusable, unused, ())
