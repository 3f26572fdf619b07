"""Holds `ops.build_tree` and `ops.walk` against the float64 reference."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops, reference
from ..reference import NO_TRUNCATION, Node, Truncation
from .tolerance import (
    CDF_TOLERANCE,
    LOG_TOLERANCE,
    between,
    bridge_variants,
    check_weights,
    distribution_variants,
    holds,
    require,
    stop_mask,
)

NEVER = -1e30  # a float32 sum of scores below this can overflow, and then the node is left out


def nodes_of(tree: ops.Tree, b: int) -> list[Node]:
    """Sequence b's nodes, as the reference lists them."""
    nodes: list[Node] = []
    for token, parent in list(zip(tree.tokens[b].tolist(), tree.parents[b].tolist(), strict=True))[
        : tree.sizes[b]
    ]:
        require(
            parent < len(nodes) and (parent < 0) == (not nodes), f"a node before its parent in sequence {b}"
        )
        nodes.append((*nodes[parent], token) if nodes else ())
    return nodes


def check_tree(
    d: Tensor,  # [B, R, V]
    size: int,
    *,
    backend: str,
    limits: Sequence[int] | None = None,
    stop_ids: Sequence[int] = (),
    max_children: int | None = None,
) -> ops.Tree:
    """Run build_tree; raise `Disagreement` unless its nodes score as the reference's do."""
    batch, positions, vocab = d.shape
    tree = ops.build_tree(
        d,
        size,
        limits=None if limits is None else torch.tensor(limits, device=d.device),
        stops=stop_mask(stop_ids, vocab, d.device),
        max_children=max_children,
        backend=backend,
    )
    require(not tree.broken.any(), "sound logits were reported as broken")
    for b, limit in enumerate([positions + 1] * batch if limits is None else limits):
        nodes, rows, where = nodes_of(tree, b), d[b].cpu().double(), f"in sequence {b}"
        padding = size - len(nodes)
        depths = [len(node) for node in nodes]
        ends = [
            next((j for j in range(i + 1, len(nodes)) if depths[j] <= depth), len(nodes))
            for i, depth in enumerate(depths)
        ]
        require(tree.depths[b].tolist() == depths + [0] * padding, f"wrong depths {where}")
        require(tree.ends[b].tolist() == ends + [0] * padding, f"wrong ends {where}")
        for column in (tree.tokens[b], tree.parents[b]):
            require((column[:1] == -1).all() and (column[len(nodes) :] == -1).all(), f"wrong padding {where}")

        wanted = (
            reference.build_tree(rows, size, limit=limit, stop_ids=stop_ids, max_children=max_children)
            if limit > 0
            else []
        )
        ranks = rows.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        ranked = [[int(ranks[i, x]) for i, x in enumerate(node)] for node in nodes]
        require(all(x < y for x, y in itertools.pairwise(ranked)), f"rows out of depth-first order {where}")
        offered = min(size - 1, max_children or size)
        for node, node_ranks in zip(nodes[1:], ranked[1:], strict=True):
            allowed = len(node) < limit and node[-1] not in stop_ids and node_ranks[-1] < offered
            require(allowed, f"a node that was not on offer {where}")
        found, best = (_scores(each, rows.log_softmax(1)) for each in (nodes, wanted))
        alike = len(found) == len(best) and torch.allclose(found, best, rtol=1e-5, atol=LOG_TOLERANCE)
        require(alike, f"not the likeliest prefixes {where}")
    return tree


def _scores(nodes: Sequence[Node], log_q: Tensor) -> Tensor:
    scores = (sum(float(log_q[i, x]) for i, x in enumerate(node)) for node in nodes)
    return torch.tensor(sorted(score for score in scores if score > NEVER), dtype=torch.float64)


def check_walk(
    d: Tensor,  # [B, R, V]
    a: Tensor,  # [B, N, V]
    tree: ops.Tree,
    temperatures: Sequence[float],
    *,
    w: float,
    backend: str,
    temperature: float | None = None,
    truncation: Truncation = NO_TRUNCATION,
    steps: int | None = None,  # uniforms for each candidate; by default enough for any tree
    stop_ids: Sequence[int] = (),
    lacking: Sequence[int] = (),
    seed: int = 0,
) -> ops.Walk:
    """Run walk and select on these logits; raise `Disagreement` unless the reference agrees."""
    (batch, positions, vocab), device = d.shape, d.device
    temperature = temperatures[0] if temperature is None else temperature
    w, steps = float(torch.tensor(w, dtype=torch.float32)), steps or positions + 1
    generator = torch.Generator().manual_seed(seed)
    u = torch.rand(batch, len(temperatures), steps, dtype=torch.float64, generator=generator)
    u_select = torch.rand(batch, dtype=torch.float64, generator=generator)

    sampling = ops.Sampling(
        temperatures,
        temperature=temperature,
        mixture_weight=w,
        device=device,
        lacking=lacking,
        **vars(truncation),
    )
    stops = stop_mask(stop_ids, vocab, device)
    walk = ops.walk(d, a, tree, u.to(device), sampling, stops=stops, backend=backend)
    winners = ops.select(walk.log_weights, u_select.to(device), backend=backend).tolist()
    d, a, walk = d.cpu().double(), a.cpu().double(), ops.Walk._make(x.cpu() for x in walk)

    def check_candidate(b: int, k: int, nodes: list[Node]) -> None:
        length, chunk = int(walk.lengths[b, k]), tuple(walk.tokens[b, k].tolist())
        require((length > 0) == bool(nodes), f"wrong empty chunk in sequence {b}")
        for column, blank in ((walk.tokens, -1), (walk.paths, -1), (walk.log_b, 0), (walk.log_p, 0)):
            require((column[b, k, length:] == blank).all(), f"a token after the chunk in sequence {b}")
        for i, x in enumerate(chunk[:length]):
            where, node = f"at sequence {b}, candidate {k}, depth {i}", nodes.index(chunk[:i])
            require(walk.paths[b, k, i] == node, f"wrong path {where}")
            row, has_draft = a[b, node], i < positions
            bs, slack = bridge_variants(
                d[b, i] if has_draft else row, row, w * has_draft, temperatures[k], truncation, lacking
            )
            ps = distribution_variants(row, temperature, truncation)
            drawn = any(holds(bridge, x, float(u[b, k, i]), CDF_TOLERANCE + slack) for bridge in bs)
            require(drawn and walk.log_b[b, k, i] > -math.inf, f"wrong draw {where}")
            require(between(float(walk.log_b[b, k, i]), bs, x, slack), f"wrong log_b {where}")
            require(between(float(walk.log_p[b, k, i]), ps, x, 0), f"wrong log_p {where}")
            ends = x in stop_ids or chunk[: i + 1] not in nodes or i + 1 == steps
            require(ends == (i == length - 1), f"wrong end of chunk {where}")

    require(not walk.broken.any(), "sound logits were reported as broken")
    for b, k in itertools.product(range(batch), range(len(temperatures))):
        check_candidate(b, k, nodes_of(tree, b))
    check_weights(walk, winners, u_select)
    return walk
