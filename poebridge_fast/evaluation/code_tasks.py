"""lm-eval configurations of the tasks that are scored by running the answer: HumanEval and MBPP.

The data, prompts and metric names are those of lm-eval's `humaneval_instruct` and `mbpp_instruct`. Their
scoring fails right answers: one stops at a helper function, the other drops the first word of the code.

Here the answer's first code block runs in a process of its own, followed by the problem's tests, within 10
seconds. Only those tests count, so an example of the model's own may fail.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lm_eval.tasks

from . import run_answer

Config = dict[str, Any]

TIME_LIMIT = 10.0  # seconds for one problem's tests
_BORROWED = ("dataset_path", "dataset_name", "test_split", "doc_to_text", "gen_prefix", "target_delimiter")


def passes(answer: str, tests: str, head: str = "") -> bool:
    """Whether the code in `answer`, which may continue `head`, passes `tests`. This is no sandbox."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-P", run_answer.__file__],
                input=json.dumps([head, answer, tests]).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env={**os.environ, "PYTHONHASHSEED": "0"},  # some tests depend on the order of a set
                timeout=TIME_LIMIT,
            )
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == run_answer.PASSED


def _coded(name: str, headline: str, is_right: Callable[[Config, str], bool], **config: Any) -> Config:
    # Indexing reads the YAML alone. Loading lm-eval's task would fetch a metric's code from the hub.
    folder = Path(lm_eval.tasks.__file__).parent / name
    index = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False).task_index
    stock = index[f"{name}_instruct"].cfg
    metric, filter_name = headline.split(",")
    return {
        "task": f"poebridge_{name}",
        "output_type": "generate_until",
        "unsafe_code": True,
        **{key: stock[key] for key in _BORROWED if key in stock},
        "generation_kwargs": {"until": [], "max_gen_toks": stock["generation_kwargs"]["max_gen_toks"]},
        "filter_list": [{"name": filter_name, "filter": [{"function": "take_first"}]}],
        "process_results": lambda doc, texts: {metric: int(is_right(doc, texts[0]))},
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        **config,
    }


def humaneval_task() -> Config:
    return _coded(
        "humaneval",
        "pass@1,create_test",
        lambda doc, text: passes(text, f"{doc['test']}\ncheck({doc['entry_point']})", head=doc["prompt"]),
        doc_to_target="{{canonical_solution}}```",
    )


def mbpp_task() -> Config:
    return _coded(
        "mbpp",
        "pass_at_1,extract_code",
        lambda doc, text: passes(text, "\n".join([doc["test_setup_code"], *doc["test_list"]])),
        doc_to_target="{{code}}\n```",
        # The customary worked examples are problems 2, 3 and 4.
        fewshot_config={"split": "prompt", "sampler": "first_n", "process_docs": lambda docs: list(docs)[1:]},
    )


TASKS = {"poebridge_humaneval": humaneval_task, "poebridge_mbpp": mbpp_task}
