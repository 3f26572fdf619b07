"""The `Drafter` for small causal LMs: it grows a tree by one depth a step, and has a row for each node read.

Each step reads the whole tree so far, since its few rows cost little beside the weights. So the cache keeps
nothing of a draft, and any model that can score a tree as a `Target` can draft one.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import TreeLayout, WindowLayout
from poebridge_kernels.outputs import Expanded

from ...backends import Backend
from ...engine import buckets
from ...engine.interfaces import DraftPlan, EngineConfig, Observer, Target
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
        self._branches, self._max_chunk, self._depth = branches, config.max_chunk, config.max_chunk - 1
        self._sizes = step_sizes(config.max_rows if branches else config.max_chunk, self._depth)
        self._state = DeviceState(config.batch, capacity, config.max_chunk, self.device)  # in its own tokens
        self._zeros = torch.zeros_like(self._state.length)
        self._no_stops = torch.zeros(vocab, dtype=torch.bool, device=self.device)
        shape = (config.batch, self._sizes[-1])
        self._root = Expanded._make(self._zeros.new_full((2, config.batch, 1), -1))
        self._nodes = Expanded._make(self._zeros.new_full((2, *shape), -1))
        # Rows are padded, for wide loads.
        self._logits = self._zeros.new_zeros(*shape, vocab + -vocab % 64, dtype=self.dtype)[..., :vocab]
        self.expanded: Expanded | None = self._nodes

    def grow(self, capacity: int) -> None:
        self._state.grow(capacity)
        self.network.grow(capacity)

    def resumes(self, request: Request) -> bool:
        return True

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        self.network.prefill(self._translated(state), lengths, saved)

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        self.network.compile_prefill(self._state, longest, resumes)

    def save(self, b: int, host: Snapshot) -> Saved:
        return self.network.save(b, int(host.last_draft_start[b]))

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
        d, nodes = self._read_text(plan, own, wanted), self._root
        limits = (own.max_length - own.length).clamp(max=self._depth) * wanted
        roots, prefix_len = own.last_tokens(), own.length - 1
        for size in self._sizes[1:]:
            children = min(size - 1, d.shape[-1]) if self._branches else 1
            tree = self._backend.build_tree(d, size, children, limits, self._no_stops, nodes)
            ids = torch.where(tree.tokens < 0, roots, self._aligner.to_draft[tree.tokens])
            layout = TreeLayout(size, self._zeros, prefix_len, tree.sizes, plan.max_kv_len, tree, children)
            d, nodes = (
                self._aligner(self.network.score(own, ids, layout)),
                Expanded(tree.tokens, tree.parents),
            )
        for kept, found in zip((self._logits, *self._nodes), (d, *nodes), strict=True):
            kept.copy_(found)

    def propose(self, state: DeviceState, positions: int) -> Tensor:
        return self._logits

    def _read_text(self, plan: DraftPlan, own: DeviceState, wanted: Tensor) -> Tensor:
        """Bring the cache up to the text's end, and return the root's logits [B, 1, V]."""
        count = _unread(own, wanted)
        start = own.length - count
        positions = start[:, None] + torch.arange(plan.rows, device=self.device)
        ids = own.token_ids.gather(1, positions)
        layout = WindowLayout(plan.rows, self._zeros, start, count, plan.max_kv_len, plan.rows)
        last = (count - 1).clamp(min=0)[:, None, None]
        return self._aligner(self.network.score(own, ids, layout).take_along_dim(last, 1))

    def _translated(self, state: DeviceState) -> DeviceState:
        self._state.table.copy_(state.table)
        self._state.token_ids.copy_(self._aligner.to_draft[state.token_ids])
        return self._state


def _unread(state: State[Array], wanted: Array) -> Array:
    """The last chunk's tokens, or before the first round the one token that a prefill leaves."""
    return state.chunk_len.clip(min=1) * wanted
