"""The bytes of weights that a model's pass reads. With experts they grow with its rows."""

from typing import Any, NamedTuple

import numpy as np

from .families.borrowing import borrow

# Rows of one text choose alike: n of them reach as many experts as n ** ALIKE independent rows would. That
# fits Granite's 1B, whose 2, 4, 8 and 16 rows read about 13, 18, 22 and 26 of 32 experts.
ALIKE = 2 / 3
DEAREST = 2  # a fixed tree's pass reads at most so many times the bytes of one row's


class Traffic(NamedTuple):
    always: int
    experts: int = 0  # all of them
    chosen: float = 0  # the share of those that one row takes

    @classmethod
    def of(cls, model: Any, on_decoder: bool) -> "Traffic":
        """A model on its own forward counts as dense."""
        everything = sum(p.nbytes for p in model.parameters())
        if not on_decoder:
            return cls(everything)
        weights = borrow(model)
        table = 0 if weights.per_layer is None else weights.per_layer.embedding.table.weight.nbytes
        experts = sum(each.gate_up.weight.nbytes + each.down.weight.nbytes for each in weights.experts)
        chosen = max((each.choices / each.experts for each in weights.experts), default=0)
        return cls(everything - table - experts, experts, chosen)

    def bytes(self, rows: Any = 1) -> Any:
        return self.always + self.experts * (1 - (1 - self.chosen) ** rows**ALIKE)

    def growth(self, rows: np.ndarray) -> np.ndarray:
        """Against a pass of one row."""
        return self.bytes(rows) / self.bytes()

    @property
    def most_rows(self) -> int | None:
        """In a tree that no clock sizes; None if its rows read nothing more."""
        rows = 2 ** np.arange(2, 11)
        return int(rows[self.growth(rows) <= DEAREST].max(initial=rows[0])) if self.experts else None
