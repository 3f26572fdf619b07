"""Asking any drafter for the children of a tree's nodes: in fixed steps on its device, or from the host.

A conditional drafter takes one step for each of a fixed tree's D levels, where D is the least of W,
`max_lookahead` and N-1. Step 0 reads the root. Step s reads the `1 + s(N-1)/D` likeliest nodes, rounded down,
among those that the last step read and their children. The round's tree is the N likeliest in the same way.

A node's `d` is the drafter's logits after it. At a node that the last step did not read, w is 0. So at w>0, a
smaller tree also means less of the bridge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import TreeLayout
from poebridge_kernels.outputs import Expanded

from ..backends import Backend
from ..backends.pytorch.bridge import copy_rows
from .interfaces import Drafter, EngineConfig
from .paths import Path
from .state import DeviceState


class Drafted(NamedTuple):
    d: Tensor  # [B, R, V]
    expanded: Expanded | None  # the nodes that its rows follow; None if row r is for depth r


def step_sizes(tree_size: int, depth: int) -> list[int]:
    """The nodes that each step reads. They rise evenly from the root alone towards the whole tree."""
    return [1 + step * (tree_size - 1) // depth for step in range(depth)] or [1]


class TreeBuilder:
    """A conditional drafter takes a step for each level of the tree. Any other gives all levels at once."""

    def __init__(self, model: Drafter, backend: Backend, config: EngineConfig, vocab_size: int) -> None:
        self._model, self._backend, self._depth = model, backend, config.draft_depth
        self._zeros = torch.zeros(config.slots, dtype=torch.int64, device=model.device)
        self._root = self._zeros.new_full((config.slots, 1), -1)  # its token, and its parent
        self._no_stops = self._zeros.new_zeros(
            config.slots, vocab_size * model.is_conditional, dtype=torch.bool
        )
        self._paths: list[Path] = []  # the nodes that the host has asked about in this round

    def sizes(self, rows: int) -> list[int]:
        """The nodes that each step reads, for a tree of so many rows."""
        model, depth = self._model, min(self._depth, rows - 1)
        return step_sizes(rows if model.branches else depth + 1, depth) if model.is_conditional else [1]

    def draft(
        self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int, rows: int
    ) -> Drafted:
        """The logits that a tree of `rows` is built from. It reads nothing back, so it can be captured."""
        model = self._model
        if not model.is_conditional:
            return Drafted(model.propose(state, wanted, positions, max_kv_len), None)
        zeros, root, no_stops = (x[: len(wanted)] for x in (self._zeros, self._root, self._no_stops))
        d, nodes = model.propose(state, wanted, 1, max_kv_len), Expanded(root, root)
        end = (
            state.max_length if model.max_length is None else state.max_length.clamp(max=model.max_length + 1)
        )
        sizes = self.sizes(rows)
        limits, prefix_len = (end - state.length).clamp(0, len(sizes)) * wanted, state.length - 1
        for size in sizes[1:]:
            children = min(size - 1, d.shape[-1]) if model.branches else 1
            tree = self._backend.build_tree(d, size, children, limits, no_stops, nodes)
            layout = TreeLayout(
                size, zeros, prefix_len, tree.sizes, max_kv_len, tree, children, slots=state.slots
            )
            d, nodes = model.expand(state, layout), Expanded(tree.tokens, tree.parents)
        return Drafted(d, nodes)

    def guess(self, state: DeviceState, paths: list[Path], positions: int, max_kv_len: int) -> Tensor:
        """Logits [n, V] after these nodes. A round asks for roots first, and then for their descendants."""
        model = self._model
        if len(paths[0]) == 1:
            wanted = torch.zeros_like(state.length, dtype=torch.bool)
            wanted.numpy()[[slot for (slot,) in paths]] = True
            self._d = model.propose(state, wanted, 1 if model.is_conditional else positions, max_kv_len)
            self._paths = list(paths)
            return self._d[:, 0] if len(paths) == len(wanted) else self._d[wanted, 0]
        if not model.is_conditional:
            return copy_rows(self._d, [(path[0], len(path) - 1) for path in paths])
        self._paths += paths
        return model.expand_paths(state, self._paths, len(paths))
