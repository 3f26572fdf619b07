"""A GPU's clocks, by nvidia-smi. Timings from a throttled GPU say nothing about the code.

A run is marked throttled if the GPU reports a thermal or hardware slowdown, or never reaches three quarters
of its highest clocks.
"""

import shutil
import subprocess
from typing import Any

import torch

from . import timing

FIELDS = {
    "sm_mhz": "clocks.sm",
    "max_sm_mhz": "clocks.max.sm",
    "memory_mhz": "clocks.mem",
    "max_memory_mhz": "clocks.max.mem",
    "reasons": "clocks_throttle_reasons.active",
}
# By the hardware, by heat and by the power brake. The power cap is left out: any long matmul meets it.
SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
LEAST_SHARE = 0.75  # of the highest clock; consumer GPUs never reach the one that they report


def parse(line: str) -> dict[str, int | None]:
    values = (word.strip() for word in line.split(","))
    return {name: int(v, 0) if v[0].isdigit() else None for name, v in zip(FIELDS, values, strict=True)}


def read() -> dict[str, int | None] | None:
    """Right after some work, since an idle GPU slows down. None without an NVIDIA GPU."""
    if not timing.ON_GPU or shutil.which("nvidia-smi") is None:
        return None
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(timing.DEVICE).uuid}"
    query = ["nvidia-smi", gpu, f"--query-gpu={','.join(FIELDS.values())}", "--format=csv,noheader,nounits"]
    done = subprocess.run(query, capture_output=True, text=True)
    return parse(done.stdout) if done.returncode == 0 else None


def are_throttled(readings: list[dict[str, Any]]) -> bool | None:
    """Whether the GPU ever slowed itself, or stayed far below its clocks; None with no readings."""
    if not readings:
        return None
    shares = (
        [
            r[f"{unit}_mhz"] / r[f"max_{unit}_mhz"]
            for r in readings
            if r[f"{unit}_mhz"] and r[f"max_{unit}_mhz"]
        ]
        for unit in ("sm", "memory")
    )
    is_slow = any(max(each, default=1) < LEAST_SHARE for each in shares)
    return is_slow or any((r["reasons"] or 0) & SLOWDOWNS for r in readings)
