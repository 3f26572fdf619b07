"""Guesses that need no weights: what followed the text's end before, and what the target said elsewhere.

- The match is what followed the longest earlier occurrence of the text's end. Its chance rises with its
  length, up to 32 tokens. The last round's match stays a candidate, so a copy goes on past a replaced token.
- A recycled row holds the target's 8 likeliest tokens from the last row that ended on a node's last two
  tokens, or else on its last one. Rejected rows count too. An unknown token gets the tokens that were most
  often the likeliest. This is the idea of Token Recycling (arXiv 2408.08696).

Beside a drafter, the match competes with the drafter's nodes for rows, and can go deeper than they do. Short
matches count for little there. It is off if either model can score only a best path.

The tables take about 2 MB for each of up to 16 sequences, and larger batches share that much.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from poebridge_kernels.lookup.tables import Match, Successors, TextIndex
from poebridge_kernels.outputs import Tree

from ..backends import Backend
from ..backends.pytorch.lookup import continues, successors
from .busy import spread
from .interfaces import EngineConfig, Models
from .paths import Path
from .profiling import record_function
from .sizing import Offer, Source
from .state import DeviceState

CHILDREN = 8  # successors of a token
INDEX_SIZE, ENTRIES = 2**18, 2**13  # of a slot's two tables
FULL_SLOTS = 16  # more slots than this share the memory of so many
SHORT_MATCH = 0.4  # see `tables.match_odds`. Beside a drafter it is 0: a short match tells it nothing new
COMMONEST = 0.1  # the chance of the commonest token after an unknown one; the others' fall off from there


class Lookup:
    """Beside a drafter it offers only the match. Alone it also recycles the target's rows.

    A slot's tables start empty for each sequence, so its trees depend on no other text.
    """

    def __init__(self, models: Models, config: EngineConfig, backend: Backend) -> None:
        self._backend, self._depth = backend, config.lookup_depth
        share = 1 << ((config.slots - 1) // FULL_SLOTS).bit_length()

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(config.slots, *shape, dtype=dtype, device=models.device)

        self._index = TextIndex(zeros(INDEX_SIZE // share), *(zeros(dtype=torch.int64) for _ in range(2)))
        self._table: Successors | None = None
        if not models.has_drafter:
            entries, children = max(ENTRIES // share, 16), min(CHILDREN, models.vocab_size)
            offers = zeros(entries + 1, children)
            self._table = Successors(
                zeros(entries, dtype=torch.int64), offers, offers.float(), zeros(models.vocab_size)
            )
            self._ranks = torch.arange(children, dtype=torch.int32, device=models.device)
            self._table.log_chances[:, -1] = (COMMONEST / (1 + self._ranks / 2)).log()

    def admit(self, slots: list[int]) -> None:
        for field in self._index:
            field[slots] = 0
        if self._table is not None:
            self._table.keys[slots] = self._table.counts[slots] = 0
            self._table.tokens[slots, -1] = self._ranks

    def match(self, state: DeviceState, limits: Tensor) -> Match:
        short = 0.0 if self._table is None else SHORT_MATCH
        with record_function("poebridge.match"):
            return self._backend.match(state.token_ids, state.length, limits, self._index, self._depth, short)

    def tree(self, match: Match, rows: int, branches: bool, limits: Tensor) -> Tree:
        assert self._table is not None
        return self._backend.lookup_tree(self._table, match, rows, branches, limits)

    def offers(self, match: Match) -> Callable[[Path], dict[Source, Offer]]:
        """For a tree that grows on the host: what it offers to a node."""
        tokens, log_chances, context = (x.tolist() for x in match)
        after = self._table and successors(self._table)

        def offered(path: Path) -> dict[Source, Offer]:
            (b, *passed), found = path, {}
            if continues(tokens[b], passed):
                depth = len(passed)
                found[Source.MATCH] = [(tokens[b][depth], math.exp(log_chances[b][depth]))]
            if after is not None:
                children, chances = after(b, *(context[b] + passed)[-2:])
                found[Source.RECYCLED] = list(zip(children, map(math.exp, chances), strict=True))
            return found

        return offered

    def recycle(
        self, logits: Tensor, tree: Tree, match: Match, paths: Tensor, slots: Tensor | None = None
    ) -> None:
        """Learn from the target's logits [B, N, V] on this tree, of which it kept the rows paths [B, n].

        Those are of these `slots`, or of all. The match is always of all.
        """
        if self._table is None:
            return
        with record_function("poebridge.recycle"):
            offers, log_p = self._backend.likeliest(logits.flatten(0, 1), len(self._ranks))
            if slots is not None:  # the other slots get trees of no nodes
                batch, shape = len(match.context), logits.shape[:2]
                tree, paths = spread(tree, slots, batch), spread(paths, slots, batch)
                offers, log_p = (
                    spread(x.unflatten(0, shape), slots, batch).flatten(0, 1) for x in (offers, log_p)
                )
            self._backend.recycle(self._table, offers, log_p, tree, match.context, paths)
