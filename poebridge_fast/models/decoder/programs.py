"""`Steps` that are listed as a program for the native library, which then runs a whole pass in one call.

All activations are columns of one float32 matrix, which has a row for each token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.fetching import Matrix, fastest
from poebridge_kernels.cpu.program import Op, Operand, Program
from poebridge_kernels.layout import Activation
from poebridge_kernels.packed import Format
from poebridge_kernels.recurrence import DeltaWeights

from ...backends import Backend
from ..weights.formats import PLAIN, Linear, WeightFormat
from .cache import ALL, Cache
from .layers import Embedding
from .steps import Embed, ExpertWeights, Heads, Norm, Projections

LINE = 16  # floats


def is_native(linear: object) -> TypeGuard[Linear]:
    if not isinstance(linear, Linear):
        return False
    return linear.format.native(linear.weight) is not None and linear.weight.stride(-1) == 1


def matrix_of(linear: Linear) -> Matrix:
    form = linear.format.native(linear.weight)
    assert form is not None
    return Matrix(linear.weight, form, linear.outputs, linear.inputs)


class Columns(NamedTuple):
    operand: Operand
    width: int

    def within(self, first: int, width: int) -> "Columns":
        return Columns(self.operand.at(first), width)

    def of(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(1, self.operand.offset // 4, self.width)


class NativeSteps:
    """It holds the cache's address, so a cache that grows needs a new one."""

    def __init__(
        self, cache: Cache, links: Tensor, rotary_tables: Sequence[Tensor], exported: tuple[int, ...] = ()
    ) -> None:
        self.program, self._cache, self._exported = Program(), cache, exported
        self.work, self.nodes = self.program.parameter(), self.program.parameter()
        self._rotary_tables = [self.program.operand(table.flatten(1)) for table in rotary_tables]
        self._links = self.program.operand(links)
        self._used = self._most = 0  # columns
        self._lasting: int | None = None  # the columns that no update frees
        self._embedded: list[tuple[Columns, Embed]] = []  # by PyTorch, before a run
        self._tokens: int | None = None  # the fewest that a table has
        self.residual = self.new(len(cache.like))
        self.states = self.new(len(exported) * len(cache.like))
        self.cached = 0  # the steps from here on write no state

    def new(self, width: int) -> Columns:
        first, self._used = self._used, self._used + width + -width % LINE
        self._most = max(self._most, self._used)
        return Columns(self.work.at(first), width)

    def matrix(self, tokens: np.ndarray, backend: Backend) -> Tensor:
        """For a run. It holds the tokens' embeddings, unless a step looks those up."""
        if self._tokens is not None and not all(0 <= token < self._tokens for token in tokens.tolist()):
            raise IndexError("a token id lies outside the embedding")
        # An odd number of cache lines, so that the rows fall into different cache sets.
        work = self._cache.like.new_empty(len(tokens), (self._most // LINE | 1) * LINE, dtype=torch.float32)
        for columns, embed in self._embedded:
            columns.of(work).copy_(embed(torch.from_numpy(tokens.copy()), backend))
        return work

    def run(self, work: Tensor, rows: np.ndarray, steps: slice = ALL, nodes: Tensor | None = None) -> None:
        self.program.run(rows, steps, {self.work: work} | ({} if nodes is None else {self.nodes: nodes}))

    def embed(self, embed: Embed, width: int) -> Columns:
        out = self.new(width)
        if isinstance(embed, Embedding) and embed.factor is None and is_native(embed.table):
            assert embed.table.inputs == width
            self._tokens = min(self._tokens or embed.table.outputs, embed.table.outputs)
            self.program.add(Op.EMBED, width, weight=self._weight(embed.table), out=out.operand)
        else:
            self._embedded.append((out, embed))
        return out

    def normed(self, norm: Norm, feeds: WeightFormat = PLAIN) -> Columns:
        self._lasting = self._used if self._lasting is None else self._lasting
        return self.norm(self.residual, norm)

    def update(
        self, x: Columns, norm: Norm | None = None, factor: float = 1, scalar: Tensor | None = None
    ) -> None:
        self.add(self.residual, self.scale(self._norm(x, norm, x), factor))
        if scalar is not None:
            self.program.add(Op.SCALE, x.width, x=self.residual.operand, weight=self.program.operand(scalar))
        self._used = self._lasting or self._used

    def export(self, layer: int, x: Columns) -> None:
        for place, wanted in enumerate(self._exported):
            if wanted == layer:
                self.program.add(Op.COPY, x.width, x=x.operand, out=self.states.operand.at(place * x.width))

    def project(self, x: Columns, group: Projections, out: Columns | None = None) -> Sequence[Columns]:
        out, prepared, biases, first = out or self.new(sum(group.sizes)), None, [], 0
        for linear in group.linears:
            assert linear.inputs == x.width
            weight, form, own = self._weight(linear), matrix_of(linear).form, out.operand.at(first)
            if prepared is None or form != matrix_of(prepared).form or not linear.has_order_of(prepared):
                self.program.add(Op.PREPARE, x.width, x=self._in_order(x, linear).operand, weight=weight)
            self.program.add(
                Op.MATMUL, x.width, linear.outputs, weight=weight, out=own, fetching=fastest(form)
            )
            if linear.bias is not None:
                biases.append((own, linear.bias))
            first, prepared = first + linear.outputs, linear
        for own, bias in biases:
            self.program.add(Op.BIAS, len(bias), x=own, weight=self.program.operand(bias))
        assert first == sum(group.sizes)
        return [out.within(sum(group.sizes[:i]), size) for i, size in enumerate(group.sizes)]

    def norm(self, x: Columns, norm: Norm) -> Columns:
        return self._norm(x, norm, self.new(x.width))

    def gate(
        self, gate: Columns, up: Columns, activation: Activation, feeds: WeightFormat = PLAIN
    ) -> Columns:
        assert gate.width == up.width
        self.program.add(Op.GATE, gate.width, x=gate.operand, y=up.operand, activation=activation)
        return gate

    def scale(self, x: Columns, factor: float) -> Columns:
        if factor != 1:
            self.program.add(Op.SCALE, x.width, x=x.operand, scale=factor)
        return x

    def cap(self, x: Columns, limit: float) -> Columns:
        self.program.add(Op.CAP, x.width, x=x.operand, scale=limit)
        return x

    def add(self, x: Columns, y: Columns, gate: Columns | None = None) -> Columns:
        assert x.width == y.width
        self.program.add(
            Op.ADD, x.width, x=x.operand, y=y.operand, weight=gate.operand if gate else Operand()
        )
        return x

    def part(self, x: Columns, index: int, size: int) -> Columns:
        assert (index + 1) * size <= x.width
        return x.within(index * size, size)

    def join(self, x: Columns, y: Columns) -> Columns:
        out = self.new(x.width + y.width)
        for part, first in ((x, 0), (y, x.width)):
            self.program.add(Op.COPY, part.width, x=part.operand, out=out.operand.at(first))
        return out

    def unzip(self, x: Columns, size: int) -> tuple[Columns, Columns]:
        out = self.new(x.width)
        self.program.add(Op.UNZIP, size, x.width // size, x=x.operand, out=out.operand)
        return self.part(out, 0, x.width // 2), self.part(out, 1, x.width // 2)

    def rotate_and_store(self, q: Columns, k: Columns | None, v: Columns | None, heads: Heads) -> Columns:
        self._rotate(q, heads.query_norm, heads)
        if k is not None and v is not None:
            self.store(k, v, heads)
        return q

    def store(self, k: Columns, v: Columns, heads: Heads) -> None:
        self._rotate(k, heads.key_norm, heads)
        planes, traits = self._planes(heads)
        for x, plane in zip((k, v), planes, strict=True):
            assert x.width == heads.key_heads * heads.size
            self.program.add(Op.STORE, heads.size, x=x.operand, out=plane, **traits)
        self.cached = len(self.program)

    def attend(self, q: Columns, heads: Heads) -> Columns:
        ((keys, values), traits), out = self._planes(heads), self.new(q.width)
        traits |= {"window": heads.window or 0, "causal": heads.causal, "scale": heads.scale or 0}
        traits |= {"x": q.operand, "y": keys, "weight": values, "links": self._links, "out": out.operand}
        self.program.add(Op.ATTEND, heads.size, q.width // heads.size, **traits)
        return out

    def delta_rule(self, x: Columns, b: Columns, a: Columns, weights: DeltaWeights, layer: int) -> Columns:
        (store, place), operand, heads = self._cache.places[layer], self.program.operand, b.width
        assert a.operand == x.operand.at(weights.inputs - heads)
        out, journal = self.new(heads * weights.value_size), operand(store.journal[place])
        self.program.add(
            Op.DELTA_RULE,
            weights.key_size,
            heads,
            key_heads=weights.key_heads,
            value_width=weights.value_size,
            window=store.taps,
            x=x.operand,
            out=out.operand,
            weight=operand(weights.convolution),
            more=[
                *map(operand, (weights.log_rates, weights.time_biases, store.states[place])),
                journal,
                self.nodes,
            ],
        )
        self.program.add(Op.JOT, weights.inputs, x=x.operand, out=journal)
        self.cached = len(self.program)
        return out

    def experts(self, x: Columns, logits: Columns, weights: ExpertWeights) -> Columns:
        chosen, out, count = self.new(2 * weights.choices), self.new(x.width), weights.experts
        assert (
            weights.choices <= count == logits.width
            and weights.gate_up.outputs == 2 * count * weights.down.inputs
        )
        self.program.add(Op.TOP, count, weights.choices, x=logits.operand, out=chosen.operand)
        traits: dict[str, Any] = {"y": chosen.operand, "experts": count, "choices": weights.choices}
        for op, linear in ((Op.EXPERTS_IN, weights.gate_up), (Op.EXPERTS_OUT, weights.down)):
            assert matrix_of(linear).form != Format.LOSSLESS  # the C code would misplace its panels
            own: dict[str, Any] = {
                "weight": self._weight(linear),
                "fetching": fastest(matrix_of(linear).form),
            } | traits
            sizes = linear.inputs, linear.outputs // count
            self.program.add(op, *sizes, x=x.operand, activation=weights.activation, **own)
        scales = Operand() if weights.scales is None else self.program.operand(weights.scales)
        self.program.add(
            Op.MIX, x.width, out=out.operand, weight=scales, renormalises=weights.renormalises, **traits
        )
        return out

    def _weight(self, linear: Linear) -> Operand:
        return self.program.operand(linear.weight, matrix_of(linear).form)

    def _in_order(self, x: Columns, linear: Linear) -> Columns:
        if linear.order is None:
            return x
        out, order = self.new(x.width), self.program.operand(linear.order)
        self.program.add(Op.COPY, x.width, x=x.operand, out=out.operand, weight=order)
        return out

    def _norm(self, x: Columns, norm: Norm | None, out: Columns) -> Columns:
        if norm is not None:
            size, weight = len(norm.weight), self.program.operand(norm.weight)
            self.program.add(
                Op.NORM,
                size,
                x.width // size,
                x=x.operand,
                out=out.operand,
                weight=weight,
                eps=norm.eps,
                centred=norm.centred,
            )
        return out

    def _rotate(self, x: Columns, norm: Norm | None, heads: Heads) -> None:
        self._norm(x, norm, x)
        if heads.rotary is not None:
            table = self._rotary_tables[heads.rotary]
            self.program.add(Op.ROTATE, heads.size, x.width // heads.size, x=x.operand, weight=table)

    def _planes(self, heads: Heads) -> tuple[list[Operand], dict[str, Any]]:
        """The cache's keys and values, and the traits of a step that reads or writes them."""
        store, place = self._cache.places[heads.layer]
        planes = [self.program.operand(plane.transpose(1, 2)) for plane in store.entries[place]]
        return planes, {
            "key_heads": heads.key_heads,
            "capacity": store.capacity,
            "slides": store is self._cache.sliding,
            "pooled": store.runs is not None,
        }
