"""The `Target` through a model's own `forward`.

All of a sequence's windows share its one cache. A model that scores trees reads them under a mask, up to 512
rows or one window a pass. Any other reads them as a batch, and expands one layer of the cache at a time.
"""

import copy
import inspect
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from poebridge_kernels.layout import CausalLayout, TreeLayout, WindowLayout

from ...engine.interfaces import HiddenStateReader, Target
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from ..decoder.cache import ALL
from ..decoder.target import PREFILL_TOKENS
from . import abilities
from .cache_fork import fork, merge

PIECE_ROWS = 512  # of windows under one mask, unless a single window has more
BATCH_TOKENS = 2**15  # in one batch of windows, with the text counted once for each


class ForwardPasses:
    """A model's `forward`, called on unpadded ids. It does not keep the model alive."""

    def __init__(self, model: Any, layers: tuple[int, ...] = ()) -> None:
        self._model, self.dtype, self._layers = weakref.ref(model), model.dtype, layers
        self.states_width = len(layers) * model.config.get_text_config().hidden_size if layers else 0
        self._keeps_logits = (
            "logits_to_keep" in inspect.signature(abilities.base_of(model).forward).parameters
        )
        self._cache_argument = abilities.cache_argument(model)

    def new_cache(self) -> Any:
        """None for a model that rereads its text."""
        # Made without a config, a cache keeps every entry, so that even a sliding window can be rolled back.
        return DynamicCache() if self._cache_argument else None

    def __call__(self, ids: Tensor, cache: Any, rows: int, **arguments: Any) -> Tensor:
        """For the last `rows` of ids: the hidden states of the `layers`, if any, and then the logits."""
        outputs = self._run(ids, cache, rows, **arguments)
        logits = outputs.logits[:, -rows:].to(ids.device, torch.float32)
        return torch.cat([self._states(outputs, ids[:, -rows:]), logits], -1) if self._layers else logits

    def states(self, ids: Tensor, cache: Any) -> Tensor:
        """The hidden states alone, for all of ids."""
        return self._states(self._run(ids, cache, 1), ids)

    def _states(self, outputs: Any, ids: Tensor) -> Tensor:
        return torch.cat(
            [outputs.hidden_states[i + 1][:, -ids.shape[1] :].to(ids.device) for i in self._layers], -1
        )

    def _run(self, ids: Tensor, cache: Any, rows: int, **arguments: Any) -> Any:
        model: Any = self._model()
        if self._layers:
            arguments["output_hidden_states"] = True
        if cache is not None and self._cache_argument:
            arguments[self._cache_argument] = cache
        if self._keeps_logits:
            arguments["logits_to_keep"] = rows
        seen = ids.shape[1] + (0 if cache is None else cache.get_seq_length())
        arguments.setdefault("attention_mask", ids.new_ones(len(ids), seen))
        return model(input_ids=ids, use_cache=cache is not None, return_dict=True, **arguments)


class _Piece(NamedTuple):
    """The windows of one pass."""

    logits: Tensor  # [windows, n, width]
    forked: Any  # the cache that holds their rows


class ForwardTarget(Target):
    """It runs one sequence at a time, and keeps one cache for each.

    A tree is one row with a mask. So are windows, a few at a time; without `takes_mask`, they are a batch.

    A NaN spreads through a mask, so one token that overflows spoils its whole pass. Such a pass is made again
    a row at a time, which leaves the NaN to the rows that see that token.
    """

    def __init__(
        self,
        model: Any,
        reader: HiddenStateReader | None = None,
        takes_mask: bool = False,
        reads_whole: bool = False,  # a prompt, since the length of a pass changes its keys
    ) -> None:
        self._forward = ForwardPasses(model, () if reader is None else reader.layers)
        self._reader, self._takes_mask, self._reads_whole = reader, takes_mask, reads_whole
        self._width = self._forward.states_width + model.config.get_text_config().vocab_size
        self._states: Tensor | None = None  # of the last round's rows, for the reader
        self._caches: dict[int, Any] = {}  # for each slot; None for a model that rereads its text
        self._scored: list[int] = []  # the slots whose own caches hold the last round's rows
        self._forks: dict[int, list[tuple[Any, int]]] = {}  # or else each window's fork, and its start there

    def admit(self, saved: Mapping[int, Saved]) -> None:
        for b, (kept, length, *_) in saved.items():
            self._caches[b] = _cropped(copy.deepcopy(kept), length) if length else self._forward.new_cache()

    def prefill(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        for b, last, length in zip(
            range(slots.start, slots.stop), end, state.length[slots].tolist(), strict=True
        ):
            cache = self._caches[b]
            if (cache is None or self._reads_whole) and last < length - 1:
                continue
            # A reader's states come in chunks, since transformers returns those of every layer.
            is_chunked = self._reader is not None and cache is not None and not self._reads_whole
            step = PREFILL_TOKENS if is_chunked else length
            for first in range(0 if cache is None else cache.get_seq_length(), last, step):
                ids = state.token_ids[b, None, first : min(first + step, last)]
                if self._reader is not None:
                    extent = ids.new_tensor([first]), ids.new_tensor([ids.shape[1]])
                    self._reader.read(self._forward.states(ids, cache), *extent, slice(b, b + 1))
                elif cache is not None:
                    self._forward(ids, cache, 1)

    def prefill_logits(self, state: DeviceState, slot: int, start: int, end: int) -> Tensor:
        cache, text, width = self._caches[slot], state.token_ids[slot, None], self._forward.states_width
        if cache is None or self._reads_whole:
            self.prefill(state, slice(slot, slot + 1), np.array([start]), np.array([end]))
            length = int(state.length[slot]) if self._reads_whole else end
            return self._forward(text[:, :length], None, length - start)[0, : end - start, width:]
        out = self._forward(text[:, start:end], cache, end - start)
        if self._reader is not None:
            extent = text.new_tensor([start]), text.new_tensor([end - start])
            self._reader.read(out[..., :width], *extent, slice(slot, slot + 1))
        return out[0, :, width:]

    def save(self, slot: int, host: Snapshot) -> Saved:
        cache = self._caches[slot]
        return (
            Saved()
            if cache is None
            else Saved(cache, min(cache.get_seq_length(), int(host.length[slot]) - 1))
        )

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        out, self._scored, self._forks = None, [], {}
        for b in layout.query_len.nonzero()[:, 0].tolist():
            prefix_len = int(layout.prefix_len[b])
            if self._caches[b] is not None:
                _cropped(self._caches[b], prefix_len)
            if isinstance(layout, WindowLayout):
                # More rows may lie past the model's positions.
                size = min(layout.window, int(layout.query_len[b]), int(state.max_length[b]) - 1 - prefix_len)
                rows = layout.paths(torch.arange(layout.rows // layout.window, device=ids.device))[:, :size]
            else:
                rows = torch.arange(int(layout.query_len[b]), device=ids.device)[None]
            if isinstance(layout, TreeLayout) and layout.branches:
                logits = self._score_tree(b, ids[b, rows], layout)
            elif self._caches[b] is None:
                text, step = state.token_ids[b, :prefix_len], _batch_size(prefix_len, rows.shape[1])
                logits = torch.cat([self._reread(text, paths) for paths in ids[b, rows].split(step)])
            elif len(rows) > 1:
                logits = self._score_windows(b, ids[b, rows])
            else:
                logits = self._score_path(b, ids[b, rows])
            if out is None:
                out = logits.new_zeros(*ids.shape, logits.shape[-1])
            out[b, rows] = logits
        out = torch.zeros(*ids.shape, self._width, device=ids.device) if out is None else out
        self._states = out[..., : self._forward.states_width]
        return out[..., self._forward.states_width :]

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        for b, windows in self._forks.items():
            merge(self._caches[b], *windows[int(state.winner[b])], int(state.chunk_len[b]))
        for b in self._scored:
            cache, prefix_len, kept = self._caches[b], int(layout.prefix_len[b]), int(state.chunk_len[b])
            if layout.branches:
                for entries in _entries(cache):
                    path = prefix_len + paths[b, :kept].to(entries.device)
                    entries[:, :, prefix_len : prefix_len + kept] = entries[:, :, path]
            _cropped(cache, prefix_len + kept)
        if self._reader is not None and self._states is not None:
            states = self._states.take_along_dim(paths.clamp(min=0)[..., None], 1)
            self._reader.read(states, layout.prefix_len, state.chunk_len, ALL)
        self._scored, self._forks, self._states = [], {}, None

    def _reread(self, text: Tensor, paths: Tensor) -> Tensor:
        count, size = paths.shape
        ids = torch.cat([text.expand(count, -1), paths], 1)
        logits = self._forward(ids, None, size)
        if _has_nan(logits):
            return torch.cat([self._forward(ids[:, : len(text) + i + 1], None, 1) for i in range(size)], 1)
        return logits

    def _score_path(self, b: int, path: Tensor) -> Tensor:
        """A lone path [1, n] goes straight into the sequence's cache."""
        cache, size = self._caches[b], path.shape[1]
        self._scored.append(b)
        logits = self._forward(path, cache, size)
        if _has_nan(logits):
            cache.crop(-size)
            return self._by_columns(path, cache)
        return logits

    def _score_windows(self, b: int, windows: Tensor) -> Tensor:
        """Windows [K, n], in pieces. Each piece continues the sequence's cache in a fork of its own."""
        cache, size = self._caches[b], windows.shape[1]
        batch = _batch_size(cache.get_seq_length(), size)
        pieces = []
        for part in windows.split(max(1, PIECE_ROWS // size) if self._takes_mask else batch):
            piece = self._as_row(part, cache) if self._takes_mask else self._as_batch(part, cache)
            if _has_nan(piece.logits):
                for paths in part.split(batch):
                    forked = fork(cache, len(paths))
                    pieces.append(_Piece(self._by_columns(paths, forked), forked))
            else:
                pieces.append(piece)
        self._forks[b] = [(forked, i * size) for logits, forked in pieces for i in range(len(logits))]
        return torch.cat([piece.logits for piece in pieces]) if len(pieces) > 1 else pieces[0].logits

    def _as_batch(self, windows: Tensor, cache: Any) -> _Piece:
        forked = fork(cache, len(windows))
        return _Piece(self._forward(windows, forked, windows.shape[1]), forked)

    def _as_row(self, windows: Tensor, cache: Any) -> _Piece:
        forked, prefix_len = fork(cache, 1), cache.get_seq_length()
        row = torch.arange(windows.numel(), device=windows.device)
        depths = row % windows.shape[1]
        mask = self._mask(prefix_len, (row <= row[:, None]) & (row >= (row - depths)[:, None]))
        ids, positions = windows.reshape(1, -1), prefix_len + depths[None]
        logits = self._forward(ids, forked, len(row), attention_mask=mask, position_ids=positions)
        return _Piece(logits[0].unflatten(0, windows.shape), forked)

    def _by_columns(self, paths: Tensor, cache: Any) -> Tensor:
        return torch.cat([self._forward(column, cache, 1) for column in paths.split(1, 1)], 1)

    def _mask(self, prefix_len: int, sees: Tensor) -> Tensor:
        """Each of n rows sees the prefix, and those rows that sees [n, n] marks."""
        mask = sees.new_zeros(1, 1, len(sees), prefix_len + len(sees), dtype=self._forward.dtype)
        mask[..., prefix_len:].masked_fill_(~sees, torch.finfo(mask.dtype).min)
        return mask

    def _score_tree(self, b: int, ids: Tensor, layout: TreeLayout) -> Tensor:
        """All the nodes [1, n] in one pass, over the sequence's one cache."""
        size, prefix_len = ids.shape[1], int(layout.prefix_len[b])
        mask = self._mask(prefix_len, layout.ancestors(b)[:size, :size])
        positions = prefix_len + layout.depths()[b, None, :size]
        cache = self._caches[b]
        self._scored.append(b)

        def score(first: int, end: int) -> Tensor:
            seen, at = mask[:, :, first:end, : prefix_len + end], positions[:, first:end]
            return self._forward(ids[:, first:end], cache, end - first, attention_mask=seen, position_ids=at)

        logits = score(0, size)
        if _has_nan(logits):
            cache.crop(-size)
            for node in range(size):
                logits[:, node : node + 1] = score(node, node + 1)
                for entries in _entries(cache):  # a walk that reaches a broken node ends there
                    entries[:, :, -1].nan_to_num_(0, 0, 0)
        return logits


def _batch_size(prefix_len: int, size: int) -> int:
    """How many windows of this size go into one batch."""
    return max(1, BATCH_TOKENS // (prefix_len + size))


def _has_nan(logits: Tensor) -> bool:
    return bool(logits.amax().isnan())


def _entries(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _cropped(cache: Any, length: int) -> Any:
    if extra := cache.get_seq_length() - length:
        cache.crop(-extra)
    return cache
