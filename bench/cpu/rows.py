"""What a pass of SmolLM2-1.7B costs by its rows: `python -m bench.cpu.rows OUTPUT`.

A pass includes attention over 128 tokens, and the head. Each turn times every number of rows once, and each
time counts against that turn's passes of one row. The prefill's share is its matmuls' products a second, over
those of a loop that runs only the multiplying instruction, just before and after. Figures are medians over
the turns. POEBRIDGE_CPU=avx2 measures AVX2.
"""

import argparse
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import transformers

from poebridge_fast import backends, load_target, presets
from poebridge_fast.evaluation.environment import environment
from poebridge_fast.evaluation.report import markdown, write_json
from poebridge_fast.models.decoder.cache import Room
from poebridge_fast.models.decoder.native_decoder import NativeDecoder, decoder_for
from poebridge_fast.models.families import borrowing
from poebridge_kernels.cpu import program

from . import limits
from .llama_cpp import FOLDER, counterparts

ROWS, CONTEXT, PREFILL = (2, 3, 4, 6, 8, 10, 12, 16), 128, 256
TURNS, PREFILL_TURNS = 9, 5
FREE = 1.2  # rows are nearly free while their pass takes at most so many times as long as one row's


def _seconds(decoder: NativeDecoder, start: int, count: int, scored: int) -> float:
    """For `count` tokens from `start` on, with logits for the last `scored`."""
    places, began = np.arange(start, start + count), time.perf_counter()
    rows = program.rows_of(token=places + 100, cache_pos=places, position=places, end=places + 1)
    decoder.logits(decoder.read(rows, None if scored == count else np.arange(count)[-scored:])[0])
    return time.perf_counter() - began


def measure(model: Any, kind: str) -> dict[str, Any]:
    weights = borrowing.borrow(model)
    decoder = decoder_for(weights, backends.native, Room(1, 2 * PREFILL))
    assert isinstance(decoder, NativeDecoder)
    _seconds(decoder, 0, PREFILL, 1)
    turns = [[_seconds(decoder, CONTEXT, n, n) for n in (1, *ROWS, 1)] for _ in range(TURNS)]
    lone = [mean((turn[0], turn[-1])) for turn in turns]
    ratios = np.median(np.array(turns)[:, 1:-1] / np.array(lone)[:, None], 0).tolist()
    found: dict[str, Any] = {"one_row_seconds": median(lone), "costs": dict(zip(ROWS, ratios, strict=True))}

    limit, shares = limits.arithmetic(FOLDER, program.instruction_set(), kind), []
    last: Any = weights.layers[-1]  # of which a prefill needs only q, k and v
    skipped = (*last.mixer.out.linears, *last.mlp.gate_up.linears, *last.mlp.down.linears)
    products = sum(x.outputs * x.inputs for x in weights.linears) - sum(x.outputs * x.inputs for x in skipped)
    for _ in range(PREFILL_TURNS if limit else 0):
        assert limit is not None
        before, rate = limit(), PREFILL * products / _seconds(decoder, 0, PREFILL, 1)
        shares.append(rate / mean((before, limit())))
    return found | {"prefill_share": median(shares) if shares else None}


def table(formats: dict[str, dict[str, Any]]) -> str:
    def column(found: dict[str, Any]) -> list[str]:
        costs, share = found["costs"], found["prefill_share"]
        dear = next((i for i, rows in enumerate(ROWS) if costs[rows] > FREE), len(ROWS))
        times = (f"{found['one_row_seconds'] * 1e3:.0f}", *(f"{costs[rows]:.2f}" for rows in ROWS))
        return [*times, str((1, *ROWS)[dear]), "" if share is None else f"{share:.0%}"]

    labels = ["one row, ms", *(f"{rows} rows" for rows in ROWS), "nearly free rows", "the prefill's share"]
    return markdown({"a pass": labels} | {kind: column(found) for kind, found in formats.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output, formats = parser.parse_args().output, {}
    transformers.logging.disable_progress_bar()
    for kind in counterparts():
        model = load_target(presets.SMOL[1], "cpu", quantize=kind.replace("bfloat16", "none"))
        formats[kind] = measure(model, kind)
        about = {"instruction_set": program.instruction_set(), "environment": environment(model)}
        write_json(output, about | {"formats": formats})
        del model
    print(table(formats))


if __name__ == "__main__":
    main()
