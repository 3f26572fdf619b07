"""tree_size="auto": growing the tree that should give the most tokens for the time.

A node's chance is the probability that the target's walk reaches it, so a tree's expected tokens are the sum
of its chances. A row is added only if its expected tokens exceed what the same time yields at the recent
rate, and the same goes for a step of the drafter. Where the lookup recycles the target's rows, a rejected row
is worth something too, since it improves later guesses.

The engine times its own passes, and learns how often the target agrees with each source at each level of
confidence. What it learns lasts from call to call. A batch's sequences compete for rows, so trees shrink as
the batch fills. Drafting that loses time is paused, and trying it again may take only `ALLOWANCE` of the
time. It resumes at once when a text begins to copy.
"""

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from .costs import Costs
from .paths import Path


class Source(Enum):
    DRAFTER = auto()
    MATCH = auto()
    RECYCLED = auto()
    FORCED = auto()  # by a constraint


Offer = list[tuple[int, float]]  # a node's likeliest children, with their source's probabilities
Guess = Callable[[list[Path]], list[Offer]]  # a step of the drafter
Recall = Callable[[Path], dict[Source, Offer]]  # the offers that take no step

LEAST_CHANCE = 0.01
LESSON = 0.025  # the later tokens that a recycled row brings, while recycled guesses hit as often as expected
HOPE = 0.5  # see `Costs.passes`
ALLOWANCE = 0.005  # the share of plain decoding's time that may go on trying a drafter that does not pay
FIRST_CREDIT, MOST_CREDIT = 1.0, 4.0  # in plain rounds
TRIAL = 0.02  # the share of a new sequence's budget that it may bring as credit
STAKE = 0.75  # the share of the credit that one round's rows may cost, so that one miss does not end drafting
CLEAR_GAIN, RECHECK = 1.3, 8  # below this speed-up, every so many rounds one is plain, to time it again


class Node(NamedTuple):
    chance: float
    path: Path


class Trust:
    """Turns a source's probability for a token into the chance that the target picks it.

    Each band of probabilities has its own ratio of hits to expected hits, which leans on that of all bands.
    """

    EDGES = (0.03, 0.08, 0.16, 0.3, 0.5, 0.7, 0.9)
    MEMORY, PRIOR = 0.995, 4.0  # what a token leaves of earlier counts; the hits that a first guess weighs

    def __init__(self) -> None:
        self._hits, self._expected = np.zeros((2, len(self.EDGES) + 1))
        self._ratios = [1.0] * len(self._hits)
        self.overall = 1.0  # the ratio of all bands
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
        self.overall = float((self._hits.sum() + self.PRIOR) / (self._expected.sum() + self.PRIOR))
        self._ratios = ((self._hits + self.PRIOR * self.overall) / (self._expected + self.PRIOR)).tolist()
        self.first_child += 0.04 * (any(token == picked for token, _ in offer[:1]) - self.first_child)


class Offers:
    """What the sources have offered to the nodes of one round. A child gets the best of their chances."""

    def __init__(self, trust: dict[Source, Trust], recall: Recall | None, branches: bool) -> None:
        self._trust, self._recall, self._most = trust, recall, None if branches else 1
        self.known: dict[Path, dict[Source, Offer]] = {}
        self._children: dict[Path, Offer] = {}

    def add(self, path: Path, drafted: Offer) -> None:
        self._offered(path)[Source.DRAFTER] = drafted
        self._children.pop(path, None)

    def _offered(self, path: Path) -> dict[Source, Offer]:
        if path not in self.known:
            self.known[path] = self._recall(path) if self._recall else {}
        return self.known[path]

    def is_read(self, path: Path) -> bool:
        return Source.DRAFTER in self.known.get(path, ())

    def children(self, path: Path) -> Offer:
        """With their chances once the walk is at this node, the likeliest first."""
        if path not in self._children:
            chances: dict[int, float] = {}
            for source, offer in self._offered(path).items():
                trust = self._trust[source]
                for token, probability in offer:
                    chances[token] = max(chances.get(token, 0.0), trust(probability))
            self._children[path] = sorted(chances.items(), key=lambda child: -child[1])[: self._most]
        return self._children[path]

    def hope(self, node: Node) -> float:
        """The tokens to expect from the drafter's reading this node, beyond the lookup's."""
        known = max((chance for _, chance in self.children(node.path)), default=0.0)
        return node.chance * (1 - known) * self._trust[Source.DRAFTER].first_child


class TreeSizer:
    """Grows each round's tree, and learns from how the round went.

    Drafting runs on credit: the time that it has saved against plain decoding, plus a small allowance. With
    none left, rounds go undrafted. That bounds what poor guesses can cost.
    """

    def __init__(
        self, costs: Costs, most_rows: int, is_timed: bool, branches: bool = True, recycles: bool = False
    ) -> None:
        """If it `is_timed`, its caller keeps `costs` up to date."""
        self.is_timed, self._recycles = is_timed, recycles
        self.costs, self._most_rows, self._branches = costs, most_rows, branches
        self._trust = defaultdict[Source, Trust](Trust)
        self._tokens, self._time = 1.5, 1.0  # running means of a round, against those of a plain one
        self._credit, self._rounds = FIRST_CREDIT, 0
        self._offers: Offers | None = None  # of the round in hand, like the next two
        self._rows = self._steps = 0

    def begin(self) -> None:
        """A new call may not lose the time that earlier ones have saved."""
        self._credit = min(self._credit, FIRST_CREDIT)

    def lend(self, budget: int) -> None:
        """For a new sequence, of which earlier ones' losses say little."""
        self._credit = max(self._credit, min(TRIAL * budget, MOST_CREDIT))

    def resume(self) -> None:
        """For a text that has begun to copy, of which earlier losses say nothing."""
        self._credit = FIRST_CREDIT

    def grow(
        self,
        limits: dict[int, int],  # each active slot's longest chunk
        stops: Sequence[Collection[int]],
        guess: Guess | None,
        recall: Recall | None = None,
        reads: Callable[[Path], bool] = lambda _: True,  # whether the drafter can read a node
    ) -> list[Path]:
        """The nodes below the roots, likeliest first."""
        batch, self._steps = len(limits), 0
        if not self.drafts or max(limits.values()) == 1:
            return []
        self._offers = offers = Offers(self._trust, recall, self._branches)
        roots, read = [Node(1.0, (b,)) for b in limits], Counter[int]()
        rate = batch * max(1.0, self._tokens / self._time) / self.costs.round(batch, 0)  # tokens for a pass
        prices = rate * self.costs.passes(np.arange(batch, batch * self._most_rows + 1), HOPE)
        affordable = prices.searchsorted(prices[0] * (1 + STAKE * self._credit), "right")
        prices = prices[: max(affordable, batch + 1)]
        while True:
            found = (self._likeliest(root, offers, limits, stops) for root in roots)
            nodes = sorted((node for each in found for node in each), reverse=True)
            chances = [node.chance for node in nodes]
            count, worth = _best([chance + self._lesson for chance in chances], prices)
            if guess is None:
                break
            frontier = []
            for node in roots + nodes[:count] if self._steps else roots:
                path = node.path
                is_open = len(path) < limits[path[0]] and reads(path) and not offers.is_read(path)
                if is_open and read[path[0]] < self._most_rows:
                    read[path[0]] += 1
                    frontier.append(node)
            gain = _best(sorted(chances + list(map(offers.hope, frontier)), reverse=True), prices)[1] - worth
            # The first step is taken on trust, so that the drafter can earn more, unless a match is long.
            is_due = self._steps == 0 and sum(chances) < batch
            cost = self.costs.step if self._steps else self.costs.first_step
            if not frontier or not (is_due or gain > rate * cost):
                break
            self._steps += 1
            for node, offer in zip(frontier, guess([node.path for node in frontier]), strict=True):
                offers.add(node.path, offer)
        self._rows = batch + count
        return [node.path for node in nodes[:count]]

    def learn(self, chunks: dict[int, Sequence[int]]) -> None:
        """After each round."""
        offers, self._offers = self._offers, None
        self._rounds += 1
        if offers is not None:
            for b, chunk in chunks.items():
                for depth, token in enumerate(chunk):
                    for source, offer in offers.known.get((b, *chunk[:depth]), {}).items():
                        self._trust[source].learn(offer, token)
            tokens = sum(map(len, chunks.values())) / len(chunks)
            spent = self.costs.round(self._rows, self._steps) + self.costs.lookup
            time = spent / self.costs.round(len(chunks), 0)
            self._tokens += 0.1 * (tokens - self._tokens)
            self._time += 0.1 * (time - self._time)
            self._credit += tokens - time + self._lesson * (self._rows / len(chunks) - 1)
        self._credit = min(self._credit + ALLOWANCE, MOST_CREDIT)

    @property
    def _lesson(self) -> float:
        """It fades on a text where recycled guesses miss."""
        return LESSON * min(self._trust[Source.RECYCLED].overall, 1) ** 2 if self._recycles else 0

    @property
    def is_paused(self) -> bool:
        return self._credit <= 0

    @property
    def drafts(self) -> bool:
        """In the round that comes next."""
        is_unsure = self._rounds == 0 or (
            self._tokens < CLEAR_GAIN * self._time and self._rounds % RECHECK == 0
        )
        return not self.is_paused and not (is_unsure and self.is_timed)

    def _likeliest(
        self, root: Node, offers: Offers, limits: dict[int, int], stops: Sequence[Collection[int]]
    ) -> list[Node]:
        """As many of its descendants as its sequence has rows for."""
        b, heap, nodes = root.path[0], [(-1.0, root.path)], list[Node]()
        while heap and len(nodes) < self._most_rows:
            cost, path = heapq.heappop(heap)
            nodes.append(Node(-cost, path))
            for token, chance in offers.children(path) if len(path) < limits[b] else ():
                if -cost * chance > LEAST_CHANCE and token not in stops[b]:
                    heapq.heappush(heap, (cost * chance, (*path, token)))
        return nodes[1:]


def _best(chances: list[float], prices: np.ndarray) -> tuple[int, float]:
    """How many of the falling chances are worth their rows, and what is then left over the pass's price."""
    tokens = np.cumsum([0.0, *chances[: len(prices) - 1]])
    worths = tokens - prices[: len(tokens)]
    return int(worths.argmax()), float(worths.max())
