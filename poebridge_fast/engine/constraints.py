"""Structured output: the host asks each sequence's `Constraint` what may follow each row of a round."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .busy import take
from .paths import Path
from .sequence import Constraint, Sequence


class Masks:
    """The tokens that each row of a round may not draw: a bit for each, in a buffer that a graph can hold."""

    def __init__(self, slots: int, rows: int, vocab_size: int, device: torch.device, captured: bool) -> None:
        self._shape, self._captured = (slots, rows, -(-vocab_size // 8)), captured
        self._bits = (1 << torch.arange(8, device=device)).to(torch.uint8)
        self._banned = self._staged = self._bits.new_empty(0)  # until `allocate`
        self._constraints: dict[int, Constraint] = {}  # by slot
        self._stop_ids: dict[int, tuple[int, ...]] = {}
        self._allowed: dict[Path, np.ndarray | None] = {}  # for the round in hand, like the next
        self._filled: list[tuple[int, slice]] = []

    def admit(self, slots: list[int], sequences: list[Sequence]) -> None:
        for slot, each in zip(slots, sequences, strict=True):
            self._constraints.pop(slot, None)
            if each.constraint is not None:
                self._constraints[slot], self._stop_ids[slot] = each.constraint, each.stop_ids
        if self._constraints:
            self.allocate()

    def allocate(self) -> None:
        """Before the first constrained round."""
        if not self._banned.numel():
            self._banned = self._staged = self._bits.new_zeros(self._shape)
            if self._banned.is_cuda:
                self._staged = self._banned.cpu().pin_memory()

    def begin_round(self) -> None:
        self._allowed = {}

    def allowed(self, path: Path) -> np.ndarray | None:
        """The packed mask after this node. None if no walk can reach it, or its slot has no constraint."""
        if path[0] not in self._constraints:
            return None
        if path not in self._allowed:
            slot, token = path[0], path[-1]
            is_reached = len(path) == 1 or (
                token not in self._stop_ids[slot]
                and (parents := self.allowed(path[:-1])) is not None
                and allows(parents, token)
            )
            found = self._constraints[slot].allowed(path[1:])[: self._shape[-1]] if is_reached else None
            self._allowed[path] = found
        return self._allowed[path]

    def fill(self, paths: Iterable[Path]) -> None:
        """For a pass whose real rows read these nodes, in order. The last such round must be over."""
        banned, stale, self._filled = self._staged.numpy(), self._filled, []
        for each in stale:
            banned[each] = 0
        for slot, rows in itertools.groupby(paths, key=lambda path: path[0]):
            if slot in self._constraints:
                for row, path in enumerate(rows):
                    if (allowed := self.allowed(path)) is not None:
                        banned[slot, row] = ~allowed
                self._filled.append((slot, slice(row + 1)))
        if self._staged is not self._banned:  # every slot has room for a whole tree, so most rows are unused
            ends: dict[int, int] = {}
            for slot, own in stale + self._filled:
                ends[slot] = max(own.stop, ends.get(slot, 0))
            for slot, end in ends.items():
                self._banned[slot, :end].copy_(self._staged[slot, :end], non_blocking=True)

    def apply(self, logits: Tensor, slots: Tensor | None) -> None:
        """In place, on the slots' logits [B, rows, V]. Where it can, it skips the rows that have no mask."""
        masks, skips = take(self._banned, slots), slots is None and not self._captured
        for rows in self._filled if skips else [(slice(None), slice(logits.shape[1]))]:
            banned = (masks[rows][..., None] & self._bits).flatten(-2)[..., : logits.shape[-1]]
            logits[rows].masked_fill_(banned != 0, -math.inf)


def allows(mask: np.ndarray, token: int) -> bool:
    return token >= 0 and bool(mask[token >> 3] >> (token & 7) & 1)


def only_token(mask: np.ndarray) -> int | None:
    """The token that a mask forces, if it allows just one."""
    if np.count_nonzero(mask) != 1 or (bits := int(mask[byte := int(mask.argmax())])).bit_count() != 1:
        return None
    return 8 * byte + bits.bit_length() - 1
