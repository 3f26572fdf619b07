import shutil

import pytest

from poebridge_fast import backends, toy
from poebridge_fast.backends import pytorch
from poebridge_fast.cli.main import main

from ..checkpoints import edit_json
from ..factory import MINI


def test_a_sound_cpu_passes(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "native kernels for" in out and out.count("\nok ") == 4 and "skipped  graphs" in out


def test_without_the_native_kernels_it_says_what_is_lost(capsys, monkeypatch):
    monkeypatch.setattr(backends, "has_native", lambda: False)
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert (
        "PyTorch\n" in out and "several times slower" in out and "OpenMP" in out and out.count("\nok ") == 3
    )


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
    assert main(["doctor", "--device", "cpu", "--backend", "torch"]) == 1
    assert finding in capsys.readouterr().out


def test_native_kernels_that_differ_from_pytorch_exit_non_zero(capsys, monkeypatch):
    monkeypatch.setattr(pytorch, "swiglu", lambda gate, up: gate * up)
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAILED   native kernels" in capsys.readouterr().out


@pytest.fixture
def pair_report(capsys, tmp_path):
    """For copies of two folders without their weights; `changes` go into the target's config."""

    def run(draft, target, *flags, **changes):
        for role, folder in (("draft", draft), ("target", target)):
            ignore = shutil.ignore_patterns("*.safetensors")
            shutil.copytree(folder, tmp_path / role, ignore=ignore, copy_function=shutil.copyfile)
        edit_json(tmp_path / "target/config.json", **changes)
        names = ["--draft", str(tmp_path / "draft"), "--target", str(tmp_path / "target")]
        return main(["doctor", "--device", "cpu", *names, *flags]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("draft", "kind"), [(toy.DRAFT, "masked"), (toy.BLOCK_DRAFT, "block"), (toy.TARGET, "causal")], ids=str
)
def test_a_pair_is_judged_without_its_weights(pair_report, draft, kind):
    code, out = pair_report(draft, toy.TARGET)
    assert code == 0 and f"drafter         {kind}" in out and out.count("the built-in decoder") == 2
    assert "329,952 parameters" in out and "it fits" in out


@pytest.mark.parametrize(
    ("draft", "changes", "code", "finding"),
    [
        (toy.BLOCK_DRAFT, {"num_hidden_layers": 4}, 1, "made for another target"),
        (toy.DRAFT, {"hidden_act": "gelu"}, 0, "its own forward: model.layers.0.mlp.act_fn"),
        (toy.DRAFT, {"quantization_config": {"quant_method": "gptq"}}, 0, "it is quantised"),
        (toy.DRAFT, {"intermediate_size": 10**10}, 1, "17280.0 GB of weights in bfloat16"),
        (toy.TARGET, {"num_hidden_layers": 1}, 0, "are they swapped"),
        (MINI / "draft", {}, 0, "the drafter lacks 1"),
    ],
    ids=range(6),
)
def test_what_is_amiss_with_a_pair_is_named(pair_report, draft, changes, code, finding):
    found = pair_report(draft, toy.TARGET, "--dtype", "bfloat16", **changes)
    assert found[0] == code and finding in found[1], found
