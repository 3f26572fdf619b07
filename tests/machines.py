"""Stand-ins for what PyTorch reports of other machines."""

import shutil
import warnings

import torch

from poebridge_fast import devices

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver"
)


def with_gpus(monkeypatch, free_gb):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(free_gb))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gb))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda d: (free_gb[torch.device(d).index] * 1e9, 0))


def with_failing_cuda(monkeypatch, failure=OLD_DRIVER):
    """The GPU is counted, but CUDA does not start. The first check of that warns, as PyTorch's does."""
    unsaid = [f"CUDA initialization: {failure}"]

    def is_available():
        if unsaid:
            warnings.warn(unsaid.pop(), stacklevel=1)
        return False

    def init():
        raise RuntimeError(failure)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def with_cpu_build(monkeypatch, has_driver):
    with_gpus(monkeypatch, [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "nvidia-smi" if has_driver else None}.get)


def with_cgroups(monkeypatch, folder, files):
    """The process is in the group job/step. `files` hold limits, by their paths below the root."""
    for name, value in (files | {"own": "4:memory:/job/step\n0::/job/step"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value if isinstance(value, str) else int(value)}\n")
    monkeypatch.setattr(devices, "_CGROUPS", folder)
    monkeypatch.setattr(devices, "_OWN_CGROUPS", folder / "own")
