"""The decoding methods that are compared, and the grid of settings that a sweep covers.

- "drafter" is a masked drafter alone, which unmasks --tokens-per-step positions a pass in order of entropy.
- "target" is the target alone, at one token a round.
- "speculative" is w=0, which follows the target exactly.
- "bridge-k1" is the bridge with one candidate, and "bridge" is PoE-Bridge with K.

All run on the same decoder, kernels and graphs. With any drafter but a masked one, the last three run on that
drafter's fixed tree. With the lookup alone, the bridge is left out.

`poebridge compare` adds transformers' own: "generate", and "assisted" for its assisted generation or lookup.

A sweep runs every combination, except those that decode alike: with one candidate, the ladder and the
selection rule change nothing. Its "speculative" baseline takes the first window and the first tree size. For
windows, a good W is about twice the tokens a round.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import checks
from ..config import MAX_WINDOW, Options

BASELINES = ("drafter", "target", "speculative")
METHODS = (*BASELINES, "bridge-k1", "bridge")
THEIRS = ("generate", "assisted")
LADDERS = ("mixed", "uniform")
# Any w above 0 gives a drafter its fixed tree, so that exact decoding and the bridge are compared on one.
FIXED_TREE = {"mixture_weight": Options.mixture_weight}


def tree_defaults(defaults: dict[str, Any]) -> dict[str, Any]:
    """A kind of drafter's own settings, but for w: the bridge is to be compared with exact decoding."""
    return {name: x for name, x in defaults.items() if name != "mixture_weight"}


@dataclass(frozen=True)
class Method:
    name: str
    options: Options
    tokens_per_step: int = 2  # of the drafter alone
    label: str = ""  # by default, as `poebridge eval` shows it

    def __post_init__(self) -> None:
        checks.choice("method", self.name, (*METHODS, *THEIRS))
        checks.integer("tokens_per_step", self.tokens_per_step, 1, MAX_WINDOW)
        object.__setattr__(self, "label", self.label or self._described())

    @classmethod
    def named(cls, name: str, options: Options, tokens_per_step: int = 2) -> "Method":
        """The method `name`, with the settings that its name implies laid over `options`."""
        checks.choice("method", name, METHODS)
        if name == "speculative":
            options = replace(options, mixture_weight=0.0)
        if name in ("speculative", "bridge-k1"):
            options = replace(options, n_parallel_samples=1, n_low_temp_samples=1)
        return cls(name, options, tokens_per_step)

    @property
    def uses_drafter(self) -> bool:
        return self.name not in ("target", "generate")

    @property
    def is_ours(self) -> bool:
        return self.name not in THEIRS

    @property
    def is_exact(self) -> bool:
        return not self.uses_drafter or (self.name != "drafter" and self.options.mixture_weight == 0)

    @property
    def settings(self) -> dict[str, str]:
        """What a sweep can vary, as it appears in labels. One candidate has no ladder and no selection."""
        options = self.options
        settings = {
            "w": f"w={options.mixture_weight:g}",
            "K": f"K={options.n_parallel_samples}",
            "W": f"W={options.verify_window_size}",
        }
        if options.tree_size:
            settings["tree"] = f"tree={options.tree_size}"
        if options.n_parallel_samples > 1:
            settings["ladder"] = "mixed" if options.high_temperature else "uniform"
            settings["selection"] = options.selection
        return settings

    def _described(self) -> str:
        if self.name == "target":
            return "target alone"
        if self.name == "drafter":
            return f"drafter alone, {self.tokens_per_step} a step"
        if self.name == "speculative":
            shape = (setting for name, setting in self.settings.items() if name in ("W", "tree"))
            return "speculative sampling, " + " ".join(shape)
        unusual = [setting for setting in self.settings.values() if setting not in ("mixed", "resample")]
        return "bridge, " + " ".join(unusual)


def grid(
    base: Options,
    *,
    weights: Sequence[float],
    candidates: Sequence[int],
    windows: Sequence[int | str],
    tree_sizes: Sequence[int],
    ladders: Sequence[str],
    selections: Sequence[str],
    greedy: bool = False,
) -> list[Method]:
    """Every combination, but only once where several would decode alike."""
    if "mixed" in ladders and "uniform" in ladders and not base.high_temperature:
        raise ValueError("mixed and uniform temperatures are the same with high_temperature=0")
    points = []
    for weight, count, window, tree_size, ladder, selection in itertools.product(
        weights, candidates, windows, tree_sizes, ladders, selections
    ):
        options = replace(
            base,
            mixture_weight=weight,
            n_parallel_samples=count,
            n_low_temp_samples=min(base.n_low_temp_samples, count),
            verify_window_size=window,
            tree_size=tree_size,
            high_temperature=base.high_temperature if ladder == "mixed" else None,
            selection=selection,
        )
        if weight == 0 or count == 1 or greedy:
            options = replace(
                options,
                n_parallel_samples=1,
                n_low_temp_samples=1,
                high_temperature=base.high_temperature,
                selection=base.selection,
            )
        points.append(Method.named("speculative" if weight == 0 else "bridge", options))
    return list(dict.fromkeys(points))
