"""What speeds were measured on."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .. import __version__


def environment(model: Any, *packages: str) -> dict[str, Any]:
    on_gpu = model.device.type == "cuda"
    versions = {name: version(name) for name in ("torch", "transformers", *packages)}
    return {
        "device": torch.cuda.get_device_name(model.device) if on_gpu else _processor(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "versions": {"poebridge-fast": __version__, **versions},
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "CPU")
