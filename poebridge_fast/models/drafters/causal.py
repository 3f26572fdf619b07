"""The `Drafter` for small causal LMs: it grows a tree by one depth a step, and has a row for each node read.

Here each step reads the whole tree so far, since on a GPU its few rows cost little beside the weights. So any
model that can score a tree as a `Target` can draft one. `native_causal.py` reads only the new nodes.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import TreeLayout, WindowLayout
from poebridge_kernels.outputs import Expanded, Tree

from ...backends import Backend
from ...engine import buckets
from ...engine.interfaces import DraftPlan, EngineConfig, Observer, Target
from ...engine.paths import Path, tree_of
from ...engine.prefixes import Saved
from ...engine.request import Request
from ...engine.state import Array, DeviceState, Snapshot, State
from ..vocabulary import Aligner
from .checkpoint import CausalDraftModel, logits_dtype


def step_sizes(tree_size: int, depth: int) -> list[int]:
    """The nodes that each step reads. They rise evenly from the root alone towards the whole tree."""
    return [1 + step * (tree_size - 1) // depth for step in range(depth)] or [1]


class CausalDrafter:
    """After a pass, its cache holds the whole text. The next pass begins by reading the chunk since then."""

    observer: Observer | None = None
    positions: int | None = None
    working_bytes = 0  # its passes do not grow with the text
    steps = True

    def __init__(
        self,
        draft: CausalDraftModel,
        network: Target,
        branches: bool,  # or else it reads its best path alone
        aligner: Aligner,
        vocab: int,
        config: EngineConfig,
        capacity: int,
        backend: Backend,
    ) -> None:
        self.network, self._aligner, self._backend = network, aligner, backend
        self.device, self.dtype, self.capturable = draft.device, logits_dtype(draft.dtype), network.capturable
        self.branches, self._max_chunk, self._depth = branches, config.max_chunk, config.max_chunk - 1
        rows = config.max_rows if branches else config.max_chunk
        self._sizes = [1] if config.is_sized else step_sizes(rows, self._depth)  # of a fixed tree's steps
        self._state = DeviceState(config.batch, capacity, config.max_chunk, self.device)  # in its own tokens
        self._zeros = torch.zeros_like(self._state.length)
        self._no_stops = torch.zeros(vocab, dtype=torch.bool, device=self.device)
        shape = (config.batch, self._sizes[-1])
        self._root = Expanded._make(self._zeros.new_full((2, config.batch, 1), -1))
        self._nodes = Expanded._make(self._zeros.new_full((2, *shape), -1))
        # Rows are padded, for wide loads.
        self._logits = self._zeros.new_zeros(*shape, vocab + -vocab % 64, dtype=self.dtype)[..., :vocab]
        self.expanded: Expanded | None = self._nodes
        # As a `Guesser`, it can lag: the tokens that it has read of each text, and this round's nodes.
        self._is_sized, self._cached = config.is_sized, self._zeros
        self._paths: list[Path] = []

    def grow(self, capacity: int) -> None:
        self._state.grow(capacity)
        self.network.grow(capacity)

    def resumes(self, request: Request) -> bool:
        return True

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        self.network.prefill(self._translated(state), lengths, saved)
        self._cached = state.length - 1

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        self.network.compile_prefill(self._state, longest, resumes)

    def save(self, b: int, host: Snapshot) -> Saved:
        return self.network.save(b, int(self._cached[b] if self._is_sized else host.last_draft_start[b]))

    def pass_length(self, host: Snapshot, wanted: np.ndarray) -> int:
        return int(_unread(host, wanted).max())

    def plan(self, host: Snapshot, wanted: np.ndarray) -> DraftPlan:
        length = int((host.length * wanted).max())
        if self.capturable:
            return self._plan(length)
        return DraftPlan(self.pass_length(host, wanted), length + self._sizes[-1])

    def plans(self, max_length: int) -> Iterable[DraftPlan]:
        return dict.fromkeys(map(self._plan, range(1, max_length + 1))) if self.capturable else ()

    def steady_plan(self, length: int) -> DraftPlan | None:
        return self._plan(length) if self.capturable else None

    def _plan(self, length: int) -> DraftPlan:
        return DraftPlan(self._max_chunk, buckets.slots(length + self._sizes[-1]))

    def run(self, plan: DraftPlan, state: DeviceState, wanted: Tensor, canvas: Tensor | None) -> None:
        """Every round ends its pass, so a sequence that is not `wanted` is done."""
        own = self._translated(state)
        d, nodes = self._read_text(plan, own, _unread(own, wanted)), self._root
        limits = (own.max_length - own.length).clamp(max=self._depth) * wanted
        roots, prefix_len = own.last_tokens(), own.length - 1
        for size in self._sizes[1:]:
            children = min(size - 1, d.shape[-1]) if self.branches else 1
            tree = self._backend.build_tree(d, size, children, limits, self._no_stops, nodes)
            ids, layout = self._pass_over(tree, children, roots, prefix_len, plan.max_kv_len)
            d, nodes = self._aligner(self._score_tree(own, ids, layout)), Expanded(tree.tokens, tree.parents)
        for kept, found in zip((self._logits, *self._nodes), (d, *nodes), strict=True):
            kept.copy_(found)

    def propose(self, state: DeviceState, positions: int) -> Tensor:
        return self._logits

    def guess(self, state: DeviceState, paths: Sequence[Path]) -> Tensor:
        if len(paths[0]) > 1:
            return self._aligner(self._score_paths(self._state, paths))
        own, self._paths = self._translated(state), list(paths)
        count = (own.length - self._cached) * own.active
        self._cached = self._cached + count
        d = self._read_text(DraftPlan(int(count.max()), int(own.length.max())), own, count)
        return d[:, 0] if len(paths) == len(d) else d[own.active, 0]

    def _read_text(self, plan: DraftPlan, own: DeviceState, count: Tensor) -> Tensor:
        """Read the last `count` [B] tokens of the texts, and return the roots' logits [B, 1, V]."""
        start = own.length - count
        positions = start[:, None] + torch.arange(plan.rows, device=self.device)
        ids = own.token_ids.gather(
            1, positions.clamp(max=own.token_ids.shape[1] - 1) if self._is_sized else positions
        )
        layout = WindowLayout(plan.rows, self._zeros, start, count, plan.max_kv_len, plan.rows)
        return self._aligner(self._score_text(own, ids, layout, (count - 1).clamp(min=0)[:, None]))

    def _pass_over(
        self, tree: Tree, children: int, roots: Tensor, prefix_len: Tensor, max_kv_len: int
    ) -> tuple[Tensor, TreeLayout]:
        ids = torch.where(tree.tokens < 0, roots, self._aligner.to_draft[tree.tokens])
        return ids, TreeLayout(ids.shape[1], self._zeros, prefix_len, tree.sizes, max_kv_len, tree, children)

    # The network's own logits: for the rows `last` [B, 1] of the texts; for a whole tree; for new nodes.

    def _score_text(self, own: DeviceState, ids: Tensor, layout: WindowLayout, last: Tensor) -> Tensor:
        return self.network.score(own, ids, layout).take_along_dim(last[..., None], 1)

    def _score_tree(self, own: DeviceState, ids: Tensor, layout: TreeLayout) -> Tensor:
        return self.network.score(own, ids, layout)

    def _score_paths(self, own: DeviceState, paths: Sequence[Path]) -> Tensor:
        self._paths += paths
        tree, rows = tree_of(self._paths, len(own.length), self.device)
        size, longest = tree.tokens.shape[1], int(own.length.max())
        read = self._pass_over(
            tree, size if self.branches else 1, own.last_tokens(), own.length - 1, longest + size
        )
        return self._score_tree(own, *read)[[path[0] for path in paths], [rows[path] for path in paths]]

    def _translated(self, state: DeviceState) -> DeviceState:
        self._state.table.copy_(state.table)
        self._state.token_ids.copy_(self._aligner.to_draft[state.token_ids])
        return self._state


def _unread(state: State[Array], wanted: Array) -> Array:
    """The last chunk's tokens, or before the first round the one token that a prefill leaves."""
    return state.chunk_len.clip(min=1) * wanted
