"""The state of each sequence: on the device, and as the host last read it."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.layout import Field

Array = TypeVar("Array", Tensor, np.ndarray)


class State(Generic[Array]):
    """The state table, and a view [B] of each of its rows. `Field` says what they mean."""

    def __init__(self, table: Array) -> None:
        self.table: Array = table
        self.length: Array = table[Field.LENGTH]
        self.draft_left: Array = table[Field.DRAFT_LEFT]
        self.draft_start: Array = table[Field.DRAFT_START]
        self.previous_draft_start: Array = table[Field.PREVIOUS_DRAFT_START]
        self.passes: Array = table[Field.PASSES]
        self.max_length: Array = table[Field.MAX_LENGTH]
        self.prompt_len: Array = table[Field.PROMPT_LEN]
        self.chunk_len: Array = table[Field.CHUNK_LEN]
        self.winner: Array = table[Field.WINNER]
        self.broken: Array = table[Field.BROKEN]
        self.zero_weight: Array = table[Field.ZERO_WEIGHT]
        self.chunk: Array = table[Field.CHUNK :]  # [the longest chunk, B]

    @property
    def active(self) -> Array:
        return self.draft_left > 0

    @property
    def needs_draft(self) -> Array:
        return (self.draft_start == self.length) & self.active

    @property
    def last_draft_start(self) -> Array:
        """Where the last pass that has run began. A sequence may be waiting for its next."""
        waits = self.draft_start == self.length
        return self.draft_start + waits * (self.previous_draft_start - self.draft_start)

    @property
    def new_tokens(self) -> Array:
        return self.length - self.prompt_len


class Snapshot(State[np.ndarray]):
    """The host's copy of the state table. Later rounds leave it as it is."""

    def copy(self) -> "Snapshot":
        return Snapshot(self.table.copy())


class Reading:
    """A copy of the state table that is on its way to the host. Work queued after it does not delay it."""

    def __init__(self, table: Tensor, staging: Tensor) -> None:
        self._copy = staging.copy_(table, non_blocking=True) if table.is_cuda else table.clone()
        self._copied = torch.cuda.current_stream(table.device).record_event() if table.is_cuda else None

    def wait(self) -> Snapshot:
        if self._copied is not None:
            self._copied.synchronize()
        return Snapshot(self._copy.numpy().copy())


def on_host(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Begin to copy them, and return a function that waits for the copies alone."""
    copies, device = [x.to("cpu", non_blocking=True) for x in tensors], tensors[0].device
    copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait() -> list[Tensor]:
        if copied is not None:
            copied.synchronize()
        return copies

    return wait


class DeviceState(State[Tensor]):
    """The table and the texts, in buffers that keep their addresses until `grow`, so graphs can hold them."""

    def __init__(self, batch: int, capacity: int, max_chunk: int, device: torch.device) -> None:
        super().__init__(torch.zeros(Field.CHUNK + max_chunk, batch, dtype=torch.int64, device=device))
        self.token_ids = self.table.new_zeros(batch, capacity)  # each text from column 0 on, with no padding
        self.device = device
        self.slots: Tensor | None = None  # the engine's, if this is a copy of only some
        self.max_gain = max_chunk  # no text has gained more tokens in the last round
        staging = self.table.new_empty(2, *self.table.shape, device="cpu", pin_memory=device.type == "cuda")
        self._staging = itertools.cycle(staging)

    def grow(self, capacity: int) -> None:
        self.token_ids = F.pad(self.token_ids, (0, capacity - self.token_ids.shape[1]))

    def clear(self) -> Snapshot:
        """Leave every slot inactive, with a text of one token."""
        host = Snapshot(np.zeros(self.table.shape, dtype=np.int64))
        host.length[:] = host.prompt_len[:] = host.max_length[:] = 1
        self.table.zero_()
        for ones in (self.length, self.prompt_len, self.max_length):
            ones.fill_(1)
        return host

    def write_texts(self, slots: list[int], texts: Sequence[Sequence[int]]) -> None:
        ids = np.zeros((len(texts), self.token_ids.shape[1]), dtype=np.int64)
        for row, text in zip(ids, texts, strict=True):
            row[: len(text)] = text
        self.token_ids[slots] = torch.from_numpy(ids).to(self.device)

    def read(self) -> Reading:
        """A round's one read from the device. At most two may be under way."""
        return Reading(self.table, next(self._staging))

    def last_tokens(self) -> Tensor:
        """[B, 1]: the token of each text that the target has yet to read."""
        return self.token_ids.gather(1, self.length[:, None] - 1)

    def busiest(self, count: int) -> "DeviceState":
        """`only` so many slots: the active ones, and then others. There must be no more active ones."""
        if count == len(self.length):
            return self
        return self.only(self.draft_left.sign().argsort(descending=True, stable=True)[:count])

    def only(self, slots: Tensor | None) -> "DeviceState":
        """A copy of these slots, to read from; or itself for None."""
        if slots is None:
            return self
        part = self.but(slots=slots, token_ids=self.token_ids.index_select(0, slots))
        State.__init__(part, self.table.index_select(1, slots))
        return part

    def but(self, **changes: Tensor | int) -> "DeviceState":
        """With other values of some attributes. It shares the rest."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def on(self, device: torch.device) -> "DeviceState":
        """Itself on its own device, and elsewhere buffers for `copy_from` to fill."""
        if device == self.device:
            return self
        batch, capacity = self.token_ids.shape
        return DeviceState(batch, capacity, len(self.chunk), device)

    def copy_from(self, other: "DeviceState") -> None:
        if other is not self:
            self.token_ids.copy_(other.token_ids)
            self.table.copy_(other.table)
