"""A tree's nodes on the host, where each is named by its path."""

from collections.abc import Sequence

import torch
from torch import Tensor

from poebridge_kernels.outputs import Tree

from ..backends.pytorch.tree import Nodes, lay_out

Path = tuple[int, ...]  # a slot, and then the tokens after its text


def tree_of(paths: Sequence[Path], batch: int, device: torch.device) -> tuple[Tree, dict[Path, int]]:
    """The `Tree` of these nodes, and each one's row. Parents and likelier siblings must come first.

    No node has a row of the drafter's.
    """
    slots: list[Nodes] = [{} for _ in range(batch)]
    for path in paths:
        slots[path[0]][path[1:]] = 0
    broken = torch.empty(batch, 0, dtype=torch.bool, device=device)
    tree, rows = lay_out(slots, max(map(len, slots)), broken)
    return tree, {path: rows[path[0]][path[1:]] for path in paths}


def paths_of(tree: Tree, slots: Tensor | None = None) -> list[Path]:
    """The paths of the tree's real rows, in order. The tree is of these slots, or of all."""
    paths: list[Path] = []
    owners = range(len(tree.sizes)) if slots is None else slots.tolist()
    for b, tokens, parents, size in zip(
        owners, *(x.tolist() for x in tree[:2]), tree.sizes.tolist(), strict=True
    ):
        first = len(paths)
        for row in range(size):
            paths.append((*paths[first + parents[row]], tokens[row]) if row else (b,))
    return paths
