"""All that an engine knows of models. `poebridge_fast.models` implements these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout
from poebridge_kernels.outputs import Expanded

from ..backends import Backend
from ..config import DraftPolicy
from .paths import Path
from .prefixes import Saved
from .request import Request
from .state import DeviceState, Snapshot


@dataclass(frozen=True)
class EngineConfig:
    """What fixes an engine's buffers. Requests with one config share an engine, if their prompts fit it."""

    batch: int
    candidates: int
    max_chunk: int  # the most tokens that a round adds to a text
    max_rows: int  # the most rows that a round scores for one sequence
    draft_policy: DraftPolicy
    backend: str
    attention: str
    is_sized: bool = False  # the host sizes each round's tree, so the drafter serves as a `Guesser`

    @classmethod
    def of(
        cls, request: Request, candidates: int, max_chunk: int, max_rows: int, draft_policy: DraftPolicy
    ) -> "EngineConfig":
        batch, options = len(request.prompts), request.options
        kernels, is_sized = (options.backend, options.attention), options.tree_size == "auto"
        return cls(batch, candidates, max_chunk, max_rows, draft_policy, *kernels, is_sized)


class Observer(Protocol):
    """A drafter that reads the target's hidden states."""

    layers: tuple[int, ...]  # layer i stands for transformers' `hidden_states[i + 1]`

    def observe(self, states: Tensor, start: Tensor, count: Tensor) -> None:
        """Take in the first `count` [B] of states [B, n, layers * width], from position `start` [B] on."""


class Target(Protocol):
    """The autoregressive model. Between rounds, its cache holds every token of each text but the last.

    If it was given an `Observer`, that sees every token that enters the cache, and no other.
    """

    capturable: bool
    batch_invariant: bool  # a row's logits are the same, to the bit, whatever else is in its pass

    def grow(self, capacity: int) -> None:
        """Make room for longer texts, and keep what is cached. Graphs made so far are void."""

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        """Forget the last request, and read each prompt from the end of its saved part."""

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        """Meet every kernel variant that prompts up to this length need. The cache is left alone."""

    def save(self, b: int, length: int) -> Saved:
        """The cache for the first tokens of text b. Later requests leave it as it is."""

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        """Read ids [B, rows], in place of all that follows the layout's prefix. Return the logits of each."""

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        """After a commit, keep the first `state.chunk_len` rows of paths [B, n], and forget the others."""


@dataclass(frozen=True)
class DraftPlan:
    """The sizes of a drafter pass, and so the key of its graph."""

    rows: int
    max_kv_len: int
    recurs: bool = True  # or else its graph would seldom be used again


class Drafter(Protocol):
    """The model that drafts. It keeps each sequence's last pass, and owns the policy for making the next."""

    device: torch.device
    dtype: torch.dtype  # of its logits
    capturable: bool
    working_bytes: int  # for the longest pass that a graph may hold
    observer: Observer | None
    positions: int | None  # if it has logits for only so many; a window's later positions repeat the last
    expanded: Expanded | None  # if its rows belong to nodes, not to positions; each pass refills it

    def grow(self, capacity: int) -> None:
        """As for a `Target`."""

    def resumes(self, request: Request) -> bool:
        """Whether saved parts of its cache would leave this request's tokens as they are."""

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        """Forget the last request, and take up each prompt's saved part."""

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        """As for a `Target`."""

    def save(self, b: int, host: Snapshot) -> Saved:
        """Its cache, if it has one, for as much of text b as that holds."""

    def pass_length(self, host: Snapshot, wanted: np.ndarray) -> int:
        """The most positions that a pass would compute for one of the `wanted` sequences."""

    def plan(self, host: Snapshot, wanted: np.ndarray) -> DraftPlan:
        """The pass that serves the `wanted` sequences."""

    def plans(self, max_length: int) -> Iterable[DraftPlan]:
        """All that `plan` can return for texts up to this length, if its sizes are bucketed."""

    def steady_plan(self, length: int) -> DraftPlan | None:
        """If every round makes a pass, and one serves any texts up to this length: that one.

        It needs no word from the last round, so the round's own graph can hold it.
        """

    def run(self, plan: DraftPlan, state: DeviceState, wanted: Tensor, canvas: Tensor | None) -> None:
        """Make a new pass for the `wanted` sequences. Tokens in canvas [B, lookahead] replace its masks."""

    def propose(self, state: DeviceState, positions: int) -> Tensor:
        """Logits [B, positions, V] over the target's tokens, after each text or after its nodes."""


class Guesser(Protocol):
    """A `Drafter` that a tree on the host can ask, node by node. It need not be asked in every round."""

    branches: bool  # or else the nodes of a sequence must lie on one path
    steps: bool  # each call takes a pass of the network, and not only the first

    def guess(self, state: DeviceState, paths: Sequence[Path]) -> Tensor:
        """Logits [n, V] after these nodes. A round asks for all active roots, and then for children."""


@dataclass(frozen=True)
class Head:
    """The target's output rows. Those from `size` on, and the `unused_ids` below that, are no tokens."""

    size: int
    width: int
    unused_ids: tuple[int, ...]


class Models(Protocol):
    """A target and perhaps a drafter. An engine asks for those that it uses, with caches of its own."""

    device: torch.device  # the target's, where sampling runs
    head: Head
    lacking: tuple[int, ...]  # the target's tokens that the drafter does not have
    scores_trees: bool  # whether the target takes a `TreeLayout` that branches
    draft_share: float  # a first guess at a drafter pass's cost, as a share of the target's

    def target(
        self, config: EngineConfig, capacity: int, backend: Backend, observer: Observer | None
    ) -> Target: ...

    def drafter(self, config: EngineConfig, capacity: int, backend: Backend) -> Drafter: ...
