"""The `Target` through a model's own `forward`."""

import copy
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from poebridge_kernels.layout import CausalLayout, WindowLayout

from ..engine.state import DeviceState
from . import families


class ForwardTarget:
    """It runs one sequence at a time, with the candidates' windows as the batch."""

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
        assert isinstance(layout, WindowLayout)
        out, self._scored = None, {}
        for b in state.active.nonzero()[:, 0].tolist():
            size = min(
                layout.window, int(state.draft_left[b])
            )  # further positions may lie past the model's last
            logits = self._score_windows(state, b, layout.split(ids)[b, :, :size])
            if out is None:
                out = logits.new_zeros(*ids.shape, logits.shape[-1])
            layout.split(out)[b, :, :size] = logits
        assert out is not None, "a round needs an active sequence"
        return out

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        for b, cache in self._scored.items():
            cache.batch_select_indices([int(state.winner[b])])
            if extra := cache.get_seq_length() - (int(state.length[b]) - 1):
                cache.crop(-extra)
            self._caches[b] = cache
        self._scored = {}

    def _score_windows(self, state: DeviceState, b: int, windows: Tensor) -> Tensor:
        candidates, size = windows.shape
        if self._caches[b] is None:
            text = state.token_ids[b, : int(state.length[b]) - 1]
            return self._forward(torch.cat([text.expand(candidates, -1), windows], 1), None, size)
        cache = self._scored[b] = copy.deepcopy(self._caches[b])
        cache.batch_repeat_interleave(candidates)
        return self._forward(windows, cache, size)

    def _forward(self, ids: Tensor, cache: Any, rows: int) -> Tensor:
        """The logits after the last `rows` of ids."""
        model: Any = self._model()
        arguments: dict[str, Any] = {"use_cache": cache is not None}
        if cache is not None and self._cache_argument:
            arguments[self._cache_argument] = cache
        if self._keeps_logits:
            arguments["logits_to_keep"] = rows
        seen = ids.shape[1] + (0 if cache is None else cache.get_seq_length())
        logits = model(input_ids=ids, attention_mask=ids.new_ones(len(ids), seen), **arguments).logits
        return logits[:, -rows:].to(ids.device, torch.float32)
