"""Loading a saved model, against rounding its original: `python -m bench.cpu.saved OUTPUT`.

The two take turns, each in a process of its own that has imported the model's code. Both read files that the
system has cached, and both times include the tokenizer.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from poebridge_fast import presets
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import write_json
from poebridge_fast.models import memory
from poebridge_fast.models.checkpoints.loading import load_target


def _save(target: str, quantize: str, folder: str) -> float:
    model = load_target(target, "cpu", quantize=quantize)
    start = time.perf_counter()
    model.save_pretrained(folder)
    return time.perf_counter() - start


def _load(name: str, quantize: str | None) -> float:
    memory.measure(name, is_drafter=False)  # for the imports
    start = time.perf_counter()
    _model = load_target(name, "cpu", quantize=quantize)
    return time.perf_counter() - start


def _apart(function: Callable[..., float], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default=presets.SMOL[1])
    parser.add_argument("--turns", type=int, default=3, help="of each; the medians count")
    args = parser.parse_args()
    rows = []
    for quantize in ("int4", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            saving = _apart(_save, args.target, quantize, folder)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            turns = [
                (_apart(_load, args.target, quantize), _apart(_load, folder, None)) for _ in range(args.turns)
            ]
        rounding, loading = map(statistics.median, zip(*turns, strict=True))
        seconds = {"saving": saving, "rounding": rounding, "loading": loading}
        rows.append({"quantize": quantize, "bytes": size, **seconds})
        print(rows[-1], flush=True)
    machine = environment(SimpleNamespace(device=torch.device("cpu"), dtype="auto"))
    write_json(args.output, {"target": args.target, "environment": machine, "rows": rows})


if __name__ == "__main__":
    main()
