"""The decoder on the native CPU kernels, where a pass is one call.

Activations are float32 throughout; only the cache has the model's dtype. A row's result is the same, bit for
bit, whatever else is in its pass.

The C holds no model logic, and runs on PyTorch's own OpenMP threads. Float weights stay as transformers
lays them out, so they need no copy. The cache keeps each head's positions together, and links each to the
one before it on its path. So attention streams through memory with no mask, and a drafter's new node can
see the nodes of earlier steps.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.fetching import Matrix, fastest, time_choices
from poebridge_kernels.cpu.program import MAX_HEAD_SIZE, Op, Operand, Program, rows_of
from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from ..backends import Backend
from ..backends.interface import Attend
from .cache import HeadMajorCache, KVCache
from .decoder import ALL, Decoder, HiddenStates
from .formats import Linear
from .layers import Layer, Weights


def decoder_for(
    weights: Weights, backend: Backend, batch: int, capacity: int, persistent: bool, attention: str = "auto"
) -> Decoder:
    """The native one, unless the backend, the weights' format or a chosen attention rules it out."""
    is_covered = all(each.format.native(each.weight) is not None for each in weights.layer_linears)
    if backend.name == "native" and attention == "auto" and is_covered and weights.head_size <= MAX_HEAD_SIZE:
        return NativeDecoder(weights, backend, HeadMajorCache(weights, batch, capacity, persistent))
    return Decoder(weights, backend, KVCache(weights, batch, capacity, persistent))


def _matrix(linear: Linear) -> Matrix:
    form = linear.format.native(linear.weight)
    assert form is not None
    return Matrix(linear.weight, form, linear.outputs, linear.inputs)


class _Steps:
    """A program for the layers. All activations are columns of one matrix, which has a row for each token."""

    def __init__(self, decoder: "NativeDecoder", states: int) -> None:
        self.weights = w = decoder.weights
        self.cache, self.program, self.hidden = decoder.cache, Program(), len(w.norm)
        inner = max(max(sum(layer.qkv.sizes) + layer.out.inputs, 2 * layer.down.inputs) for layer in w.layers)
        # An odd number of cache lines, so that the rows fall into different cache sets.
        self.width = (((2 + states) * self.hidden + inner + 15) // 16 | 1) * 16
        self.residual = self.program.operand(w.norm)  # bound to the matrix in each pass
        self.x, self.exported = self.residual.at(self.hidden), self.residual.at(2 * self.hidden)
        self.inner = self.exported.at(states * self.hidden)
        self._rotary_tables = [self.program.operand(table.flatten(1)) for table in decoder.rotary_tables]
        self._links = self.program.operand(decoder.links)
        self._add_norm = partial(self.program.add, Op.NORM, eps=w.eps, centred=w.zero_centred_norms)

    def norm(self, weight: Tensor, adds: bool = True) -> None:
        """x = RMSNorm(residual), after the residual has gained x."""
        y, scales = self.x if adds else Operand(), self.program.operand(weight)
        self._add_norm(self.hidden, x=self.residual, y=y, out=self.x, weight=scales)

    def norm_in_place(self, x: Operand, width: int, weight: Tensor | None) -> None:
        """Each part of x that is as wide as the weight, if there is one."""
        if weight is not None:
            self._add_norm(len(weight), width // len(weight), x=x, out=x, weight=self.program.operand(weight))

    def project(self, x: Operand, linears: Sequence[Linear], out: Operand) -> None:
        """Their outputs follow each other."""
        program, prepared, biases = self.program, None, []
        for linear in linears:
            weight = program.operand(linear.weight, form := _matrix(linear).form)
            if form != prepared:
                program.add(Op.PREPARE, linear.inputs, x=x, weight=weight)
            program.add(Op.MATMUL, linear.inputs, linear.outputs, weight=weight, out=out, fetching=fastest(form))
            if linear.bias is not None:
                biases.append((out, linear.bias))
            out, prepared = out.at(linear.outputs), form
        for out, bias in biases:
            program.add(Op.BIAS, len(bias), x=out, weight=program.operand(bias))

    def rotate(self, x: Operand, width: int, norm: Tensor | None, rotary: int | None) -> None:
        size = self.weights.head_size
        self.norm_in_place(x, width, norm)
        if rotary is not None:
            self.program.add(Op.ROTATE, size, width // size, x=x, weight=self._rotary_tables[rotary])

    def store(self, index: int, layer: Layer, keys: Operand) -> list[Operand]:
        """Cache the keys, and the values that follow them. Returns the cache's two planes."""
        w, width = self.weights, layer.qkv.sizes[1]
        planes = [self.program.operand(plane.transpose(1, 2)) for plane in self.cache.layer(index)]
        self.rotate(keys, width, layer.head_norms[1] if layer.head_norms else None, layer.rotary)
        for x, plane in zip((keys, keys.at(width)), planes, strict=True):
            self.program.add(Op.STORE, w.head_size, w.key_heads, x=x, out=plane)
        return planes

    def attend(self, layer: Layer, keys: Operand, values: Operand) -> None:
        w, width, out = self.weights, layer.qkv.sizes[0], self.inner.at(sum(layer.qkv.sizes))
        sizes = (w.head_size, width // w.head_size, w.key_heads)
        self.program.add(
            Op.ATTEND,
            *sizes,
            window=layer.window or 0,
            causal=layer.causal,
            scale=layer.scale or 0,
            x=self.inner,
            y=keys,
            weight=values,
            links=self._links,
            out=out,
        )
        self.project(out, [layer.out], self.x)
        self.norm_in_place(self.x, self.hidden, layer.out_norm)

    def mlp(self, layer: Layer) -> None:
        self.norm(layer.mlp_norm)
        self.project(self.x, layer.gate_up.linears, self.inner)
        width, op = layer.down.inputs, Op.GEGLU if self.weights.gelu else Op.SWIGLU
        self.program.add(op, width, x=self.inner, y=self.inner.at(width), out=self.inner)
        self.project(self.inner, [layer.down], self.x)
        self.norm_in_place(self.x, self.hidden, layer.down_norm)

    def export(self, layers: tuple[int, ...], layer: int, x: Operand) -> None:
        for place, wanted in enumerate(layers):
            if wanted == layer:
                self.program.add(Op.COPY, self.hidden, x=x, out=self.exported.at(place * self.hidden))

    def matrix(self, first_columns: Tensor) -> Tensor:
        work = first_columns.new_empty(len(first_columns), self.width, dtype=torch.float32)
        work[:, : self.hidden] = first_columns
        return work

    def run(self, work: Tensor, rows: np.ndarray, steps: slice = ALL) -> None:
        self.program.run(rows, self.cache.capacity, steps, {self.residual: work})


class _Pass(_Steps):
    def __init__(self, decoder: "NativeDecoder", exported: tuple[int, ...]) -> None:
        super().__init__(decoder, len(exported))
        for index, layer in enumerate(self.weights.layers):
            self.norm(layer.attention_norm, adds=index > 0)
            self.export(exported, index - 1, self.residual)
            self.project(self.x, layer.qkv.linears, self.inner)
            query_norm = layer.head_norms[0] if layer.head_norms else None
            self.rotate(self.inner, layer.qkv.sizes[0], query_norm, layer.rotary)
            planes = self.store(index, layer, self.inner.at(layer.qkv.sizes[0]))
            self.cached = len(self.program)  # the steps from here on matter only to the rows that are kept
            self.attend(layer, *planes)
            self.mlp(layer)
        self.norm(self.weights.norm)
        self.export(exported, len(self.weights.layers) - 1, self.x)


class _ContextPass(_Steps):
    def __init__(self, decoder: "NativeDecoder") -> None:
        super().__init__(decoder, 0)
        for index, layer in enumerate(self.weights.layers):
            self.project(self.residual, layer.qkv.without_first().linears, self.inner)
            self.store(index, layer, self.inner)


class NativeDecoder(Decoder):
    """It computes real rows only. Padding rows come out as zeros."""

    def __init__(self, weights: Weights, backend: Backend, cache: KVCache) -> None:
        super().__init__(weights, backend, cache)
        time_choices(map(_matrix, weights.layer_linears))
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
            self._passes[exported] = _Pass(self, exported)
        steps, hidden = self._passes[exported], len(self.weights.norm)
        final = work = steps.matrix(
            self.weights.tokens.embed(torch.from_numpy(rows["token"].copy()), self.backend)
        )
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

    def store_context(self, context: Tensor, layout: Layout, sequences: slice = ALL) -> None:
        rows, real = self.rows_of(layout.query_len.new_zeros(context.shape[:2]), layout, sequences.start or 0)
        self._context_pass.run(self._context_pass.matrix(context[torch.from_numpy(real)]), rows)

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
    def _context_pass(self) -> _ContextPass:
        return _ContextPass(self)

    def _forget_programs(self) -> None:
        """They hold the cache's address."""
        # For each cache position, the cache position before it on its path.
        self.links = self.weights.norm.new_zeros(self.cache.batch, self.cache.capacity, dtype=torch.int64)
        self._passes: dict[tuple[int, ...], _Pass] = {}
        vars(self).pop("_context_pass", None)


def scattered(rows: Tensor, places: np.ndarray) -> Tensor:
    """Rows [n, width] at the n true places of [B, T], among zeros."""
    if places.all():
        return rows.unflatten(0, places.shape)
    return rows.new_zeros(*places.shape, rows.shape[1]).index_put_((torch.from_numpy(places),), rows)
