import shutil

import pytest
import torch

from poebridge_fast import backends, toy
from poebridge_fast.backends import pytorch
from poebridge_fast.cli.main import main
from poebridge_fast.models.weights import formats
from poebridge_fast.models.weights.formats import FP8, FormatError
from poebridge_fast.selfcheck import machine, rounds
from poebridge_fast.selfcheck.tolerance import Disagreement

from ..checkpoints import edit_json
from ..factory import MINI


def verdicts(out):
    return [line.split()[0] for line in out.split("\n\n")[1].splitlines()]


@pytest.mark.slow
def test_a_sound_cpu_passes(capsys):
    code, out = main(["doctor", "--device", "cpu"]), capsys.readouterr().out
    assert code == 0 and "native kernels for" in out and len(verdicts(out)) == 32, out
    assert all("stored" in line for line in out.splitlines() if line.startswith("skipped"))


@pytest.mark.slow
def test_without_the_native_kernels_it_says_what_is_lost(capsys, monkeypatch):
    monkeypatch.setattr(backends, "has_native", lambda: False)
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "PyTorch\n" in out and "several times slower" in out and "OpenMP" in out
    assert "skipped  int4 weights: quantize='int4' needs the native CPU kernels" in out


@pytest.mark.gpu
def test_a_sound_gpu_passes(capsys):
    code, out = main(["doctor"]), capsys.readouterr().out
    assert code == 0 and "Triton kernels in CUDA graphs" in out, out
    skipped = verdicts(out).count("skipped")  # FP8, on an older GPU
    assert out.count("graph replays equal eager") >= len(machine.CASES) - skipped and skipped <= 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize int8", "--quantize needs --target"),
        ("--target toy --draft-quantize int8", "--draft-quantize needs a drafter"),
    ],
)
def test_a_format_needs_its_model(capsys, flags, message):
    assert main(["doctor", *flags.split()]) == 1 and message in capsys.readouterr().err


def test_wrong_numbers_in_fp8s_trial_are_a_failure(monkeypatch):
    monkeypatch.setattr(pytorch, "matmul_fp8", lambda *_: torch.zeros(128, 128))
    trial = formats._fp8_failure.__wrapped__
    monkeypatch.setattr(formats, "_fp8_failure", lambda _: trial(torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.raises(Disagreement, match="wrong numbers"):
        rounds.check(machine.CASES["fp8 weights"], torch.device("cuda"), "torch")


def test_it_goes_on_after_a_failure_and_says_why_it_skips(capsys, monkeypatch):
    def refuse(device):
        raise FormatError("this GPU is too old")

    cases = {name: machine.CASES[name] for name in ("fp8 weights", "lookup")}
    monkeypatch.setattr(machine, "CASES", cases)
    monkeypatch.setattr(FP8, "check_loads_on", refuse)
    monkeypatch.setattr(machine, "sampling", lambda *_: 1 / 0)
    assert main(["doctor", "--device", "cpu", "--backend", "torch"]) == 1
    out = capsys.readouterr().out
    assert verdicts(out) == ["FAILED", "ok", "ok", "ok", "skipped", "ok"]
    assert "reference: division by zero\n" in out and "fp8 weights: this GPU is too old\n" in out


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
