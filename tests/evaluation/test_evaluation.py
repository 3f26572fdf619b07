"""`poebridge eval` and the registered model, through lm-eval itself."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytest.importorskip("lm_eval")

import datasets
import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager
from scipy.stats import binomtest

from poebridge_fast import toy
from poebridge_fast.cli.main import main
from poebridge_fast.config import Options
from poebridge_fast.evaluation import boxed_tasks, harness, tasks
from poebridge_fast.evaluation.methods import Method
from poebridge_fast.evaluation.report import Result
from poebridge_fast.evaluation.scoring import is_correct, last_boxed
from poebridge_fast.presets import PRESETS
from poebridge_fast.toy.problems import chat_prompt

TOY_PAIR = ["--draft", "toy", "--target", "toy", "--device", "cpu"]

# Four held-out questions, of which the last is given a wrong answer.
DATA = """
import datasets
from poebridge_fast.toy.problems import held_out_problems

def load(**_):
    rows = [{"q": p.question, "a": str(p.answer + (i == 3))} for i, p in enumerate(held_out_problems()[:4])]
    return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
"""
TASK = {
    "task": "mine",
    "output_type": "generate_until",
    "test_split": "test",
    "doc_to_text": "q",
    "doc_to_target": "a",
    "generation_kwargs": {"until": ["}"], "max_gen_toks": toy.MAX_NEW_TOKENS},
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    "filter_list": [
        {"name": "whole", "filter": [{"function": "take_first"}]},
        {
            "name": "box",
            "filter": [{"function": "regex", "regex_pattern": r"\{(\d+)$"}, {"function": "take_first"}],
        },
    ],
}


@pytest.fixture
def own_task(tmp_path):
    """Writes the task "mine", and gives the arguments that run it."""

    def write(**changes):
        (tmp_path / "data.py").write_text(DATA)
        lines = [f"{key}: {json.dumps(value)}" for key, value in {**TASK, **changes}.items()]
        (tmp_path / "mine.yaml").write_text("\n".join([*lines, "custom_dataset: !function data.load"]))
        return ["--task", "mine", "--include-path", str(tmp_path), *TOY_PAIR]

    return write


@pytest.fixture
def evaluate(tmp_path):
    def run(*arguments):
        output = tmp_path / "results.json"
        output.unlink(missing_ok=True)
        assert main(["eval", "--device", "cpu", *arguments, "--output", str(output)]) == 0
        return json.loads(output.read_text())["results"]

    return run


@pytest.fixture
def refused(monkeypatch, capsys):
    """Runs a command that must fail before any model loads, and gives its message."""

    def run(*arguments):
        monkeypatch.setattr(harness, "load_with_tokenizer", lambda *_: pytest.fail("a model was loaded"))
        assert main(["eval", *arguments]) == 1
        return capsys.readouterr().err

    return run


@pytest.fixture(scope="module")
def lm():
    return harness.PoeBridgeLM("toy", "toy", device="cpu", batch_size=2)


def ask(lm, count, **settings):
    arguments = (chat_prompt(toy.EXAMPLE), {"max_gen_toks": toy.MAX_NEW_TOKENS, **settings})
    return lm.generate_until([Instance("generate_until", {}, arguments, 0) for _ in range(count)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"first \boxed{1}, then \boxed{ 2 }.", "2"),
        (r"$\boxed{\frac{1}{\sqrt{2}}}$", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"so $\boxed 9$.", "9"),
        ("boxed{7}", "7"),
        (r"\boxed{1} or rather \boxed{12", None),
        ("The answer is 12.", None),
    ],
)
def test_the_last_box_is_read(text, expected):
    assert last_boxed(text) == expected


@pytest.mark.parametrize(
    ("given", "answer", "expected"),
    [
        (r"\$1,200.00", "1200", True),
        ("1200", "1,200", True),
        ("1{,}200", "1200", True),
        (r"18 \text{ eggs}", "18", True),
        (r"\dfrac12", r"\frac{1}{2}", True),
        (r"\left(3, 4\right)", "(3,4)", True),
        (r"\textbf{18}", "18", True),
        ("18.", "18", True),
        ("x = 18.0", "18", True),
        (r"90^\circ", "90.0", True),
        (r"12\,\text{cm}^2", "12", True),
        (r"5\pi \text{ cm}^2", r"5\pi", True),
        (r"5\mathrm{i}", "5", False),
        ("0.75", r"\frac34", True),
        (r"\frac{-1}{2}", r"-\dfrac{1}{2}", True),
        ("Evelyn", r"\text{Evelyn}", True),
        (r"\text{ odd}", r"\text{ even}", False),
        (r"1 \text{ or } 2", "1", False),
        ("0.33", r"\frac13", False),
        (r"\frac{1}{0}", "0", False),
        ("-18", "18", False),
        ("1,2", "12", False),
        ("x", "y", False),
        ("", "", False),
    ],
)
def test_boxed_answers_are_compared_by_value(given, answer, expected):
    assert is_correct(f"So $\\boxed{{{given}}}$.", answer) is expected


@pytest.mark.parametrize(("right", "problems"), [(0, 20), (7, 20), (200, 200)])
def test_the_interval_is_wilsons(right, problems):
    result = Result(Method("target", Options()), problems, "m", True, right / problems, 0, 1, 1, 1, {})
    assert result.interval == pytest.approx(
        binomtest(right, problems).proportion_ci(method="wilson"), abs=1e-6
    )


def test_every_method_runs_on_the_bundled_task(evaluate, capsys):
    results = evaluate("--limit", "6", "--tokens-per-step", "8")
    drafter, target, *others = results
    assert [r["label"] for r in results] == [
        "drafter alone, 8 a step",
        "target alone",
        "speculative sampling, W=32",
        "bridge, w=0.3 K=1 W=32",
        "bridge, w=0.3 K=4 W=32",
    ]
    assert drafter["accuracy"] < 1 and drafter["stderr"] > 0
    assert (target["accuracy"], target["problems"], target["tokens_per_round"]) == (1, 6, 1)
    assert all(r["accuracy"] == 1 and r["tokens_per_round"] > 3 for r in others)
    row = next(line for line in capsys.readouterr().out.splitlines() if "target alone" in line)
    assert [cell.strip() for cell in row.split("|")[2:6]] == ["100.0", "61.0 to 100.0", "100.0", "1.00"]


def test_the_registered_model_runs_under_simple_evaluate():
    output = lm_eval.simple_evaluate(
        model="poebridge",
        model_args="pretrained=toy,draft=toy,mixture_weight=0.5,n_parallel_samples=2",
        tasks=[boxed_tasks.toy_task()],
        task_manager=TaskManager(include_defaults=False),
        gen_kwargs={"do_sample": True, "temperature": 0.2},
        apply_chat_template=True,
        device="cpu",
        batch_size=4,
        limit=4,
    )
    assert output["results"]["poebridge_toy"]["exact_match,none"] == 1
    assert output["config"]["method"]["options"]["mixture_weight"] == 0.5


def test_a_seed_repeats_but_batches_differ(lm):
    def texts(seed):
        lm.use(Method("bridge", Options(seed=seed)))
        return ask(lm, 4, temperature=1.0)

    first = texts(1)
    assert first[:2] != first[2:]
    assert first == texts(1)
    assert first != texts(2)


def test_tokens_after_a_rows_stop_string_are_not_counted(lm):
    lm.use(Method("bridge", Options(seed=3)))
    texts = ask(lm, 2, temperature=1.0, until=[" Wednesday"])
    lengths = [len(lm.tok_encode(text + " Wednesday")) for text in texts]
    assert lengths[0] != lengths[1]
    assert lm.stats[0].new_tokens == sum(lengths)


def test_the_warm_up_changes_neither_text_nor_counts(lm):
    outcomes = []
    for warm_up in (False, True):
        lm.use(Method("bridge", Options(seed=0)))
        lm.needs_warm_up = warm_up
        outcomes.append((ask(lm, 2, temperature=1.0, until=["boxed"]), [s.new_tokens for s in lm.stats]))
    assert outcomes[0] == outcomes[1]


def test_a_task_of_ones_own_is_scored_by_the_chosen_metric(own_task, evaluate):
    (result,) = evaluate(*own_task(), "--methods", "bridge", "--metric", "box", "--batch-size", "4")
    assert (result["metric"], result["accuracy"], result["problems"]) == ("exact_match,box", 0.75, 4)
    assert result["stderr"] == pytest.approx(0.25)
    assert result["scores"]["exact_match,whole"] == 0


def test_a_wrong_metric_name_does_not_cost_the_run(own_task, evaluate, capsys):
    (result,) = evaluate(*own_task(), "--methods", "target", "--metric", "nonsense", "--batch-size", "4")
    assert result["scores"]["exact_match,box"] == 0.75
    assert "no metric 'nonsense'" in capsys.readouterr().err


def test_the_budget_overrides_the_tasks(evaluate):
    (result,) = evaluate("--methods", "bridge", "--limit", "3", "--max-new-tokens", "5", "--temperature", "0")
    assert (result["new_tokens"], result["accuracy"]) == (15, 0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--target", str(toy.TARGET)], True),
        (["--target", str(toy.TARGET), "--preset", "toy"], False),
        (["--target", "toy"], False),
    ],
)
def test_other_models_are_not_given_the_toy_task_in_silence(evaluate, capsys, arguments, said):
    evaluate(*arguments, "--methods", "target", "--limit", "1", "--max-new-tokens", "1")
    assert ("no --task or --preset" in capsys.readouterr().err) is said


def test_a_task_that_executes_code_needs_the_flag(own_task, refused):
    assert "--allow-code-execution" in refused(*own_task(unsafe_code=True))


def test_the_flag_lets_it_run(own_task, evaluate, monkeypatch):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    evaluate(*own_task(unsafe_code=True), "--allow-code-execution", "--methods", "target", "--limit", "1")
    assert os.environ["HF_ALLOW_CODE_EVAL"] == "1"


def test_a_task_that_generates_nothing_is_refused(own_task, refused):
    metrics = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
    assert "generates no text" in refused(*own_task(output_type="loglikelihood", metric_list=metrics))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "gsm8k"], "needs --target"),
        (["--target", "toy", "--draft", "none", "--methods", "bridge"], "needs a drafter"),
        (["--limit", "0"], "--limit must"),
        (["--batch-size", "0"], "--batch-size must"),
        (["--tokens-per-step", "0"], "tokens_per_step"),
        (["--mixture-weight", "2"], "--mixture-weight must"),
        (["--top-p", "2"], "--top-p must"),
        (["--include-path", "no/such/folder"], "not a folder"),
        (["--output", "no/such/folder/results.json"], "cannot be written"),
        (["--output", __file__], "exists already"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_loads(refused, arguments, message):
    assert message in refused(*arguments)


@pytest.fixture
def made_up_maths(monkeypatch):
    row = {
        "question": "What is 600 times 2?",
        "answer": "600 * 2 = 1200\n#### 1,200",
        "problem": "What is half of 1?",
        "solution": r"It is not $\boxed{2}$ but $\boxed{\frac{1}{2}}$.",
    }
    split = datasets.Dataset.from_list([row, row])
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: datasets.DatasetDict(train=split, test=split))


@pytest.mark.parametrize(("preset", "count", "answer"), [("gsm8k", 1, "1200"), ("math", 7, r"\dfrac{1}{2}")])
def test_the_maths_presets_score_the_box(made_up_maths, evaluate, preset, count, answer):
    for task in tasks.load(PRESETS[preset].task)["tasks"].values():
        doc = task.eval_docs[0]
        assert task.process_results(doc, [f"So $x = \\boxed{{{answer}}}$."]) == {"exact_match": 1}
        assert task.process_results(doc, [f"Not {answer} but \\boxed{{2}}."]) == {"exact_match": 0}
    short = ["--methods", "bridge", "--max-new-tokens", "2", "--batch-size", "14"]
    (result,) = evaluate("--preset", preset, *TOY_PAIR, *short)
    assert (result["problems"], result["accuracy"]) == (2 * count, 0)


@pytest.fixture(scope="module")
def stock():
    return TaskManager()


@pytest.fixture
def indexed_once(stock, monkeypatch):
    monkeypatch.setattr(tasks, "TaskManager", lambda **_: stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [["--preset", "humaneval"], ["--preset", "mbpp"], ["--task", "humaneval", *TOY_PAIR]],
)
def test_stock_code_tasks_need_the_flag(indexed_once, refused, arguments):
    assert "--allow-code-execution" in refused(*arguments)


@pytest.mark.slow
def test_an_unknown_task_gets_a_suggestion(indexed_once, refused):
    assert "did you mean 'gsm8k'" in refused("--task", "gsm8kk", *TOY_PAIR)


@pytest.mark.slow
def test_the_maths_presets_ask_what_the_stock_tasks_ask(stock):
    def essentials(config):
        keys = ("dataset_path", "dataset_name", "test_split", "doc_to_text")
        stops = [stop.removeprefix("\n") for stop in config["generation_kwargs"]["until"]]
        return [*(config[key] for key in keys), stops]

    index = stock.task_index
    theirs = [index[name].cfg for name in ("gsm8k", *index["hendrycks_math"].cfg["task"])]
    ours = [boxed_tasks.gsm8k_task(), *boxed_tasks.math_subjects()]
    assert [essentials(config) for config in ours] == [essentials(config) for config in theirs]


@pytest.mark.parametrize("member", ["mine", "my_tag", {"task": "mine"}, {"group": "inner", "task": ["mine"]}])
def test_a_group_inherits_its_members_need_for_the_flag(own_task, refused, tmp_path, monkeypatch, member):
    own_task(unsafe_code=True, tag=["my_tag"])
    (tmp_path / "data.py").write_text("raise AssertionError('the task was loaded')")
    (tmp_path / "group.yaml").write_text(json.dumps({"group": "ours", "task": [member]}))
    manager = TaskManager(include_path=tmp_path, include_defaults=False)
    monkeypatch.setattr(tasks, "TaskManager", lambda **_: manager)
    assert "--allow-code-execution" in refused("--task", "ours", *TOY_PAIR)


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(own_task, evaluate, tmp_path):
    arguments = [*own_task(), "--methods", "target", "bridge", "--metric", "box", "--temperature", "0"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # --multi_gpu only picks accelerate's torchrun launcher; with no GPU in sight the processes use gloo.
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch.split(), "-m", "poebridge_fast"]
    environment = {**os.environ, "ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(
        [*command, "eval", *arguments, "--output", str(tmp_path / "two.json")],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("target alone") == 1

    saved = json.loads((tmp_path / "two.json").read_text())
    assert saved["environment"]["processes"] == 2
    for two, one in zip(saved["results"], evaluate(*arguments), strict=True):
        assert two["accuracy"] == 0.75
        for key in ("problems", "accuracy", "stderr", "new_tokens", "tokens_per_round"):
            assert two[key] == one[key], key
