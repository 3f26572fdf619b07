"""The order in which the native delta rule reads a pass's tokens, and where it keeps their states.

A node is a token, from the pass or from the journal. Its `row` is that of the pass, or else the complement of
its row in the journal. Its `parent` is the node before it in its text, or -1. It reads the state `source`,
and writes the state `target`. State 0 is the sequence's own, and higher ones are spare. A leaf's target is
-1, and so is the source of a node that only a convolution reads.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

Node = tuple[int, int, int, int, int]  # sequence, row, parent, source, target: as in program.h
_END: Node = (-1,) * 5


def plan_scan(
    rows: np.ndarray, links: np.ndarray, settled: np.ndarray, length: int, taps: int, settles: bool
) -> Tensor:
    """The nodes for a journal of this `length`. It sets the rows' `journal`, and advances `settled`.

    If the pass `settles`, each sequence's rows are one path, and its own state takes in all but the last.
    """
    own = defaultdict[int, dict[int, int]](dict)  # for each sequence, the row at each cache position
    prefixes: dict[int, int] = {}
    for row, (b, place, end) in enumerate(rows[["sequence", "cache_pos", "end"]].tolist()):
        own[b][place], prefixes[b] = row, min(prefixes.get(b, end), place, end)
    nodes: list[Node] = []
    journal = [-1] * len(rows)
    for b, places in own.items():
        prefix, last, parent = prefixes[b], max(places), -1
        first = max(int(settled[b]), prefix - length + taps)
        for place in range(max(first - taps + 1, 0), prefix):
            nodes.append((b, ~(b * length + place % length), parent, 0 if place >= first else -1, 0))
            parent = len(nodes) - 1

        children = _children(places, links[b], prefix)
        waiting = [(place, parent, 0, False) for place in children[prefix - 1]]
        while waiting:
            place, parent, source, is_last = waiting.pop()
            # The last of a node's children may overwrite its state. That is the first, which goes deepest.
            target = -1 if place not in children else 0 if settles else source + (not is_last)
            row = places.get(place, ~(b * length + place % length))
            waiting += [(x, len(nodes), target, i == 0) for i, x in enumerate(children.get(place, ()))]
            nodes.append((b, row, parent, source, target))
            if row >= 0 and place > last - length:
                journal[row] = b * length + place % length
        settled[b] = last if settles else prefix
    rows["journal"] = journal
    return torch.from_numpy(np.array([*nodes, _END], dtype=np.int64))


def _children(places: dict[int, int], links: np.ndarray, prefix: int) -> dict[int, list[int]]:
    """Among these cache positions and their ancestors. A drafter has read those in its earlier steps."""
    children, seen = defaultdict[int, list[int]](list), set[int]()
    for place in places:
        while place >= prefix and place not in seen:
            seen.add(place)
            children[links.item(place)].append(place)
            place = links.item(place)
    return children
