"""Benchmarks. docs/performance.md has the results and the method.

`make gpu-bench` times the rounds that have aims, then `pytest bench`, `bench.memory` and `bench.rounds
--more`, in about ten minutes. `make gpu-tune` begins no timing after 280 seconds. Both write JSON files
named after the GPU to bench/results, or to $BENCH_RESULTS. A row that the GPU cannot run is skipped by
name. TOY=1 makes either a smoke test that writes to build/bench; without a GPU, gpu-tune also needs
TRITON_INTERPRET=1. `make bench` runs the microbenchmarks, memory and counts on a CPU.
"""
