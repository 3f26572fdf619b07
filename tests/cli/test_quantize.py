"""`poebridge quantize`."""

import os
import signal

import pytest
import torch

from poebridge_fast import backends, load_target, toy
from poebridge_fast.cli.main import main
from poebridge_fast.models.checkpoints import loading, shards

pytestmark = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")


def quantize(folder, how="int4", *flags):
    return main(["quantize", "--target", "toy", "--quantize", how, "--output", str(folder), *flags])


def test_it_saves_and_overwrites_only_if_asked(tmp_path, capsys, monkeypatch):
    folder = tmp_path / "out"
    assert quantize(folder) == 0 and f"MB in {folder}" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_with_tokenizer", lambda *_, **__: pytest.fail("it loaded the model"))
        assert quantize(folder, "int8") == 1 and "or pass --overwrite" in capsys.readouterr().err
        assert quantize(toy.TARGET, "int8") == 1 and "the model is read from" in capsys.readouterr().err
    assert quantize(folder, "int8", "--overwrite", "--dtype", "float32") == 0
    found, wanted = load_target(folder, "cpu"), load_target(toy.TARGET, "cpu", "float32", quantize="int8")
    assert all(torch.equal(*pair) for pair in zip(found.parameters(), wanted.parameters(), strict=True))
    assert found.dtype == torch.float32


def test_signals_leave_nothing(tmp_path, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(shards, "write", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        quantize(tmp_path / "out")
    monkeypatch.setattr(shards, "write", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert quantize(tmp_path / "out") == 130
    assert not os.listdir(tmp_path) and signal.getsignal(signal.SIGTERM) is before
