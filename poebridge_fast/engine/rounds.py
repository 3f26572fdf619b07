"""The rounds that an engine has launched, on their way to the host.

After each round the state table is copied to pinned memory, and the host waits for that copy alone.

- With a trained or causal drafter, or none, a round is one graph whose key is known a round early. So the
  next round is queued before this one is read, unless this one could reach every sequence's `max_new_tokens`.
- With a masked drafter, or one on another device, the drafter has graphs of its own. The next round is queued
  once this one is read, since that decides the drafter's pass, but before it is delivered. A round with a
  constraint or log-probabilities must be read first too.
- A trace and `output_scores` need a round's tensors, so their rounds take turns with the host. So do
  uncaptured rounds, and a masked drafter's batch with stopping criteria, where a stop changes the next
  round's sizes.

A round that was queued past a stop is discarded, with any fault in it. The call waits for it, which costs one
round.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Broken
from poebridge_kernels.outputs import Chunks

from .profiling import record_function
from .scoring import TargetRows
from .sequence import Delta, Logprobs, Sequence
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
    outcome: Outcome | None  # None if the step only read prompts
    sequences: list[Sequence | None]  # by slot, like the next three
    reused: np.ndarray
    logprobs: dict[int, list[Logprobs]]
    prompt_logprobs: dict[int, list[Logprobs]]

    def deltas(self) -> list[Delta]:
        """One for each sequence that took part."""
        active, logprobs = self.after.active, self.logprobs
        return [
            Delta(
                sequence,
                self.chunk(b),
                not active[b],
                self.error(b),
                logprobs.get(b, []),
                int(self.reused[b]),
                tuple(self.prompt_logprobs.get(b, ())),
            )
            for b in np.flatnonzero(self.before.active).tolist()
            if (sequence := self.sequences[b])
        ]

    def chunk(self, slot: int) -> list[int]:
        return self.after.chunk[: self.after.chunk_len[slot], slot].tolist()

    def error(self, slot: int) -> str | None:
        if not (broken := self.after.broken[slot]):
            return None
        if (sequence := self.sequences[slot]) and sequence.constraint and sequence.constraint.error:
            return sequence.constraint.error
        model, advice = "target", ", and that the logits processors leave some token"
        if broken == Broken.DRAFTER:
            model, advice = "drafter", ""
        return (
            f"the {model}'s logits hold NaN or +inf, or no finite value, after {self.after.new_tokens[slot]} "
            f"new tokens. Check its weights and dtype (float16 can overflow){advice}."
        )


class _Queued(NamedTuple):
    outcome: Outcome
    reading: Reading
    counts: np.ndarray  # the slots that still hold the sequence that it was launched for


class RoundQueue:
    """The rounds that are launched but not yet read, and the state as it was last read or written."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._queued: deque[_Queued] = deque()
        self.clear()

    def __len__(self) -> int:
        return len(self._queued)

    def wait(self) -> None:
        """Discard the queued rounds. Each must be over before its buffers are freed."""
        while self._queued:
            self._queued.popleft().reading.wait()

    def clear(self) -> None:
        """Leave every slot inactive."""
        self.wait()
        self.snapshot = self._state.clear()

    def add(self, outcome: Outcome) -> None:
        """Right after the round's launch."""
        self._queued.append(_Queued(outcome, self._state.read(), self.snapshot.active))

    def read(self) -> tuple[Snapshot, Outcome]:
        """Wait for the oldest round, and no longer."""
        before, (outcome, reading, counts) = self.snapshot, self._queued.popleft()
        with record_function("poebridge.read"):
            self.snapshot = after = reading.wait()
        if (void := ~(counts & before.active)).any():
            after.table[:, void] = before.table[:, void]
            after.chunk_len[void] = after.broken[void] = after.zero_weight[void] = 0
        return after, outcome

    def write(self, slots: np.ndarray, host: Snapshot) -> None:
        """Take the host's state of these slots, in place of what queued rounds make of them."""
        index, columns = (torch.from_numpy(x).to(self._state.device) for x in (slots, host.table[:, slots]))
        self._state.table[:, index] = columns
        self.snapshot = host
        for queued in self._queued:
            queued.counts[slots] = False

    def halt(self, slot: int) -> None:
        """Unlike `write`, this does not wait for a queued round."""
        self._state.draft_left[slot].zero_()
        self.snapshot = self.snapshot.copy()
        self.snapshot.draft_left[slot] = 0
