"""Which pair runs, and on which devices."""

import argparse
from dataclasses import dataclass

import torch

from .. import presets


@dataclass(frozen=True)
class Placed:
    name: str
    device: str
    dtype: str | None


def place(
    args: argparse.Namespace, names: tuple[str, str] | None, local_rank: int = 0, local_size: int = 1
) -> tuple[Placed, Placed]:
    """The drafter and the target. With no `names`: the paper's pair if it fits, or else the small one."""
    count = torch.cuda.device_count()
    gpus = [f"cuda:{i}" for i in range(local_rank, count, local_size)]  # this process's share
    gpus = gpus or ([f"cuda:{local_rank % count}"] if count else [])
    targets = _devices("--device", args.device, gpus)
    drafts = _devices("--draft-device", args.draft_device, gpus) if args.draft_device else targets
    choices = [(draft, target) for target in targets for draft in drafts]
    if args.draft_device is None:  # on one device if they fit, and only then apart
        choices.sort(key=lambda devices: devices[0] != devices[1])

    def pair(names: tuple[str, str], devices: tuple[str, str]) -> tuple[Placed, Placed]:
        draft = Placed(names[0], devices[0], args.draft_dtype or args.dtype)
        return draft, Placed(names[1], devices[1], args.dtype)

    if names in (None, presets.PAPER):
        for devices in choices:
            if _fits(pair(presets.PAPER, devices)):
                return pair(presets.PAPER, devices)
    return pair(names or presets.SMALL, choices[0])


def _devices(flag: str, given: str | None, gpus: list[str]) -> list[str]:
    """The devices that a flag leaves open."""
    if given is None:
        return gpus or ["cpu"]
    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise ValueError(f"{flag} {given} is not a device such as cpu or cuda:0") from error
    if device.type == "cpu":
        return ["cpu"]
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
    if (device.index or 0) >= count:
        raise ValueError(f"{flag} {given} does not exist: PyTorch sees {count} {device.type} devices")
    return gpus if given == "cuda" else [given]


def _fits(pair: tuple[Placed, Placed]) -> bool:
    needed = {model.device: presets.WORKING_BYTES for model in pair}
    for model in pair:
        needed[model.device] += presets.WEIGHT_BYTES[model.name] * (2 if model.dtype == "float32" else 1)
    return all(d.startswith("cuda") and size <= torch.cuda.mem_get_info(d)[0] for d, size in needed.items())
