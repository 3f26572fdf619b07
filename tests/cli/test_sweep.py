"""`poebridge sweep`: its grid, its files and its plot."""

import json

import pytest

from poebridge_fast.cli import sweep
from poebridge_fast.cli.main import build_parser, main
from poebridge_fast.evaluation.report import Result

needs_extra = pytest.mark.usefixtures("extra")


@pytest.fixture
def extra():
    pytest.importorskip("lm_eval")
    pytest.importorskip("matplotlib")


def methods(flags):
    return sweep.methods(build_parser().parse_args(["sweep", *flags.split()]))


def test_the_grid_leaves_out_settings_that_decode_alike():
    found = methods(
        "--baselines --mixture-weight 0 0.5 --n-parallel-samples 1 2 --ladder mixed uniform "
        "--selection resample logit_gap"
    )
    assert [method.label for method in found] == [
        "speculative sampling, W=32",
        "bridge, w=0.5 K=1 W=32",
        "bridge, w=0.5 K=2 W=32",
        "bridge, w=0.5 K=2 W=32 logit_gap",
        "bridge, w=0.5 K=2 W=32 uniform",
        "bridge, w=0.5 K=2 W=32 uniform logit_gap",
    ]
    assert [method.options.temperatures(0.25) for method in found[2::2]] == [[0.25, 0.7], [0.25, 0.25]]


def test_greedy_decoding_has_one_candidate():
    found = methods("--baselines --temperature 0 --mixture-weight 0.3 --verify-window-size 8 auto")
    assert [method.label for method in found] == ["bridge, w=0.3 K=1 W=8", "bridge, w=0.3 K=1 W=auto"]


def test_other_flags_reach_every_point():
    found = methods("--max-lookahead 16 --seed 5 --n-low-temp-samples 6 --n-parallel-samples 2 8")
    assert {(m.options.max_lookahead, m.options.seed) for m in found} == {(16, 5)}
    assert {(m.options.n_parallel_samples, m.options.n_low_temp_samples) for m in found[3:]} == {
        (2, 2),
        (8, 6),
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mixture-weight 0.3 1.5", "--mixture-weight must"),
        ("--n-parallel-samples 4 0", "--n-parallel-samples must"),
        ("--tree-size 8 2000", "--tree-size must"),
        ("--tree-size 0 8 --verify-window-size auto", "--verify-window-size 'auto' has no meaning on a tree"),
        ("--ladder mixed uniform --high-temperature 0", "are the same"),
        ("--output plot.png", "names the JSON file"),
        ("--output kept.json", "kept.png exists already"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(flags, message, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.png").write_text("precious")
    assert main(["sweep", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"kept.png": "precious"}


@needs_extra
def test_a_sweep_shows_progress_and_writes_results_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = (
        "--limit 4 --baselines target --mixture-weight 0.3 1 --n-parallel-samples 1 --verify-window-size 8"
    )
    assert main(["sweep", "--device", "cpu", *flags.split()]) == 0
    target, low, high = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert (target["accuracy"], low["accuracy"]) == (1, 1)
    assert high["accuracy"] < 1  # at w=1 every draft is kept
    assert 1 == target["tokens_per_round"] < low["tokens_per_round"] < high["tokens_per_round"] <= 8
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "[3/3] bridge, w=1 K=1 W=8" in capsys.readouterr().err


@needs_extra
def test_an_interrupted_sweep_keeps_what_it_finished(tmp_path, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("poebridge_fast.evaluation.decoding.fast_generate", interrupt)
    assert main(["sweep", "--device", "cpu", "--limit", "2", "--baselines", "target"]) == 130
    assert [r["label"] for r in json.loads((tmp_path / "sweep.json").read_text())["results"]] == [
        "target alone"
    ]
    assert "target alone" in capsys.readouterr().out
    assert sorted(file.name for file in tmp_path.iterdir()) == ["sweep.json", "sweep.png"]


@needs_extra
def test_the_plot_puts_each_result_at_its_speed_and_accuracy():
    from poebridge_fast.evaluation.plot import figure

    found = methods("--mixture-weight 0.9 --n-parallel-samples 1 2 4 --ladder mixed uniform")
    results = [Result(m, 8, "m", True, i / 8, 0.1, 1 + i, 100 + i, 1, {}) for i, m in enumerate(found)]
    canvas = figure(results, "title")
    for panel, slowest in zip(canvas.axes[1:], (1, 100), strict=True):
        marked = {tuple(line.get_xydata()[0]) for line in panel.lines if line.get_marker() != "None"}
        assert marked == {(slowest + i, 12.5 * i) for i in range(8)}
    assert [text.get_text() for text in canvas.legends[0].get_texts()] == [
        "target alone",
        "drafter alone, 2 a step",
        "speculative sampling, W=32",
        "w=0.9 W=32 mixed",
        "w=0.9 W=32 uniform",
        "K=1",
        "K=2",
        "K=4",
    ]


@needs_extra
def test_a_sweep_over_tree_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--limit 4 --baselines speculative --mixture-weight 0.3 --n-parallel-samples 2 --tree-size 2 0 64"
    assert main(["sweep", "--device", "cpu", *flags.split()]) == 0
    results = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert [r["label"] for r in results] == [
        "speculative sampling, W=32 tree=2",
        "bridge, w=0.3 K=2 W=32 tree=2",
        "bridge, w=0.3 K=2 W=32",
        "bridge, w=0.3 K=2 W=32 tree=64",
    ]
    assert results[1]["tokens_per_round"] <= 2 < results[3]["tokens_per_round"]
    assert {r["accuracy"] for r in results} == {1} and (tmp_path / "sweep.png").exists()
