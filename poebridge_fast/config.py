"""The PoE-Bridge arguments of `fast_generate`, and the bounds of every setting. It needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import checks

MAX_CANDIDATES = 256
MAX_WINDOW = 1024
MAX_TREE_SIZE = 1024
MAX_LOOKAHEAD = 8192
MAX_BATCH = 16384
MAX_VOCABULARY = 2**24  # `RowStats` holds a token id in a float32
BACKENDS = ("auto", "triton", "native", "torch")
FORMATS = ("int8", "int4", "fp8", "none")  # the values of `quantize`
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


BY_DRAFTER = ("mixture_weight", "verify_window_size", "tree_size")  # None leaves these to the drafter's kind
SIZED_TREE = (16, 15)  # the most rows and the greatest depth of a tree that sizes itself
# The rows and depth that tree_size="auto" stands for where it cannot: on a CPU, and on a GPU.
FIXED_TREES = {"block": ((16, 32), (64, 32)), "causal": ((4, 3), (64, 6))}


def by_drafter(kind: str, devices: tuple[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings `BY_DRAFTER` that apply, for a drafter of this kind. `devices` are its and the target's.

    tree_size stays "auto" only where each round can size its tree: on a CPU, uncaptured, and at w=0. Above 0
    the tree's shape is part of the distribution, so it must not follow a clock.
    """
    own = {name: given[name] for name in BY_DRAFTER if given.get(name) is not None}
    if kind not in FIXED_TREES:
        if own.get("tree_size") == "auto":
            raise ValueError(f"tree_size 'auto' is for causal and block drafters: give a {kind} one a number")
        return {name: getattr(Options, name) for name in BY_DRAFTER} | own
    found = {"mixture_weight": 0.0, "tree_size": "auto"} | own
    rows, depth = FIXED_TREES[kind][devices[1].startswith("cuda")]
    if found["tree_size"] == "auto":
        on_host = all(each.startswith("cpu") for each in devices) and given.get("backend") != "triton"
        if on_host and found["mixture_weight"] == 0:
            depth = SIZED_TREE[1]
        else:
            found["tree_size"] = rows
    return {"verify_window_size": depth} | found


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
    tree_size: int | str | None = None  # None is 0: windows. See `by_drafter` for "auto"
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
        if not isinstance(self.tree_size, str):
            checks.integer("tree_size", self.tree_size, 0, MAX_TREE_SIZE)
        elif self.tree_size != "auto":
            raise ValueError(f"tree_size must be an integer or 'auto', not {self.tree_size!r}")
        if self.tree_size and self.verify_window_size == "auto":
            raise ValueError(
                "verify_window_size 'auto' has no meaning on a tree, where it is the greatest depth: "
                "give a number, or leave it out"
            )
        if self.tree_size and self.selection == "logit_gap":
            raise ValueError(
                "selection 'logit_gap' has no meaning on a tree, since it exists to reproduce the released "
                "code's windows: use 'resample', or a tree size of 0"
            )

    @property
    def tree_rows(self) -> int:
        """The most that a round's tree has; 0 on windows."""
        return SIZED_TREE[0] if isinstance(self.tree_size, str) else self.tree_size or 0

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
