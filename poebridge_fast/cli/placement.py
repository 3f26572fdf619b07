"""Which pair runs, and on which devices. One that cannot fit is refused before its weights download.

Models are sized from their configs. Among the devices that the flags leave open, the first of these is taken:

- one GPU that holds the weights and an allowance of 3 GB, or else two that do;
- one GPU that holds the weights alone, or else two that do.

If neither exists, the error gives the bytes needed, the bytes free and what to try. A trained drafter stays
on its target's device. A CPU's limit is all its memory and swap, or its container's. A pair that cannot be
sized is never refused, and goes to the first device.

The paper's pair has 15.2 GB of weights in each model, or twice that in float32. So it is the default with
33.5 GB free on one GPU, or 18.2 GB on each of two.
"""

import argparse
import functools
from collections import Counter
from collections.abc import Callable, Sequence

from .. import devices, presets
from ..answering.loaded_pair import Placed
from ..models import memory
from . import terminal

Choice = tuple[Placed, ...]  # the drafter, if there is one, and the target
Room = Callable[[str], float]


def place(
    args: argparse.Namespace, names: tuple[str, ...] | None, local_rank: int = 0, local_size: int = 1
) -> Choice:
    """`names` are the drafter and the target, or the target alone.

    With none: the paper's pair if it fits on GPUs, or else SmolLM2.
    """
    note_unused_gpu(args, local_rank)
    return fitted(args, names, local_rank, local_size)


def note_unused_gpu(args: argparse.Namespace, local_rank: int) -> None:
    if args.device is None and local_rank == 0 and (cause := devices.why_no_gpu()):
        terminal.note(f"the GPU is unused: {cause}")


def fitted(
    args: argparse.Namespace, names: tuple[str, ...] | None, local_rank: int, local_size: int
) -> Choice:
    if names is not None and names[:-1] == (presets.NO_DRAFTER,):
        (target,) = fitted(args, names[1:], local_rank, local_size)
        return Placed(presets.NO_DRAFTER, target.device, None), target
    gpus = devices.gpus()
    share = gpus[local_rank::local_size] or ([gpus[local_rank % len(gpus)]] if gpus else [])
    choices = _choices(args, names or presets.PAPER, share)
    *drafter, target = choices[0]
    found = [
        *(memory.measure(each.name, True, target.name) for each in drafter),
        memory.measure(target.name, False),
    ]
    measured = [size for size in found if size is not None]
    if len(measured) < len(found):
        return choices[0]
    if measured[0].spec is not None and measured[0].spec.reads_target:
        choices = _together(choices)
    needs = {choice: _needs(choice, measured) for choice in choices}
    room = functools.cache(devices.room)  # asking a GPU takes some of its memory, so only as needed

    if names is None:
        on_gpus = (c for c in choices if "cpu" not in needs[c])
        fitting = (c for c in on_gpus if _shortfall(needs[c], room, with_allowance=True) <= 0)
        return next(fitting, None) or fitted(args, presets.SMOL, local_rank, local_size)
    for with_allowance in (True, False):  # short texts may need far less than the allowance
        for choice in choices:
            if _shortfall(needs[choice], room, with_allowance) <= 0:
                return choice
    closest = min(choices, key=lambda choice: _shortfall(needs[choice], room, with_allowance=False))
    raise ValueError(_refusal(closest, measured, room))


def _choices(args: argparse.Namespace, names: tuple[str, ...], gpus: list[str]) -> list[Choice]:
    """All that the flags leave open, the preferred first."""
    targets = [
        Placed(names[-1], device, args.dtype, args.quantize, args.adapter)
        for device in _devices("--device", args.device, gpus)
    ]
    if len(names) == 1:
        return [(target,) for target in targets]
    drafts = _devices("--draft-device", args.draft_device or args.device, gpus)
    dtype = args.draft_dtype or args.dtype
    choices: list[Choice] = [
        (Placed(names[0], device, dtype, args.draft_quantize), target)
        for target in targets
        for device in drafts
    ]
    if args.draft_device is None:  # on one device if they fit, and only then apart
        choices.sort(key=lambda choice: choice[0].device != choice[1].device)
    return choices


def _devices(flag: str, given: str | None, gpus: list[str]) -> list[str]:
    """The devices that a flag leaves open."""
    device = devices.choose(given, flag)
    if device.type == "cpu":
        return ["cpu"]
    return gpus if device.index is None else [str(device)]


def _together(choices: list[Choice]) -> list[Choice]:
    if together := [choice for choice in choices if choice[0].device == choice[-1].device]:
        return together
    raise ValueError("a block drafter must be on its target's device: leave out --draft-device")


def _needs(choice: Choice, measured: Sequence[memory.Footprint]) -> Counter[str]:
    """The bytes of weights on each device."""
    needs: Counter[str] = Counter()
    for model, size in zip(choice, measured, strict=True):
        needs[model.device] += size.weight_bytes(model.device, model.dtype, model.quantize)
    return needs


def _shortfall(needs: Counter[str], room: Room, with_allowance: bool) -> float:
    """On the fullest device."""
    return max(size + with_allowance * memory.allowance(d) - room(d) for d, size in needs.items())


def _refusal(choice: Choice, measured: Sequence[memory.Footprint], room: Room) -> str:
    needs = _needs(choice, measured)
    facts = [
        f"{_amount(size)} on {d}, which has {_amount(room(d))} "
        + ("of memory and swap" if d == "cpu" else "free")
        for d, size in needs.items()
    ]
    fits_cpu = all(size <= room(d) for d, size in needs.items() if d == "cpu")
    ways = ["--device cpu"] * fits_cpu
    ways += ["--quantize int4"] * (measured[-1].is_quantizable and choice[-1].quantize != "int4")
    ways += ["--dtype bfloat16 if they are in float32"] * any(m.dtype in (None, "float32") for m in choice)
    return (
        f"the weights of {' and '.join(model.name for model in choice)} do not fit: they need "
        f"{', and '.join(facts)}. Try {''.join(f'{way}, ' for way in ways)}{'or ' * bool(ways)}a smaller pair"
    )


def _amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
