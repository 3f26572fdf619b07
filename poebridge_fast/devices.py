"""The choice of device, for the loaders and every command, its memory, and why a GPU goes unused."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

# A container's limit, in the second and the first version of cgroups.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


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


def host_memory() -> HostMemory:
    """In bytes, and within a container's limit."""
    limits = [path.read_text().strip() for path in _MEMORY_LIMITS if path.exists()]
    host, own = psutil.virtual_memory(), psutil.Process().memory_info()
    total = min([host.total, *(int(limit) for limit in limits if limit.isdigit())])
    return HostMemory(total, min(host.available, total - own.rss + getattr(own, "shared", 0)))


def room(device: torch.device | str) -> float:
    """A GPU's free bytes, or all of the host's memory and swap."""
    if str(device) == "cpu":
        return psutil.virtual_memory().total + psutil.swap_memory().total
    try:
        return torch.cuda.mem_get_info(device)[0]
    except RuntimeError:  # it is too full even to be asked, or another process has it to itself
        return 0
