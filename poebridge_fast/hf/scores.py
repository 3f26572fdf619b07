"""`output_scores` and `output_logits`: the target's row behind each new token, in generate()'s form.

The scores come after the processors, the temperature and truncation. At w>0 a token can lie outside the
target's own cut, and then scores -inf. While either is on, a round is not launched until the last one is
delivered.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.scoring import TargetRows


class Wanted(NamedTuple):
    scores: bool
    logits: bool
    warpers: Callable[[Tensor, Tensor], Tensor]  # generate()'s own temperature and truncation


class Scores:
    """One tensor [B, width] for each new position. A sequence that has ended has zeros there."""

    def __init__(self, wanted: Wanted, device: torch.device) -> None:
        self._wanted, self._device = wanted, device
        self._scores: list[Tensor] = []
        self._logits: list[Tensor] = []

    def add(self, rows: TargetRows, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Take a round's rows. Sequence b's chunk has sizes[b] tokens, from new position starts[b] on."""
        batch = len(sizes)
        for b in np.flatnonzero(sizes).tolist():
            place, path = rows.behind(b, sizes[b])
            if self._wanted.logits:
                self._place(self._logits, rows.logits[place, path], batch, b, starts[b])
            if self._wanted.scores:
                scores = rows.a[place, path].float()
                self._place(self._scores, self._wanted.warpers(path[:, None], scores), batch, b, starts[b])

    def _place(self, steps: list[Tensor], rows: Tensor, batch: int, b: int, start: int) -> None:
        for step, row in enumerate(rows, start):
            if step == len(steps):
                steps.append(torch.zeros(batch, len(row), dtype=torch.float32, device=self._device))
            steps[step][b] = row

    def scores(self, count: int) -> tuple[Tensor, ...] | None:
        return tuple(self._scores[:count]) if self._wanted.scores else None

    def logits(self, count: int) -> tuple[Tensor, ...] | None:
        return tuple(self._logits[:count]) if self._wanted.logits else None
