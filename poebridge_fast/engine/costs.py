"""What a round costs on a CPU: the target's pass by its rows, a step of the drafter, and the lookup."""

import math
from collections.abc import Callable

import numpy as np

FREE_ROWS = 5  # before any timing: with this many rows, arithmetic takes as long as reading the weights
NOISE, DRIFT, WARP = 0.08, 0.03, 0.008  # in log seconds: of a timing; of the level and shape, a round
SHAPE_DOUBT = 0.08  # of the first guess, from one row count to the next

Reading = Callable[[np.ndarray], np.ndarray]  # the bytes that passes of so many rows read, against one row's


class Costs:
    """In units of a pass over one row. Without timings, they stay at their first guesses.

    A Kalman filter follows the pass's log seconds at some row counts. It takes most of a surprise for a
    change in the machine's speed, which moves all of them, so one slow round does not condemn its size of
    tree.
    """

    def __init__(
        self, most_rows: int, first_step: float, step: float, reading: Reading = np.ones_like
    ) -> None:
        self.first_step, self.step = first_step, step  # a round's first also reads the new text
        self.lookup = 0.0  # with the host's work on the tree
        beyond = np.geomspace(16, max(most_rows, 16), 2 * math.ceil(math.log2(max(most_rows / 16, 1))) + 1)
        self._rows = np.array([*range(1, 16), *beyond], dtype=float)
        self._log_seconds = np.log(reading(self._rows) ** 3 + (self._rows / FREE_ROWS) ** 3) / 3
        places = np.arange(len(self._rows))
        self._shape = np.minimum.outer(places, places)  # the covariance of a random walk over row counts
        self._covariance = 100.0 + SHAPE_DOUBT**2 * self._shape  # the level is unknown
        self._last: int | None = None  # the place of the last timing's row count

    def passes(self, rows: np.ndarray, hope: float = 0) -> np.ndarray:
        """With `hope`, each is lowered by so many standard deviations, so that untried counts get a trial."""
        log_seconds, covariance, last = self._log_seconds, self._covariance, self._last
        if hope and last is not None:
            doubt = covariance.diagonal() + covariance[last, last] - 2 * covariance[last]
            log_seconds = log_seconds - hope * np.sqrt(abs(doubt))
        return np.exp(np.interp(rows, self._rows, np.maximum.accumulate(log_seconds)) - self._log_seconds[0])

    def round(self, rows: int, steps: int) -> float:
        return float(self.passes(np.array(rows))) + (
            self.first_step + (steps - 1) * self.step if steps else 0
        )

    def time_pass(self, rows: int, seconds: float) -> None:
        place = np.interp(rows, self._rows, np.arange(len(self._rows)))
        share = (1 - abs(np.arange(len(self._rows)) - place)).clip(min=0)  # of each row count in this timing
        self._covariance += DRIFT**2 + WARP**2 * self._shape
        spread = self._covariance @ share
        variance = share @ spread + NOISE**2
        surprise, limit = math.log(seconds) - share @ self._log_seconds, 3 * math.sqrt(variance)
        self._log_seconds += spread / variance * min(max(surprise, -limit), limit)
        self._covariance -= np.outer(spread, spread) / variance
        self._last = round(place)

    def time_step(self, seconds: float, is_first: bool) -> None:
        if is_first:
            self.first_step = self._updated(self.first_step, seconds)
        else:
            self.step = self._updated(self.step, seconds)

    def time_lookup(self, seconds: float) -> None:
        self.lookup = self._updated(self.lookup, seconds)

    def _updated(self, known: float, seconds: float) -> float:
        """A stall counts only as a somewhat slower turn."""
        if self._last is None:
            return known
        return known + 0.25 * (min(seconds / math.exp(self._log_seconds[0]), 2 * known + 0.05) - known)
