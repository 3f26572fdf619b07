"""build_tree and walk in PyTorch. A walk reads only the rows that some candidate reaches."""

import heapq
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Broken, SamplingParams, Setting
from poebridge_kernels.lookup.tables import Match, Successors
from poebridge_kernels.outputs import Expanded, Tree, Walk

from ..params import by_settings
from .bridge import finalize_bridge, gather, target_log_probabilities
from .lookup import continues, successors
from .rows import draw, fields, log_probability, rows_at_a_time, tiled

# Given the tokens that lead to a node: its draft row, and the tokens that it is offered with their log q.
Offered = Callable[[tuple[int, ...]], tuple[int, list[int], list[float]]]
Nodes = dict[tuple[int, ...], int]  # a row for each of a slot's nodes, by the tokens that lead to it


def build_tree(
    logits: Tensor,
    rows: int,
    children: int,
    limits: Tensor,
    stops: Tensor,
    expanded: Expanded | None = None,
    match: Match | None = None,
) -> Tree:
    tokens, log_q = (x.unflatten(0, logits.shape[:2]) for x in likeliest(logits.flatten(0, 1), children))
    broken = log_q[..., 0].isnan()
    is_stop = stops.gather(1, tokens.flatten(1).clamp(max=stops.shape[1] - 1)).view_as(tokens)
    offered = (log_q > -math.inf) & ~is_stop
    order = offered.byte().argsort(dim=-1, descending=True, stable=True)  # closes the gaps of stop ids
    tokens, log_q = tokens.gather(-1, order), log_q.masked_fill(~offered, -math.inf).gather(-1, order)

    listed = [list(zip(*each, strict=True)) for each in zip(tokens.tolist(), log_q.tolist(), strict=True)]
    positions, nodes = logits.shape[1], [] if expanded is None else torch.stack(expanded, -1).tolist()
    rows_after = [{(x, parent): row for row, (x, parent) in enumerate(each)} for each in nodes]

    def offers(b: int, path: tuple[int, ...]) -> tuple[int, list[int], list[float]]:
        row = 0
        for token in path:
            row = rows_after[b].get((token, row), positions) if nodes else min(row + 1, positions)
        return (row, *listed[b][row]) if row < positions else (row, [], [])

    return _trees(offers, match, rows, children > 1, limits, broken)


def lookup_tree(table: Successors, match: Match, rows: int, branches: bool, limits: Tensor) -> Tree:
    after, context = successors(table), match.context.tolist()

    def offers(b: int, path: tuple[int, ...]) -> tuple[int, list[int], list[float]]:
        return 0, *after(b, *(*context[b], *path)[-2:])

    return _trees(offers, match, rows, branches, limits, limits.new_empty(len(limits), 0, dtype=torch.bool))


def _trees(
    offers: Callable, match: Match | None, rows: int, branches: bool, limits: Tensor, broken: Tensor
) -> Tree:
    slots = []
    for b, limit in enumerate(limits.tolist()):
        matched = ([], []) if match is None else (match.tokens[b].tolist(), match.log_chances[b].tolist())
        slots.append(_grow(partial(offers, b), *matched, limit, rows, branches))
    return lay_out(slots, rows, broken)[0]


def likeliest(logits: Tensor, n: int) -> tuple[Tensor, Tensor]:
    parts = [_top_tokens(tiled(d), n) for d in logits.split(rows_at_a_time(logits, 1))]
    return torch.cat([tokens for tokens, _ in parts]), torch.cat([log_q for _, log_q in parts])


def _top_tokens(d: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The n likeliest tokens of tiled rows, and their log q, which is NaN throughout a broken row."""
    tile_max, size = d.amax(-1), d.shape[-1]
    tiles = _top(tile_max, torch.arange(d.shape[1], device=d.device), min(n, d.shape[1]))
    ids = (tiles[..., None] * size + torch.arange(size, device=d.device)).flatten(1)
    d = d.flatten(1)
    tokens = _top(d.gather(1, ids), ids, n)
    below_max = d - tile_max.amax(-1, keepdim=True)
    return tokens, below_max.gather(1, tokens) - below_max.exp().sum(-1, keepdim=True).log()


def _top(x: Tensor, ids: Tensor, n: int) -> Tensor:
    """The ids of the n highest of float32 x. `topk` breaks ties as it likes, so the id joins the key."""
    bits = (x + 0.0).view(torch.int32).long()  # adding makes -0.0 equal to 0.0
    in_order = torch.where(bits < 0, bits ^ (2**31 - 1), bits)
    return ids.expand_as(x).gather(1, (in_order * 2**32 - ids).topk(n).indices)


def _grow(
    offered: Offered, match: list[int], log_chances: list[float], limit: int, rows: int, branches: bool
) -> Nodes:
    """One sequence's nodes in the order of their scores, with their draft rows.

    A heap holds each node's next child, and the match's. Of equals, the match's and younger nodes' come last.
    """
    nodes: Nodes = {}
    heap: list[tuple[float, int, int, tuple[int, ...]]] = [(0.0, rows, 0, ())] if limit > 0 else []
    grown: list[tuple[float, tuple[int, ...], list[int], list[float]]] = []

    def offer(node: int, rank: int) -> None:
        cost, path, tokens, log_q = grown[node]
        if len(path) + 1 < limit and rank < len(tokens) and log_q[rank] > -math.inf:
            heapq.heappush(heap, (cost - log_q[rank], node, rank, (*path, tokens[rank])))

    while heap and len(nodes) < rows:
        cost, parent, rank, path = heapq.heappop(heap)
        if not branches:
            heap.clear()
        elif parent < rows:
            offer(parent, rank + 1)
        if path not in nodes:
            nodes[path], tokens, log_q = offered(path)
            grown.append((cost, path, tokens, log_q))
            offer(len(grown) - 1, 0)
            if (depth := len(path)) + 1 < limit and continues(match, [*path]):
                heapq.heappush(heap, (cost - log_chances[depth], rows, 0, (*path, match[depth])))
    return nodes


def lay_out(slots: list[Nodes], rows: int, broken: Tensor) -> tuple[Tree, list[Nodes]]:
    """The `Tree` of each slot's nodes, depth first and on the device of `broken`; and each node's row in it.

    The nodes come with their draft rows. Parents and likelier siblings must come first.
    """
    table, placed = np.zeros((5, len(slots), rows), dtype=np.int64), []
    table[:2] = -1
    for b, nodes in enumerate(slots):
        size = dict.fromkeys(nodes, 1)  # of each subtree
        for path in reversed(nodes):
            size[path[:-1]] += size[path] * bool(path)
        row, next_child = dict.fromkeys(nodes, 0), dict.fromkeys(nodes, 1)
        table[3, b, 0] = len(nodes)  # the root's end
        for path in filter(None, nodes):
            own = row[path] = next_child[path[:-1]]
            next_child[path], next_child[path[:-1]] = own + 1, own + size[path]
            table[:, b, own] = path[-1], row[path[:-1]], len(path), own + size[path], nodes[path]
        placed.append(row)
    tokens, parents, depths, ends, draft_rows = torch.from_numpy(table).to(broken.device)
    return Tree(tokens, parents, depths, ends, ends[:, 0].clone(), broken, draft_rows), placed


@by_settings
def walk(
    draft_logits: Tensor,
    target_logits: Tensor,
    tree: Tree,
    uniforms: Tensor,
    stops: Tensor,
    params: SamplingParams,
) -> Walk:
    weight = params.settings[Setting.MIXTURE_WEIGHT]
    tokens = tree.tokens.new_full(uniforms.shape, -1)
    paths, log_b = tokens.clone(), params.settings.new_zeros(uniforms.shape)
    broken = tokens.new_zeros(uniforms.shape[:2])
    paths[tree.sizes > 0, :, 0] = 0

    def step(b: Tensor, k: Tensor, depth: int, has_row: bool) -> None:
        """These candidates draw at the node that they have reached, and move on if they can."""
        nodes, t = paths[b, k, depth], params.temperatures[k]
        rows = tree.draft_rows[b, nodes]
        a = gather(target_logits, torch.stack([b, nodes], 1))
        d = gather(draft_logits, torch.stack([b, rows], 1)) if has_row and weight > 0 else None
        z, stats, masses = finalize_bridge(d, a, t, params)
        x = draw(z, stats[:, None], masses[:, None], t[:, None], uniforms[b, k, depth, None])[:, 0]
        log_b[b, k, depth] = log_probability(stats, z.flatten(1).gather(1, x[:, None])[:, 0], x, t)

        fault = torch.where(fields(stats).sum_exp > 0, Broken.NEITHER, Broken.TARGET)
        broken[b, k] = fault = fault.masked_fill(tree.broken[b, rows], Broken.DRAFTER) if has_row else fault
        tokens[b, k, depth] = x = torch.where(fault == Broken.NEITHER, x, -1)
        if depth + 1 < uniforms.shape[-1]:
            held, child = ((tree.parents[b] == nodes[:, None]) & (tree.tokens[b] == x[:, None])).max(1)
            paths[b, k, depth + 1] = torch.where(held & ~stops[b, x], child, -1)

    for depth in range(uniforms.shape[-1]):
        walking = (paths[..., depth] >= 0).nonzero()
        if len(walking) == 0:
            break
        b, k = walking.unbind(1)
        drafted = tree.draft_rows[b, paths[b, k, depth]] < draft_logits.shape[1]
        for has_row in drafted.unique().tolist():
            for part in walking[drafted == has_row].split(rows_at_a_time(target_logits, 1)):
                step(part[:, 0], part[:, 1], depth, has_row)

    log_b.masked_fill_(tokens < 0, 0)
    b, k, i = (tokens >= 0).nonzero(as_tuple=True)
    log_p = torch.zeros_like(log_b)
    rows = torch.stack([b, paths[b, k, i]], 1)
    log_p[b, k, i] = target_log_probabilities(target_logits, rows, tokens[b, k, i], log_b[b, k, i], params)
    log_weights = (log_p - log_b).sum(-1).masked_fill_(broken != Broken.NEITHER, math.nan)
    return Walk(tokens, (paths >= 0).sum(-1), paths, log_b, log_p, log_weights, broken)
