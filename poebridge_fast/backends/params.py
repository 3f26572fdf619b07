"""Sampling settings as the backends take them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from poebridge_kernels.layout import SamplingParams

from ..config import MAX_VOCABULARY

Step = TypeVar("Step", bound=Callable[..., Any])


class Sampling(NamedTuple):
    """One sequence's settings. All but the first field are in the order of `Setting`."""

    temperatures: Sequence[float]  # one for each candidate
    mixture_weight: float
    temperature: float  # the target's
    top_k: int
    top_p: float
    min_p: float

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


def sampling_params(
    sequences: Sequence[Sampling], device: torch.device | str, lacking: Sequence[int] = ()
) -> SamplingParams:
    ladders = [list(map(_normal, each.temperatures)) for each in sequences]
    settings = [(w, _normal(t), min(k, MAX_VOCABULARY), *rest) for _, w, t, k, *rest in sequences]
    return SamplingParams(
        temperatures=torch.tensor(ladders, dtype=torch.float32, device=device),
        settings=torch.tensor(settings, dtype=torch.float32, device=device),
        truncates=any(each.truncates for each in sequences),
        lacking=torch.tensor(lacking, dtype=torch.int64, device=device) if lacking else None,
    )


def _normal(temperature: float) -> float:
    """Within these bounds 1/t is a normal float32, and beyond them nothing changes."""
    return temperature and min(max(temperature, 1e-30), 1e30)


def by_settings(step: Step) -> Step:
    """Lets a PyTorch step that takes one row of settings for all take a row for each sequence.

    Neighbours with equal settings share a call. The step's last argument is its `SamplingParams`.
    """

    @functools.wraps(step)
    def for_each_run(*arguments: Any) -> Any:
        *inputs, params = arguments
        values = torch.cat([params.temperatures, params.settings], 1)
        starts = [0, *((values[1:] != values[:-1]).any(1).nonzero()[:, 0] + 1).tolist()]
        results = []
        for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
            shared = params._replace(temperatures=params.temperatures[start], settings=params.settings[start])
            results.append(step(*(_part(each, slice(start, end)) for each in inputs), shared))
        return (
            results[0] if len(results) == 1 else results[0]._make(map(torch.cat, zip(*results, strict=True)))
        )

    return cast(Step, for_each_run)


def _part(x: Any, sequences: slice) -> Any:
    return x[sequences] if isinstance(x, Tensor) else x._make(field[sequences] for field in x)
