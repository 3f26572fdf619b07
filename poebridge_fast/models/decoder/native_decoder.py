"""The decoder on the native CPU kernels, where a pass is one call.

Activations are float32 throughout; only the cache has the model's dtype. A row's result is the same, bit for
bit, whatever else is in its pass.

The C holds no model logic, and runs on PyTorch's own OpenMP threads. Float weights stay as transformers
lays them out, so they need no copy. The cache keeps each head's positions together, and links each to the
one before it on its path. So attention streams through memory with no mask, and a drafter's new node can
see the nodes of earlier steps.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.fetching import time_choices
from poebridge_kernels.cpu.program import rows_of
from poebridge_kernels.cpu.scan import plan_scan
from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from ...backends import Backend
from ...backends.interface import Attend
from .cache import ALL, Cache, Room
from .decoder import Decoder
from .eager import HiddenStates
from .layers import Weights
from .programs import Columns, NativeSteps, is_native, matrix_of
from .steps import Projections


def runs_natively(weights: Weights, backend: Backend, attention: str = "auto") -> bool:
    """Unless the backend, the weights' format or a chosen attention rules that out."""
    return backend.name == "native" and attention == "auto" and all(map(is_native, weights.linears))


def decoder_for(weights: Weights, backend: Backend, room: Room, attention: str = "auto") -> Decoder:
    if runs_natively(weights, backend, attention):
        return NativeDecoder(weights, backend, Cache(weights, room, is_native=True))
    return Decoder(weights, backend, Cache(weights, room))


class NativeDecoder(Decoder):
    """It computes real rows only. Padding rows come out as zeros."""

    def __init__(self, weights: Weights, backend: Backend, cache: Cache) -> None:
        super().__init__(weights, backend, cache)
        time_choices(map(matrix_of, weights.linears))
        self._forget_programs()

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self._forget_programs()

    def read(
        self,
        rows: np.ndarray,
        keep: np.ndarray | None = None,
        exported: tuple[int, ...] = (),
        settles: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Cache the rows. Return the final states of those to `keep`, and all rows' exported states.

        Rows that lie past the cache positions which they see must have their `links` set.
        """
        if exported not in self._passes:
            steps = self._steps(exported)
            steps.residual = self.weights.embed(steps)
            self._passes[exported] = steps, self.weights.run(steps)
        steps, final = self._passes[exported]
        work = steps.matrix(rows["token"], self.backend)
        return final.of(self._run(steps, work, rows, keep, exported, settles)), steps.states.of(work)

    def _run(
        self,
        steps: NativeSteps,
        work: Tensor,
        rows: np.ndarray,
        keep: np.ndarray | None,
        exported: tuple[int, ...] = (),
        settles: bool = False,
    ) -> Tensor:
        """Returns the rows of `work` to `keep`."""
        cache, nodes = self.cache, None
        if cache.sliding is not None:
            rows["origin"] = cache.sliding.origins.numpy()[rows["sequence"]]
        if (runs := cache.runs) is not None:
            rows["pool_start"] = runs.starts[rows["sequence"]]
            assert (rows["pool_start"] + rows["cache_pos"] < runs.ends[rows["sequence"]]).all()
        if (store := cache.recurrent) is not None:
            journal = (store.settled.numpy(), store.journal.shape[2], store.taps)
            nodes = plan_scan(rows, self.links.numpy(), *journal, settles)
        if keep is None or not self._stops_early(exported):
            steps.run(work, rows, nodes=nodes)
            return work if keep is None else work[keep]
        steps.run(work, rows, slice(steps.cached), nodes)
        steps.run(kept := work[keep], rows[keep], slice(steps.cached, None))
        return kept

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
        settles = self.cache.settles(layout, drafts)
        final, states = self.read(rows, kept, () if exported is None else exported.layers, settles)
        if exported is not None:
            exported.states.copy_(scattered(states, real).view(exported.states.shape))
        return scattered(final, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None or hidden.dtype != torch.float32:
            return super().logits(hidden)
        (steps, x, logits), out = self._head, hidden.new_empty(*hidden.shape[:-1], self._head[2].width)
        head = self.weights.tokens.head
        assert hidden.shape[-1] == x.width and is_native(head)
        rows = head.in_order(hidden.flatten(0, -2))
        steps.program.run(len(rows), bound={x.operand: rows, logits.operand: out.flatten(0, -2)})
        return out

    def store_context(self, context: Tensor, layout: Layout, sequences: slice = ALL) -> None:
        rows, real = self.rows_of(layout.query_len.new_zeros(context.shape[:2]), layout, sequences.start or 0)
        steps = self._context_pass
        work = steps.matrix(rows["token"], self.backend)
        steps.residual.of(work).copy_(context[torch.from_numpy(real)])
        steps.run(work, rows)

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
        slot = first_sequence + (b if layout.slots is None else layout.slots.numpy()[b])
        self.links.numpy()[slot, prefix + i] = prefix + parent
        place = {"sequence": slot, "cache_pos": prefix + i, "position": prefix + depth}
        return rows_of(token=ids.numpy()[b, i], start=start, end=end, **place), real

    def _steps(self, exported: tuple[int, ...] = ()) -> NativeSteps:
        return NativeSteps(self.cache, self.links, self.rotary_tables, exported)

    @cached_property
    def _head(self) -> tuple[NativeSteps, Columns, Columns] | None:
        """Its steps, input and output. Listing them for each pass would cost a drafter a tenth more."""
        if not is_native(head := self.weights.tokens.head):
            return None
        steps = self._steps()
        x, out = (Columns(steps.program.parameter(), width) for width in (head.inputs, head.outputs))
        unordered = Projections.of(replace(head, order=None))  # this program has no columns to gather into
        return steps, x, self.weights.finish_logits(steps.project(x, unordered, out)[0], steps)

    @cached_property
    def _context_pass(self) -> NativeSteps:
        steps = self._steps()
        self._store_context(steps.residual, steps)
        return steps

    def _forget_programs(self) -> None:
        """They hold the cache's address."""
        # For each cache position, the cache position before it on its path.
        self.links = self.cache.like.new_zeros(self.cache.batch, self.cache.capacity, dtype=torch.int64)
        self._passes: dict[tuple[int, ...], tuple[NativeSteps, Columns]] = {}  # with the final states
        for name in ("_context_pass", "_head"):
            vars(self).pop(name, None)


def scattered(rows: Tensor, places: np.ndarray) -> Tensor:
    """Rows [n, width] at the n true places of [B, T], among zeros."""
    if places.all():
        return rows.unflatten(0, places.shape)
    return rows.new_zeros(*places.shape, rows.shape[1]).index_put_((torch.from_numpy(places),), rows)
