"""Memory beyond weights and caches, by prompt length and over many calls: `python -m bench.memory`."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch

from poebridge_fast import fast_generate, release
from poebridge_fast.hf.engine_cache import kept_engines

from . import timing
from .models import random_pair
from .records import Records
from .rounds import SAMPLED

MB = 1e6


def _held() -> float:
    """What the process holds: on a GPU all that PyTorch has reserved, graph pools included."""
    if timing.ON_GPU:
        return torch.cuda.memory_reserved()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def _call(pair: tuple[Any, Any, Any], batch: int, prompt: int, budget: int, **options: Any) -> None:
    ids = torch.randint(len(pair[2]) // 2, (batch, prompt))
    fast_generate(
        pair[0], ids, draft_model=pair[1], tokenizer=pair[2], max_new_tokens=budget, **SAMPLED, **options
    )


def by_prompt_length(records: Records, size: str) -> None:
    pair = random_pair(size, timing.DEVICE)
    torch.cuda.empty_cache()
    weights = _held()
    for prompt in (400, 1000, 2000, 4000):
        release()
        torch.cuda.reset_peak_memory_stats()
        # The time limit ends the call after some rounds; the buffers are those of the whole budget.
        for _ in range(2):  # the first call may spend all its time compiling
            _call(pair, 1, prompt, 256, max_time=1.0)
        engine: Any = kept_engines(pair[0])[0]
        caches = sum(runner.model.decoder.cache.entries.nbytes for runner in (engine.target, engine.drafter))
        del engine
        records.add(
            prompt=prompt,
            caches_mb=caches / MB,
            beyond_mb=(torch.cuda.max_memory_reserved() - weights - caches) / MB,
        )


def over_many_calls(records: Records, size: str) -> None:
    pair = random_pair(size, timing.DEVICE, num_hidden_layers=2)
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
    size = "toy" if parser.parse_args().toy or not timing.ON_GPU else "7b"
    torch.manual_seed(0)
    records = Records("memory")
    if timing.ON_GPU:
        by_prompt_length(records, size)
    over_many_calls(records, size)


if __name__ == "__main__":
    main()
