"""Several continuations of one transformers cache, which stays as it is and is stored once."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer


class _ForkedLayer(DynamicLayer):
    """Reads as `batch` copies of a layer, but stores only what is added to them."""

    def __init__(self, prefix: Any, batch: int) -> None:
        self._prefix, self._batch, self.is_initialized = prefix, batch, True
        self.added: Any = DynamicLayer()

    @property
    def keys(self) -> Tensor:
        return self._joined(self._prefix.keys, self.added.keys)

    @property
    def values(self) -> Tensor:
        return self._joined(self._prefix.values, self.added.values)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.added.update(key_states, value_states)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._prefix.get_seq_length() + self.added.get_seq_length()

    def _joined(self, prefix: Tensor, added: Tensor | None) -> Tensor:
        prefix = prefix.expand(self._batch, *prefix.shape[1:])
        return prefix if added is None else torch.cat([prefix, added], -2)


def fork(cache: Any, batch: int) -> Any:
    """A cache for `batch` rows that all continue this one. A layer is expanded only while it is read."""
    forked = copy.copy(cache)
    forked.layers = [
        _ForkedLayer(layer, batch) if layer.get_seq_length() else DynamicLayer() for layer in cache.layers
    ]
    return forked


def merge(cache: Any, forked: Any, first: int, count: int) -> None:
    """Append `count` of the tokens that were added to a fork. They are numbered through its rows in turn."""
    for index, layer in enumerate(forked.layers):
        added = layer.added if isinstance(layer, _ForkedLayer) else layer
        if length := added.get_seq_length():
            row, start = divmod(first, length)
            keys, values = (x[row, None].narrow(-2, start, count) for x in (added.keys, added.values))
            cache.update(keys, values, index)
