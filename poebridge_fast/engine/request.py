"""What an engine is asked to do. It holds no padding and no type of transformers'."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ..config import Options
from .state import DeviceState


@dataclass(frozen=True)
class Penalties:
    """The logits processors that run inside the graph."""

    repetition: float = 1.0
    suppressed: tuple[int, ...] = ()
    min_new_tokens: int = 0  # until then, `too_early` is suppressed too
    too_early: tuple[int, ...] = ()


class Processors(Protocol):
    """Any other logits processors. They run on the host's terms, so a round with them is not captured."""

    def __call__(
        self, state: DeviceState, ids: Tensor, logits: Tensor, paths: Tensor, processed: set[tuple[int, int]]
    ) -> bool:
        """Process, in place, float32 logits [B, rows, width] along paths [B, K, n]; say if any row was new.

        A path lists rows, then -1. ids [B, rows] are the tokens that the target read. `processed` holds each
        (sequence, row) that is done, which is left alone, and gains the others.
        """


class Steps(Protocol):
    """Stands in for a target that can score no draft. Every round must then have one row."""

    def __call__(self, last_tokens: Tensor) -> Tensor:
        """Float32 logits [B, 1, width] after the tokens [B, 1]. The first call reads the prompts."""


@dataclass(frozen=True)
class Request:
    """Prompts, and how to continue them. The values have been checked."""

    prompts: Sequence[Sequence[int]]
    max_new_tokens: int
    options: Options = field(default_factory=Options)
    seed: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_ids: tuple[int, ...] = ()
    penalties: Penalties = Penalties()
    processors: Processors | None = None
    steps: Steps | None = None
    keeps_logits: bool = False  # each round's `Outcome` holds the target's rows

    @property
    def temperatures(self) -> list[float]:
        """One for each candidate that runs."""
        return self.options.temperatures(self.temperature)

    @property
    def ignores_drafter(self) -> bool:
        """Whether the tokens are the same whatever the drafter says. Windows spend uniforms on its drafts."""
        return self.options.mixture_weight == 0 and (self.temperature == 0 or bool(self.options.tree_size))

    @property
    def longest_prompt(self) -> int:
        return max(map(len, self.prompts))

    @property
    def max_length(self) -> int:
        """The most tokens that any text can come to hold."""
        return self.longest_prompt + self.max_new_tokens
