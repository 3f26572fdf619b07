"""The decoder on the native CPU kernels, where a pass is one call.

Activations are float32 throughout; only the cache has the model's dtype. A row's result is the same, bit for
bit, whatever else is in its pass.

The C holds no model logic, and runs on PyTorch's own OpenMP threads. Float weights stay as transformers
lays them out, so they need no copy. The cache keeps each head's positions together, and links each to the
one before it on its path. So attention streams through memory with no mask, and a drafter's new node can
see the nodes of earlier steps.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.fetching import time_choices
from poebridge_kernels.cpu.program import MAX_HEAD_SIZE, rows_of
from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from ...backends import Backend
from ...backends.interface import Attend
from .cache import HeadMajorCache, KVCache
from .decoder import ALL, Decoder, HiddenStates
from .layers import Weights
from .native_programs import ContextProgram, HeadProgram, LayersProgram, is_native, matrix_of


def decoder_for(
    weights: Weights, backend: Backend, batch: int, capacity: int, persistent: bool, attention: str = "auto"
) -> Decoder:
    """The native one, unless the backend, the weights' format or a chosen attention rules it out."""
    is_covered = all(map(is_native, weights.layer_linears))
    if backend.name == "native" and attention == "auto" and is_covered and weights.head_size <= MAX_HEAD_SIZE:
        return NativeDecoder(weights, backend, HeadMajorCache(weights, batch, capacity, persistent))
    return Decoder(weights, backend, KVCache(weights, batch, capacity, persistent))


class NativeDecoder(Decoder):
    """It computes real rows only. Padding rows come out as zeros."""

    def __init__(self, weights: Weights, backend: Backend, cache: KVCache) -> None:
        super().__init__(weights, backend, cache)
        time_choices(map(matrix_of, weights.layer_linears))
        self._forget_programs()

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self._forget_programs()

    def read(
        self, rows: np.ndarray, keep: np.ndarray | None = None, exported: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """Cache the rows. Return the final states of those to `keep`, and all rows' exported states.

        Rows that lie past the cache positions which they see must have their `links` set.
        """
        if exported not in self._passes:
            self._passes[exported] = LayersProgram(self, self.links, exported)
        steps, hidden = self._passes[exported], len(self.weights.norm)
        final = work = steps.matrix_for(rows["token"])
        if keep is None or len(self.weights.layers) - 1 in exported:
            steps.run(work, rows)
            final = work if keep is None else work[keep]
        else:
            steps.run(work, rows, slice(steps.cached))
            steps.run(final := work[keep], rows[keep], slice(steps.cached, None))
        return final[:, hidden : 2 * hidden], work[:, 2 * hidden : (2 + len(exported)) * hidden]

    def hidden(
        self,
        ids: Tensor,
        layout: Layout,
        attend: Attend,
        keep: Tensor | None = None,  # for any layout; a row that is not real gives zeros
        fork: bool = False,
        drafts: bool = False,
        exported: HiddenStates | None = None,
        sequences: slice = ALL,
    ) -> Tensor:
        rows, real = self.rows_of(ids, layout, sequences.start or 0)
        wanted, kept = real, None
        if keep is not None:
            count, places = layout.query_len.numpy()[:, None], keep.numpy()
            wanted = (places >= 0) & (places < count)
            kept = (count.cumsum(0) - count + places)[wanted]
        final, states = self.read(rows, kept, () if exported is None else exported.layers)
        if exported is not None:
            exported.states.copy_(scattered(states, real).view(exported.states.shape))
        return scattered(final, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None or hidden.dtype != torch.float32:
            return super().logits(hidden)
        return self._head(hidden)

    def store_context(self, context: Tensor, layout: Layout, sequences: slice = ALL) -> None:
        rows, real = self.rows_of(layout.query_len.new_zeros(context.shape[:2]), layout, sequences.start or 0)
        self._context_pass.run(self._context_pass.matrix(len(rows), context[torch.from_numpy(real)]), rows)

    def rows_of(self, ids: Tensor, layout: Layout, first_sequence: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """A layout's real rows, which it links in the cache; and which of [B, T] they are."""
        count = layout.query_len.numpy()
        real = np.arange(layout.rows) < count[:, None]
        b, i = real.nonzero()
        prefix, start = layout.prefix_len.numpy()[b], layout.kv_start.numpy()[b]
        depth, parent, end = i, i - 1, prefix + count[b]
        if isinstance(layout, TreeLayout):
            depth, parent = layout.tree.depths.numpy()[b, i], layout.tree.parents.numpy()[b, i]
        elif isinstance(layout, WindowLayout):
            depth = i % layout.window
            parent = np.where(depth > 0, parent, -1)
        if isinstance(layout, TreeLayout | WindowLayout):
            end = np.where(depth == i, prefix + i + 1, prefix)  # the first path sees every earlier row
        self.links.numpy()[b + first_sequence, prefix + i] = prefix + parent
        place = {"sequence": b + first_sequence, "cache_pos": prefix + i, "position": prefix + depth}
        return rows_of(token=ids.numpy()[b, i], start=start, end=end, **place), real

    @cached_property
    def _head(self) -> HeadProgram | None:
        head = self.weights.tokens.head
        return HeadProgram(head) if is_native(head) else None

    @cached_property
    def _context_pass(self) -> ContextProgram:
        return ContextProgram(self, self.links)

    def _forget_programs(self) -> None:
        """They hold the cache's address."""
        # For each cache position, the cache position before it on its path.
        self.links = self.weights.norm.new_zeros(self.cache.batch, self.cache.capacity, dtype=torch.int64)
        self._passes: dict[tuple[int, ...], LayersProgram] = {}
        vars(self).pop("_context_pass", None)


def scattered(rows: Tensor, places: np.ndarray) -> Tensor:
    """Rows [n, width] at the n true places of [B, T], among zeros."""
    if places.all():
        return rows.unflatten(0, places.shape)
    return rows.new_zeros(*places.shape, rows.shape[1]).index_put_((torch.from_numpy(places),), rows)
