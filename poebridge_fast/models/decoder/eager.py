"""`Steps` that run at once, as a backend's functions of tensors [B, T, width]. A graph can hold them.

An update waits for the next norm, which is one kernel with it. The target's q, k, v and gate, up matmuls are
not merged (see `packing`), so they run as parallel branches of the graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import Activation, CausalLayout, Layout
from poebridge_kernels.recurrence import DeltaWeights

from ...backends import Backend
from ...backends.interface import Attend
from ...backends.streams import side_by_side
from ..weights.formats import PLAIN, WeightFormat
from .cache import CacheView
from .steps import Embed, ExpertWeights, Heads, Norm, Projections


class HiddenStates(NamedTuple):
    """Where a pass leaves transformers' `hidden_states[i + 1]`, for each of some layers i."""

    layers: tuple[int, ...]
    states: Tensor  # [B, T, layers, width]


class AllCached(Exception):
    """Ends a pass of which no row is kept."""


Index = tuple[Tensor, Tensor]  # into [B, T]; both broadcast to [n, R]


class Kept(NamedTuple):
    """The rows that go on, once a layer has cached them all."""

    layer: int
    rows: Index


@dataclass
class EagerSteps:
    backend: Backend
    rotary_tables: Sequence[Tensor]
    cache: CacheView
    ids: Any = None
    attention: Attend | None = None
    kept: Kept | None = None
    fork: bool = False  # run unmerged projections side by side, which pays only inside a graph
    drafts: bool = False  # the tokens may be rejected, so one that overflows must spoil no other
    exported: HiddenStates | None = None
    residual: Any = None
    _update: tuple[Any, Norm | None, float, Tensor | None] = (None, None, 1, None)
    _is_narrowed: bool = False

    def embed(self, embed: Embed, width: int) -> Tensor:
        return embed(self.ids, self.backend).to(self.cache.like)

    def normed(self, norm: Norm, feeds: WeightFormat = PLAIN) -> Any:
        (x, own, factor, scalar), self._update = self._update, (None, None, 1, None)
        own_weight = None if own is None else own.weight
        return feeds.inputs(self.backend).norm(x, self.residual, *norm, own_weight, factor, scalar)

    def update(
        self, x: Tensor, norm: Norm | None = None, factor: float = 1, scalar: Tensor | None = None
    ) -> None:
        self._update = x, norm, factor, scalar

    def export(self, layer: int, x: Tensor) -> None:
        for place, wanted in enumerate(self.exported.layers if self.exported else ()):
            if self.exported and wanted == layer:
                self.exported.states[:, :, place] = x

    def project(self, x: Any, group: Projections) -> Sequence[Tensor]:
        formats = dict.fromkeys(linear.format for linear in group.linears)
        fed = {each: each.inputs(self.backend).cast(x) if isinstance(x, Tensor) else x for each in formats}
        jobs = [partial(linear, fed[linear.format], self.backend) for linear in group.linears]
        if len(jobs) == 1:
            return jobs[0]().split(list(group.sizes), -1) if len(group.sizes) > 1 else [jobs[0]()]
        return (
            side_by_side(self.cache.like.device, jobs)
            if self.fork and self.cache.like.is_cuda
            else [job() for job in jobs]
        )

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        parts = x.contiguous().unflatten(-1, (-1, len(norm.weight)))
        return self.backend.add_rms_norm(None, parts, *norm).flatten(-2)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation, feeds: WeightFormat = PLAIN) -> Any:
        return feeds.inputs(self.backend).swiglu(gate, up, activation)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x.mul_(factor)

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return x.div_(limit).tanh_().mul_(limit)

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        return x.add_(y) if gate is None else x.addcmul_(y, gate.sigmoid())

    def part(self, x: Tensor, index: int, size: int) -> Tensor:
        return x.narrow(-1, index * size, size)

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], -1)

    def unzip(self, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
        even, odd = x.unflatten(-1, (-1, 2, size)).movedim(-2, 0).contiguous().flatten(-2)
        return even, odd

    def rotate_and_store(self, q: Tensor, k: Tensor | None, v: Tensor | None, heads: Heads) -> Tensor:
        norms, table = None, None if heads.rotary is None else self.rotary_tables[heads.rotary]
        _, eps, centred = heads.query_norm or (None, 0.0, False)
        if heads.query_norm is not None:
            norms = heads.query_norm.weight, (heads.key_norm or heads.query_norm).weight
        entries, layout = self.cache.keys_and_values(heads.layer)
        q = self.backend.rotate_and_store(q, k, v, norms, eps, table, entries, layout, self.drafts, centred)
        self._has_cached(heads.layer)
        return q

    def store(self, k: Tensor, v: Tensor, heads: Heads) -> None:
        self.rotate_and_store(k, k, v, heads)  # the keys stand in for the queries

    def attend(self, q: Tensor, heads: Heads) -> Tensor:
        assert self.attention is not None
        entries, layout = self.cache.keys_and_values(heads.layer)
        seen = (entries, layout := layout.causal if heads.causal else layout, heads.window, heads.scale)
        if self.kept is None or self.kept.layer != heads.layer:
            return self.attention(q, *seen).flatten(2)
        index, rows_see_alike = self.kept.rows, heads.window is None and type(layout) is Layout
        self.residual, self._is_narrowed = self.residual[index], True
        return (
            self.attention(q[index], *seen) if rows_see_alike else self.attention(q, *seen)[index]
        ).flatten(2)

    def delta_rule(self, x: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, layer: int) -> Tensor:
        view = self.cache
        assert isinstance(view.layout, CausalLayout)
        y = self.backend.delta_rule(x, b, a, weights, view.recurrence(layer), view.layout, view.settles)
        self._has_cached(layer)
        return y

    def experts(self, x: Tensor, logits: Tensor, weights: ExpertWeights) -> Tensor:
        real = None if self._is_narrowed else self.cache.layout.query_len
        routing = self.backend.choose_experts(
            logits, weights.choices, weights.renormalises, weights.scales, real
        )
        gate_up, down = (each.stack(weights.experts) for each in (weights.gate_up, weights.down))
        return self.backend.experts(x, routing, gate_up, down, weights.activation)

    def _has_cached(self, layer: int) -> None:
        if self.kept is not None and self.kept.layer == layer and self.kept.rows[1].numel() == 0:
            raise AllCached
