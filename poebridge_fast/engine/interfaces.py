"""All that an engine knows of models. `poebridge_fast.models` implements these."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout, TreeLayout

from ..backends import Backend
from ..config import DraftPolicy
from .costs import Reading
from .paths import Path, tree_of
from .pool import Arrangement
from .prefixes import Saved
from .sequence import Workload
from .state import DeviceState, Snapshot


@dataclass(frozen=True)
class EngineConfig:
    """What fixes an engine's buffers. Workloads with one config can share an engine."""

    slots: int
    candidates: int
    max_chunk: int  # the most tokens that a round adds to a text
    max_rows: int  # the most rows that a round scores for one sequence
    draft_policy: DraftPolicy
    backend: str
    attention: str
    is_sized: bool = False  # the host sizes each round's tree
    draft_depth: int = 0  # the most of a tree's levels that the drafter offers
    lookup_depth: int = 0  # and the lookup; 0 if it is off
    shared_rows: int | None = None  # as in the `Workload`, like the next
    pool: int | None = None

    @classmethod
    def of(
        cls, workload: Workload, candidates: int, max_chunk: int, max_rows: int, draft_policy: DraftPolicy
    ) -> "EngineConfig":
        options = workload.options
        kernels, is_sized = (options.backend, options.attention), options.tree_size == "auto"
        sizes = (workload.slots, candidates, max_chunk, max_rows)
        return cls(*sizes, draft_policy, *kernels, is_sized, pool=workload.pool)


class Cached:
    """A model with a key-value cache for each slot. The methods here suit one that has none."""

    capturable = False  # a CUDA graph can hold its passes
    needs_snapshots = False  # some of its state cannot be cut to an earlier length

    def grow(self, capacity: int) -> None:
        """Make room for longer texts, and keep what is cached. Graphs made so far are void."""

    def rearrange(self, arrangement: Arrangement) -> None:
        """Move the texts in its pool. A round that is queued runs first, and graphs stay good."""

    def admit(self, saved: Mapping[int, Saved]) -> None:
        """Each of these slots forgets its text, and takes up what was saved of the new one."""

    def prefill(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        """Read each prompt from `start` up to `end`. The last call ends before the prompt's last token."""

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        """Meet every kernel variant that prompts up to this length need. The cache is left alone."""

    def snapshot(self, slot: int, length: int) -> Any:
        """A copy of that state, just after a prefill has reached this length; or None."""

    def before_round(self, host: Snapshot) -> None:
        """Work that no graph can hold. One earlier round may be queued, which the host has not seen."""

    def save(self, slot: int, host: Snapshot) -> Saved:
        """What it holds of a text that has ended. It is good until the slot's next `admit`."""
        return Saved()


class HiddenStateReader(Protocol):
    """The part of a drafter that reads the target's hidden states."""

    layers: tuple[int, ...]  # layer i stands for transformers' `hidden_states[i + 1]`

    def read(self, states: Tensor, start: Tensor, count: Tensor, slots: slice | Tensor) -> None:
        """Take in the first `count` [B] of states [B, n, layers * width], from position `start` [B] on."""


class Target(Cached, ABC):
    """The autoregressive model. Between rounds, its cache holds every token of each text but the last.

    If it was given a `HiddenStateReader`, that sees every token that enters the cache, and no other.
    """

    batch_invariant = False  # a row's logits are the same, to the bit, whatever else is in its pass
    scored_states: Any = None  # the tensors that `score` leaves for `accept`, if it is capturable

    def prefill_logits(self, state: DeviceState, slot: int, start: int, end: int) -> Tensor:
        """`prefill` for one slot, and the logits [end - start, V] after each of those tokens."""
        raise NotImplementedError

    @abstractmethod
    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        """Read ids [B, rows], in place of all that follows the layout's prefix. Return the logits of each.

        The layout names its `slots` only in an engine with `shared_rows`. So does that of `accept`.
        """

    @abstractmethod
    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        """After a commit, keep the first `state.chunk_len` rows of paths [B, n], and forget the others."""


class Drafter(Cached, ABC):
    """The model that guesses. A new one needs `propose`, and `expand` too if it `is_conditional`.

    Logits are over the target's tokens. One that has only a few guesses gives -inf for the other tokens.

    In a round, the state may be of only some `slots`. A drafter then finds what it keeps for each through
    `busy.take`, and names those slots in its layouts.
    """

    device: torch.device
    dtype: torch.dtype  # of its logits
    is_conditional = False  # a node's children depend on the node, and not only on its depth
    branches = True  # or else `expand` takes only a tree that is one path
    reads_gains = False  # `propose` takes a row for each token of the state's `max_gain`
    positions: int | None = None  # if it has logits for only so many; a window's later ones repeat the last
    max_length: int | None = None  # it drops out of a longer text
    reader: HiddenStateReader | None = None
    rereads = 0  # the last tokens of a reused prefix that the target must read again for its `reader`

    @abstractmethod
    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        """Logits [B, positions, V] after the texts of the `wanted` [B] slots. A round may go without it."""

    def expand(self, state: DeviceState, layout: TreeLayout) -> Tensor:
        """After `propose`: logits [B, N, V] after each node of the layout's tree."""
        raise NotImplementedError

    def expand_paths(self, state: DeviceState, paths: Sequence[Path], new: int) -> Tensor:
        """`expand` for a tree on the host: logits [new, V] after the last of the round's nodes so far."""
        tree, rows = tree_of(paths, len(state.length), self.device)
        size, start = tree.tokens.shape[1], torch.zeros_like(state.length)
        extent = (size, start, state.length - 1, tree.sizes, int(state.length.max()) + size)
        logits = self.expand(state, TreeLayout(*extent, tree, size if self.branches else 1))
        return logits[[path[0] for path in paths[-new:]], [rows[path] for path in paths[-new:]]]


@dataclass(frozen=True)
class DraftPlan:
    """The sizes of a `LookaheadDrafter`'s pass, and so the key of its graph."""

    rows: int
    max_kv_len: int
    recurs: bool = True  # or else its graph would seldom be used again


class LookaheadDrafter(Drafter):
    """One long pass serves several rounds of windows, so it runs apart from them. `propose` only reads it.

    Its cache depends on the text after each token, so a saved one gives other drafts than a new one.
    """

    working_bytes = 0  # for the longest pass that a graph may hold

    @abstractmethod
    def pass_length(self, host: Snapshot, wanted: np.ndarray) -> int:
        """The most positions that a pass would compute for one of the `wanted` sequences."""

    @abstractmethod
    def plan(self, host: Snapshot, wanted: np.ndarray) -> DraftPlan:
        """The pass that serves the `wanted` sequences."""

    @abstractmethod
    def plans(self, max_length: int) -> Iterable[DraftPlan]:
        """All that `plan` can return for texts up to this length, if its sizes are bucketed."""

    @abstractmethod
    def run(self, plan: DraftPlan, state: DeviceState, wanted: Tensor, canvas: Tensor | None) -> None:
        """Make a new pass for the `wanted` sequences. Tokens in canvas [B, lookahead] replace its masks."""


class Models(Protocol):
    """A target and perhaps a drafter. An engine asks for those that it uses, with caches of its own."""

    device: torch.device  # the target's, where sampling runs
    has_drafter: bool
    draft_device: torch.device
    vocab_size: int
    lacking: tuple[int, ...]  # the target's tokens that the drafter does not have
    scores_trees: bool  # whether the target takes a `TreeLayout` that branches
    takes_lookup: bool  # beside a drafter, both models must take a tree that branches
    first_step: float  # a first guess at the cost of a round's first drafter step, in passes of the target
    later_step: float
    reading: Reading  # the target's

    def target(
        self, config: EngineConfig, capacity: int, backend: Backend, reader: HiddenStateReader | None
    ) -> Target: ...

    def drafter(self, config: EngineConfig, capacity: int, backend: Backend) -> Drafter: ...
