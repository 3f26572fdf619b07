"""verify_window_size="auto": the width that should give the most tokens for the time, by a cost model.

It reads chunk lengths and no clock, so that a seed still fixes the output.

It picks 8, 16, 32 or 64 in each round. A batch shares the choice, and at K>1 it shifts the distribution a
little.
"""

import torch

from .interfaces import LookaheadDrafter
from .sequence import Workload
from .state import Snapshot

SIZES = (8, 16, 32, 64)
DOUBLING_ROWS = 400  # a model pass over this many rows costs about twice what reading its weights does
SPARE_ROWS = 1024  # buffers for this many rows of a sequence are worth keeping, whatever the budget


def window_sizes(workload: Workload) -> list[int]:
    """The widths that a workload's rounds can have."""
    setting, lookahead = workload.options.verify_window_size, workload.options.max_lookahead
    return sorted({min(size, lookahead) for size in (SIZES if isinstance(setting, str) else (setting,))})


def widest_window(workload: Workload, device: torch.device) -> int:
    """The width that an engine's buffers are made for.

    A graph's rounds have their full width. PyTorch's end with the budget, so large buffers follow that, in
    powers of two, so that similar budgets share an engine.
    """
    widest, backend = max(window_sizes(workload)), workload.options.backend
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        return widest
    budget = 1 << (workload.max_new_tokens - 1).bit_length()
    return min(widest, max(budget, SPARE_ROWS // workload.candidates))


class AutoWindow:
    """Chooses the width of each round of one workload."""

    def __init__(self, workload: Workload) -> None:
        self.sizes = window_sizes(workload)
        self._batch, self._candidates = workload.slots, workload.candidates
        self._tokens, self._passes = 8, 1  # a prior, which a few rounds outweigh

    def choose(self, host: Snapshot, drafter: LookaheadDrafter | None) -> int:
        """Take chunk lengths as geometric; a round pays for the drafter if any sequence needs a pass."""
        if drafter is None or len(self.sizes) == 1:
            return self.sizes[0]
        self._tokens += int(host.chunk_len.sum())
        self._passes += int((host.needs_draft & (host.chunk_len > 0)).sum())
        goes_on, active = 1 - self._passes / self._tokens, int(host.active.sum())
        drafter_cost = 1 + self._batch * drafter.pass_length(host, host.active) / DOUBLING_ROWS

        def speed(window: int) -> float:
            target_cost = 1 + self._batch * self._candidates * window / DOUBLING_ROWS
            return (1 - goes_on**window) / (target_cost + drafter_cost * (1 - goes_on ** (window * active)))

        return max(self.sizes, key=speed)
