"""The modules of a quantised model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import backends
from .formats import PLAIN, Linear, Quantized, WeightFormat


class QuantizedModule(nn.Module):
    order: Tensor | None  # see `Linear`

    def __init__(
        self, form: WeightFormat, shape: torch.Size, tensors: dict[str, nn.Parameter], bias: Any
    ) -> None:
        super().__init__()
        self.format, (self.out_features, self.in_features) = form, shape
        self.weight, self.scale, self.bias = tensors["weight"], tensors.get("scale"), bias
        self.register_buffer("order", None, persistent=False)

    def extra_repr(self) -> str:
        return f"{self.out_features} by {self.in_features}, {self.format.name}"

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        raise ValueError(
            "quantised weights cannot be saved as a state_dict, since nothing could read it back: use "
            "save_pretrained() on a causal LM from load_target, or else quantise its checkpoint again"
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
        return Linear(module.format, *sizes, dtype, module.weight, module.bias, module.scale, module.order)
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
    rows = linear_of(module, torch.float32).embed(ids, backends.eager(ids.device))
    return rows if module.order is None else rows[:, module.order.argsort()]


def float_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each parameter by name, with the quantised ones turned back into floats."""
    for prefix, module in model.named_modules():
        tensors: dict[str, Any] = dict(module.named_parameters(recurse=False))
        if isinstance(module, QuantizedModule):
            tensors["weight"] = _rows(module)
            tensors.pop("scale", None)
        yield from ((f"{prefix}.{name}", tensor) for name, tensor in tensors.items())
