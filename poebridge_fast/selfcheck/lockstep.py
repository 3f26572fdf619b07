"""Holds a backend's rounds against PyTorch's, in a way that no tie can upset.

In half precision two sound paths soon pick different tokens, and then nothing more can be compared. So the
backend under test runs first, and every choice that it makes is recorded with the logits behind it. PyTorch
then runs the same rounds, and is handed those choices in place of its own. Both read the same texts and trees
throughout, so their logits may differ only by rounding.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from poebridge_kernels.outputs import Draft, Tree

from ..backends import Backend, pytorch
from ..engine.paths import paths_of
from .tolerance import require

# The steps that choose, and whose logits their first arguments are.
_STEPS = {
    "lookup_tree": (),
    "build_tree": ("drafter",),
    "draft": ("drafter",),
    "walk": ("drafter", "target"),
    "verify": ("drafter", "target"),
    "select": (),
}
# Of the tokens or nodes that a step chooses from the very same logits. Ties decide only the last few nodes.
LEAST_SHARED = 0.8


class Lockstep:
    """Run an engine on `recording(backend)`, then its float32 copy on `following()`, and then `finish()`."""

    def __init__(self, has_drafter: bool, tolerance: float) -> None:
        self._has_drafter, self._tolerance = has_drafter, tolerance
        self._calls: deque[tuple[list[Tensor], Any]] = deque()
        self._shared: dict[str, list[bool]] = {}
        self.worst = 0.0  # the largest error of a row of logits, relative to the size of the logits

    def recording(self, backend: Backend) -> Backend:
        return _wrapped(backend, self._record)

    def following(self) -> Backend:
        return _wrapped(pytorch, self._follow)

    def finish(self) -> None:
        for name, shared in self._shared.items():
            require(sum(shared) >= LEAST_SHARED * len(shared), f"{name} makes other choices than PyTorch's")

    def _record(self, name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        logits = [_on_host(x) for x in arguments[: len(_STEPS[name])]]
        result = step(*arguments)
        self._calls.append((logits, _on_host(result)))
        return result

    def _follow(self, name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        logits, chosen = self._calls.popleft()
        tree = next((x for x in (chosen, *arguments) if isinstance(x, Tree)), None)
        for model, found, wanted in zip(_STEPS[name], logits, arguments, strict=False):
            rows = ... if tree is None else _real_rows(tree, model, wanted.shape[1])
            self._compare(model if self._has_drafter else "target", found[rows], wanted[rows])
            wanted.copy_(found)
        own = step(*arguments)
        ours, theirs = _choices(own), _choices(chosen)
        self._shared.setdefault(name, []).extend(
            x in other for one, other in ((ours, theirs), (theirs, ours)) for x in one
        )
        return chosen._replace(rows=own.rows) if isinstance(own, Draft) else chosen

    def _compare(self, model: str, found: Tensor, wanted: Tensor) -> None:
        allowed = wanted.isfinite()
        require(not found.isnan().any(), f"the {model}'s logits hold NaN")
        require(
            torch.equal(found.isfinite(), allowed), f"the {model}'s logits ban other tokens than PyTorch's"
        )
        if allowed.any():
            squares = (found - wanted).where(allowed, 0).square().sum(-1) / allowed.sum(-1).clamp(min=1)
            error = float((squares.max() / wanted[allowed].square().mean()).sqrt())
            self.worst = max(self.worst, error)
            require(
                error <= self._tolerance,
                f"the {model}'s logits are {error:.0%} off PyTorch's; the limit is {self._tolerance:.0%}",
            )


def _wrapped(backend: Backend, wrapper: Callable[..., Any]) -> Backend:
    steps = {name: partial(wrapper, name, getattr(backend, name)) for name in _STEPS}
    return cast(Backend, SimpleNamespace(**vars(backend) | steps))


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value._make(map(_on_host, value))


def _real_rows(tree: Tree, model: str, rows: int) -> tuple[Tensor, Tensor]:
    """The index of a model's logits for the tree's nodes. Any other row may hold anything."""
    slots, nodes = (torch.arange(tree.tokens.shape[1]) < tree.sizes[:, None]).nonzero(as_tuple=True)
    own = nodes if model == "target" else tree.draft_rows[slots, nodes]
    return slots[own < rows], own[own < rows]


def _choices(result: Any) -> set[tuple[int, ...]]:
    if isinstance(result, Tree):
        return {path for path in paths_of(result) if len(path) > 1}
    tokens = getattr(result, "tokens", result).flatten().tolist()
    return {(place, token) for place, token in enumerate(tokens) if token >= 0}
