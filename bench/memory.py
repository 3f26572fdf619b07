"""Memory beyond weights and caches, by prompt and batch, and over many calls: `python -m bench.memory`.

The aims are under 1.5 GB beyond weights and caches, and the paper's pair at batch 64 in 80 GB.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch

from poebridge_fast import fast_generate, release
from poebridge_fast.host.engine_cache import kept_engines

from . import timing
from .records import Records
from .workloads import PAIRS, SAMPLED, Models, random_models

MB = 1e6
SIZES = {"block": [(1, 400)], "masked": [(1, 400), (64, 400), (1, 2000), (1, 4000)]}  # batch and prompt


def _held() -> float:
    """What the process holds: on a GPU all that PyTorch has reserved, graph pools included."""
    if timing.ON_GPU:
        return torch.cuda.memory_reserved()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def _call(pair: Models, batch: int, prompt: int, budget: int, **options: Any) -> None:
    ids = torch.randint(len(pair[2]) // 2, (batch, prompt))
    fast_generate(
        pair[0], ids, draft_model=pair[1], tokenizer=pair[2], max_new_tokens=budget, **SAMPLED, **options
    )


def peak(pair: Models, batch: int, prompt: int) -> dict[str, float]:
    release()
    weights = _held()
    torch.cuda.reset_peak_memory_stats()
    # The time limit ends the call after some rounds, and the buffers have room for its whole budget.
    for _ in range(2):  # the first call may spend all its time compiling
        _call(pair, batch, prompt, 256, max_time=1.0)
    method: Any = kept_engines(pair[0])[0].method
    caches = sum(model.decoder.cache.nbytes for model, _ in method.caches())
    most = torch.cuda.max_memory_reserved()
    return {"caches_mb": caches / MB, "beyond_mb": (most - weights - caches) / MB, "peak_mb": most / MB}


def by_size(records: Records, kind: str, toy: bool) -> None:
    pair = random_models(kind, toy, timing.DEVICE)
    for batch, prompt in SIZES[kind]:
        with records.unless_refused(**(row := {"pair": PAIRS[kind], "batch": batch, "prompt": prompt})):
            records.add(**row, **peak(pair, batch, prompt))


def over_many_calls(records: Records, toy: bool) -> None:
    pair = random_models("masked", toy, timing.DEVICE, num_hidden_layers=2)
    release()
    weights, draw = _held(), random.Random(0)
    longest, held = 2000 if timing.ON_GPU else 300, []
    for _ in range(200):
        batch, window = draw.choice([1, 2, 4]), draw.choice([16, 32])
        _call(pair, batch, draw.randint(1, longest), draw.randint(1, 12), verify_window_size=window)
        held.append((_held() - weights) / MB)
    records.add(
        calls=200,
        layers=2,
        most_held_mb_by_25_calls=[round(max(held[i : i + 25])) for i in range(0, 200, 25)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models; the only size without a GPU")
    toy = parser.parse_args().toy or not timing.ON_GPU
    torch.manual_seed(0)
    records = Records("memory", toy)
    for kind in SIZES if timing.ON_GPU else ():
        with records.unless_refused(pair=PAIRS[kind]):
            by_size(records, kind, toy)
    over_many_calls(records, toy)
    raise SystemExit(records.failed)


if __name__ == "__main__":
    main()
