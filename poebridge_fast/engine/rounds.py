"""The rounds that an engine has launched, on their way to the host."""

from collections import deque
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import Broken
from poebridge_kernels.outputs import Chunks

from .runners import TargetRows
from .state import DeviceState, Reading, Snapshot


class Outcome(NamedTuple):
    """A round's candidates, on the device. They are good until the next round is launched."""

    chunks: Chunks
    drafts: Tensor | None = None  # [B, K, W], if the candidates had windows
    rows: TargetRows | None = None


class Step(NamedTuple):
    """One round, as `Engine.step` reports it. `after` holds its chunks."""

    before: Snapshot
    after: Snapshot
    outcome: Outcome


class RoundQueue:
    """One request's rounds that are launched but not yet read, and the state as it was last read."""

    def __init__(self, state: DeviceState, snapshot: Snapshot) -> None:
        self._state, self.snapshot = state, snapshot
        self._queued: deque[tuple[Outcome, Reading]] = deque()
        self._halted = np.zeros(len(snapshot.length), dtype=bool)

    def __len__(self) -> int:
        return len(self._queued)

    def add(self, outcome: Outcome) -> None:
        """Right after the round's launch."""
        self._queued.append((outcome, self._state.read()))

    def read(self) -> Step:
        """Wait for the oldest round, and no longer."""
        before, (outcome, reading) = self.snapshot, self._queued.popleft()
        with record_function("poebridge.read"):
            self.snapshot = after = reading.wait()
        # A halted sequence stays as it was, whatever a round that was queued by then has made of it.
        after.table[:, self._halted] = before.table[:, self._halted]
        after.chunk_len[self._halted] = 0
        _check_logits(after)
        return Step(before, after, outcome)

    def halt(self, sequences: list[int]) -> None:
        for b in sequences:  # an index tensor would have to wait for the queued round
            self._state.draft_left[b].zero_()
        self._halted[sequences] = True
        self.snapshot = Snapshot(self.snapshot.table.copy())
        self.snapshot.draft_left[sequences] = 0

    def discard(self) -> None:
        """A round past the end must be over before its buffers are freed, or used on another stream."""
        while self._queued:
            self._queued.popleft()[1].wait()


def _check_logits(host: Snapshot) -> None:
    if host.broken.any():
        row = int(host.broken.argmax())
        model, advice = "target", ", and that the logits processors leave some token"
        if host.broken[row] == Broken.DRAFTER:
            model, advice = "drafter", ""
        raise RuntimeError(
            f"the {model}'s logits hold NaN or +inf, or no finite value, in sequence {row} after "
            f"{host.new_tokens[row]} new tokens. Check its weights and dtype (float16 can overflow){advice}."
        )
