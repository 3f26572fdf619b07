"""A static-shape decoder for targets and drafters. A pass's `Layout` makes it causal or bidirectional.

Dream is a Qwen2 with bidirectional attention, read one position to the left, and DFlash's layers are
Qwen3's, so one decoder serves them all. What a family adds is a compile-time variant of a kernel, and costs
the others nothing. A prefill stops at the last layer's keys and values. The target's q, k, v and gate, up
matmuls are not merged (see `packing`), so they run as parallel branches of the graph.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import Layout

from ...backends import Backend
from ...backends.interface import Attend
from ...backends.streams import side_by_side
from .cache import KVCache
from .layers import Layer, Projections, Weights

ALL = slice(None)


class HiddenStates(NamedTuple):
    """Where a pass leaves transformers' `hidden_states[i + 1]`, for each of some layers i."""

    layers: tuple[int, ...]
    states: Tensor  # [B, T, layers, width]

    def record(self, layer: int, output: Tensor) -> None:
        for place, wanted in enumerate(self.layers):
            if wanted == layer:
                self.states[:, :, place] = output


class Decoder:
    """Borrowed weights, run on a backend's layers over a cache of its own."""

    def __init__(self, weights: Weights, backend: Backend, cache: KVCache) -> None:
        self.weights, self.backend, self.cache = weights, backend, cache
        self.device = weights.norm.device
        self._make_rotary_tables()
        weights.format.check_runs_on(self.device)
        self._inputs = weights.format.inputs(backend)

    def grow(self, capacity: int) -> None:
        self.cache.grow(capacity)
        self._make_rotary_tables()

    def working_bytes(self, tokens: int) -> int:
        """Roughly the most that a pass over this many tokens holds at once."""
        hidden, inner = len(self.weights.norm), self.weights.layers[0].down.inputs
        return tokens * (3 * inner + 8 * hidden) * self.cache.entries.element_size()

    def hidden(
        self,
        ids: Tensor,  # [B, T]
        layout: Layout,
        attend: Attend,
        keep: Tensor | None = None,  # [B, R]: return only these rows; with R > 0, bidirectional only
        fork: bool = False,  # run unmerged projections side by side, which pays only inside a graph
        drafts: bool = False,  # the tokens may be rejected, so one that overflows must spoil no other
        exported: HiddenStates | None = None,  # for all rows, so the last layer's rules out `keep`
        sequences: slice = ALL,  # those of the cache that the batch is
    ) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their final, normalised states."""
        w, run, feed = self.weights, self.backend, self._inputs
        residual, x, x_norm = w.tokens.embed(ids, run).to(w.norm), None, None
        eps, centred = w.eps, w.zero_centred_norms
        with torch.autocast(self.device.type, enabled=False):
            for index, layer in enumerate(w.layers):
                cache = self.cache.layer(index)[:, sequences]
                normed = feed.norm(x, residual, layer.attention_norm, eps, centred, x_norm)
                if exported is not None:
                    exported.record(index - 1, residual)
                q, k, v = self._project(normed, layer.qkv, fork)
                q = self._rotate_and_store(q, k, v, layer, cache, layout, drafts)
                seen = (cache, layout.causal if layer.causal else layout, layer.window, layer.scale)
                if keep is None or index < len(w.layers) - 1:
                    x = attend(q, *seen)
                else:  # nothing reads the other rows from here on
                    kept = torch.arange(len(ids), device=self.device)[:, None], keep
                    residual = residual[kept]
                    if keep.shape[1] == 0:
                        return residual
                    rows_see_alike = layer.window is None and not layer.causal
                    x = attend(q[kept], *seen) if rows_see_alike else attend(q, *seen)[kept]
                x = layer.out(feed.cast(x.flatten(2)), run)
                normed = feed.norm(x, residual, layer.mlp_norm, eps, centred, layer.out_norm)
                gate, up = self._project(normed, layer.gate_up, fork)
                x = layer.down(feed.swiglu(gate, up, w.gelu), run)
                x_norm = layer.down_norm
            x = run.add_rms_norm(x, residual, w.norm, eps, centred, x_norm)
            if exported is not None:
                exported.record(len(w.layers) - 1, x)
            return x

    def store_context(self, context: Tensor, layout: Layout, sequences: slice = ALL) -> None:
        """Cache the keys and values that every layer makes of context [B, T, width], with no norm first."""
        w, fed = self.weights, self._inputs.cast(context)
        with torch.autocast(self.device.type, enabled=False):
            for index, layer in enumerate(w.layers):
                k, v = self._project(fed, layer.qkv.without_first(), fork=False)
                # There are no queries, so the keys stand in for them.
                self._rotate_and_store(k, k, v, layer, self.cache.layer(index)[:, sequences], layout, False)

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.weights.tokens.head(hidden, self.backend)

    def _make_rotary_tables(self) -> None:
        positions = torch.arange(self.cache.capacity, device=self.device, dtype=torch.float32)
        self.rotary_tables: list[Tensor] = []
        for rotary in self.weights.rotaries:
            angles = positions[:, None] * rotary.inverse_frequencies.to(positions)
            self.rotary_tables.append(torch.stack([angles.cos(), angles.sin()], 1) * rotary.scale)

    def _rotate_and_store(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, cache: Tensor, layout: Layout, isolates: bool
    ) -> Tensor:
        w, table = self.weights, None if layer.rotary is None else self.rotary_tables[layer.rotary]
        return self.backend.rotate_and_store(
            q, k, v, layer.head_norms, w.eps, table, cache, layout, isolates, w.zero_centred_norms
        )

    def _project(self, x: Any, group: Projections, fork: bool) -> Sequence[Tensor]:
        if len(group.linears) == 1:
            return group.linears[0](x, self.backend).split(list(group.sizes), -1)
        jobs = [partial(linear, x, self.backend) for linear in group.linears]
        return (
            side_by_side(self.device, jobs)
            if fork and self.device.type == "cuda"
            else [job() for job in jobs]
        )
