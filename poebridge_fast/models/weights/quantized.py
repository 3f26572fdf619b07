"""The modules of a quantised model, and putting them in the place of its own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from poebridge_kernels.packed import PANEL

from ... import backends
from .formats import PLAIN, Linear, Quantized, WeightFormat
from .huge_pages import allocator

PIECE_WEIGHTS = 2**22  # that are rounded at a time, so that no whole float matrix need be in memory

Read = Callable[[str, slice], Tensor]  # some rows of the parameter with this name
Pieces = Callable[[str], Iterable[dict[str, Tensor]]]  # a module's tensors in its format, some rows at a time


class QuantizedModule(nn.Module):
    def __init__(
        self, form: WeightFormat, shape: torch.Size, tensors: dict[str, nn.Parameter], bias: Any
    ) -> None:
        super().__init__()
        self.format, (self.out_features, self.in_features) = form, shape
        self.weight, self.scale, self.bias = tensors["weight"], tensors.get("scale"), bias

    def extra_repr(self) -> str:
        return f"{self.out_features} by {self.in_features}, {self.format.name}"

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        raise ValueError(
            "a model that was quantised on loading cannot be saved, since nothing could read it back: "
            "keep its checkpoint, and quantise that again when you load it"
        )


class QuantizedLinear(QuantizedModule):
    def forward(self, x: Tensor) -> Tensor:
        backend = backends.eager(x.device)
        return linear_of(self, x.dtype)(self.format.inputs(backend).cast(x), backend)


class QuantizedEmbedding(QuantizedModule):
    def __init__(
        self, form: Quantized, shape: torch.Size, tensors: dict[str, nn.Parameter], stock: nn.Embedding
    ) -> None:
        super().__init__(form, shape, tensors, None)
        like = stock.weight.new_empty(0, device=self.weight.device)
        self.like = nn.Buffer(like, persistent=False)  # empty; it follows the model's dtype
        self.register_buffer("embed_scale", embedding_scale(stock), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        dtype, scale = self.like.dtype, embedding_scale(self)
        rows = linear_of(self, dtype).embed(ids, backends.eager(ids.device))
        return (rows if scale is None else rows * scale.to(dtype)).to(dtype)


def embedding_scale(embedding: nn.Module) -> Tensor | None:
    """What an embedding multiplies its rows by, as Gemma's does."""
    return getattr(embedding, "embed_scale", None)


def linear_of(module: Any, dtype: torch.dtype) -> Linear:
    """The tensors of a linear map or an embedding, quantised or not, in a model of this dtype."""
    if isinstance(module, QuantizedModule):
        sizes = module.out_features, module.in_features
        return Linear(module.format, *sizes, dtype, module.weight, module.bias, module.scale)
    outputs, inputs = module.weight.shape
    return Linear(PLAIN, outputs, inputs, dtype, module.weight, getattr(module, "bias", None))


def parameter_count(model: nn.Module) -> int:
    """As before any quantising."""
    counts = {id(p): p.numel() for p in model.parameters()}
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            counts |= {id(module.weight): module.out_features * module.in_features, id(module.scale): 0}
    return sum(counts.values())


def _rows(module: QuantizedModule) -> Tensor:
    ids = torch.arange(module.out_features, device=module.weight.device)
    return linear_of(module, torch.float32).embed(ids, backends.eager(ids.device))


def float_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each parameter by name, with the quantised ones turned back into floats."""
    for prefix, module in model.named_modules():
        tensors: dict[str, Any] = dict(module.named_parameters(recurse=False))
        if isinstance(module, QuantizedModule):
            tensors["weight"] = _rows(module)
            tensors.pop("scale", None)
        yield from ((f"{prefix}.{name}", tensor) for name, tensor in tensors.items())


def formats_for(model: Any, form: Quantized) -> dict[str, Quantized]:
    """The modules of a model of the decoder's families that quantising replaces, and their formats."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.endswith("_proj"):
            found[name] = form
        elif (isinstance(module, nn.Embedding) or name == "lm_head") and form.for_head is not None:
            found[name] = form.for_head
    # No later layer evens out the last one's errors. For int4, this takes 8% off SmolLM2's KL.
    last = [name for name in found if name.endswith("down_proj")][-1:]
    return found | dict.fromkeys(last, form.for_head or form)


def quantize(model: Any, form: Quantized, device: torch.device, read: Read | None = None) -> None:
    """Round a model's own weights, or else those that `read` gives for a model on the meta device."""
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
        try:
            plans[id(modules[name].weight)] = each.empty(outputs, inputs)
        except ValueError as error:
            raise ValueError(f"{error}, but {name} is {outputs} by {inputs}") from error
    allocate = allocator(sum(t.nbytes for plan in plans.values() for t in plan.values()), device)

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
