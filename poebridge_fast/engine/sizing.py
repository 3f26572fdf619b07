"""tree_size="auto": growing the tree that should give the most tokens for the time.

A node's chance is the probability that the target's walk reaches it, so a tree's expected tokens are the sum
of its chances. Time is worth the tokens that it has lately bought. A node gets a row, and the drafter takes
another step, only if the tokens to expect from it exceed that worth.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from .costs import Costs
from .paths import Path

Offer = list[tuple[int, float]]  # a node's likeliest children, with the drafter's probabilities
Guess = Callable[[list[Path]], list[Offer]]

LEAST_CHANCE = 0.01
HOPE = 0.5  # see `Costs.passes`
ALLOWANCE = 0.01  # the share of plain decoding's time that may go on trying a drafter that does not pay
FIRST_CREDIT, MOST_CREDIT = 1.0, 3.0  # in plain rounds
CLEAR_GAIN, RECHECK = 1.3, 8  # below this speed-up, every so many rounds one is plain, to time it again


class Node(NamedTuple):
    chance: float
    path: Path


class Trust:
    """Turns the drafter's probability for a token into the chance that the target picks it.

    Each band of probabilities has its own ratio of hits to expected hits, which leans on that of all bands.
    """

    EDGES = (0.03, 0.08, 0.16, 0.3, 0.5, 0.7, 0.9)
    MEMORY, PRIOR = 0.995, 4.0  # what a token leaves of earlier counts; the hits that a first guess weighs

    def __init__(self) -> None:
        self._hits, self._expected = np.zeros((2, len(self.EDGES) + 1))
        self._ratios = [1.0] * len(self._hits)
        self.first_child = 0.7  # how often the target picks the likeliest

    def __call__(self, probability: float) -> float:
        return min(probability * self._ratios[bisect.bisect(self.EDGES, probability)], 0.98)

    def learn(self, offer: Offer, picked: int) -> None:
        self._hits *= self.MEMORY
        self._expected *= self.MEMORY
        for token, probability in offer:
            band = bisect.bisect(self.EDGES, probability)
            self._hits[band] += token == picked
            self._expected[band] += probability
        overall = (self._hits.sum() + self.PRIOR) / (self._expected.sum() + self.PRIOR)
        self._ratios = ((self._hits + self.PRIOR * overall) / (self._expected + self.PRIOR)).tolist()
        self.first_child += 0.04 * (any(token == picked for token, _ in offer[:1]) - self.first_child)


class TreeSizer:
    """Grows each round's tree, and learns from how the round went.

    Drafting runs on credit: the time that it has saved against plain decoding, plus a small allowance. With
    none left, rounds go undrafted. That bounds what a poor drafter can cost.
    """

    def __init__(self, costs: Costs, most_rows: int, is_timed: bool) -> None:
        """If it `is_timed`, its caller keeps `costs` up to date."""
        self.is_timed = is_timed
        self.costs, self._most_rows, self._trust = costs, most_rows, Trust()
        self._offers: dict[Path, Offer] = {}  # of the round in hand
        self._tokens, self._time = 1.5, 1.0  # running means of a round, against those of a plain one
        self._credit, self._rounds = FIRST_CREDIT, 0
        self._rows = self._steps = 0  # of the round in hand

    def grow(self, limits: dict[int, int], stops: Sequence[Collection[int]], guess: Guess) -> list[Path]:
        """The nodes below the roots, likeliest first. `limits` holds each active slot's longest chunk."""
        batch, self._offers, self._steps = len(limits), {}, 0
        if not self._drafts or max(limits.values()) == 1:
            return []
        frontier = [Node(1.0, (b,)) for b, limit in limits.items() if limit > 1]
        nodes: list[Node] = []
        read, count = Counter[int](), 0
        rate = (
            batch * max(1.0, self._tokens / self._time) / self.costs.round(batch, 0)
        )  # tokens for each pass
        prices = rate * self.costs.passes(np.arange(batch, batch * self._most_rows + 1), HOPE)
        while frontier:
            self._steps += 1
            for node, offer in zip(frontier, guess([node.path for node in frontier]), strict=True):
                self._offers[node.path] = offer
                children = (Node(node.chance * self._trust(q), (*node.path, token)) for token, q in offer)
                if len(node.path) < limits[node.path[0]]:
                    nodes += (
                        c for c in children if c.chance > LEAST_CHANCE and c.path[-1] not in stops[c.path[0]]
                    )
            nodes = self._within(sorted(nodes, reverse=True), Counter())
            chances = [node.chance for node in nodes]
            count, worth = _best(chances, prices)
            unread = (
                n for n in nodes[:count] if n.path not in self._offers and len(n.path) < limits[n.path[0]]
            )
            frontier = self._within(list(unread), read)
            hopes = [node.chance * self._trust.first_child for node in frontier]
            if _best(sorted(chances + hopes, reverse=True), prices)[1] - worth <= rate * self.costs.step:
                break
        self._rows = batch + count
        return [node.path for node in nodes[:count]]

    def learn(self, chunks: dict[int, Sequence[int]]) -> None:
        """After the round that `grow` was for."""
        self._rounds += 1
        for b, chunk in chunks.items():
            for depth, token in enumerate(chunk):
                if (offer := self._offers.get((b, *chunk[:depth]))) is not None:
                    self._trust.learn(offer, token)
        if self._offers:
            tokens = sum(map(len, chunks.values())) / len(chunks)
            time = self.costs.round(self._rows, self._steps) / self.costs.round(len(chunks), 0)
            self._tokens += 0.1 * (tokens - self._tokens)
            self._time += 0.1 * (time - self._time)
            self._credit += tokens - time
        self._credit = min(self._credit + ALLOWANCE, MOST_CREDIT)

    @property
    def is_paused(self) -> bool:
        return self._credit <= 0

    @property
    def _drafts(self) -> bool:
        is_unsure = self._rounds == 0 or (
            self._tokens < CLEAR_GAIN * self._time and self._rounds % RECHECK == 0
        )
        return not self.is_paused and not (is_unsure and self.is_timed)

    def _within(self, nodes: list[Node], taken: Counter[int]) -> list[Node]:
        """The first of them that each sequence has rows for, beside its root and those `taken` before."""
        kept = []
        for node in nodes:
            if taken[node.path[0]] < self._most_rows - 1:
                taken[node.path[0]] += 1
                kept.append(node)
        return kept


def _best(chances: list[float], prices: np.ndarray) -> tuple[int, float]:
    """How many of the falling chances are worth their rows, and what is then left over the pass's price."""
    tokens = np.cumsum([0.0, *chances[: len(prices) - 1]])
    worths = tokens - prices[: len(tokens)]
    return int(worths.argmax()), float(worths.max())
