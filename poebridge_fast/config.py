"""The PoE-Bridge arguments of `fast_generate`, and the bounds of every setting. It needs no torch."""

import math
from dataclasses import dataclass
from typing import Any

from . import checks

MAX_CANDIDATES = 256
MAX_WINDOW = 1024
MAX_TREE_SIZE = 1024
MAX_LOOKAHEAD = 8192
MAX_BATCH = 16384
MAX_VOCABULARY = 2**24  # `RowStats` holds a token id in a float32
BACKENDS = ("auto", "triton", "torch")
ATTENTIONS = ("auto", "triton", "sdpa", "flash")
SELECTIONS = ("resample", "logit_gap")

# Settings that several front ends take: generate()'s, the command's flags and `ops.Sampling`.
BOUNDS = {
    "mixture_weight": (checks.number, 0, 1),
    "max_new_tokens": (checks.integer, 1, math.inf),
    "min_new_tokens": (checks.integer, 0, math.inf),
    "temperature": (checks.number, 0, math.inf),
    "top_k": (checks.integer, 0, math.inf),
    "top_p": (checks.number, 0, 1),
    "min_p": (checks.number, 0, 1),
    "repetition_penalty": (checks.number, 0, math.inf),
}


# Where a kind of drafter departs from the paper's settings: on a CPU, and on a GPU, where more rows are free.
DRAFTER_DEFAULTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "masked": ({}, {}),
    "block": ({"mixture_weight": 0.0, "tree_size": 16}, {"mixture_weight": 0.0, "tree_size": 64}),
    "causal": (
        {"mixture_weight": 0.0, "tree_size": 4, "verify_window_size": 3},
        {"mixture_weight": 0.0, "tree_size": 64, "verify_window_size": 6},
    ),
}
BY_DRAFTER = ("mixture_weight", "verify_window_size", "tree_size")  # None leaves these to the drafter's kind


def drafter_defaults(kind: str, device: str) -> dict[str, Any]:
    return dict(DRAFTER_DEFAULTS[kind][device.startswith("cuda")])


def check_settings(**values: Any) -> None:
    """Hold each to its `BOUNDS`. Like all errors in this file, the message begins with the setting's name."""
    for name, value in values.items():
        check, low, high = BOUNDS[name]
        check(name, value, low, high)
    if values.get("repetition_penalty") == 0:
        raise ValueError("repetition_penalty must be above 0; 1.0 turns it off")


@dataclass(frozen=True)
class DraftPolicy:
    """How a drafter makes its passes."""

    lookahead: int  # the most positions that one pass covers
    kv_window: int | None = None


@dataclass(frozen=True)
class Options:
    """See `fast_generate`. The defaults are the paper's, which are a masked drafter's."""

    mixture_weight: float = 0.3
    n_parallel_samples: int = 4
    verify_window_size: int | str = 32
    max_lookahead: int = 256
    high_temperature: float | None = 0.7
    n_low_temp_samples: int = 1
    anneal_temp: bool = True
    kv_window: int | None = None
    selection: str = "resample"
    seed: int | None = None
    backend: str = "auto"
    attention: str = "auto"
    tree_size: int | None = None  # None is 0: windows
    reuse_prefix: bool = False

    def __post_init__(self) -> None:
        check_settings(mixture_weight=self.mixture_weight)
        checks.integer("n_parallel_samples", self.n_parallel_samples, 1, MAX_CANDIDATES)
        if isinstance(self.verify_window_size, str):
            if self.verify_window_size != "auto":
                raise ValueError(
                    f"verify_window_size must be an integer or 'auto', not {self.verify_window_size!r}"
                )
        else:
            checks.integer("verify_window_size", self.verify_window_size, 1, MAX_WINDOW)
        checks.integer("max_lookahead", self.max_lookahead, 1, MAX_LOOKAHEAD)
        if self.high_temperature is not None:
            checks.number("high_temperature", self.high_temperature, 0)
        checks.integer("n_low_temp_samples", self.n_low_temp_samples, 0, self.n_parallel_samples)
        checks.choice("anneal_temp", self.anneal_temp, (True, False))
        if self.kv_window is not None:
            checks.integer("kv_window", self.kv_window, 0, 2**31)
        checks.choice("selection", self.selection, SELECTIONS)
        if self.seed is not None:
            checks.integer("seed", self.seed, 0, 2**64 - 1)
        checks.choice("backend", self.backend, BACKENDS)
        checks.choice("attention", self.attention, ATTENTIONS)
        checks.choice("reuse_prefix", self.reuse_prefix, (True, False))
        if self.tree_size is not None:
            self._check_tree()
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, checks.plain(value))

    def _check_tree(self) -> None:
        checks.integer("tree_size", self.tree_size, 0, MAX_TREE_SIZE)
        if self.tree_size and self.verify_window_size == "auto":
            raise ValueError(
                "verify_window_size 'auto' has no meaning on a tree, whose cost does not depend on its "
                "depth: give the greatest depth as a number, or a tree size of 0"
            )
        if self.tree_size and self.selection == "logit_gap":
            raise ValueError(
                "selection 'logit_gap' has no meaning on a tree, since it exists to reproduce the released "
                "code's windows: use 'resample', or a tree size of 0"
            )

    @property
    def draft_policy(self) -> DraftPolicy:
        return DraftPolicy(self.max_lookahead, self.kv_window)

    def temperatures(self, temperature: float) -> list[float]:
        """One for each candidate that runs. At w=0 and under greedy decoding, one candidate is enough."""
        if temperature == 0 or self.mixture_weight == 0:
            return [temperature]
        high = max(self.high_temperature or 0, temperature)
        rising = self.n_parallel_samples - self.n_low_temp_samples
        shares = [(i + 1) / rising if self.anneal_temp else 1 for i in range(rising)]
        return [temperature] * self.n_low_temp_samples + [
            temperature + s * (high - temperature) for s in shares
        ]
