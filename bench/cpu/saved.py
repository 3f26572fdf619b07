"""The time that `load_target` takes to round a target, against loading the same weights from a saved folder.

    python -m bench.cpu.saved --target HuggingFaceTB/SmolLM2-1.7B-Instruct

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
from typing import Any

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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize", nargs="+", default=["int4", "int8"])
    parser.add_argument("--turns", type=int, default=5, help="of each; the medians are shown")
    args = parser.parse_args()
    print("| quantize | saved, GB | saving, s | rounding, s | loading the saved, s | its share |")
    print("|---|---|---|---|---|---|")
    for quantize in args.quantize:
        with tempfile.TemporaryDirectory() as folder:
            saving = _apart(_save, args.target, quantize, folder)
            size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 1e9
            turns = [
                (_apart(_load, args.target, quantize), _apart(_load, folder, None)) for _ in range(args.turns)
            ]
        rounding, loading = map(statistics.median, zip(*turns, strict=True))
        figures = (f"{x:.2f}" for x in (size, saving, rounding, loading, loading / rounding))
        print(f"| {quantize} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
