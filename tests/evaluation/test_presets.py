"""Every preset, from the command to its score, on stand-in problems and scripted answers."""

import json

import pytest

pytest.importorskip("lm_eval")

import datasets
import torch

from poebridge_fast.cli.main import main
from poebridge_fast.evaluation import code_tasks, harness, tasks
from poebridge_fast.presets import PRESETS
from poebridge_fast.results import Stats
from poebridge_fast.toy.problems import held_out_problems

SIGNATURE = 'from typing import List\n\n\ndef doubled(xs: List[int]):\n    """Twice each."""\n'
PROBLEM = {  # with the columns of all four data sets
    "question": "What is 600 times 2?",
    "answer": "600 * 2 = 1200\n#### 1,200",
    "problem": "What is three quarters of 1?",
    "solution": r"It is $\boxed{\frac{3}{4}}$.",
    "prompt": SIGNATURE,
    "canonical_solution": "    return [x + x for x in xs]\n",
    "entry_point": "doubled",
    "test": "def check(f):\n    assert f([1, 3]) == [2, 6]\n",
    "text": "Write a function to double each number of a list.",
    "code": "def doubled(xs):\n  return [x + x for x in xs]",
    "test_setup_code": "odd = [1, 3]",
    "test_list": ["assert doubled([]) == []", "assert doubled([2]) == [4]", "assert doubled(odd) == [2, 6]"],
}

# An answer is right or wrong by what takes the place of "@".
FUNCTION = "def doubled(xs):\n    return [@ for x in xs]\n"
WHOLE = [
    FUNCTION + "```",
    FUNCTION,
    "import math\n\n" + FUNCTION + "```\n\nTo return a list, call:\n```python\ndoubled([1])\n```",
    "```python\n" + FUNCTION + "```",
    "```\nSure! This will return them:\n\n```Python\n" + FUNCTION + "```\nDone.",
    FUNCTION + "\n# Examples\nassert doubled([1]) == [7]\nprint(doubled(input()))\nexit()\n```",
]
BODY = [
    "    return [@ for x in xs]\n```\n\nThis doubles each number.",
    "    return [twice(x) for x in xs]\n\ndef twice(x):\n    return @\n```",
]
BOXED = [
    r"So the answer is \(\boxed{@}\).",
    "### Understand the Problem:\n1. **Read the Question:** not \\boxed{5}.\n\\[\n\\boxed{@}\n\\]",
    "\\boxed{@}\n\nQuestion: next?\nProblem: next?\nAnswer: \\boxed{5}",
]
ANSWERS = {
    "toy": (BOXED[:2], str(held_out_problems()[0].answer), "-1"),
    "gsm8k": (BOXED, r"\$1,200", "120"),
    "math": (BOXED, r"\dfrac{3}{4}", r"\dfrac{4}{3}"),
    "humaneval": (WHOLE + BODY, "2 * x", "x * x"),
    "mbpp": (WHOLE, "2 * x", "x * x"),
}


@pytest.fixture
def score(monkeypatch, tmp_path):
    """Runs a preset on one problem for each answer, and gives its result and the last prompt."""
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")  # the command sets it

    def run(preset, answers, *flags):
        problems = datasets.Dataset.from_list([PROBLEM] * len(answers))
        splits = datasets.DatasetDict(train=problems, test=problems, prompt=problems)
        monkeypatch.setattr(datasets, "load_dataset", lambda **_: splits)
        prompts = []

        def say(lm, context, **_):
            answer = answers[len(prompts) % len(answers)]
            prompts.append(lm.tokenizer.decode(context[0]))
            lm.stats.append(Stats(1, 1, 0, 0, 1, 1.0, 1.0))
            return torch.tensor([context[0].tolist() + lm.tok_encode(answer + "<|im_end|>")])

        monkeypatch.setattr(harness.PoeBridgeLM, "_model_generate", say)
        monkeypatch.setattr(harness.PoeBridgeLM, "max_length", 4096)  # the toy's own is below the budgets
        output = tmp_path / "results.json"
        output.unlink(missing_ok=True)
        command = f"eval --preset {preset} --target toy --methods target --device cpu --allow-code-execution"
        assert main([*command.split(), "--output", str(output), *flags]) == 0
        return json.loads(output.read_text())["results"][0], prompts[-1]

    return run


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_scores_right_answers_right_and_wrong_ones_wrong(score, preset):
    forms, right, wrong = ANSWERS[preset]
    for filling, accuracy in ((right, 1), (wrong, 0)):
        answers = [form.replace("@", filling) for form in forms]
        if preset == "toy":  # its problems differ, so each form is tried on the first
            results = [score(preset, [answer], "--limit", "1")[0] for answer in answers]
        else:
            results = [score(preset, answers)[0]]
            assert results[0]["problems"] == len(forms) * (7 if preset == "math" else 1)
        assert {result["accuracy"] for result in results} == {accuracy}


def test_the_code_presets_keep_lm_evals_prompts_and_metric_names(score):
    result, prompt = score("humaneval", ["none"])
    assert result["metric"] == "pass@1,create_test"
    assert prompt.count(SIGNATURE) == 2 and prompt.rstrip().endswith(SIGNATURE.rstrip())
    result, prompt = score("mbpp", ["none"] * 2, "--num-fewshot", "1")
    assert result["metric"] == "pass_at_1,extract_code"
    assert prompt.count(PROBLEM["text"]) == 2 and prompt.endswith("```python\n")
    assert f"```python\n{PROBLEM['code']}\n```" in prompt


@pytest.mark.parametrize(
    "answer",
    [
        "I cannot return that.",
        "def f(:\n    return 1",
        "def f():\n    raise SystemExit(0)",
        "import os\nos._exit(0)\ndef f():\n    return 1",
        "def f():\n    while True: pass",
    ],
)
def test_an_answer_that_never_reaches_the_end_of_the_tests_fails(monkeypatch, answer):
    monkeypatch.setattr(code_tasks, "TIME_LIMIT", 1)
    assert not code_tasks.passes(answer, "assert f() == 1")


def test_the_tests_run_in_a_folder_of_their_own_and_keep_their_asserts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    answer = "def f():\n    return open('litter', 'w').write('x')"
    assert code_tasks.passes(answer, "assert f() == 1") and not code_tasks.passes(answer, "assert f() == 2")
    assert not list(tmp_path.iterdir())


def test_lm_evals_own_mbpp_is_warned_of(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    problems = datasets.DatasetDict(test=datasets.Dataset.from_list([PROBLEM]))
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: problems)
    stand_in = {"task": "mbpp_instruct", "test_split": "test", "doc_to_text": "text", "doc_to_target": "code"}
    (tmp_path / "task.yaml").write_text(json.dumps(stand_in))
    with pytest.warns(UserWarning, match="use --preset mbpp"):
        tasks.load("mbpp_instruct", tmp_path, allow_code_execution=True)
