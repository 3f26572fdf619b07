"""A tree's nodes on the host, where each is named by its path."""

from collections.abc import Sequence

import numpy as np
import torch

from poebridge_kernels.outputs import Tree

Path = tuple[int, ...]  # a slot, and then the tokens after its text


def tree_of(paths: Sequence[Path], batch: int, device: torch.device) -> tuple[Tree, dict[Path, int]]:
    """The `Tree` of these nodes, and each one's row. Parents and likelier siblings must come first.

    No node has a row of the drafter's.
    """
    ranks: dict[Path, tuple[int, ...]] = {(): ()}
    for rank, path in enumerate(paths):
        ranks[path] = (*ranks[path[:-1]], rank)
    sizes = np.bincount([path[0] for path in paths], minlength=batch)
    tokens, parents, depths, ends, draft_rows = table = np.zeros((5, batch, sizes.max()), dtype=np.int64)
    table[:2] = -1
    rows: dict[Path, int] = {}
    for path in sorted(paths, key=ranks.__getitem__):  # depth first
        b = path[0]
        row = rows[path] = int(ends[b, 0])
        if len(path) > 1:
            tokens[b, row], parents[b, row], depths[b, row] = path[-1], rows[path[:-1]], len(path) - 1
        for length in range(1, len(path) + 1):
            ends[b, rows[path[:length]]] = row + 1
    fields = (tokens, parents, depths, ends, sizes, np.zeros((batch, 0), dtype=bool), draft_rows)
    return Tree._make(torch.from_numpy(field).to(device) for field in fields), rows


def paths_of(tree: Tree) -> list[Path]:
    """Those of its real rows, in order."""
    paths: list[Path] = []
    for b, (tokens, parents, size) in enumerate(
        zip(*(x.tolist() for x in tree[:2]), tree.sizes.tolist(), strict=True)
    ):
        first = len(paths)
        for row in range(size):
            paths.append((*paths[first + parents[row]], tokens[row]) if row else (b,))
    return paths
