"""What an engine is asked to do, and what it answers. It holds no padding and no type of transformers'."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.params import Sampling
from ..config import Options
from .state import DeviceState


@dataclass(frozen=True)
class Penalties:
    """The logits processors that run inside the graph."""

    repetition: float = 1.0
    suppressed: tuple[int, ...] = ()
    min_new_tokens: int = 0  # until then, `too_early` is suppressed too
    too_early: tuple[int, ...] = ()
    biases: tuple[tuple[int, float], ...] = ()  # tokens, and what their logits gain
    presence: float = 0.0  # what a token's logit loses once it is among the new tokens
    frequency: float = 0.0  # and for each time that it is


class Constraint(Protocol):
    """The tokens that may follow, as a grammar says. It follows one sequence's text, once."""

    @property
    def error(self) -> str | None:
        """Why it allows nothing any more."""

    def allowed(self, path: tuple[int, ...]) -> np.ndarray:
        """After the text and then this path, which it allows. Token i is bit i % 8 of byte i // 8."""

    def advance(self, tokens: list[int]) -> None:
        """The text has gained these. A fault shows in `error`, and does not raise."""


class Interjection(Protocol):
    """Tokens that the host writes into an answer, as when a thought has used up its budget."""

    @property
    def after(self) -> int:
        """So many new tokens, and at least one."""

    def __call__(self, made: list[int]) -> list[int] | None:
        """What follows these new tokens; or None, to be asked again after one more."""


@dataclass(frozen=True, eq=False)
class Sequence:
    """A prompt, and how to continue it. The values have been checked. It is known by its identity."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int = 0
    stream: int = 0  # sequences with one seed and different streams draw independently
    stop_ids: tuple[int, ...] = ()
    penalties: Penalties = Penalties()
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # with a number, its deltas have `Logprobs`, with so many alternatives
    salt: str = ""  # it shares cached prefixes only with sequences that have the same one
    resumed: int = 0  # of the prompt's last tokens, so many are new ones that it has already made
    # Lengths of the prompt that later prompts are likely to share, ascending: see `Encoded.boundaries`.
    boundaries: tuple[int, ...] = ()
    scores_prompt: bool = False  # with `top_logprobs`, its first delta has its prompt's too
    interjection: Interjection | None = None  # for a `Batcher`; an engine passes it over

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens


class Logprobs(NamedTuple):
    """From the target's own row behind a token: before penalties, constraints, temperature and truncation."""

    chosen: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, logits: Tensor, tokens: list[int], top: int) -> list["Logprobs"]:
        """For each token, from its row of logits."""
        rows = logits.float().log_softmax(-1)
        chosen = rows.gather(1, torch.tensor(tokens, dtype=torch.int64, device=rows.device)[:, None])
        values, ids = (x.tolist() for x in rows.topk(min(top, rows.shape[1])))
        return [
            cls(own, list(zip(*others, strict=True)))
            for own, *others in zip(chosen[:, 0].tolist(), ids, values, strict=True)
        ]


class Delta(NamedTuple):
    """What one round did for a sequence."""

    sequence: Sequence
    tokens: list[int]
    finished: bool  # its slot is free
    error: str | None  # why it failed
    logprobs: list[Logprobs]  # for each token, if it asked; but not for an interjection's, which come last
    reused: int  # of its prompt, the tokens that the target did not have to read
    prompt_logprobs: tuple[Logprobs, ...] = ()  # for each of its tokens but the first


class Processors(Protocol):
    """Other logits processors, for a batch that fills the slots in order. They are never captured."""

    @property
    def in_order(self) -> bool:
        """Whether they must see each kept token once, in order, and no other."""

    def __call__(
        self, state: DeviceState, ids: Tensor, logits: Tensor, paths: Tensor, processed: set[tuple[int, int]]
    ) -> bool:
        """Process, in place, float32 logits [B, rows, V] along paths [B, K, n]; say if any row was new.

        A path lists rows, then -1. ids [B, rows] are the tokens that the target read. `processed` holds each
        (slot, row) that is done, which is left alone, and gains the others.
        """

    def stop_after(self, state: DeviceState, chunks: Tensor) -> bool:
        """Whether the caller will stop some sequence, once the texts have gained chunks [B, n]."""


@dataclass(frozen=True)
class Workload:
    """What all the sequences of a run share, and the sizes to prepare for. Longer texts are served too."""

    options: Options
    slots: int
    candidates: int  # the most that a sequence runs
    longest_prompt: int
    max_new_tokens: int
    processors: Processors | None = None
    keeps_logits: bool = False  # each round's `Outcome` holds the target's rows
    shared_rows: int | None = None  # a round's busy slots share so many, and `tree_size` is the most for one
    pool: int | None = None  # the slots' caches share room for so many tokens. That needs a `Scheduler`

    @classmethod
    def of(
        cls,
        sequences: list[Sequence],
        options: Options,
        processors: Processors | None = None,
        keeps_logits: bool = False,
    ) -> "Workload":
        """With a slot for each."""
        sizes = (
            (len(each.sampling.temperatures), len(each.prompt), each.max_new_tokens) for each in sequences
        )
        candidates, longest, budget = map(max, zip(*sizes, strict=True))
        return cls(options, len(sequences), candidates, longest, budget, processors, keeps_logits)

    @property
    def max_length(self) -> int:
        return self.longest_prompt + self.max_new_tokens
