"""What the benchmarks conclude from their readings. `make bench-toy` runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import clocks, records, report, tune

ROOT = Path(__file__).parents[1]
COUNTS = ROOT / "bench/results/counts.json"
FULL = "1980, 1980, 2619, 2619, 0x0000000000000000"


@pytest.mark.parametrize(
    ("lines", "throttled"),
    [
        ([], None),
        ([FULL], False),
        (["345, 1980, 2619, 2619, 0x0000000000000001", "1740, 1980, 2619, 2619, 0x0000000000000004"], False),
        (["2715, 3105, 10251, 10501, 0x0000000000000000"], False),
        (["[N/A], [N/A], [N/A], [N/A], [N/A]"], False),
        (["345, 1980, 2619, 2619, 0x0000000000000000"] * 2, True),
        (["1980, 1980, 1593, 2619, 0x0000000000000000"], True),
        ([FULL, "1600, 1980, 2619, 2619, 0x0000000000000020"], True),
    ],
    ids=["none", "full", "idle, capped", "consumer", "unknown", "locked", "slow memory", "hot"],
)
def test_throttling(lines, throttled):
    assert clocks.are_throttled([clocks.parse(line) for line in lines]) is throttled


def test_rows_are_saved_at_once_with_their_clocks_and_one_that_does_not_fit_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "RESULTS", tmp_path)
    monkeypatch.setattr(clocks, "read", lambda: clocks.parse("345, 1980, 2619, 2619, 0x0"))
    found = records.Records("rounds", toy=True)
    with found.unless_refused(pair="large"):
        raise torch.OutOfMemoryError
    (saved,) = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    (row,) = saved["rows"]
    assert saved["throttled"] and row["clocks"]["sm_mhz"] == 345 and "memory" in row["skipped"]


def test_a_row_that_fails_is_recorded_and_fails_the_run_only_at_its_end(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "RESULTS", tmp_path)
    found = records.Records("rounds", toy=True)
    with found.unless_refused(pair="odd"):
        raise KeyError("x")
    assert found.failed and "failed with KeyError" in next(tmp_path.iterdir()).read_text()


def test_a_winner_must_be_clearly_faster_than_the_present_value():
    assert tune.winner({4: 10.0, 8: 9.9, 16: None}) == 4
    assert tune.winner({4: 10.0, 8: 9.0, 16: 8.0}) == 16
    assert tune.winner({4: None, 8: 50.0}) == 8


def test_the_docs_give_the_committed_counts():
    assert report.counts_table(json.loads(COUNTS.read_text())) in COUNTS.with_suffix(".md").read_text()


@pytest.mark.slow
def test_the_committed_counts_are_those_of_this_code(tmp_path):
    pytest.importorskip("triton")
    own = {"TRITON_INTERPRET": "0", "BENCH_RESULTS": str(tmp_path), "PYTHONPATH": str(ROOT / "kernels")}
    subprocess.run([sys.executable, "-m", "bench.counts"], cwd=ROOT, env=os.environ | own, check=True)
    assert (tmp_path / "counts.json").read_text() == COUNTS.read_text()
