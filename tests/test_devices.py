"""One choice of device for the loaders and the commands, and one line on why a GPU is unused."""

import importlib.util
import warnings

import pytest
import torch

from poebridge_fast import backends, devices, load_draft_model, toy
from poebridge_fast.cli.main import main
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from . import machines

TOY = ["--draft", "toy", "--target", "toy"]
SHORT = [*TOY, "--seed", "0", "--max-new-tokens", "2"]
NEEDS_LM_EVAL = pytest.mark.skipif(importlib.util.find_spec("lm_eval") is None, reason="needs lm-eval")
COMMANDS = [
    pytest.param(["generate", "x", *SHORT], id="generate"),
    pytest.param(["compare", "--limit", "1", *SHORT], id="compare"),
    pytest.param(["eval", "--limit", "1", "--methods", "bridge", *SHORT], id="eval", marks=NEEDS_LM_EVAL),
    pytest.param(["doctor", *TOY], id="doctor"),
]
TOO_OLD = "the NVIDIA driver is too old for torch"


@pytest.mark.parametrize("command", COMMANDS)
def test_with_an_old_driver_a_command_runs_on_the_cpu_and_says_why_once(monkeypatch, capsys, command):
    machines.with_failing_cuda(monkeypatch)
    assert main(command) == 0
    (line,) = (line for line in "".join(capsys.readouterr()).splitlines() if "driver" in line)
    assert f"the GPU is unused: {TOO_OLD}" in line and "CUDA 13.0" in line and "CUDA 12.8" in line


@pytest.mark.parametrize("command", COMMANDS)
def test_with_an_old_driver_asking_for_the_gpu_fails_with_that_cause(monkeypatch, capsys, command):
    machines.with_failing_cuda(monkeypatch)
    assert main([*command, "--device", "cuda"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"poebridge: error: --device cuda cannot be used: {TOO_OLD}")


def test_asking_for_the_cpu_gets_no_word_of_the_gpu(monkeypatch, capsys):
    machines.with_failing_cuda(monkeypatch)
    assert main(["generate", "x", *SHORT, "--device", "cpu"]) == 0
    assert "GPU" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_the_loaders_choose_as_the_commands_do(monkeypatch):
    machines.with_failing_cuda(monkeypatch)
    assert (
        load_draft_model(toy.DRAFT).device == load_with_tokenizer(toy.TARGET)[0].device == torch.device("cpu")
    )
    with pytest.raises(ValueError, match=f"device cuda:0 cannot be used: {TOO_OLD}"):
        load_draft_model(toy.DRAFT, "cuda:0")


@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_another_failure_is_not_blamed_on_the_drivers_age(monkeypatch):
    machines.with_failing_cuda(monkeypatch, "CUDA unknown error\nand a trace")
    assert devices.why_no_gpu() == "CUDA does not start: CUDA unknown error"


def test_a_cpu_only_build_is_named_only_where_a_gpu_is_on_offer(monkeypatch):
    machines.with_cpu_build(monkeypatch, has_driver=False)
    assert devices.why_no_gpu() is None
    machines.with_cpu_build(monkeypatch, has_driver=True)
    assert "is a CPU-only build" in devices.why_no_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.why_no_gpu() is None


def test_a_working_gpu_is_chosen(monkeypatch):
    machines.with_gpus(monkeypatch, [24, 24])
    assert (devices.choose().type, devices.why_no_gpu()) == ("cuda", None)
    with pytest.raises(ValueError, match="cuda:2 does not exist: PyTorch sees 2"):
        devices.choose("cuda:2")


def test_a_gpu_without_triton_is_warned_of_once(monkeypatch):
    monkeypatch.setattr(backends, "_installed", lambda package: False)
    backends._warn_of_no_triton.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert backends.choose("auto", torch.device("cuda")).name == "torch"
        assert backends.choose("auto", torch.device("cuda")).name == "torch"
    assert ["Triton is not installed" in str(each.message) for each in seen] == [True]
