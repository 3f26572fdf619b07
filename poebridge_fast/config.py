"""Every setting, declared once: its default, its bounds and its flag's help. It needs no torch."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from . import checks

MAX_CANDIDATES = 256
MAX_WINDOW = 1024
MAX_TREE_SIZE = 1024
SIZED_ROWS = 16  # the most in a tree that sizes itself
MAX_LOOKAHEAD = 8192
MAX_BATCH = 16384
MAX_VOCABULARY = 2**24  # `RowStats` holds a token id in a float32
BACKENDS = ("auto", "triton", "native", "torch")
FORMATS = ("int8", "int4", "fp8", "none")  # the values of `quantize`
TARGET_FORMATS = ("lossless", *FORMATS)
ATTENTIONS = ("auto", "triton", "sdpa", "flash")
SELECTIONS = ("resample", "logit_gap")


class Setting(NamedTuple):
    kind: type | tuple[str, ...]  # int, float or bool; or the choices
    help: str | None  # None if the commands have no flag for it
    low: float = 0
    high: float = math.inf
    takes_auto: bool = False

    def check(self, name: str, value: Any) -> None:
        """Like all errors in this file, the message begins with the setting's name."""
        if self.takes_auto and isinstance(value, str):
            if value != "auto":
                raise ValueError(f"{name} must be an integer or 'auto', not {value!r}")
        elif self.kind in (int, float):
            (checks.integer if self.kind is int else checks.number)(name, value, self.low, self.high)
        else:
            checks.choice(name, value, self.kind if isinstance(self.kind, tuple) else (True, False))


# Those of generate() that the commands and a prompt file's records can give.
SAMPLING = {
    "max_new_tokens": Setting(int, "the token budget", 1),
    "min_new_tokens": Setting(int, "no end of text before this many"),
    "temperature": Setting(float, "0 is greedy"),
    "top_p": Setting(float, "1 is off", 0, 1),
    "top_k": Setting(int, "0 is off"),
    "min_p": Setting(float, "0 is off", 0, 1),
    "repetition_penalty": Setting(float, "1 is off"),
}


def check_settings(**values: Any) -> None:
    for name, value in values.items():
        SETTINGS[name].check(name, value)
    if values.get("repetition_penalty") == 0:
        raise ValueError("repetition_penalty must be above 0; 1.0 turns it off")


@dataclass(frozen=True)
class DraftPolicy:
    """How a drafter makes its passes."""

    lookahead: int  # the most positions that one pass covers
    kv_window: int | None = None


def _option(default: Any, *setting: Any) -> Any:
    return field(default=default, metadata={"setting": Setting(*setting)})


@dataclass(frozen=True)
class Options:
    """See `fast_generate`. The defaults are the paper's, which are a masked drafter's."""

    mixture_weight: float = _option(0.3, float, "w, the drafter's share in the bridge; 0 is exact", 0, 1)
    n_parallel_samples: int = _option(4, int, "K, the candidates in a round", 1, MAX_CANDIDATES)
    verify_window_size: int | str = _option(
        32, int, "W, positions in a round, or a tree's depth", 1, MAX_WINDOW, True
    )
    max_lookahead: int = _option(256, int, "the most masks in a drafter pass", 1, MAX_LOOKAHEAD)
    high_temperature: float | None = _option(0.7, float, "the last candidate's; 0 for no rise")
    n_low_temp_samples: int = _option(1, int, "candidates that use --temperature")
    anneal_temp: bool = _option(True, bool, "the others rise evenly")
    kv_window: int | None = _option(None, int, "cache the drafter's text but for N tokens", 0, 2**31)
    selection: str = _option("resample", SELECTIONS, "how the winner is chosen")
    seed: int | None = _option(None, int, "makes sampling repeatable", 0, 2**64 - 1)
    backend: str = _option("auto", BACKENDS, "auto is Triton on a GPU and native on a CPU")
    attention: str = _option("auto", ATTENTIONS, "the decoder's attention kernel")
    tree_size: int | str | None = _option(
        None, int, "rows of each round's tree; 0 is K windows", 0, MAX_TREE_SIZE, True
    )
    prompt_lookup_num_tokens: int | None = _option(
        None, int, "the most that the lookup guesses in a row; 0 turns it off", 0, MAX_WINDOW
    )
    reuse_prefix: bool = _option(False, bool, None)

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None or "None" not in str(each.type):
                SETTINGS[each.name].check(each.name, value)
            object.__setattr__(self, each.name, checks.plain(value))
        checks.integer("n_low_temp_samples", self.n_low_temp_samples, 0, self.n_parallel_samples)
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
        return SIZED_ROWS if isinstance(self.tree_size, str) else self.tree_size or 0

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


OPTIONS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Options)}
SETTINGS = OPTIONS | SAMPLING
