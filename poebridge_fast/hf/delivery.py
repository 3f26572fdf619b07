"""The host's side of a call: committed chunks become output, streamed tokens and stopping decisions.

Sequences advance at their own pace, but streamers and criteria expect generate()'s lockstep. So a step is
released only when every unfinished sequence has reached it. Criteria then see exactly the calls that
generate() would make, which is right for stateful ones too.

A criterion's `scores` are None without `output_scores`. `stop_strings` and `max_time` are judged on the host.
Other criteria get their ids on the device of `input_ids`, which costs one copy a round and a wait for each
verdict, but never a wait for the round. Passing `input_ids` on the CPU avoids both.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ..backends.streams import overtaking
from ..engine.engine import Engine
from ..engine.rounds import Step
from ..host.lane import Delivered
from ..results import Stats
from .inputs import Inputs
from .processors import STOCK_CRITERIA
from .scores import Scores


class BrokenLogitsError(RuntimeError):
    """A sequence needed a row of logits that held NaN, +inf or nothing finite."""


@dataclass
class GenerateOutput(GenerateDecoderOnlyOutput):
    """`sequences`, `scores` and `logits`, as from generate(), and `stats`."""

    stats: Stats | None = None


class HostCriterion:
    """Marks a stopping criterion that can take its ids on the host, where they need no copy and no wait."""


class Delivery:
    """The output of one call, as it grows. Row b of the batch has slot b."""

    def __init__(self, inputs: Inputs, streamer: Any) -> None:
        self._inputs, self._streamer = inputs, streamer
        batch, self._width = inputs.input_ids.shape
        self._pad = inputs.pad_id or 0
        self._ids = inputs.input_ids.numpy().astype(np.int64)  # the prompts, and then the output so far
        self.made = np.zeros(batch, dtype=np.int64)  # new tokens of each sequence
        self.finished = np.zeros(batch, dtype=bool)
        self._satisfied = np.zeros(batch, dtype=bool)  # a criterion has asked it to stop
        self._released = 0
        self._starts: list[np.ndarray] = []  # for each round, where each sequence's chunk began
        self._zero_weight: list[np.ndarray] = []
        self.scores = None if inputs.outputs is None else Scores(inputs.outputs, inputs.device)
        on_host = all(
            isinstance(each, HostCriterion) or type(each) in STOCK_CRITERIA for each in inputs.criteria
        )
        self._criteria_device = torch.device("cpu") if on_host else inputs.device

    def add(self, step: Step) -> Delivered:
        """Take a round's chunks, and name the sequences that a criterion stopped before the device did."""
        if broken := np.flatnonzero(step.after.broken).tolist():
            raise BrokenLogitsError(f"in sequence {broken[0]}, {step.error(broken[0])}")
        budget = self._inputs.workload.max_new_tokens
        self._starts.append(np.where(step.before.active, step.before.new_tokens, budget))
        self._zero_weight.append(step.after.zero_weight > 0)
        host, target_rows = step.after, step.outcome and step.outcome.rows
        sizes = host.chunk_len * ~self.finished
        if self.scores is not None and target_rows is not None:
            self.scores.add(target_rows, self.made, sizes)
        if (needed := self._width + int((self.made + sizes).max())) > self._ids.shape[1]:
            self._ids = np.pad(self._ids, ((0, 0), (0, needed)), constant_values=self._pad)
        i, rows = np.nonzero(np.arange(len(host.chunk))[:, None] < sizes)
        self._ids[rows, self._width + self.made[rows] + i] = host.chunk[i, rows]
        self.made += sizes
        self.finished |= ~host.active
        if self._streamer is not None or self._inputs.criteria:
            self._release()
        stopped = np.flatnonzero(self.finished & host.active).tolist()
        return Delivered(self.made, [self._inputs.sequences[row] for row in stopped])

    def _release(self) -> None:
        ids = None  # for the criteria: one copy serves all of a round's steps, unless a sequence stops
        while self._released < (self.made.max() if self.finished.all() else self.made[~self.finished].min()):
            self._released += 1
            end = self._width + self._released
            if self._inputs.criteria:
                ids = self._judge(ids, end)
            if self._streamer is not None:
                self._streamer.put(torch.tensor(self._ids[:, end - 1], device="cpu"))

    def _judge(self, ids: Tensor | None, end: int) -> Tensor | None:
        """Ask the criteria about the first `end` columns. Return their ids, unless those are stale."""
        scores = None if self.scores is None else self.scores.scores(self._released)
        # Scores come from the engine's stream. Without them, the next round may be running there.
        with overtaking(self._criteria_device) if self.scores is None else contextlib.nullcontext():
            if ids is None:
                ids = torch.tensor(
                    self._ids[:, : self._width + self.made.max()], device=self._criteria_device
                )
            self._satisfied |= self._inputs.criteria(ids[:, :end].contiguous(), scores).cpu().numpy()
        stopped = (
            self._satisfied if self._inputs.pad_id is not None else self._satisfied & self._satisfied.all()
        )
        is_cut = (self.made[stopped] > self._released).any()
        self._ids[stopped, end:] = self._pad
        self.made[stopped] = np.minimum(self.made[stopped], self._released)
        self.finished |= stopped
        return None if is_cut else ids

    def output(self, engine: Engine, prefill_seconds: float, decode_seconds: float) -> GenerateOutput:
        counted, scores, count = np.array(self._starts) < self.made, self.scores, int(self.made.max())
        return GenerateOutput(
            sequences=torch.tensor(self._ids[:, : self._width + count], device=self._inputs.device),
            scores=scores and scores.scores(count),
            logits=scores and scores.logits(count),
            stats=Stats(
                new_tokens=int(self.made.sum()),
                rounds=len(self._starts),
                draft_passes=engine.draft_passes,
                zero_weight_rounds=int((counted & np.array(self._zero_weight)).sum()),
                sequence_rounds=int(counted.sum()),
                prefill_seconds=prefill_seconds,
                decode_seconds=decode_seconds,
                reused_tokens=engine.reused_tokens,
            ),
        )
