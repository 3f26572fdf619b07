"""Quantising a model: putting quantised modules in the place of its own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from poebridge_kernels.packed import PANEL

from .formats import Quantized
from .huge_pages import allocator
from .modules import QuantizedEmbedding, QuantizedLinear
from .stacked import StackedExperts, stack_experts

PIECE_WEIGHTS = 2**22  # that are rounded at a time, so that no whole float matrix need be in memory
# The layers' large matmuls. Routers and a delta rule's gates are small, and their errors count for more.
_ROUNDED = (
    "_proj",
    "in_proj_qkv",
    "in_proj_z",
    "per_layer_input_gate",
    "per_layer_projection",
    "per_layer_model_projection",
)

Read = Callable[[str, slice], Tensor]  # some rows of the parameter with this name
Pieces = Callable[[str], Iterable[dict[str, Tensor]]]  # a module's tensors in its format, some rows at a time


def formats_for(model: Any, form: Quantized) -> dict[str, Quantized]:
    """The modules of a model of the decoder's families that quantising replaces, and their formats."""
    # Of a head in clusters only a few rows are read, and floats are much the fastest to gather.
    found, for_head = {}, None if getattr(model, "masked_embedding", None) else form.for_head
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.endswith(_ROUNDED):
            found[name] = form
        elif (isinstance(module, nn.Embedding) or name == "lm_head") and for_head is not None:
            found[name] = for_head
    # No later layer evens out the last one's errors. For int4, this takes 8% off SmolLM2's KL.
    last = [name for name in found if name.endswith("down_proj")][-1:]
    # But once the model is saved, other runtimes take all of its experts to have one format.
    last = [name for name in last if ".experts." not in name]
    return found | dict.fromkeys(last, form.for_head or form)


def quantize(model: Any, form: Quantized, device: torch.device, read: Read | None = None) -> None:
    """Round a model's own weights, or else those that `read` gives for a model on the meta device."""
    stack_experts(model)
    formats = formats_for(model, form)

    def rounded(name: str) -> Iterator[dict[str, Tensor]]:
        weight = model.get_submodule(name).weight.detach()
        for rows in pieces_of(*weight.shape):
            yield formats[name].pack(
                (weight[rows] if read is None else read(f"{name}.weight", rows)).to(device)
            )

    replace_modules(model, formats, device, rounded)


def pieces_of(outputs: int, inputs: int) -> list[slice]:
    """A weight's rows, in whole panels."""
    step = max(1, PIECE_WEIGHTS // inputs // PANEL) * PANEL
    return [slice(first, min(first + step, outputs)) for first in range(0, outputs, step)]


def replace_modules(model: Any, formats: dict[str, Quantized], device: torch.device, pieces: Pieces) -> None:
    """Put a quantised module in the place of each that `formats` names."""
    modules = dict(model.named_modules())
    plans = {}  # by the weight, since an embedding and a head may share theirs
    for name, each in formats.items():
        outputs, inputs = modules[name].weight.shape
        if (
            isinstance(owner := modules[name.rpartition(".")[0]], StackedExperts)
            and outputs // owner.num_experts % each.panel
        ):
            raise ValueError(
                f"{each.name} needs experts with a multiple of {each.panel} outputs, but "
                f"each in {name} has {outputs // owner.num_experts}"
            )
        try:
            plans[id(modules[name].weight)] = each.empty(outputs, inputs)
        except ValueError as error:
            raise ValueError(f"{error}, but {name} is {outputs} by {inputs}") from error
    size = sum(t.nbytes for plan in plans.values() for t in plan.values())
    allocate = allocator(size, device, at_once=True)

    made: dict[int, dict[str, nn.Parameter]] = {}
    for name, each in formats.items():
        old = modules.pop(name)
        if id(old.weight) not in made:
            tensors = {key: allocate(t) for key, t in plans[id(old.weight)].items()}
            first = 0
            for piece in pieces(name):
                for key, part in piece.items():
                    tensors[key][first:][: len(part)] = part
                first += len(piece["weight"])
            made[id(old.weight)] = {key: nn.Parameter(t, requires_grad=False) for key, t in tensors.items()}
        parts = (each, old.weight.shape, made[id(old.weight)])
        if isinstance(old, nn.Embedding):
            new: nn.Module = QuantizedEmbedding(*parts, old)
        else:
            new = QuantizedLinear(*parts, old.bias)
        model.set_submodule(name, new.train(old.training))
