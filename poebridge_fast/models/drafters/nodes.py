"""Drafting on the native decoder, where a step reads only the nodes that are new."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.program import rows_of
from poebridge_kernels.layout import TreeLayout

from ...engine.interfaces import Drafter
from ...engine.paths import Path, paths_of
from ...engine.state import DeviceState
from ..decoder.native_decoder import scattered


class NodeByNode(Drafter):
    """It grows a fixed tree through `expand_paths` too, which a subclass must replace.

    A node that has been read keeps a cache position after the text, linked to its parent's.
    """

    _places: dict[Path, int]
    _known: dict[Path, Tensor]  # the nodes' logits, for a fixed tree, which is built from all of them

    def _begin_trees(self, d: Tensor, roots: Tensor) -> None:
        """After the roots [B] of these positions have given logits d [B, 1, V]."""
        self._root_logits, self._root_places = d, roots.numpy()
        self._places, self._known = {(b,): place for b, place in enumerate(roots.tolist())}, {}

    def expand(self, state: DeviceState, layout: TreeLayout) -> Tensor:
        """A node that has dropped out of the tree gives up its position."""
        d, paths = self._root_logits, paths_of(layout.tree)
        if not paths:
            return d.new_zeros(len(d), layout.rows, d.shape[-1])
        self._places = {path: self._places[path] for path in paths if path in self._places}
        known = self._known or {(b,): row for b, row in enumerate(d[:, 0])}
        if new := [path for path in paths if path not in known]:
            known |= zip(new, self.expand_paths(state, new, len(new)), strict=True)
        self._known = {path: known[path] for path in paths}
        return scattered(torch.stack(list(self._known.values())), layout.is_real.numpy())

    def _placed(self, paths: Sequence[Path], links: Tensor) -> np.ndarray:
        """Give new nodes their cache positions, and return their rows."""
        places, ends = self._places, self._root_places + 1
        taken = {(path[0], place) for path, place in places.items()}
        for path in paths:
            places[path] = next(i for i in itertools.count(int(ends[path[0]])) if (path[0], i) not in taken)
            taken.add((path[0], places[path]))
        table = np.array([(p[0], p[-1], len(p) - 2, places[p], places[p[:-1]]) for p in paths])
        b, token, offset, place, parent = table.T
        links.numpy()[b, place] = parent
        return rows_of(token=token, sequence=b, cache_pos=place, position=ends[b] + offset, end=ends[b])
