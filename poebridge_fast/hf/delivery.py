"""The host's side of a call: committed chunks become output, streamed tokens and stopping decisions.

Sequences advance at their own pace, but streamers and criteria expect generate()'s lockstep. So a step is
released only when every unfinished sequence has reached it. Criteria then see exactly the calls that
generate() would make, which is right for stateful ones too.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.engine import Step
from .inputs import Inputs
from .scores import Scores


class Delivery:
    """The output of one call, as it grows."""

    def __init__(self, inputs: Inputs, streamer: Any) -> None:
        self._inputs, self._streamer = inputs, streamer
        batch, self._width = inputs.input_ids.shape
        self._pad = inputs.pad_id or 0
        self._ids = np.full((batch, self._width + inputs.request.max_new_tokens), self._pad, dtype=np.int64)
        self._ids[:, : self._width] = inputs.input_ids.numpy()
        self.made = np.zeros(batch, dtype=np.int64)  # new tokens of each sequence
        self.finished = np.zeros(batch, dtype=bool)
        self._satisfied = np.zeros(batch, dtype=bool)  # a criterion has asked it to stop
        self._released = 0
        self.scores = None if inputs.outputs is None else Scores(inputs.outputs, inputs.device)

    def add(self, step: Step) -> list[int]:
        """Take a round's chunks. Return the sequences that a criterion stopped before the device did."""
        host, target_rows = step.after, step.outcome.rows
        sizes = host.chunk_len * ~self.finished
        if self.scores is not None and target_rows is not None:
            self.scores.add(target_rows, self.made, sizes)
        i, rows = np.nonzero(np.arange(len(host.chunk))[:, None] < sizes)
        self._ids[rows, self._width + self.made[rows] + i] = host.chunk[i, rows]
        self.made += sizes
        self.finished |= ~host.active
        if self._streamer is not None or self._inputs.criteria:
            self._release()
        return np.flatnonzero(self.finished & host.active).tolist()

    def _release(self) -> None:
        while self._released < (self.made.max() if self.finished.all() else self.made[~self.finished].min()):
            self._released += 1
            end = self._width + self._released
            if self._inputs.criteria:
                ids = torch.tensor(self._ids[:, :end], device=self._inputs.device)
                scores = None if self.scores is None else self.scores.scores(self._released)
                self._satisfied |= self._inputs.criteria(ids, scores).cpu().numpy()
                stopped = (
                    self._satisfied
                    if self._inputs.pad_id is not None
                    else self._satisfied & self._satisfied.all()
                )
                self._ids[stopped, end:] = self._pad
                self.made[stopped] = np.minimum(self.made[stopped], self._released)
                self.finished |= stopped
            if self._streamer is not None:
                self._streamer.put(torch.tensor(self._ids[:, end - 1], device="cpu"))

    def sequences(self) -> Tensor:
        return torch.tensor(self._ids[:, : self._width + self.made.max()], device=self._inputs.device)
