"""Exact decoding on a CPU, with a tree that the host sizes anew in each round."""

import math
import time
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from poebridge_kernels.outputs import Tree

from .costs import Costs
from .engine import DEFAULT_RUNTIME, Runtime
from .interfaces import Guesser, Models
from .paths import Path, tree_of
from .prefixes import Prefix
from .request import Request
from .rounds import Outcome
from .sizing import Offer, TreeSizer
from .state import Snapshot
from .tree import TreeEngine, TreeKey

CHILDREN = 4  # that a node offers


class SizedTreeEngine(TreeEngine):
    """At w=0 the tree decides only how many tokens a round makes, never which.

    But only a batch-invariant target gives the same logits, to the bit, on every tree. Any other gets trees
    by assumed costs, with no clock and no memory of earlier requests, so that a seed still fixes its text.
    """

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, request, runtime)
        self._guesser = cast(Guesser, self.drafter.model)
        self._children = min(CHILDREN, self._max_children) if self._guesser.branches else 1
        self._draft_share = models.draft_share
        self._no_logits = self._params.settings.new_zeros(self.config.batch, 0, models.head.size)
        self._sizer = self._new_sizer()
        self._steps, self._rows, self._drafted_at = 0, 0, 0.0  # of the last round

    def begin(self, request: Request, prefixes: Sequence[Prefix] = ()) -> None:
        if not self._sizer.is_timed:
            self._sizer = self._new_sizer()
        super().begin(request, prefixes)

    def _new_sizer(self) -> TreeSizer:
        first = self._draft_share
        costs = Costs(self.config.batch * self.config.max_rows, first, first if self._guesser.steps else 0.0)
        return TreeSizer(costs, self.config.max_rows, is_timed=self.target.model.batch_invariant)

    def _launch_round(self, key: TreeKey) -> Outcome:
        host, outcome = self.snapshot, self._round(key)
        if host.new_tokens.any():
            # A paused drafter's rounds should cost what plain ones do, so few of them are timed.
            if self._sizer.is_timed and not (self._sizer.is_paused and host.passes.max() % 8):
                self._sizer.costs.time_pass(self._rows, time.perf_counter() - self._drafted_at)
            after = Snapshot(self.state.table.numpy())
            self._sizer.learn({b: after.chunk[: after.chunk_len[b], b].tolist() for b in _active(host)})
        return outcome

    def _tree(self, key: TreeKey) -> tuple[Tensor, Tree]:
        """The first round has only roots, whose logits a prefill may have made already."""
        host, self._steps = self.snapshot, 0
        limits = {
            b: min(int(host.max_length[b] - host.length[b]), self.config.max_chunk) for b in _active(host)
        }
        paths: list[Path] = [(b,) for b in limits]
        if host.new_tokens.any():
            paths += self._sizer.grow(limits, self.request.stop_ids, self._guess)
        self._rows, self._drafted_at = len(paths), time.perf_counter()
        return self._no_logits, tree_of(paths, self.config.batch, self.device)[0]

    def _guess(self, paths: list[Path]) -> list[Offer]:
        """Broken logits offer nothing."""
        began = time.perf_counter()
        tokens, log_q = self.backend.likeliest(self._guesser.guess(self.state, paths), self._children)
        if self._sizer.is_timed:
            self._sizer.costs.time_step(time.perf_counter() - began, is_first=self._steps == 0)
        self._steps += 1
        rows = (zip(*row, strict=True) for row in zip(tokens.tolist(), log_q.tolist(), strict=True))
        return [[(token, math.exp(x)) for token, x in row if x > -math.inf] for row in rows]

    def _made_pass(self, host: Snapshot) -> bool:
        return self._steps > 0


def _active(host: Snapshot) -> list[int]:
    return host.active.nonzero()[0].tolist()
