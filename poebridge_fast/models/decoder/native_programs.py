"""A decoder's layers and its head, as programs for the native library."""

from collections.abc import Sequence
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.fetching import Matrix, fastest
from poebridge_kernels.cpu.program import Op, Operand, Program

from ..weights.formats import Linear
from .decoder import ALL, Decoder
from .layers import Embedding, Layer


def is_native(linear: object) -> TypeGuard[Linear]:
    if not isinstance(linear, Linear):
        return False
    return linear.format.native(linear.weight) is not None and linear.weight.stride(-1) == 1


def matrix_of(linear: Linear) -> Matrix:
    form = linear.format.native(linear.weight)
    assert form is not None
    return Matrix(linear.weight, form, linear.outputs, linear.inputs)


def _project(program: Program, x: Operand, linears: Sequence[Linear], out: Operand) -> None:
    """Their outputs follow each other."""
    prepared, biases = None, []
    for linear in linears:
        weight = program.operand(linear.weight, form := matrix_of(linear).form)
        if form != prepared:
            program.add(Op.PREPARE, linear.inputs, x=x, weight=weight)
        program.add(Op.MATMUL, linear.inputs, linear.outputs, weight=weight, out=out, fetching=fastest(form))
        if linear.bias is not None:
            biases.append((out, linear.bias))
        out, prepared = out.at(linear.outputs), form
    for out, bias in biases:
        program.add(Op.BIAS, len(bias), x=out, weight=program.operand(bias))


class _Steps:
    """A program for the layers. All activations are columns of one matrix, which has a row for each token."""

    def __init__(self, decoder: Decoder, links: Tensor, states: int) -> None:
        self.weights = w = decoder.weights
        self.cache, self.program, self.hidden = decoder.cache, Program(), len(w.norm)
        inner = max(max(sum(layer.qkv.sizes) + layer.out.inputs, 2 * layer.down.inputs) for layer in w.layers)
        # An odd number of cache lines, so that the rows fall into different cache sets.
        self.width = (((2 + states) * self.hidden + inner + 15) // 16 | 1) * 16
        self.residual = self.program.parameter()  # the matrix
        self.x, self.exported = self.residual.at(self.hidden), self.residual.at(2 * self.hidden)
        self.inner = self.exported.at(states * self.hidden)
        self._rotary_tables = [self.program.operand(table.flatten(1)) for table in decoder.rotary_tables]
        self._links = self.program.operand(links)
        self._add_norm = partial(self.program.add, Op.NORM, eps=w.eps, centred=w.zero_centred_norms)

    def norm(self, weight: Tensor, adds: bool = True) -> None:
        """x = RMSNorm(residual), after the residual has gained x."""
        y, scales = self.x if adds else Operand(), self.program.operand(weight)
        self._add_norm(self.hidden, x=self.residual, y=y, out=self.x, weight=scales)

    def norm_in_place(self, x: Operand, width: int, weight: Tensor | None) -> None:
        """Each part of x that is as wide as the weight, if there is one."""
        if weight is not None:
            self._add_norm(len(weight), width // len(weight), x=x, out=x, weight=self.program.operand(weight))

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
        _project(self.program, out, [layer.out], self.x)
        self.norm_in_place(self.x, self.hidden, layer.out_norm)

    def mlp(self, layer: Layer) -> None:
        self.norm(layer.mlp_norm)
        _project(self.program, self.x, layer.gate_up.linears, self.inner)
        width, op = layer.down.inputs, Op.GEGLU if self.weights.gelu else Op.SWIGLU
        self.program.add(op, width, x=self.inner, y=self.inner.at(width), out=self.inner)
        _project(self.program, self.inner, [layer.down], self.x)
        self.norm_in_place(self.x, self.hidden, layer.down_norm)

    def export(self, layers: tuple[int, ...], layer: int, x: Operand) -> None:
        for place, wanted in enumerate(layers):
            if wanted == layer:
                self.program.add(Op.COPY, self.hidden, x=x, out=self.exported.at(place * self.hidden))

    def matrix(self, rows: int, first_columns: Tensor | None = None) -> Tensor:
        work = self.weights.norm.new_empty(rows, self.width, dtype=torch.float32)
        if first_columns is not None:
            work[:, : self.hidden] = first_columns
        return work

    def run(self, work: Tensor, rows: np.ndarray, steps: slice = ALL) -> None:
        self.program.run(rows, self.cache.capacity, steps, {self.residual: work})


class LayersProgram(_Steps):
    def __init__(self, decoder: Decoder, links: Tensor, exported: tuple[int, ...]) -> None:
        super().__init__(decoder, links, len(exported))
        self._backend, self._table, embed = decoder.backend, None, self.weights.tokens.embed
        if isinstance(embed, Embedding) and embed.factor is None and is_native(embed.table):
            self._table = table = matrix_of(embed.table)
            assert table.inputs == self.hidden
            weight = self.program.operand(table.weight, table.form)
            self.program.add(Op.EMBED, self.hidden, weight=weight, out=self.residual)
        for index, layer in enumerate(self.weights.layers):
            self.norm(layer.attention_norm, adds=index > 0)
            self.export(exported, index - 1, self.residual)
            _project(self.program, self.x, layer.qkv.linears, self.inner)
            query_norm = layer.head_norms[0] if layer.head_norms else None
            self.rotate(self.inner, layer.qkv.sizes[0], query_norm, layer.rotary)
            planes = self.store(index, layer, self.inner.at(layer.qkv.sizes[0]))
            self.cached = len(self.program)  # the steps from here on matter only to the rows that are kept
            self.attend(layer, *planes)
            self.mlp(layer)
        self.norm(self.weights.norm)
        self.export(exported, len(self.weights.layers) - 1, self.x)

    def matrix_for(self, tokens: np.ndarray) -> Tensor:
        """It holds their embeddings, unless the first step looks those up."""
        if self._table is None:
            embedded = self.weights.tokens.embed(torch.from_numpy(tokens.copy()), self._backend)
            return self.matrix(len(tokens), embedded)
        if not all(0 <= token < self._table.outputs for token in tokens.tolist()):
            raise IndexError("a token id lies outside the embedding")
        return self.matrix(len(tokens))


class ContextProgram(_Steps):
    def __init__(self, decoder: Decoder, links: Tensor) -> None:
        super().__init__(decoder, links, 0)
        for index, layer in enumerate(self.weights.layers):
            _project(self.program, self.residual, layer.qkv.without_first().linears, self.inner)
            self.store(index, layer, self.inner)


class HeadProgram:
    """It is kept, since a new program for each pass would cost a drafter's step a tenth of its time."""

    def __init__(self, head: Linear) -> None:
        self._program, self._inputs, self._outputs = Program(), head.inputs, head.outputs
        self._x, self._out = self._program.parameter(), self._program.parameter()
        _project(self._program, self._x, [head], self._out)

    def __call__(self, x: Tensor) -> Tensor:
        """For float32 x."""
        assert x.shape[-1] == self._inputs
        rows, out = x.flatten(0, -2), x.new_empty(*x.shape[:-1], self._outputs)
        self._program.run(rows.shape[0], bound={self._x: rows, self._out: out.flatten(0, -2)})
        return out
