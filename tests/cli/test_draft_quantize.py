"""`--draft-quantize` reaches the loader, and is one of the settings that an answer records."""

import json

import pytest

from poebridge_fast import load_draft_model
from poebridge_fast.answering import loaded_pair
from poebridge_fast.cli.main import main

TOY = ["--draft", "toy", "--target", "toy", "--device", "cpu", "--seed", "0", "--max-new-tokens", "4"]
FLOAT32 = ["--dtype", "float32"]  # that release's default on a CPU
FP8 = ["--draft-quantize", "fp8"]

# Written with the flags of TOY by a release that had no --draft-quantize: never edit these bytes.
STORED = (
    b'{"index": 0, "prompt": "What is 12 + 7?", "completion": "On Thursday makes ", "finish_reason": '
    b'"length", "prompt_tokens": 21, "completion_tokens": 4, "models": {"draft": "toy", "target": "toy"}, '
    b'"settings": {"mixture_weight": 0.3, "verify_window_size": 32, "n_parallel_samples": 4, '
    b'"max_lookahead": 256, "high_temperature": 0.7, "n_low_temp_samples": 1, "anneal_temp": true, '
    b'"selection": "resample", "seed": 0, "backend": "auto", "attention": "auto", "reuse_prefix": false, '
    b'"chat_template": true, "max_new_tokens": 4, "temperature": 0.2, "top_k": 0, "top_p": 0.95, '
    b'"min_p": 0.0, "repetition_penalty": 1.0, "draft_dtype": "float32", "dtype": "float32"}}\n'
)


def keywords_of_loads(monkeypatch, module):
    seen = []

    def stand_in(*arguments, **keywords):
        seen.append(keywords)
        return load_draft_model(*arguments, **keywords)

    monkeypatch.setattr(module, "load_draft_model", stand_in)
    return seen


@pytest.fixture
def resume(capsys, tmp_path):
    """Answers two prompts, with the first in the output already. Gives the second's settings, and stderr."""
    (prompts := tmp_path / "in.txt").write_text("What is 12 + 7?\nAnd 3 + 4?\n")
    (output := tmp_path / "out.jsonl").write_bytes(STORED)

    def run(*flags):
        assert main(["generate", "--input", str(prompts), "--output", str(output), *TOY, *flags]) == 0
        first, second = output.read_bytes().splitlines(keepends=True)
        assert first == STORED
        return json.loads(second)["settings"], capsys.readouterr().err

    return run


def test_the_loader_gets_it(monkeypatch):
    seen = keywords_of_loads(monkeypatch, loaded_pair)
    assert [main(["generate", "x", *TOY, *flags]) for flags in ([], FP8)] == [0, 0]
    assert seen == [{"quantize": None}, {"quantize": "fp8"}]
    assert main(["generate", "x", *TOY, "--draft-quantize", "int2"]) == 2


def test_compare_passes_it_on_and_records_it(monkeypatch, tmp_path):
    seen, output = keywords_of_loads(monkeypatch, loaded_pair), tmp_path / "out.json"
    assert main(["compare", "--limit", "1", *TOY, *FP8, "--output", str(output)]) == 0
    assert seen == [{"quantize": "fp8"}]
    assert json.loads(output.read_text())["settings"]["draft_quantize"] == "fp8"


def test_eval_passes_it_on_and_records_it(monkeypatch, tmp_path):
    harness = pytest.importorskip("poebridge_fast.evaluation.harness")
    seen, output = keywords_of_loads(monkeypatch, harness), tmp_path / "out.json"
    harness.PoeBridgeLM("toy", "toy", device="cpu")
    assert main(["eval", "--limit", "1", "--methods", "bridge", *TOY, *FP8, "--output", str(output)]) == 0
    assert seen == [{"quantize": None}, {"quantize": "fp8"}]
    assert json.loads(output.read_text())["draft_quantize"] == "fp8"


@pytest.mark.parametrize("flags", [[], FLOAT32, ["--draft-quantize", "none"]], ids=str)
def test_answers_from_before_the_flag_resume_unchanged(resume, flags):
    settings, err = resume(*flags)
    assert settings == json.loads(STORED)["settings"] and "warning" not in err
