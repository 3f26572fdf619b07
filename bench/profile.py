"""Where a round's time goes, kernel by kernel: `python -m bench.profile block --tree-size 64`."""

import argparse
from collections import defaultdict

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from poebridge_fast import backends
from poebridge_fast.engine.graphs import Graphs
from poebridge_fast.engine.method import Runtime

from . import timing
from .rounds import at_toy_size, round_ms
from .workloads import PAIRS, Models, Setting, begin, engine_for, random_models


@torch.no_grad()
def kernels_of(models: Models, setting: Setting, rounds: int) -> list[tuple[str, float, float]]:
    """Each kernel's name, with its launches and its microseconds in one round. The slowest comes first."""
    engine, texts = engine_for(models, setting, Runtime(backends.choose("auto", timing.DEVICE), Graphs))
    round_ms(engine, texts, rounds)  # compiles and captures
    begin(engine, texts)
    engine.step()
    timing.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if timing.ON_GPU else ProfilerActivity.CPU]) as trace:
        for _ in range(rounds):
            engine.step()
        timing.synchronize()
    engine.reset(engine.method.workload)
    spans = defaultdict(list)
    for event in trace.events():
        if event.device_type == (DeviceType.CUDA if timing.ON_GPU else DeviceType.CPU):
            spans[event.name].append(event.time_range.elapsed_us())
    rows = [(name, len(times) / rounds, sum(times) / rounds) for name, times in spans.items()]
    return sorted(rows, key=lambda row: -row[2])


def show(rows: list[tuple[str, float, float]]) -> None:
    print(f"{sum(row[1] for row in rows):.0f} launches and {sum(row[2] for row in rows):.0f} us in a round")
    print("us a round  launches  us each  kernel")
    for name, launches, total in rows:
        print(f"{total:10.1f}  {launches:8.1f}  {total / launches:7.1f}  {name[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=PAIRS, help="of drafter")
    parser.add_argument(
        "--tree-size", type=int, nargs="+", help="1 is the target alone (default: windows, or else 64)"
    )
    parser.add_argument("--prefix", type=int, default=400)
    parser.add_argument("--lookup", action="store_true", help="the lookup, in place of the drafter")
    parser.add_argument("--toy", action="store_true", help="tiny models, as a smoke test")
    args = parser.parse_args()
    torch.manual_seed(0)
    models = random_models(args.kind, args.toy, timing.DEVICE)
    for size in args.tree_size or [0 if models.draft.spec.drafts_windows and not args.lookup else 64]:
        setting = Setting(args.prefix, tree_size=size, plain=size == 1, lookup=args.lookup)
        print(f"== {PAIRS[args.kind]}, tree_size={size}")
        show(kernels_of(models, at_toy_size(setting) if args.toy else setting, 3 if args.toy else 8))


if __name__ == "__main__":
    main()
