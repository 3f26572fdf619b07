import pytest

from poebridge_fast.backends import pytorch
from poebridge_fast.cli.main import main


def test_a_sound_cpu_passes(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "PyTorch" in out and out.count("\nok ") == 3 and "skipped  graphs" in out


@pytest.mark.gpu
def test_a_sound_gpu_passes(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert "Triton kernels in CUDA graphs" in out and out.count("\nok ") == 4


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (("draft", lambda d, *rest, sound=pytorch.draft: sound(d * 1.1, *rest)), "FAILED   sampling"),
        (("walk", lambda d, a, *rest, sound=pytorch.walk: sound(d, a * 1.1, *rest)), "FAILED   trees"),
        (("swiglu", lambda gate, up: gate * up), "FAILED   greedy"),
    ],
    ids=["sampling", "walk", "decoder"],
)
def test_a_mismatch_exits_non_zero(capsys, monkeypatch, fault, finding):
    monkeypatch.setattr(pytorch, *fault)
    assert main(["doctor", "--device", "cpu"]) == 1
    assert finding in capsys.readouterr().out
