"""A causal drafter on the native decoder. Each of its steps reads only the nodes that are new."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.program import rows_of
from poebridge_kernels.layout import TreeLayout, WindowLayout

from ...backends import pytorch
from ...engine.paths import Path, paths_of
from ...engine.state import DeviceState
from ..native_decoder import scattered
from ..native_target import NativeTarget
from .causal import CausalDrafter


class NativeCausalDrafter(CausalDrafter):
    """A node that has been read keeps a slot after the text, linked to its parent's, until the next pass."""

    network: NativeTarget
    _slots: dict[Path, int]
    _known: dict[Path, Tensor]  # the nodes' logits, for a fixed tree, which is built from all of them

    def _score_text(self, own: DeviceState, ids: Tensor, layout: WindowLayout, last: Tensor) -> Tensor:
        decoder = self.network.decoder
        logits = decoder.logits(decoder.hidden(ids, layout, pytorch.attend, last))
        self._slots = {(b,): length - 1 for b, length in enumerate(own.length.tolist())}
        self._known = {(b,): row.clone() for b, row in enumerate(logits[:, 0])} if not self._is_sized else {}
        return logits

    def _score_tree(self, own: DeviceState, ids: Tensor, layout: TreeLayout) -> Tensor:
        """A node that has dropped out of the tree gives up its slot."""
        paths = paths_of(layout.tree)
        self._slots = {path: self._slots[path] for path in paths if path in self._slots}
        if new := [path for path in paths if path not in self._slots]:
            self._known |= zip(new, self._score_paths(own, new), strict=True)
        self._known = {path: self._known[path] for path in paths}
        if not paths:  # every sequence is done
            return super()._score_tree(own, ids, layout)
        return scattered(torch.stack(list(self._known.values())), layout.is_real.numpy())

    def _score_paths(self, own: DeviceState, paths: Sequence[Path]) -> Tensor:
        decoder, lengths, slots = self.network.decoder, own.length.numpy(), self._slots
        taken = {(path[0], slot) for path, slot in slots.items()}
        for path in paths:
            slots[path] = next(s for s in itertools.count(int(lengths[path[0]])) if (path[0], s) not in taken)
            taken.add((path[0], slots[path]))
        table = np.array([(p[0], p[-1], len(p) - 2, slots[p], slots[p[:-1]]) for p in paths])
        b, token, offset, slot, parent = table.T
        decoder.links.numpy()[b, slot] = parent
        token = self._aligner.to_draft.numpy()[token]
        rows = rows_of(token=token, sequence=b, slot=slot, position=lengths[b] + offset, end=lengths[b])
        return decoder.logits(decoder.read(rows)[0])
