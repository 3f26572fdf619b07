"""The choice of device, for the loaders and every command, its memory, and why a GPU goes unused."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class HostMemory(NamedTuple):
    total: int
    available: int  # with the pages that are mapped from files, which the system can drop


def gpus() -> list[str]:
    """Those that work. PyTorch also counts GPUs whose driver it cannot use."""
    return [f"cuda:{i}" for i in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def choose(given: torch.device | str | int | None = None, argument: str = "device") -> torch.device:
    """The device that was given, if it works; by default a GPU, or else the CPU. Errors name `argument`."""
    if given is None:
        return torch.device("cuda" if gpus() else "cpu")
    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise ValueError(f"{argument} {given} is not a device such as cpu or cuda:0") from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{argument} {device} is not supported: use a CUDA device or the CPU")
    if device.type == "cuda" and (device.index or 0) >= (count := len(gpus())):
        if cause := why_no_gpu():
            raise ValueError(f"{argument} {device} cannot be used: {cause}")
        raise ValueError(f"{argument} {device} does not exist: PyTorch sees {count} CUDA devices")
    return device


def why_no_gpu() -> str | None:
    """What keeps PyTorch from this machine's GPU. None if it works, is hidden on purpose, or is absent."""
    if gpus() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not torch.cuda.device_count() and shutil.which("nvidia-smi") is None:
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU-only build; install one that is built for CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return _explain(str(error))
    return None


def _explain(failure: str) -> str:
    """PyTorch gives a driver's version as the newest CUDA that it runs: 12080 is 12.8."""
    if found := re.search(r"driver on your system is too old \(found version (\d+)\)", failure):
        newest = f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"
        return (
            f"the NVIDIA driver is too old for torch {torch.__version__}, which is built for CUDA "
            f"{torch.version.cuda}; update the driver, or install a torch for CUDA {newest} or earlier"
        )
    first_line = failure.strip().partition("\n")[0]
    return f"CUDA does not start: {first_line}"


def _limited(size: int, *files: str) -> int:
    """Within the limits that these files set, in this process's memory cgroup and all above it.

    A container sees its own group as the root. A job under Slurm or systemd lies further down.
    """
    folders = [_CGROUPS, _CGROUPS / "memory"]  # in the second and the first version of cgroups
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in ("", "memory"):
            own = Path(path.lstrip("/"))
            folders += [_CGROUPS / controller / each for each in (own, *own.parents)]
    paths = (folder / file for folder in folders for file in files)
    limits = (path.read_text().strip() for path in paths if os.access(path, os.R_OK))
    return min([size, *(int(limit) for limit in limits if limit.isdigit())])


def _total_memory() -> int:
    return _limited(psutil.virtual_memory().total, "memory.max", "memory.limit_in_bytes")


def host_memory() -> HostMemory:
    """In bytes, and within a container's limit."""
    total, own = _total_memory(), psutil.Process().memory_info()
    unused = total - own.rss + getattr(own, "shared", 0)
    return HostMemory(total, min(psutil.virtual_memory().available, unused))


def room(device: torch.device | str) -> float:
    """A GPU's free bytes, or all of the host's memory and swap that a container may use."""
    if torch.device(device).type == "cpu":
        swap = _limited(psutil.swap_memory().total, "memory.swap.max")
        return _limited(_total_memory() + swap, "memory.memsw.limit_in_bytes")
    try:
        return torch.cuda.mem_get_info(device)[0]
    except RuntimeError:  # it is too full even to be asked, or another process has it to itself
        return 0
