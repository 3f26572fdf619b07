"""Exact decoding on a CPU, with a tree that the host sizes anew in each round."""

import math
import time
from functools import partial

from torch import Tensor

from poebridge_kernels.outputs import Tree

from .costs import Costs
from .interfaces import Models
from .method import DEFAULT_RUNTIME, Runtime
from .paths import Path, tree_of
from .rounds import Outcome
from .sequence import Workload
from .sizing import Offer, TreeSizer
from .state import Snapshot
from .tree import TreeKey, TreeMethod

CHILDREN = 4  # that a node offers


class SizedTreeMethod(TreeMethod):
    """At w=0 the tree decides only how many tokens a round makes, never which.

    But only a batch-invariant target gives the same logits, to the bit, on every tree. Any other gets trees
    by assumed costs, with no clock and no memory of earlier calls, so that a seed still fixes its text.
    """

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        self._children = min(CHILDREN, self._max_children) if self.drafter.model.branches else 1
        self._draft_share = models.draft_share
        self._no_logits = self.state.table.new_zeros(self.config.slots, 0, models.vocab_size).float()
        self._sizer = self._new_sizer()
        self._steps, self._rows, self._drafted_at = 0, 0, 0.0  # of the last round

    def reset(self, workload: Workload) -> None:
        if not self._sizer.is_timed:
            self._sizer = self._new_sizer()
        super().reset(workload)

    def made_pass(self, host: Snapshot) -> bool:
        return self._steps > 0

    def _new_sizer(self) -> TreeSizer:
        first, rows = self._draft_share, self.config.max_rows
        costs = Costs(self.config.slots * rows, first, first if self.drafter.model.is_conditional else 0.0)
        return TreeSizer(costs, rows, is_timed=self.target.model.batch_invariant)

    def _launch(self, key: TreeKey, host: Snapshot) -> Outcome:
        self._host, self._is_first = host, not host.new_tokens[host.active].any()
        outcome = self._round(key)
        if not self._is_first:
            # A paused drafter's rounds should cost what plain ones do, so few of them are timed.
            if self._sizer.is_timed and not (self._sizer.is_paused and host.passes.max() % 8):
                self._sizer.costs.time_pass(self._rows, time.perf_counter() - self._drafted_at)
            after = Snapshot(self.state.table.numpy())
            self._sizer.learn({b: after.chunk[: after.chunk_len[b], b].tolist() for b in _active(host)})
        return outcome

    def _tree(self, key: TreeKey) -> tuple[Tensor, Tree]:
        """A round of new sequences alone has only roots, whose logits a prefill may have made already."""
        host, self._steps, end = self._host, 0, self._host.max_length
        if (most := self.drafter.model.max_length) is not None:
            end = end.clip(max=most + 1)
        limits = {b: min(max(int(end[b] - host.length[b]), 1), self.config.max_chunk) for b in _active(host)}
        paths: list[Path] = [(b,) for b in limits]
        if not self._is_first:
            paths += self._sizer.grow(limits, self.settings.stop_ids, partial(self._guess, key))
        self._rows, self._drafted_at = len(paths), time.perf_counter()
        return self._no_logits, tree_of(paths, self.config.slots, self.device)[0]

    def _guess(self, key: TreeKey, paths: list[Path]) -> list[Offer]:
        """Broken logits offer nothing."""
        began = time.perf_counter()
        d = self.drafter.builder.guess(self.state, paths, key.draft.positions, key.draft.max_kv_len)
        tokens, log_q = self.backend.likeliest(d, self._children)
        if self._sizer.is_timed:
            self._sizer.costs.time_step(time.perf_counter() - began, is_first=self._steps == 0)
        self._steps += 1
        rows = (zip(*row, strict=True) for row in zip(tokens.tolist(), log_q.tolist(), strict=True))
        return [[(token, math.exp(x)) for token, x in row if x > -math.inf] for row in rows]


def _active(host: Snapshot) -> list[int]:
    return host.active.nonzero()[0].tolist()
