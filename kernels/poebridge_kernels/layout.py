"""All that Python and the kernels must agree on: field orders, codes, and where a pass's rows lie.

It needs no Triton. A kernel module binds each code that it uses to a `tl.constexpr` of its own, because
Triton's cache key covers those, but not the attributes of another module.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .outputs import Tree

DROP_OUT_GAP = math.log(10)  # see `SamplingParams.drop_outs`
FP8_MAX = 448.0  # of float8_e4m3fn
LEAST_PEAK = 1e-30  # a quantised row's scale is never 0


class Field(IntEnum):
    """The rows of the state table, which is int64 [CHUNK + the longest chunk, B]."""

    LENGTH = 0  # tokens in the text, which is stored without padding
    DRAFT_LEFT = 1  # positions left in the drafter's pass; 0 once the sequence is done
    DRAFT_START = 2  # the length at which that pass begins
    PREVIOUS_DRAFT_START = 3  # the same for the pass before it
    PASSES = 4  # drafter passes before it
    MAX_LENGTH = 5  # the length at which the token budget ends
    PROMPT_LEN = 6
    CHUNK_LEN = 7  # tokens that the last round added
    WINNER = 8  # the candidate that they came from
    BROKEN = 9  # a `Broken` code
    ZERO_WEIGHT = 10  # 1 if all candidates of that round had weight zero
    CHUNK = 11  # its tokens fill the rows from here on


class Broken(IntEnum):
    """Whose logits held NaN, +inf or nothing finite, in a row that a chunk needed."""

    NEITHER = 0
    DRAFTER = 1
    TARGET = 2


class Setting(IntEnum):
    """The columns of `SamplingParams.settings`."""

    MIXTURE_WEIGHT = 0
    TEMPERATURE = 1  # the target's
    TOP_K = 2
    TOP_P = 3
    MIN_P = 4


class Purpose(IntEnum):
    """What a uniform decides. It is part of the uniform's key, so that no two decisions share one."""

    DRAFT = 0
    ACCEPT = 1
    CORRECT = 2
    SELECT = 3


class Activation(IntEnum):
    """Of a gate. The native library's `program.h` has the same codes."""

    SILU = 0
    GELU = 1  # its tanh form
    SIGMOID = 2


class SamplingParams(NamedTuple):
    """Each sequence has its own row of values. They are on the device, so new ones need no new graph."""

    temperatures: Tensor  # float32 [B, K]; 0 is greedy
    settings: Tensor  # float32 [B, len(Setting)]
    truncates: bool  # whether any sequence has top-k, top-p or min-p on, which takes other kernels
    lacking: Tensor | None = None  # int64: the ids of the target's tokens that the drafter lacks
    drafted: int | None = None  # a window's positions from here on have no logits of the drafter's own

    def drop_outs(self, target_logits: Tensor, positions: Tensor | None = None) -> Tensor | None:
        """Which of the rows [..., V], at these `positions` of a window, have w = 0; None if none can.

        The drafter has no say past its own rows, nor where a token that it lacks is a tenth as likely as the
        target's best.
        """
        found = None
        if self.lacking is not None:
            best_lacking = target_logits.index_select(-1, self.lacking).amax(-1)
            found = target_logits.amax(-1).float() - best_lacking <= DROP_OUT_GAP
        if self.drafted is not None:
            if positions is None:
                positions = torch.arange(target_logits.shape[-2], device=target_logits.device)
            past = (positions >= self.drafted).expand(target_logits.shape[:-1])
            found = past if found is None else found | past
        return None if found is None else found.contiguous()


class RowStats(NamedTuple):
    """A row's whole distribution in five floats, stored in this order. Fields are Triton or torch tensors.

    Token v with logit x has probability exp((x - row_max) / t) / sum_exp if x >= threshold and
    v <= last_token, and otherwise 0.
    """

    row_max: Any
    sum_exp: Any  # NaN for a broken row
    threshold: Any  # carries top-k, top-p and min-p
    last_token: Any  # carries greedy decoding's rule for ties: the lowest id
    draft_weight: Any  # the drafter's share in x


@dataclass(frozen=True)
class Layout:
    """One pass of a model: each row's position and cache position, and the cache positions that it sees.

    Row i is written to cache position `prefix_len + i`, and takes position `prefix_len + depths()[i]`. It
    sees the prefix from `kv_start` on. This base class is bidirectional: a row also sees all the pass's real
    rows.
    """

    rows: int
    kv_start: Tensor  # int64 [B] on the device, like the next two
    prefix_len: Tensor
    query_len: Tensor  # how many of the rows are real
    max_kv_len: int  # no sequence uses more cache positions than this
    # int64 [B]: each sequence's slot in a cache that has more than B.
    slots: Tensor | None = field(default=None, kw_only=True)
    # int64 [B]: the position at which each sequence's cache begins. The fields above count from there.
    origins: Tensor | None = field(default=None, kw_only=True)
    # int64 [B]: where each sequence's positions begin, in a pooled cache, which has one slot for all.
    pool_starts: Tensor | None = field(default=None, kw_only=True)

    @property
    def branches(self) -> bool:
        """Whether there can be several paths. If not, every row is cached at its own position."""
        return False

    def from_origins(self, origins: Tensor, capacity: int) -> "Layout":
        """The same pass over whole texts, in a cache of this capacity that begins at these positions."""
        prefix_len = (self.prefix_len - origins).clamp(0, capacity - 1)  # an idle slot's can be anything
        return replace(
            self, prefix_len=prefix_len, max_kv_len=min(self.max_kv_len, capacity), origins=origins
        )

    def addressing(self, cache: Tensor) -> tuple[Tensor | None, int]:
        """A sequence's keys begin at its index, or else its own number, times this stride."""
        if self.pool_starts is None:
            return self.slots, cache.stride(1)
        return self.pool_starts, cache.stride(2)

    def depths(self) -> Tensor:
        """[B or 1, rows]."""
        return self._row_numbers()[None]

    def sees(self, others: Tensor) -> Tensor:
        """Whether each row sees the rows `others` [B or 1, 1, n]: broadcasts to [B, rows, n]."""
        return torch.ones_like(others, dtype=torch.bool)

    @cached_property
    def causal(self) -> "Layout":
        """The same pass, for a layer in which no row sees a later one."""
        if isinstance(self, CausalLayout):
            return self
        extent = (self.rows, self.kv_start, self.prefix_len, self.query_len, self.max_kv_len)
        return WindowLayout(*extent, self.rows, slots=self.slots, pool_starts=self.pool_starts)

    # What the PyTorch layers need. All the layers of a pass share it.

    @cached_property
    def is_real(self) -> Tensor:
        """[B, rows]."""
        return self._row_numbers() < self.query_len[:, None]

    @cached_property
    def positions(self) -> Tensor:
        """[B, rows]; 0 for padding."""
        return (self.prefix_len[:, None] + self.depths()) * self.is_real

    @cached_property
    def cache_positions(self) -> tuple[Tensor, Tensor]:
        """Indices [B, rows] of slot and cache position. Padding gets the last, which no text uses."""
        prefix_len = self.prefix_len
        slots = torch.arange(len(prefix_len), device=prefix_len.device) if self.slots is None else self.slots
        if self.pool_starts is not None:
            slots, prefix_len = torch.zeros_like(slots), self.pool_starts + prefix_len
        return slots[:, None], torch.where(self.is_real, prefix_len[:, None] + self._row_numbers(), -1)

    @cached_property
    def mask(self) -> Tensor:
        """[B, 1, rows or 1, max_kv_len]: the cache positions that each row sees."""
        cache_positions = torch.arange(self.max_kv_len, device=self.prefix_len.device)
        others = (
            cache_positions - self.prefix_len[:, None, None]
        )  # as rows of this pass; the prefix is negative
        written = (cache_positions >= self.kv_start[:, None, None]) & (others < self.query_len[:, None, None])
        return (written & ((others < 0) | self.sees(others)))[:, None]

    def mask_within(self, sliding_window: int | None) -> Tensor:
        """`mask`, without the keys that lie `sliding_window` or more positions before a row."""
        if sliding_window is None or sliding_window >= self.max_kv_len:
            return self.mask
        if sliding_window not in self._sliding_masks:
            prefix_len = self.prefix_len[:, None]
            others = torch.arange(self.max_kv_len, device=prefix_len.device) - prefix_len
            depths = self.depths().expand(len(others), -1).gather(1, others.clamp(0, self.rows - 1))
            key_positions = prefix_len + torch.where(others < 0, others, depths)
            is_near = self.positions[:, :, None] - key_positions[:, None] < sliding_window
            self._sliding_masks[sliding_window] = self.mask & is_near[:, None]
        return self._sliding_masks[sliding_window]

    @cached_property
    def _sliding_masks(self) -> dict[int, Tensor]:
        return {}

    def _row_numbers(self) -> Tensor:
        return torch.arange(self.rows, device=self.prefix_len.device)


@dataclass(frozen=True)
class CausalLayout(Layout, ABC):
    """Each row continues the text along a path, and sees only the rows on that path."""

    @abstractmethod
    def parents(self) -> Tensor:
        """[B or 1, rows]: the row before each on its path, or -1."""

    @abstractmethod
    def path_tokens(self, ids: Tensor, filler: Tensor) -> Tensor:
        """[B, rows, n]: those of ids [B, rows] that each row sees, padded with filler [B, 1, 1]."""


@dataclass(frozen=True)
class WindowLayout(CausalLayout):
    """One window of rows after another, each a path of its own. A prefill is a single window.

    If there are several, a sequence's rows are all real or all padding.
    """

    window: int

    @property
    def branches(self) -> bool:
        return self.rows > self.window

    def depths(self) -> Tensor:
        return super().depths() % self.window

    def parents(self) -> Tensor:
        return torch.where(self.depths() > 0, self._row_numbers() - 1, -1)

    def sees(self, others: Tensor) -> Tensor:
        row = self._row_numbers()[:, None]
        return (others >= row // self.window * self.window) & (others <= row)

    def path_tokens(self, ids: Tensor, filler: Tensor) -> Tensor:
        depth = self._row_numbers()[: self.window]
        seen = torch.where(depth <= depth[:, None], self.split(ids)[:, :, None], filler[..., None])
        return seen.flatten(1, 2)

    def split(self, x: Tensor) -> Tensor:
        """[B, rows, ...] -> [B, K, W, ...]."""
        return x.unflatten(1, (-1, self.window))

    def paths(self, candidates: Tensor) -> Tensor:
        """The rows [..., W] of the windows of `candidates` [...]."""
        depth = torch.arange(self.window, device=candidates.device)
        return torch.add(depth, candidates[..., None], alpha=self.window)


@dataclass(frozen=True)
class TreeLayout(CausalLayout):
    """The rows of a `Tree`: a node sits at its depth's position, and sees its ancestors."""

    tree: Tree
    max_children: int

    @property
    def branches(self) -> bool:
        return self.max_children > 1

    def depths(self) -> Tensor:
        return self.tree.depths

    def parents(self) -> Tensor:
        return self.tree.parents

    def sees(self, others: Tensor) -> Tensor:
        places = others.clamp(0, self.rows - 1).expand(len(self.tree.ends), -1, -1)
        row = self._row_numbers()[:, None]
        return (others <= row) & (row < self.tree.ends[:, None].gather(2, places))

    def ancestors(self, sequences: int | slice = slice(None)) -> Tensor:
        """[..., rows, rows]: `sees`, among the tree's own rows."""
        row = self._row_numbers()
        return (row <= row[:, None]) & (row[:, None] < self.tree.ends[sequences, None])

    def path_tokens(self, ids: Tensor, filler: Tensor) -> Tensor:
        return torch.where(self.ancestors(), ids[:, None], filler)
