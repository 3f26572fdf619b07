"""Finding how this machine reads weights fastest, by timing a few ways on a model's own.

The best way depends on a CPU's make, not on its instruction set. Zen 3 reads half again as fast in four
far-apart streams as in one, and Zen 5 the other way round. No way changes a bit of any result.
"""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..packed import PACKINGS, PANEL, Format
from . import lossless
from .program import GUESSED, Fetching, Op, Program, instruction_set

# The first is the library's guess. Another must beat it by `MARGIN`, so that noise does not choose.
CHOICES = (Fetching(), *(Fetching(n, *each) for n in (1, 4) for each in ((4096, 1), (4096, 2), (16384, 2))))
MARGIN = 0.02
ROWS = (1, 8)  # that stand for few, and for many
LEAST_BYTES = 2**27  # fewer could stay in the CPU's cache, which would tell nothing about memory
TRIAL_BYTES = 2**23  # for each thread, in one timing
SECONDS, LEAST_TURNS = 0.25, 3  # for all timings of one kind of weight


class Matrix(NamedTuple):
    weight: Tensor
    form: Format
    outputs: int
    inputs: int

    def pieces(self, size: int) -> Iterator["Matrix"]:
        """Runs of whole rows, of about `size` bytes."""
        height = lossless.PANEL if self.form == Format.LOSSLESS else PANEL if self.form in PACKINGS else 1
        rows = -(-size // self.weight[0].nbytes)
        for first in range(0, len(self.weight), rows):
            outputs = min(rows * height, self.outputs - first * height)
            yield self._replace(weight=self.weight[first : first + rows], outputs=outputs)


_fastest: dict[tuple[Format, str, int], tuple[Fetching, Fetching]] = {}


def _kind(form: Format) -> tuple[Format, str, int]:
    """The integer formats have one kind of tile, so they share their choices."""
    return Format.INT8 if form in PACKINGS else form, instruction_set(), torch.get_num_threads()


def fastest(form: Format) -> tuple[Fetching, Fetching]:
    """For few rows and for many. It is a guess until `time_choices` has seen such weights."""
    return _fastest.get(_kind(form), GUESSED)


def time_choices(matrices: Iterable[Matrix]) -> None:
    """Once in a process, for the first matrix's kind of weight. It reads those that are like the first."""
    first, *others = matrices
    alike = [each for each in (first, *others) if (each.form, each.inputs) == (first.form, first.inputs)]
    if _kind(first.form) in _fastest or sum(each.weight.nbytes for each in alike) < LEAST_BYTES:
        return
    size, turns = TRIAL_BYTES * torch.get_num_threads(), list[np.ndarray]()
    pieces = itertools.cycle(piece for each in alike for piece in each.pieces(size))
    deadline, order = time.perf_counter() + SECONDS, np.random.default_rng(0)
    while len(turns) < LEAST_TURNS or time.perf_counter() < deadline:
        turns.append(costs := np.empty((len(ROWS), len(CHOICES))))
        for i, rows in enumerate(ROWS):
            for j in order.permutation(len(CHOICES)):  # so that no choice always gets the same shapes
                costs[i, j] = _timed(_next(pieces, size), rows, CHOICES[j])
    few, many = (_best(costs) for costs in np.array(turns).swapaxes(0, 1))
    _fastest[_kind(first.form)] = few, many


def _best(costs: np.ndarray) -> Fetching:
    """From costs [turns, choices]. The machine's speed drifts, so each counts against its own turn's."""
    relative = np.median(costs / np.median(costs, 1, keepdims=True), 0)
    relative[0] *= 1 - MARGIN
    return CHOICES[relative.argmin()]


def _next(pieces: Iterator[Matrix], size: int) -> list[Matrix]:
    taken: list[Matrix] = []
    while size > 0:
        taken.append(next(pieces))
        size -= taken[-1].weight.nbytes
    return taken


def _timed(matrices: Sequence[Matrix], rows: int, how: Fetching) -> float:
    """Seconds for each byte."""
    program, inputs = Program(), matrices[0].inputs
    x, out = (
        program.operand(matrices[0].weight.new_ones(rows, width, dtype=torch.float32))
        for width in (inputs, max(each.outputs for each in matrices))
    )
    weights = [program.operand(each.weight, each.form) for each in matrices]
    program.add(Op.PREPARE, inputs, x=x, weight=weights[0])
    for each, weight in zip(matrices, weights, strict=True):
        program.add(Op.MATMUL, inputs, each.outputs, weight=weight, out=out, fetching=(how, how))
    began = time.perf_counter()
    program.run(rows)
    return (time.perf_counter() - began) / sum(each.weight.nbytes for each in matrices)
