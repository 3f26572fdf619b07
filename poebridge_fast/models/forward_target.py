"""The `Target` through a model's own `forward`."""

import copy
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from poebridge_kernels.layout import CausalLayout, TreeLayout, WindowLayout

from ..engine.state import DeviceState
from . import families


class ForwardTarget:
    """It runs one sequence at a time: windows as a batch, and a tree as one row with a mask."""

    capturable = False

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._keeps_logits = "logits_to_keep" in inspect.signature(families.base_of(model).forward).parameters
        self._cache_argument = families.cache_argument(model)
        self._caches: list[Any] = []  # for each sequence; None for a model that rereads its text
        self._scored: dict[int, Any] = {}  # the caches that hold the last round's rows

    def prefill(self, state: DeviceState, longest: int) -> None:
        # Made without a config, a cache keeps every entry, so that even a sliding window can be rolled back.
        self._caches = [DynamicCache() if self._cache_argument else None for _ in state.token_ids]
        for ids, length, cache in zip(state.token_ids, state.length.tolist(), self._caches, strict=True):
            if cache is not None and length > 1:
                self._forward(ids[None, : length - 1], cache, 1)

    def compile_prefill(self, state: DeviceState, longest: int) -> None:
        """It launches none of our kernels."""

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        out, self._scored = None, {}
        for b in state.active.nonzero()[:, 0].tolist():
            if isinstance(layout, WindowLayout):
                size = min(layout.window, int(state.draft_left[b]))  # more may lie past the model's positions
                rows = layout.paths(torch.arange(layout.rows // layout.window, device=ids.device))[:, :size]
            else:
                rows = torch.arange(int(layout.query_len[b]), device=ids.device)[None]
            if isinstance(layout, TreeLayout) and layout.branches:
                logits = self._score_tree(b, ids[b, rows], layout)
            else:
                logits = self._score_paths(state, b, ids[b, rows])
            if out is None:
                out = logits.new_zeros(*ids.shape, logits.shape[-1])
            out[b, rows] = logits
        assert out is not None, "a round needs an active sequence"
        return out

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        for b, cache in self._scored.items():
            prefix_len, kept = int(layout.prefix_len[b]), int(state.chunk_len[b])
            if isinstance(layout, WindowLayout) and layout.branches:
                cache.batch_select_indices([int(state.winner[b])])
            elif layout.branches:
                for entries in (x for layer in cache.layers for x in (layer.keys, layer.values)):
                    path = prefix_len + paths[b, :kept].to(entries.device)
                    entries[:, :, prefix_len : prefix_len + kept] = entries[:, :, path]
            if extra := cache.get_seq_length() - (prefix_len + kept):
                cache.crop(-extra)
            self._caches[b] = cache
        self._scored = {}

    def _score_paths(self, state: DeviceState, b: int, paths: Tensor) -> Tensor:
        """Each of paths [K, n] is a row of the batch, so several need a copy of the cache each."""
        (count, size), cache = paths.shape, self._caches[b]
        if cache is None:
            text = state.token_ids[b, : int(state.length[b]) - 1]
            return self._forward(torch.cat([text.expand(count, -1), paths], 1), None, size)
        if count > 1:
            cache = copy.deepcopy(cache)
            cache.batch_repeat_interleave(count)
        self._scored[b] = cache
        return self._forward(paths, cache, size)

    def _score_tree(self, b: int, ids: Tensor, layout: TreeLayout) -> Tensor:
        """All the nodes [1, n] in one pass, over the sequence's one cache."""
        model: Any = self._model()
        size, prefix_len = ids.shape[1], int(layout.prefix_len[b])
        mask = torch.zeros(1, 1, size, prefix_len + size, dtype=model.dtype, device=ids.device)
        mask[..., prefix_len:].masked_fill_(~layout.ancestors(b)[:size, :size], torch.finfo(mask.dtype).min)
        positions = prefix_len + layout.depths()[b, None, :size]
        self._scored[b] = self._caches[b]
        return self._forward(ids, self._caches[b], size, attention_mask=mask, position_ids=positions)

    def _forward(self, ids: Tensor, cache: Any, rows: int, **arguments: Any) -> Tensor:
        """The logits after the last `rows` of ids."""
        model: Any = self._model()
        if cache is not None and self._cache_argument:
            arguments[self._cache_argument] = cache
        if self._keeps_logits:
            arguments["logits_to_keep"] = rows
        seen = ids.shape[1] + (0 if cache is None else cache.get_seq_length())
        arguments.setdefault("attention_mask", ids.new_ones(len(ids), seen))
        logits = model(input_ids=ids, use_cache=cache is not None, **arguments).logits
        return logits[:, -rows:].to(ids.device, torch.float32)
