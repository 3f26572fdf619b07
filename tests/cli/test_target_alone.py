"""`--target` with no `--draft`, in every command."""

import json
import shutil

import pytest

from poebridge_fast import presets, toy
from poebridge_fast.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main([*map(str, arguments), "--device", "cpu"])
        return code, *capsys.readouterr()

    return run


def test_generate_names_the_known_drafter_and_gives_the_same_text_without_it(run):
    asked = ("generate", toy.EXAMPLE, "--temperature", 0)
    code, text, notes = run(*asked, "--target", "toy")
    assert code == 0 and "\\boxed{8}" in text and "using the drafter toy-block" in notes
    assert run(*asked, "--target", "toy", "--draft", "none")[:2] == (0, text)
    code, again, notes = run(*asked, "--target", toy.TARGET, "--max-new-tokens", 72)
    assert (code, again) == (0, text) and "using the lookup" in notes


def test_a_known_drafter_that_cannot_be_had_leaves_the_lookup(run, monkeypatch, tmp_path):
    monkeypatch.setitem(presets.KNOWN_DRAFTERS, "toy", str(tmp_path / "gone"))
    code, text, notes = run("generate", toy.EXAMPLE, "--target", "toy")
    assert code == 0 and text and "using the lookup" in notes and "gone is no checkpoint" in notes


def test_a_file_resumes_with_the_lookup(run, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    for count, flags in ((1, ("--target", "toy", "--draft", "none")), (2, ("--target", "toy")), (3, ())):
        source.write_text(f"{toy.EXAMPLE}\n" * count)
        assert run("generate", "--input", source, "--output", output, *flags)[0] == 0
    answers = [json.loads(line) for line in output.read_text().splitlines()]
    assert [each["models"] for each in answers] == [{"draft": "none", "target": "toy"}] * 3
    code, _, notes = run(
        "generate", "--input", source, "--output", output, "--target", "toy", "--draft", "toy-block"
    )
    assert code == 1 and "draft was none and is now toy-block" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "Hi", "--draft-quantize", "int8"), "--draft-quantize has no meaning with --draft none"),
        (("eval", "--mixture-weight", 0.5), "--mixture-weight must be 0 without a drafter"),
        (("sweep", "--mixture-weight", 0, 0.5), "--mixture-weight must be 0 without a drafter"),
    ],
)
def test_flags_that_need_a_drafter_are_refused(run, arguments, message):
    code, _, notes = run(*arguments, "--target", "toy", "--draft", "none")
    assert code == 1 and message in notes


def test_a_drafter_that_was_not_asked_for_leaves_thinking_on(run, monkeypatch, tmp_path):
    target = shutil.copytree(toy.TARGET, tmp_path / "target")
    template = "{{ messages[0].content }}{% if enable_thinking is false %} Be quick.{% endif %}"
    (target / "chat_template.jinja").write_text(template)
    monkeypatch.setitem(presets.KNOWN_DRAFTERS, str(target), "toy-block")

    def prompt_tokens(name, count, *flags):
        (source := tmp_path / "in.txt").write_text("Mia has 9 pens.\n" * count)
        files = ("--input", source, "--output", tmp_path / name, "--max-new-tokens", 2)
        assert run("generate", *files, "--target", target, *flags)[0] == 0
        return json.loads((tmp_path / name).read_text().splitlines()[-1])["prompt_tokens"]

    alone = prompt_tokens("a", 1, "--draft", "none")
    assert (
        prompt_tokens("b", 1)
        == prompt_tokens("b", 2)
        == alone
        < prompt_tokens("c", 1, "--draft", "toy-block")
    )


def test_compare_sets_the_lookup_beside_transformers(run):
    code, table, _ = run("compare", "--target", "toy", "--draft", "none", "--limit", 1, "--max-new-tokens", 8)
    assert code == 0 and "prompt lookup" in table and "exact, tree=auto" in table and "bridge" not in table
    code, _, notes = run("compare", "--target", "toy", "--draft", "none", "--mixture-weight", 0.3)
    assert code == 1 and "must be 0 without a drafter" in notes


@pytest.mark.parametrize("command", ["eval", "sweep"])
def test_eval_and_sweep_score_the_lookup(run, tmp_path, command):
    pytest.importorskip("lm_eval")
    code, table, notes = run(command, "--target", toy.TARGET, "--limit", 2, "--output", tmp_path / "out.json")
    assert code == 0 and "using the lookup" in notes
    assert "target alone" in table and "speculative sampling" in table and "bridge," not in table


def test_doctor_suggests_a_drafter(run, tmp_path):
    assert "--draft toy-block is known to suit it" in run("doctor", "--target", "toy")[1]
    assert "no drafter is known" in run("doctor", "--target", toy.TARGET)[1]
    target = shutil.copytree(toy.TARGET, tmp_path / "target")
    large = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 2**18}
    (target / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | large))
    assert "--draft Qwen/Qwen2.5-0.5B-Instruct" in run("doctor", "--target", target)[1]
