"""Sampling settings as the backends take them."""

from collections.abc import Sequence

import torch

from poebridge_kernels.layout import SamplingParams, Setting

from ..config import MAX_VOCABULARY


def sampling_params(
    temperatures: Sequence[float],  # one for each candidate
    temperature: float,  # the target's
    mixture_weight: float,
    top_k: int,
    top_p: float,
    min_p: float,
    device: torch.device | str,
    lacking: Sequence[int] = (),
) -> SamplingParams:
    # Within these bounds 1/t is a normal float32, and beyond them nothing changes.
    target, *ladder = (t and min(max(t, 1e-30), 1e30) for t in (temperature, *temperatures))
    settings = {
        Setting.MIXTURE_WEIGHT: mixture_weight,
        Setting.TEMPERATURE: target,
        Setting.TOP_K: min(top_k, MAX_VOCABULARY),
        Setting.TOP_P: top_p,
        Setting.MIN_P: min_p,
    }
    return SamplingParams(
        temperatures=torch.tensor(ladder, dtype=torch.float32, device=device),
        settings=torch.tensor([settings[entry] for entry in Setting], dtype=torch.float32, device=device),
        truncates=top_k > 0 or top_p < 1 or min_p > 0,
        lacking=torch.tensor(lacking, dtype=torch.int64, device=device) if lacking else None,
    )
