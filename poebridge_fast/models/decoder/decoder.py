"""A static-shape decoder for targets and drafters. A pass's `Layout` makes it causal or bidirectional.

Dream is a Qwen2 with bidirectional attention, read one position to the left, and DFlash's layers are
Qwen3's, so one decoder serves them all. What a family adds is a compile-time variant of a kernel, and costs
the others nothing. A prefill stops at the last layer that caches anything.
"""

from typing import Any

import torch
from torch import Tensor

from poebridge_kernels.layout import Layout

from ...backends import Backend
from ...backends.interface import Attend
from .cache import ALL, Cache
from .eager import AllCached, EagerSteps, HiddenStates, Kept
from .layers import Weights
from .mixers import Attention
from .steps import Steps, X


class Decoder:
    """Borrowed weights, run on a backend's layers over a cache of its own."""

    def __init__(self, weights: Weights, backend: Backend, cache: Cache) -> None:
        self.weights, self.backend, self.cache = weights, backend, cache
        self.device = weights.norm.weight.device
        self._plain_layers = weights.layers  # with nothing around their attention
        self._make_rotary_tables()
        for form in {linear.format for linear in weights.linears}:
            form.check_runs_on(self.device)

    def grow(self, capacity: int) -> None:
        self.cache.grow(capacity)
        self._make_rotary_tables()

    def working_bytes(self, tokens: int) -> int:
        """Roughly the most that a pass over this many tokens holds at once."""
        w = self.weights
        return tokens * (3 * max(each.inputs for each in w.linears) + 8 * w.width) * w.norm.weight.itemsize

    def hidden(
        self,
        ids: Tensor,  # [B, T]
        layout: Layout,
        attend: Attend,
        keep: Tensor | None = None,  # [B, R]: return only these rows
        fork: bool = False,  # as in `EagerSteps`, like the next
        drafts: bool = False,
        exported: HiddenStates | None = None,
        sequences: slice = ALL,  # those of the cache that the batch is
    ) -> Tensor:
        """Write the tokens to the cache, and return their final, normalised states."""
        w, view = self.weights, self.cache.view(layout, sequences, drafts)
        steps = EagerSteps(self.backend, self.rotary_tables, view, ids, attend, None, fork, drafts, exported)
        index: Any = ALL if keep is None else (torch.arange(len(ids), device=self.device)[:, None], keep)
        if (
            keep is not None
            and self._stops_early(exported.layers if exported else ())
            and (keep.shape[1] == 0 or w.ends_in_attention)
        ):
            steps.kept, index = Kept(w.last_with_state, index), ALL
        with torch.autocast(self.device.type, enabled=False):
            try:
                steps.residual = w.embed(steps)
                final = w.run(steps)[index]
            except AllCached:
                final = steps.residual[:, :0]
        view.close()
        return final

    def store_context(self, context: Tensor, layout: Layout, sequences: slice = ALL) -> None:
        """Cache the keys and values that every layer makes of context [B, T, width], with no norm first."""
        steps = EagerSteps(self.backend, self.rotary_tables, self.cache.view(layout, sequences))
        with torch.autocast(self.device.type, enabled=False):
            fed = self._plain_layers[0].mixer.format.inputs(self.backend).cast(context)
            self._store_context(fed, steps)

    def logits(self, hidden: Tensor) -> Tensor:
        no_cache: Any = None
        with torch.autocast(self.device.type, enabled=False):
            logits = self.weights.tokens.head(hidden, self.backend)
            return self.weights.finish_logits(logits, EagerSteps(self.backend, (), no_cache))

    def _stops_early(self, exported: tuple[int, ...]) -> bool:
        """Whether only the kept rows need go past the last layer that caches them."""
        return all(layer < self.weights.last_with_state for layer in exported)

    def _store_context(self, context: X, steps: Steps[X]) -> None:
        for layer in self._plain_layers:
            assert isinstance(layer.mixer, Attention)
            layer.mixer.store(context, steps)

    def _make_rotary_tables(self) -> None:
        positions = torch.arange(self.cache.capacity, device=self.device, dtype=torch.float32)
        self.rotary_tables: list[Tensor] = []
        for rotary in self.weights.rotaries:
            angles = positions[:, None] * rotary.inverse_frequencies.to(positions)
            self.rotary_tables.append(torch.stack([angles.cos(), angles.sin()], 1) * rotary.scale)
