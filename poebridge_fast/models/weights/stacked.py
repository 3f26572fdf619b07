"""A layer's experts as two tall linear maps, which can then be quantised like any other."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from poebridge_kernels.experts import Routing
from poebridge_kernels.layout import Activation

from ... import backends
from .formats import PLAIN, Linear
from .modules import linear_of

MATRICES = ("gate_up_proj", "down_proj")  # in transformers' experts, each is [experts, outputs, inputs]


class StackedExperts(nn.Module):
    """It stands in for transformers' experts. In each of its maps, the experts' outputs follow each other."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(stock.down_proj), stock.act_fn
        for name in MATRICES:
            weight = getattr(stock, name).detach().flatten(0, 1)
            linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            linear.weight = nn.Parameter(weight)
            self.add_module(name, linear)

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = (each.stack(self.num_experts) for each in expert_linears(self, x.dtype))
        activation = Activation.GELU if type(self.act_fn).__name__ == "GELUTanh" else Activation.SILU
        routing = Routing(experts.contiguous(), shares.float().contiguous())
        with backends.on(x.device):
            return backends.eager(x.device).experts(x.contiguous(), routing, gate_up, down, activation)


def expert_linears(module: Any, dtype: torch.dtype) -> tuple[Linear, Linear]:
    """Of transformers' experts or of ours."""

    def one(name: str) -> Linear:
        if isinstance(module, StackedExperts):
            return linear_of(getattr(module, name), dtype)
        weight = getattr(module, name).flatten(0, 1)
        return Linear(PLAIN, len(weight), weight.shape[1], dtype, weight)

    return one(MATRICES[0]), one(MATRICES[1])


def stack_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Put ours in the place of all of transformers' experts, which it returns. No weight is copied."""
    stock = {
        name: module
        for name, module in model.named_modules()
        if all(isinstance(x := getattr(module, each, None), Tensor) and x.ndim == 3 for each in MATRICES)
    }
    for name, module in stock.items():
        model.set_submodule(name, StackedExperts(module).train(module.training))
    return stock


@contextlib.contextmanager
def stacked_if_quantized(model: nn.Module) -> Iterator[None]:
    """Within, all experts are ours. Those that are left in floats turn back, so that they save as before."""
    stock = stack_experts(model)
    yield
    for name, module in stock.items():
        linears: dict[str, Any] = {each: model.get_submodule(f"{name}.{each}") for each in MATRICES}
        if all(isinstance(linear, nn.Linear) for linear in linears.values()):
            for each, linear in linears.items():
                setattr(module, each, nn.Parameter(linear.weight.detach().view(getattr(module, each).shape)))
            model.set_submodule(name, module)
