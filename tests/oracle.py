"""The exact distribution of PoE-Bridge's output on a small case, by enumeration.

It shares no code with the package, and reads both models through transformers' own forward on the CPU.
"""

import functools
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats

from .drafters import block_logits

SIGNIFICANCE = 1e-4


@dataclass(frozen=True)
class Case:
    """Named as the arguments of fast_generate are."""

    mixture_weight: float = 0.0
    n_parallel_samples: int = 1
    verify_window_size: int = 2
    max_lookahead: int = 4
    max_new_tokens: int = 4
    temperature: float = 1.0
    high_temperature: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    eos_token_id: tuple[int, ...] | None = None
    tree_size: int = 0

    @property
    def temperatures(self):
        return np.linspace(
            self.temperature, self.high_temperature or self.temperature, self.n_parallel_samples
        )

    def ends(self, new):
        return len(new) == self.max_new_tokens or (len(new) > 0 and new[-1] in (self.eos_token_id or ()))


class Oracle:
    def __init__(self, target, draft, prompt, case, drop_out_share=0.1):
        self.target, self.draft, self.prompt, self.case = target, draft, tuple(prompt), case
        vocab = target.config.vocab_size
        self.lacking, self.drop_out_share = range(getattr(draft, "mask_id", vocab), vocab), drop_out_share
        self.a, self.d = functools.cache(self._a), functools.cache(self._d)

    @torch.no_grad()
    def _a(self, new):
        """The target's logits after these new tokens, penalised."""
        case, text = self.case, self.prompt + new
        a = self.target(torch.tensor([text])).logits[0, -1].double().numpy()
        for token in set(text):
            a[token] *= case.repetition_penalty ** (1 if a[token] < 0 else -1)
        if len(new) < case.min_new_tokens:
            a[list(case.eos_token_id)] = -np.inf
        return a

    @torch.no_grad()
    def _d(self, new):
        """The rows of a drafter pass that begins after these new tokens."""
        masks = min(self.case.max_lookahead, self.case.max_new_tokens - len(new))
        ids = torch.tensor([self.prompt + new + (self.draft.mask_id,) * masks]).clamp(max=self.draft.mask_id)
        d = self.draft(ids)[0, -masks - 1 : -1, : self.draft.mask_id].double().numpy()
        return np.hstack([d, *[d.min(1, keepdims=True)] * len(self.lacking)])

    def cut(self, x, t):
        """S(x, t). Each cut asks only what lies strictly above a token, so ties stay in."""
        above = x > x[:, None]
        p = np.exp((x - x.max()) / t) * (above.sum(1) < (self.case.top_k or len(x)))
        if self.case.top_p < 1:
            p = p * (above @ p < self.case.top_p * p.sum())
        p = p * (p >= self.case.min_p * p.max())
        return p / p.sum()

    def target_alone(self, new=(), mass=1.0):
        """{new tokens: probability} for plain sampling from the target."""
        if self.case.ends(new):
            return {new: mass}
        found = {}
        for x, p in enumerate(self.cut(self.a(new), self.case.temperature)):
            found |= self.target_alone((*new, x), mass * p) if p > 0 else {}
        return found

    def _bridge_and_target(self, new, rows, t):
        """With no row left, or where the target wants a token that it lacks, the drafter drops out."""
        w, a = self.case.mixture_weight, self.a(new)
        p = special.softmax(a)
        if any(p[x] >= self.drop_out_share * p.max() for x in self.lacking):
            w = 0
        mixed = np.where(np.isinf(a), a, w * rows[0] + (1 - w) * np.nan_to_num(a)) if len(rows) else a
        return self.cut(mixed, t), self.cut(a, self.case.temperature)

    def _tree(self, new, rows):
        """The texts that a tree holds beyond its root, by listing every prefix that it could hold."""
        case, log_q = self.case, special.log_softmax(rows, 1)
        deepest = min(case.verify_window_size, len(rows), case.max_new_tokens - len(new) - 1)
        offers = [
            set(np.argsort(-row)[: case.tree_size - 1].tolist()) - set(case.eos_token_id or ())
            for row in rows
        ]
        prefixes = [x for depth in range(1, deepest + 1) for x in itertools.product(*offers[:depth])]
        prefixes.sort(key=lambda x: -log_q[range(len(x)), x].sum())
        return {new + x for x in prefixes[: case.tree_size - 1]}

    def _walks(self, new, rows, t, tree, mass=1.0, weight=1.0):
        """As `_chunks`, on a tree. Every chunk ends its pass."""
        b, p = self._bridge_and_target(new, rows, t)
        for x in np.flatnonzero(b).tolist():
            if (*new, x) in tree:
                yield from self._walks((*new, x), rows[1:], t, tree, mass * b[x], weight * p[x] / b[x])
            else:
                yield (*new, x), True, mass * b[x], weight * p[x] / b[x]

    def _chunks(self, new, rows, t, mass=1.0, weight=1.0):
        """Every fate of one candidate: (new tokens, whether it was corrected, probability, weight)."""
        q, (b, p) = self.cut(rows[0], t), self._bridge_and_target(new, rows, t)
        for x in np.flatnonzero(b).tolist():
            longer, heavier, kept = (*new, x), weight * p[x] / b[x], min(q[x], b[x])
            if b[x] > kept:
                yield longer, True, mass * (b[x] - kept), heavier
            if kept > 0 and (len(rows) == 1 or self.case.ends(longer)):
                yield longer, False, mass * kept, heavier
            elif kept > 0:
                yield from self._chunks(longer, rows[1:], t, mass * kept, heavier)

    def _round(self, new, rows):
        """(new tokens, whether corrected, probability) of the winner, over all fates of all candidates."""
        if self.case.tree_size:
            fates = [list(self._walks(new, rows, t, self._tree(new, rows))) for t in self.case.temperatures]
        else:
            window = rows[: self.case.verify_window_size]
            fates = [list(self._chunks(new, window, t)) for t in self.case.temperatures]
        masses, weights = (np.meshgrid(*([f[i] for f in fs] for fs in fates), indexing="ij") for i in (2, 3))
        joint, total = np.prod(masses, 0), np.sum(weights, 0)
        for k, own in enumerate(fates):
            wins = np.divide(weights[k], total, out=np.full_like(total, k == 0), where=total > 0)
            chances = np.moveaxis(joint * wins, k, 0).reshape(len(own), -1).sum(1)
            yield from ((*fate[:2], chance) for fate, chance in zip(own, chances, strict=True) if chance > 0)

    def bridged(self, elastic=True):
        """{new tokens: probability}. A state is the new tokens, and their number when its pass began."""
        states, found = defaultdict(float, {((), 0): 1.0}), defaultdict(float)
        while states:
            new, origin = state = min(states, key=lambda s: len(s[0]))
            mass = states.pop(state)
            if self.case.ends(new):
                found[new] += mass
                continue
            rows = self.d(new[:origin])[len(new) - origin :]
            for longer, corrected, chance in self._round(new, rows):
                goes_on = elastic and not corrected and len(rows) > self.case.verify_window_size
                states[longer, origin if goes_on else len(longer)] += mass * chance
        return dict(found)


class BlockOracle(Oracle):
    """A pass serves one round. A window must cover the block, and then holds one position more."""

    def _d(self, new):
        d = block_logits(self.target, self.draft, self.prompt + new).double().numpy()
        return d if self.case.tree_size else np.vstack([d, d[-1:]])

    def _bridge_and_target(self, new, rows, t):
        return super()._bridge_and_target(new, rows if self.case.tree_size else rows[:-1], t)


class CausalOracle(Oracle):
    """The drafter reads trees of the given sizes in turn. It has rows for the nodes of the last alone."""

    def __init__(self, target, draft, prompt, case, sizes):
        super().__init__(target, draft, prompt, case)
        self.sizes = sizes

    @torch.no_grad()
    def _d(self, new):
        return self.draft.model(torch.tensor([self.prompt + new])).logits[0, -1:].double().numpy()

    def _best(self, root, read, size, deepest, stops=()):
        """The root and the likeliest children of nodes that were read, each scored from the root."""

        def score(x):
            return sum(special.log_softmax(self.d(x[:i])[0])[x[i]] for i in range(len(root), len(x)))

        children = [
            (*node, x)
            for node in read
            for x in np.argsort(-self.d(node)[0])[: size - 1].tolist()
            if len(node) - len(root) < deepest and not {x, *node[len(root) :]} & set(stops)
        ]
        return {root, *sorted(children, key=score, reverse=True)[: size - 1]}

    def _tree(self, new, rows):
        case, self.read = self.case, {new}
        deepest = min(len(self.sizes), case.max_new_tokens - len(new) - 1)
        for size in self.sizes[1:]:
            self.read = self._best(new, self.read, size, deepest)
        return self._best(new, self.read, case.tree_size, deepest, case.eos_token_id or ()) - {new}

    def _bridge_and_target(self, new, rows, t):
        return super()._bridge_and_target(new, self.d(new) if new in self.read else [], t)


def p_value(samples, exact):
    """Pearson's chi-square test, with the rarest outcomes pooled. One impossible sample gives 0."""
    assert abs(sum(exact.values()) - 1) < 1e-9
    counts = Counter(samples)
    if not counts.keys() <= exact.keys():
        return 0.0
    cells = np.array(sorted((p * len(samples), counts[outcome]) for outcome, p in exact.items()))
    rare = max((cells[:, 0] < 5).sum(), (cells[:, 0].cumsum() < 5).sum() + 1)
    expected, observed = np.vstack([cells[:rare].sum(0), cells[rare:]]).T
    assert len(expected) >= 6, "too few likely outcomes for a test worth the name"
    return stats.chisquare(observed, expected).pvalue


def total_variation(samples, exact):
    counts = Counter(samples)
    return sum(abs(counts[x] / len(samples) - exact.get(x, 0)) for x in {*counts, *exact}) / 2
