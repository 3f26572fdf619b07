"""PoE-Bridge in plain float64 PyTorch: one sequence, no caches, nothing fused. Read it beside the paper.

Every fast path is tested against this file. `d` is the drafter's logits and `a` the target's.

`S(x, t)` is the softmax of `x / t`, truncated by top-k, then top-p, then min-p. Tokens that tie at a cut stay
in. `a` is taken after the target's penalties. Under greedy decoding, q and b are argmaxes, and ties go to the
lowest id.

On windows, the drafter reads the text followed by `min(max_lookahead, tokens left)` masks. A round then
covers W positions i for K candidates k:

    draft    x[k,i] ~ q[k,i] = S(d[i], t[k]), independently
    bridge   b[k,i] = S(w*d[i] + (1-w)*a[k,i], t[k])
    accept   from left to right, keep x[k,i] with probability min(1, b/q)
    correct  at the first rejection, draw from max(0, b - q), and end the chunk
    weigh    sum log p - log b over the chunk, with p = S(a[k,i], temperature)
    select   draw a candidate in proportion to its weight; if all weights are zero, take candidate 0

A chunk also ends at a stop id, and at the end of the window, the lookahead or the budget. If the winner fills
its window without a correction, and the lookahead has positions left, the next round goes on from the same
drafter pass. No bonus token is drawn.

K windows mostly repeat each other, or lie past a rejection. So on a tree, all candidates share N rows, and
there is no ratio test and no residual. Building a tree from one diffusion pass is the idea of DDTree
(liranringel/ddtree). The bridge on a tree is not in the paper.

    build    take the text's last token as the root, and the N-1 prefixes with the highest sum of
             log softmax(d[i]); no random number is used
    score    one target pass gives a[node]; a node sees the text and its ancestors, as do its penalties
    walk     from the root, draw x ~ b = S(w*d[depth] + (1-w)*a[node], t[k]); if x is a child, move there
             and draw again, and otherwise end the chunk with x

Weighing and selecting are as on windows, and the drafter runs again in every round. No node is deeper than W,
`max_lookahead`, or the budget less one. A walk draws at the deepest node too, and w is 0 for that draw if the
drafter has no row there. Where prefixes score alike up to rounding, the backends can build different trees.

The first `n_low_temp_samples` candidates have t = `temperature`, and the rest rise evenly to
`max(high_temperature, temperature)`. The paper's are 0.2, 0.367, 0.533 and 0.7.

`selection="logit_gap"` takes the candidate with the highest mean of `a - d` over its chunk, as the released
code does. That is not importance sampling: it changes if a constant is added to a row of logits.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "Chunk",
    "Truncation",
    "bridge",
    "build_tree",
    "distribution",
    "draw",
    "generate",
    "select",
    "verify",
    "walk",
]


@dataclass(frozen=True)
class Truncation:
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


NO_TRUNCATION = Truncation()
Node = tuple[int, ...]  # the tokens on the way to it; the root is ()


@dataclass
class Chunk:
    """What is left of one candidate after verification, or after its walk. A walk has no q."""

    tokens: list[int] = field(default_factory=list)
    log_q: list[float] = field(default_factory=list)
    log_b: list[float] = field(default_factory=list)
    log_p: list[float] = field(default_factory=list)
    corrected: bool = False

    @property
    def log_weight(self) -> float:
        return sum(self.log_p) - sum(self.log_b)


def distribution(logits: Tensor, temperature: float, truncation: Truncation = NO_TRUNCATION) -> Tensor:
    """S(x, t): softmax(x / t), cut by top-k, then top-p, then min-p. Ties at a cut stay in."""
    x = logits.double()
    if not x.max().isfinite():
        raise ValueError("logits hold NaN or +inf, or nothing finite")
    if temperature == 0:
        return torch.zeros_like(x).index_fill(0, x.argmax(), 1.0)
    p = ((x - x.max()) / temperature).softmax(0)
    ranked, order = x.sort(descending=True)
    if 0 < truncation.top_k < len(x):
        p = p * (x >= ranked[truncation.top_k - 1])
    if truncation.top_p < 1:
        short = p[order].cumsum(0) < truncation.top_p * p.sum()
        p = p * (x >= ranked[short[:-1].sum()])
    p = p * (p >= truncation.min_p * p.max())
    return p / p.sum()


def bridge(
    d: Tensor,
    a: Tensor,
    w: float,
    temperature: float,
    truncation: Truncation = NO_TRUNCATION,
    lacking: Collection[int] = (),
) -> Tensor:
    """S(w*d + (1-w)*a, t). The target's -inf holds at every w; an empty bridge is the target.

    So is one where the target finds a token that the drafter is `lacking` a tenth as likely as its best.
    """
    d, a = d.double(), a.double()
    if lacking and (a[list(lacking)].max() - a.max()).exp() >= 0.1:
        w = 0
    mixed = torch.where(a.isneginf(), a, w * d + (1 - w) * a)
    return distribution(a if w == 0 or mixed.isneginf().all() else mixed, temperature, truncation)


def draw(weights: Tensor, u: float) -> int:
    """The index whose interval of the CDF holds u."""
    ends = weights.cumsum(0)
    return min(int((ends <= u * ends[-1]).sum()), int(weights.nonzero().max()))


def verify(
    drafted: Sequence[int],
    d: Tensor,  # [W, V]
    a: Tensor,  # [W, V], the target's logits along this draft
    accept_uniforms: Sequence[float],
    correct_uniform: float,
    *,
    w: float,
    t: float,  # this candidate's temperature
    temperature: float,  # the target's
    truncation: Truncation = NO_TRUNCATION,
    stop_ids: Collection[int] = (),
    lacking: Collection[int] = (),
) -> Chunk:
    chunk = Chunk()
    for i, x in enumerate(drafted):
        q = distribution(d[i], t, truncation)
        b = bridge(d[i], a[i], w, t, truncation, lacking)  # bridge
        p = distribution(a[i], temperature, truncation)
        if not accept_uniforms[i] < b[x] / q[x]:  # accept
            residual = (b - q).clamp(min=0)
            x = draw(residual if residual.any() else b, correct_uniform)  # correct
            chunk.corrected = True
        chunk.tokens.append(x)
        chunk.log_q.append(float(q[x].log()))
        chunk.log_b.append(float(b[x].log()))  # weigh
        chunk.log_p.append(float(p[x].log()))
        if chunk.corrected or x in stop_ids:
            break
    return chunk


def build_tree(
    d: Tensor,  # [R, V]
    size: int,
    *,
    limit: int | None = None,  # the most tokens in a chunk, which is one more than the deepest node holds
    stop_ids: Collection[int] = (),
    max_children: int | None = None,
) -> list[Node]:
    """The root and the `size - 1` likeliest prefixes under the drafter, depth first, likelier siblings first.

    Each position offers its `size - 1` likeliest tokens, or `max_children`, less the stop ids: a chunk ends
    at one, so its row would never be read.
    """
    log_q = d.double().log_softmax(-1)[: None if limit is None else limit - 1]
    ranked = d[: len(log_q)].argsort(dim=-1, descending=True, stable=True)[:, : size - 1][:, :max_children]
    offers = [
        {x: float(row[x]) for x in tokens if row[x] > -math.inf and x not in stop_ids}
        for row, tokens in zip(log_q, ranked.tolist(), strict=True)
    ]
    added: dict[Node, int] = {}  # each with its turn
    frontier: list[tuple[Node, float]] = [((), 0.0)]  # likeliest first; of equals, the one offered first
    while frontier:
        node, score = frontier.pop(0)
        added[node] = len(added)
        if len(node) < len(offers):
            frontier += [((*node, x), score + step) for x, step in offers[len(node)].items()]
        frontier = sorted(frontier, key=lambda entry: -entry[1])[: size - len(added)]
    return sorted(added, key=lambda node: [added[node[: i + 1]] for i in range(len(node))])


def walk(
    tree: Sequence[Node],
    d: Tensor,  # [R, V]
    a: Tensor,  # [nodes, V], the target's logits after each node
    uniforms: Sequence[float],  # one for each depth
    *,
    w: float,
    t: float,  # this candidate's temperature
    temperature: float,  # the target's
    truncation: Truncation = NO_TRUNCATION,
    stop_ids: Collection[int] = (),
    lacking: Collection[int] = (),
) -> Chunk:
    """Draw from the bridge, for as long as the tree holds what was drawn."""
    chunk = Chunk()
    for depth, u in enumerate(uniforms):
        row = a[tree.index(tuple(chunk.tokens))]
        b = (
            bridge(d[depth], row, w, t, truncation, lacking)
            if depth < len(d)
            else distribution(row, t, truncation)
        )
        x = draw(b, u)
        chunk.tokens.append(x)
        chunk.log_b.append(float(b[x].log()))
        chunk.log_p.append(float(distribution(row, temperature, truncation)[x].log()))
        if x in stop_ids or tuple(chunk.tokens) not in tree:
            break
    return chunk


def select(log_weights: Sequence[float], u: float) -> int:
    """Draw a candidate in proportion to its weight; candidate 0 if all are zero."""
    x = torch.tensor(log_weights, dtype=torch.float64)
    return 0 if x.isneginf().all() else draw(x.softmax(0), u)


def generate(
    drafter: Callable[[list[int], int], Tensor],  # (text, n) -> logits [n, V] for n masks after it
    target: Callable[[list[int]], Tensor],  # text -> logits [V] for the next token
    prompt: Sequence[int],
    *,
    max_new_tokens: int,
    w: float,
    temperatures: Sequence[float],  # one for each candidate
    temperature: float,
    window: int,
    lookahead: int,
    truncation: Truncation = NO_TRUNCATION,
    stop_ids: Collection[int] = (),
    generator: torch.Generator | None = None,
    tree_size: int = 0,  # 0: the paper's windows
    lacking: Collection[int] = (),  # the target's tokens that the drafter does not have
) -> list[int]:
    """Return the new tokens."""

    def uniform() -> float:
        return float(torch.rand((), dtype=torch.float64, generator=generator))

    def on_windows(text: list[int], d: Tensor) -> Iterator[Chunk]:
        for t in temperatures:
            x = [draw(distribution(row, t, truncation), uniform()) for row in d[:window]]  # draft
            a = torch.stack([target(text + x[:i]) for i in range(len(x))])
            yield verify(x, d, a, [uniform() for _ in x], uniform(), t=t, **shared)

    def on_a_tree(text: list[int], d: Tensor, limit: int) -> Iterator[Chunk]:
        tree = build_tree(d, tree_size, limit=limit, stop_ids=stop_ids)
        a = torch.stack([target([*text, *node]) for node in tree])
        for t in temperatures:
            yield walk(tree, d, a, [uniform() for _ in range(limit)], t=t, **shared)

    shared: dict[str, Any] = dict(
        w=w, temperature=temperature, truncation=truncation, stop_ids=stop_ids, lacking=lacking
    )
    new: list[int] = []
    d = torch.empty(0)
    while len(new) < max_new_tokens and not (new and new[-1] in stop_ids):
        text, left = [*prompt, *new], max_new_tokens - len(new)
        if len(d) == 0:
            d = drafter(text, min(lookahead, left))
        chunks = list(on_a_tree(text, d, min(window + 1, left)) if tree_size else on_windows(text, d))
        winner = chunks[select([chunk.log_weight for chunk in chunks], uniform())]  # select
        new += winner.tokens
        d = d[:0] if winner.corrected or tree_size else d[window:]  # the elastic window
    return new
