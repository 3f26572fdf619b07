"""Exact decoding on a CPU, with a tree that the host sizes anew in each round."""

import math
import time
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .constraints import allows, only_token
from .costs import Costs
from .interfaces import Models
from .method import DEFAULT_RUNTIME, Runtime
from .paths import Path, tree_of
from .rounds import Outcome
from .sequence import Sequence, Workload
from .sizing import Offer, Recall, Source, TreeSizer
from .state import Snapshot
from .tree import Guessed, TreeKey, TreeMethod

CHILDREN = 4  # that the drafter offers to a node
COPYING = 6  # a text whose last so many tokens have occurred before is probably being copied


class SizedTreeMethod(TreeMethod):
    """At w=0 the tree decides only how many tokens a round makes, never which.

    But only a batch-invariant target gives the same logits, to the bit, on every tree. Any other gets trees
    by assumed costs, with no clock and no memory of earlier calls, so that a seed still fixes its text.
    """

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        branches = self.proposer is None or self.proposer.model.branches
        self._children = min(CHILDREN, self._max_children) if branches else 1
        is_conditional = self.proposer is not None and self.proposer.model.is_conditional
        self._step_costs = models.first_step, models.later_step * is_conditional
        self._reading = models.reading
        self._sizer, self._has_begun = self._new_sizer(), False
        self._steps = self._rows = 0  # of the last round
        self._step_seconds = self._lookup_seconds = 0.0  # likewise

    def reset(self, workload: Workload) -> None:
        if not self._sizer.is_timed:
            self._sizer = self._new_sizer()
        self._sizer.begin()
        self._has_begun = False
        super().reset(workload)

    def admit(self, slots: list[int], sequences: list[Sequence]) -> None:
        """A sequence that joins a run later brings credit if its guesses are cheap, or some are sure."""
        super().admit(slots, sequences)
        for each in sequences:
            if (self._has_begun and self.proposer is None) or each.constraint is not None:
                self._sizer.lend(each.max_new_tokens)
        self._has_begun = True

    @property
    def launch_returns_early(self) -> bool:
        """A tree needs the host to have read the round before it."""
        return False

    def made_pass(self, host: Snapshot) -> bool:
        return self._steps > 0

    def _new_sizer(self) -> TreeSizer:
        rows = self.config.max_rows
        costs = Costs(self.config.slots * rows, *self._step_costs, self._reading)
        is_timed, recycles = self.target.model.batch_invariant, self.proposer is None
        return TreeSizer(costs, rows, is_timed, self._children > 1, recycles)

    def _launch(self, key: TreeKey, host: Snapshot) -> Outcome:
        self._host, self._is_first = host, not host.new_tokens[host.active].any()
        if self._sizer.is_paused and self.lookup is not None and any(map(self._is_copying, _active(host))):
            self._sizer.resume()
        sizer, drafts, began = self._sizer, self._sizer.drafts, time.perf_counter()
        outcome = self._round(key)
        if not self._is_first:
            # A paused drafter's rounds should cost what plain ones do, so few of them are timed.
            if sizer.is_timed and not (sizer.is_paused and host.passes.max() % 8):
                seconds = time.perf_counter() - began - self._step_seconds - self._lookup_seconds
                sizer.costs.time_pass(self._rows, seconds)
                if drafts:
                    sizer.costs.time_lookup(self._lookup_seconds)
            after = Snapshot(self.state.table.numpy())
            sizer.learn({b: after.chunk[: after.chunk_len[b], b].tolist() for b in _active(host)})
        return outcome

    def _is_copying(self, slot: int) -> bool:
        """It costs far less than the lookup does, so a paused round can ask."""
        text = self.state.token_ids.numpy()[slot, : self._host.length[slot]]
        ends = np.flatnonzero(text[COPYING - 1 : -1] == text[-1])[:, None]
        return len(ends) > 0 and bool((text[ends + np.arange(COPYING)] == text[-COPYING:]).all(1).any())

    def _tree(self, key: TreeKey) -> Guessed:
        """A round of new sequences alone has only roots, whose logits a prefill may have made already."""
        host, began, match = self._host, time.perf_counter(), None
        self._steps, self._step_seconds = 0, 0.0
        limits = {
            b: min(int(host.max_length[b] - host.length[b]), self.config.max_chunk) for b in _active(host)
        }
        paths: list[Path] = [(b,) for b in limits]
        if self._sizer.drafts and not self._is_first:
            guess, recall = None if self.proposer is None else partial(self._guess, key), None
            if self.lookup is not None:
                recall = self.lookup.offers(match := self.lookup.match(self.state, self.state.draft_left))
            if key.sampling.constrained:
                recall = partial(self._within_constraint, recall)
            paths += self._sizer.grow(limits, self.settings.stop_ids, guess, recall, self._can_read)
        self._rows, self._lookup_seconds = len(paths), time.perf_counter() - began - self._step_seconds
        return Guessed(tree_of(paths, self.config.slots, self.device)[0], None, match)

    def _within_constraint(self, recall: Recall | None, path: Path) -> dict[Source, Offer]:
        """A token that the constraint forces is a sure guess, and one that it bans gets no row."""
        offers, mask = recall(path) if recall else {}, self.masks.allowed(path)
        if mask is None:
            return offers
        if (token := only_token(mask)) is not None:
            return {Source.FORCED: [(token, 1.0)]}
        return {source: [x for x in offer if allows(mask, x[0])] for source, offer in offers.items()}

    def _recycle(self, guessed: Guessed, a: Tensor, paths: Tensor) -> None:
        began = time.perf_counter()
        super()._recycle(guessed, a, paths)
        self._lookup_seconds += time.perf_counter() - began

    def _can_read(self, path: Path) -> bool:
        assert self.proposer is not None
        most, depth = self.proposer.model.max_length, len(path) - 1
        return depth < self.config.draft_depth and (
            most is None or self._host.length[path[0]] + depth <= most
        )

    def _guess(self, key: TreeKey, paths: list[Path]) -> list[Offer]:
        """Broken logits offer nothing."""
        assert self.proposer is not None
        began = time.perf_counter()
        d = self.proposer.builder.guess(self.state, paths, key.draft.positions, key.draft.max_kv_len)
        if key.sampling.constrained:
            d = self._masked(d, paths)
        tokens, log_q = self.backend.likeliest(d, self._children)
        self._step_seconds += (seconds := time.perf_counter() - began)
        if self._sizer.is_timed:
            self._sizer.costs.time_step(seconds, is_first=self._steps == 0)
        self._steps += 1
        rows = (zip(*row, strict=True) for row in zip(tokens.tolist(), log_q.tolist(), strict=True))
        return [[(token, math.exp(x)) for token, x in row if x > -math.inf] for row in rows]

    def _masked(self, d: Tensor, paths: list[Path]) -> Tensor:
        banned = np.zeros(d.shape, dtype=bool)
        for row, path in zip(banned, paths, strict=True):
            if (mask := self.masks.allowed(path)) is not None:
                row[:] = np.unpackbits(~mask, count=len(row), bitorder="little")
        return d.masked_fill(torch.from_numpy(banned), -math.inf)


def _active(host: Snapshot) -> list[int]:
    return host.active.nonzero()[0].tolist()
