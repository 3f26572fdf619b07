"""Each command starts on checkpoints of hybrids, experts and Gemma 4."""

import io

import pytest
import torch

from poebridge_fast.cli.main import main

from ..models import published

VOCAB = 512  # no fewer than the toy tokenizer's tokens


@pytest.fixture(params=published.FAMILIES)
def target(request, tmp_path):
    own = {"vocab_size_per_layer_input": VOCAB} if request.param == "gemma4_text" else {}
    text = published.model_of(request.param, torch.bfloat16, vocab_size=VOCAB, **own)
    return str(published.saved(tmp_path, *published.tensors_of(text, request.param == "qwen3_moe")))


def test_doctor_generate_and_chat(target, capsys, monkeypatch):
    flags = ["--target", target, "--device", "cpu"]
    assert main(["doctor", *flags, "--draft", target, "--quantize", "int4"]) == 0
    out = capsys.readouterr().out
    assert out.count("the built-in decoder") == 2 and "in int4 and bfloat16" in out
    flags += ["--draft", "none", "--max-new-tokens", "4", "--temperature", "0"]
    assert main(["generate", "Hello", *flags, "--quantize", "int8"]) == 0
    answer = capsys.readouterr().out.strip()
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    assert main(["chat", *flags, "--quantize", "int8"]) == 0
    assert answer in capsys.readouterr().out


@pytest.mark.slow
def test_serve(target):
    from ..server.process import CHAT, serving  # it skips without the server's packages

    with serving("--target", target, "--draft", "none") as server:
        answer = server.api.chat.completions.create(
            model=target, messages=CHAT["messages"], max_tokens=4, extra_body={"ignore_eos": True}
        )
    assert answer.usage.completion_tokens == 4
