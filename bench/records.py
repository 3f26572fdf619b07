"""Results as JSON, with the device, its clocks and the versions. Every row is saved at once."""

import contextlib
import json
import os
import platform
import re
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from poebridge_fast.models.weights.formats import FormatError

from . import clocks, timing

RESULTS = Path(os.environ.get("BENCH_RESULTS", Path(__file__).parent / "results"))


def _device() -> str:
    if timing.ON_GPU:
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()}, {torch.get_num_threads()} threads"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


class Records:
    def __init__(self, name: str, toy: bool) -> None:
        device = _device()
        slug = re.sub(r"[^a-z0-9]+", "-", device.lower().removeprefix("nvidia ")) if timing.ON_GPU else "cpu"
        self._path = RESULTS / f"{name}-{slug}.json"
        self.ceilings = timing.ceilings()
        self._rows: list[dict[str, Any]] = []
        self.failed = False
        self.throttled: bool | None = None  # None: the clocks are unknown
        versions = {package: _version(package) for package in ("torch", "triton", "transformers")}
        self._about = {
            "device": device,
            "toy": toy,
            "versions": versions | {"cuda": torch.version.cuda},
            **self.ceilings,
        }

    def add(self, **row: Any) -> None:
        row = {key: float(f"{v:.5g}") if isinstance(v, float) else v for key, v in row.items()}
        print(json.dumps(row), flush=True)
        self._rows.append(row if (reading := clocks.read()) is None else row | {"clocks": reading})
        self.throttled = clocks.are_throttled([each["clocks"] for each in self._rows if "clocks" in each])
        RESULTS.mkdir(parents=True, exist_ok=True)
        saved = {**self._about, "throttled": self.throttled, "rows": self._rows}
        self._path.write_text(json.dumps(saved, indent=1) + "\n")

    @contextlib.contextmanager
    def unless_refused(self, **row: Any) -> Iterator[None]:
        """What this GPU cannot run becomes a row that says so, and the benchmark goes on."""
        try:
            yield
        except torch.OutOfMemoryError:
            self.add(**row, skipped="it does not fit this GPU's memory")
        except FormatError as error:
            self.add(**row, skipped=str(error))
        except Exception as error:
            traceback.print_exc()
            self.add(**row, skipped=f"it failed with {type(error).__name__}: {str(error)[:300]}")
            self.failed = True
