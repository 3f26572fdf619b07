"""`poebridge compare`, and how the other commands treat block and causal drafters."""

import json
import shlex

import pytest
import torch
import transformers

from poebridge_fast import toy
from poebridge_fast.cli import sweep
from poebridge_fast.cli.main import build_parser, main
from poebridge_fast.evaluation import comparison
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.vocabulary import Vocabulary

from .. import factory
from ..drafters import MINI_DFLASH
from .test_cli import TARGET, assert_refused, calls, edited_target, generate, no_weights  # noqa: F401

CAUSAL = ["--draft", toy.TARGET, "--target", "toy", "--dtype", "float32", "--draft-quantize", "none"]
BLOCK = ["--draft", "toy-block", "--target", "toy"]


@pytest.fixture
def compare(capsys, tmp_path):
    """Gives the exit code, stdout and stderr. The file is `tmp_path / "out.json"`."""

    def run(*argv):
        code = main(["compare", "--device", "cpu", "--output", str(tmp_path / "out.json"), *map(str, argv)])
        return code, *capsys.readouterr()

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


def saved(tmp_path):
    content = json.loads((tmp_path / "out.json").read_text(encoding="utf-8"))
    return content, {row["label"]: row for row in content["results"]}


def test_a_causal_pair_over_a_grid(compare, tmp_path):
    code, out, err = compare(*CAUSAL, "--limit", 2, "--tree-size", 2, 4, "--mixture-weight", 0.5)
    content, rows = saved(tmp_path)
    assert code == 0 and [label for label in rows if "ensemble" not in label] == [
        "generate()",
        "assisted generation",
        "plain decoding",
        "exact, tree=2",
        "exact, tree=4",
        "bridge, w=0.5, tree=2",
        "bridge, w=0.5, tree=4",
    ]
    assert (
        content["settings"]["temperature"] == 0
        and rows["exact, tree=4"]["arguments"]["verify_window_size"] == 3
    )
    for label, row in rows.items():  # the drafter is the target, so all agree
        assert f"| {label} " in out and f"{label}: 100%" in err
        assert row["same_as_target"] == 1 and "\\boxed{8}" in row["answers"][1]["completion"]
        tokens, seconds = (sum(a[name] for a in row["answers"]) for name in ("tokens", "seconds"))
        assert row["tokens_per_second"] == pytest.approx(tokens / seconds)
        assert row["speed_up"] == pytest.approx(tokens / seconds / rows["generate()"]["tokens_per_second"])
    assert rows["generate()"]["tokens_per_round"] == rows["plain decoding"]["tokens_per_round"] == 1
    assert 1.9 < rows["exact, tree=2"]["tokens_per_round"] <= 2 < rows["exact, tree=4"]["tokens_per_round"]


def test_the_bridges_cost_shows(compare, tmp_path):
    assert (
        compare(
            "--draft", "toy", "--target", "toy", "--dtype", "float32", "--limit", 3, "--mixture-weight", 1
        )[0]
        == 0
    )
    _, rows = saved(tmp_path)
    assert list(rows) == ["generate()", "plain decoding", "exact, windows", "bridge, w=1, windows"]
    exact, bridge = rows["exact, windows"], rows["bridge, w=1, windows"]
    assert bridge["same_as_target"] < exact["same_as_target"] == 1
    assert bridge["mean_log_probability"] < exact["mean_log_probability"] - 0.5


def test_a_prompt_file_with_sampling(compare, tmp_path):
    lines = [{"question": toy.EXAMPLE, "max_tokens": n} for n in (1, 9, 5)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = [
        "--input",
        tmp_path / "in.jsonl",
        "--prompt-field",
        "question",
        "--limit",
        2,
        "--temperature",
        0.7,
    ]
    code, out, _ = compare(*BLOCK, *flags)
    content, rows = saved(tmp_path)
    assert code == 0 and "same text" not in out and content["prompts"] == [toy.EXAMPLE] * 2
    assert all([a["tokens"] for a in row["answers"]] == [1, 9] for row in rows.values())


@pytest.mark.parametrize("fastest", ["generate()", "plain decoding", "exact, tree=auto"])
def test_it_ends_with_the_fastest_exact_setting(compare, monkeypatch, generate, fastest):  # noqa: F811
    true = comparison.Comparison._answer

    def timed(self, method, index):
        seconds = 0.1 if not method.is_exact else 1 if method.label == fastest else 2
        return comparison.Answer(**vars(true(self, method, index)) | {"seconds": seconds})

    monkeypatch.setattr(comparison.Comparison, "_answer", timed)
    last = compare(*CAUSAL, "--limit", 1, "--max-new-tokens", 3, "--no-anneal-temp")[1].splitlines()[-1]
    if fastest == "exact, tree=auto":
        assert last == "  --no-anneal-temp --tree-size auto --mixture-weight 0.0 --verify-window-size 15"
        assert generate("Hi", *CAUSAL, "--max-new-tokens", 3, *shlex.split(last))[0] == 0
    else:
        assert (
            "autoregressive_generate" if fastest == "plain decoding" else "transformers' generate()"
        ) in last


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_log_probability_is_the_targets(family):
    model, text = factory.tiny_target(family=family), torch.randint(12, (1, 9))
    found = comparison.log_probability(
        model, Vocabulary.of(model, None), *(x[0].tolist() for x in text.split([4, 5], 1))
    )
    expected = model(text).logits[:, 3:-1].log_softmax(-1).gather(-1, text[:, 4:, None]).sum()
    assert found == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--draft", "toy"], "needs --target"),
        ([*BLOCK, "--tree-size", 8, -1], "--tree-size"),
        ([*BLOCK, "--mixture-weight", 2], "--mixture-weight"),
        ([*BLOCK, "--limit", 0], "--limit"),
        ([*BLOCK, "--prompt-field", "a"], "--prompt-field needs --input"),
        ([*BLOCK, "--input", "no-such-file"], "no-such-file"),
        ([*BLOCK, "--output", __file__], "exists already"),
        (["--draft", "toy", "--target", "toy-block"], "swapped"),
    ],
)
def test_bad_input_is_one_line_before_any_weights_load(compare, no_weights, argv, cause):  # noqa: F811
    assert_refused(compare(*argv), cause)


@pytest.mark.parametrize(
    ("draft", "flags", "thinks"),
    [
        (MINI_DFLASH / "draft", [], False),
        (MINI_DFLASH / "draft", ["--chat-template-kwargs", '{"enable_thinking": true}'], True),
        (MINI_DFLASH / "target", [], True),
    ],
    ids=["block", "block, asked to", "causal"],
)
def test_thinking_is_off_by_default_with_a_block_drafter(generate, calls, tmp_path, draft, flags, thinks):  # noqa: F811
    model, tokenizer = load_with_tokenizer(MINI_DFLASH / "target", "cpu")
    tokenizer.chat_template = "{{ messages[0].content }}{{ '!' if enable_thinking is false else '?' }}"
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    assert generate("Hi", "--draft", draft, "--target", tmp_path, "--max-new-tokens", 2, *flags)[0] == 0
    assert tokenizer.decode(calls[0]["input_ids"][0]) == ("Hi?" if thinks else "Hi!")


def test_a_drafter_for_another_target_is_refused_before_anything_is_timed(compare):
    assert_refused(compare("--draft", MINI_DFLASH / "draft", "--target", "toy"), "made for another target")


def test_answers_record_a_drafters_own_defaults(generate, tmp_path):  # noqa: F811
    (tmp_path / "in.txt").write_text(toy.EXAMPLE)
    for _ in range(2):
        code, _, err = generate(
            *BLOCK, "--device", "cpu", "--input", tmp_path / "in.txt", "--output", tmp_path / "out"
        )
        assert code == 0 and "warning" not in err
    settings = json.loads((tmp_path / "out").read_text())["settings"]
    assert (settings["mixture_weight"], settings["tree_size"], settings["draft_quantize"]) == (
        0,
        "auto",
        "int4",
    )


def test_eval_and_sweep_take_a_drafters_tree_and_leave_out_the_drafter_alone(capsys):
    flags = ["sweep", *CAUSAL, "--device", "cpu", "--mixture-weight", "0.3", "--n-parallel-samples", "1"]
    assert [method.label for method in sweep.methods(build_parser().parse_args(flags))] == [
        "target alone",
        "speculative sampling, W=3 tree=4",
        "bridge, w=0.3 K=1 W=3 tree=4",
    ]
    assert main(["eval", *BLOCK, "--methods", "drafter"]) == 1
    assert "needs a masked drafter" in capsys.readouterr().err
    pytest.importorskip("lm_eval")
    assert main(["eval", *BLOCK, "--device", "cpu", "--limit", "2"]) == 0
    out = capsys.readouterr().out
    assert "bridge, w=0.3 K=4 W=16 tree=16" in out and "drafter alone" not in out
