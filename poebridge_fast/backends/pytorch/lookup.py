"""The lookup's two tables in PyTorch. `poebridge_kernels.lookup` says what the steps do."""

import functools
import math
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.lookup import tables
from poebridge_kernels.lookup.tables import (
    KEY_BITS,
    LONGEST_MATCH,
    Match,
    Successors,
    TextIndex,
    entry_of,
    key_of,
)
from poebridge_kernels.outputs import Tree

INDEXED_AT_ONCE = 4096  # positions
_LENGTHS = [n for n in range(1, LONGEST_MATCH + 1) if n & (n - 1) == 0]


@functools.cache
def _hash_weights(device: torch.device) -> Tensor:
    """[lengths, the tokens before a position]."""
    places = range(LONGEST_MATCH, 0, -1)
    weights = [
        [(i <= n) * (i**3 * tables.MULTIPLIER % tables.WEIGHTS * 2 + 1) for i in places] for n in _LENGTHS
    ]
    return torch.tensor(weights, device=device)


def _hashes(text: Tensor, start: int, end: int, size: int) -> Tensor:
    """[end - start, lengths]: of the n-grams before these positions."""
    before = F.pad(text[max(0, start - LONGEST_MATCH) : end - 1] + 1, (max(0, LONGEST_MATCH - start), 0))
    return (before.unfold(0, LONGEST_MATCH, 1)[:, None] * _hash_weights(text.device)).sum(2) % size


def _longest_match(text: Tensor, positions: Tensor, indexed: int, distance: int) -> tuple[int, int]:
    """Its length, and the position that followed it."""
    for start in range(indexed, len(text) + 1, INDEXED_AT_ONCE):
        hashes = _hashes(text, start, min(start + INDEXED_AT_ONCE, len(text) + 1), len(positions))
        entered = hashes[: len(text) - start]
        at = torch.arange(start, start + len(entered), dtype=positions.dtype, device=text.device)
        positions.scatter_reduce_(0, entered.flatten(), at.repeat_interleave(len(_LENGTHS)), "amax")
    ending = text[-LONGEST_MATCH:].tolist()[::-1]

    def common(found: int) -> int:
        earlier = text[max(0, found - LONGEST_MATCH) : found].tolist()[::-1]
        agree = list(map(operator.eq, earlier, ending))
        return tables.match_length([*agree, False].index(False), sum(agree))

    starts = {*positions[hashes[-1]].tolist(), distance and len(text) - distance}
    return max((common(found), found) for found in starts)


def match(
    token_ids: Tensor, lengths: Tensor, limits: Tensor, index: TextIndex, depth: int, short: float
) -> Match:
    rows = []
    slots = zip(*(x.tolist() for x in (lengths, limits, index.indexed, index.distance)), strict=True)
    for b, (length, limit, indexed, distance) in enumerate(slots):
        tokens, log_chances, context = [-1] * depth, [-math.inf] * depth, [-1, -1]
        if limit > 0:
            text, index.indexed[b] = token_ids[b, :length], length
            common, found = _longest_match(text, index.positions[b], indexed, distance)
            context = [-1, *text[-2:].tolist()][-2:]
            if common:
                tokens, index.distance[b] = (
                    (text[found : found + depth].tolist() * depth)[:depth],
                    length - found,
                )
                log_chances = [-math.log1p(1 / tables.match_odds(common + i, short)) for i in range(depth)]
        rows.append((tokens, log_chances, context))
    fields = zip(zip(*rows, strict=True), (torch.int64, torch.float32, torch.int64), strict=True)
    return Match._make(torch.tensor(field, dtype=dtype, device=lengths.device) for field, dtype in fields)


def continues(match: list[int], path: list[int]) -> bool:
    """Whether a slot's match begins with the tokens that lead to a node, and has another to offer it."""
    return len(path) < len(match) and match[0] >= 0 and path == match[: len(path)]


def successors(table: Successors) -> Callable[[int, int, int], tuple[list[int], list[float]]]:
    """A function that gives a slot's tokens and log chances after a previous token and a token."""
    keys, tokens, log_chances = (x.cpu().numpy() for x in table[:3])
    entries = keys.shape[1]

    def after(b: int, previous: int, token: int) -> tuple[list[int], list[float]]:
        for first in (previous, -1):
            entry = entry_of(first, token, entries)
            if keys.item(b, entry) % 2**KEY_BITS == key_of(first, token):
                break
        else:
            entry = entries
        return tokens[b, entry].tolist(), log_chances[b, entry].tolist()

    return after


def recycle(
    table: Successors, offers: Tensor, log_p: Tensor, tree: Tree, context: Tensor, paths: Tensor
) -> None:
    nodes, entries = tree.tokens.shape[1], table.keys.shape[1]
    shares = (tables.FLATTENING * log_p).log_softmax(1)
    offers, likeliest, tops = offers.where(log_p > -math.inf, 0), offers[:, 0].tolist(), log_p[:, 0].tolist()
    for b, (tokens, parents, size, (before, root), path) in enumerate(
        zip(*(x.tolist() for x in (tree.tokens, tree.parents, tree.sizes, context, paths)), strict=True)
    ):
        rows = [row for row in range(min(size, tables.RECYCLED_ROWS)) if tops[b * nodes + row] > -math.inf]
        if not rows:
            continue
        tokens = [root, *tokens[1:], before]  # so that the root's parent, -1, has a token too
        claims = {}
        for row in sorted(rows, key=lambda row: (row in path, -row)):
            for previous, trust in ((-1, tables.AFTER_TOKEN), (tokens[parents[row]], tables.AFTER_PAIR)):
                claim = key_of(previous, tokens[row]), b * nodes + row, math.log(trust)
                claims[entry_of(previous, tokens[row], entries)] = claim
        keys, sources, log_trusts = zip(*claims.values(), strict=True)
        won, table.keys[b, won], chosen = paths.new_tensor([list(claims), keys, sources])
        table.tokens[b, won] = offers[chosen].int()
        table.log_chances[b, won] = shares[chosen] + shares.new_tensor(log_trusts)[:, None]

        common, counts = table.tokens[b, -1], table.counts[b]
        counted = common.new_tensor([likeliest[b * nodes + row] for row in rows])
        counts.index_add_(0, counted, torch.ones_like(counted))
        rivals = torch.cat([common, counted])
        ranked = sorted({*zip(counts[rivals].tolist(), rivals.tolist(), strict=True)}, reverse=True)
        common.copy_(common.new_tensor([token for _, token in ranked[: len(common)]]))
