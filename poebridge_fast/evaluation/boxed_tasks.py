"""lm-eval configurations of the tasks that are scored by their boxed answer: toy, GSM8K and MATH.

GSM8K and MATH use the data, prompts and stop strings of lm-eval's `gsm8k` and `hendrycks_math`. But only a
line that begins with the next problem stops an answer: chat models write "Understand the Problem:".
"""

from collections.abc import Callable
from typing import Any

import datasets
from lm_eval.api.group import Group
from lm_eval.api.task import ConfigurableTask
from lm_eval.config.group import AggMetricConfig

from .. import toy
from ..toy.problems import held_out_problems
from .scoring import is_correct, last_boxed

Config = dict[str, Any]

MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)


def _boxed(name: str, prompt: str, answer_of: Callable[[Config], str], **config: Any) -> Config:
    return {
        "task": name,
        "output_type": "generate_until",
        "test_split": "test",
        "doc_to_text": prompt,
        "doc_to_target": lambda doc: f"\\boxed{{{answer_of(doc)}}}",
        "process_results": lambda doc, texts: {"exact_match": int(is_correct(texts[0], answer_of(doc)))},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        **config,
    }


def _toy_dataset(**_: Any) -> datasets.DatasetDict:
    rows = [{"question": p.question, "answer": str(p.answer)} for p in held_out_problems()]
    return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))


def toy_task() -> Config:
    """The bundled pair's 1,000 held-out problems."""
    return _boxed(
        "poebridge_toy",
        "{{question}}",
        lambda doc: doc["answer"],
        custom_dataset=_toy_dataset,
        generation_kwargs={"until": [], "max_gen_toks": toy.MAX_NEW_TOKENS},
    )


def gsm8k_task() -> Config:
    return _boxed(
        "poebridge_gsm8k",
        "Question: {{question}}\nAnswer:",
        lambda doc: doc["answer"].rpartition("####")[2].strip(),
        dataset_path="openai/gsm8k",
        dataset_name="main",
        training_split="train",
        generation_kwargs={"until": ["\nQuestion:", "</s>", "<|im_end|>"]},
    )


def math_subjects() -> list[Config]:
    return [
        _boxed(
            f"poebridge_math_{subject}",
            "Problem: {{problem}}\nAnswer:",
            lambda doc: last_boxed(doc["solution"]) or "",
            dataset_path="EleutherAI/hendrycks_math",
            dataset_name=subject,
            training_split="train",
            generation_kwargs={"until": ["\nProblem:"]},
        )
        for subject in MATH_SUBJECTS
    ]


def math_group() -> Group:
    """Built here, since lm-eval's `TaskManager` cannot load a group from a dict."""
    overall = AggMetricConfig(metric="exact_match", aggregation="mean", weight_by_size=True)
    group = Group("poebridge_math", aggregate_metric_list=[overall])
    for config in math_subjects():
        group.add(ConfigurableTask(config=config))
    return group


TASKS = {"poebridge_toy": toy_task, "poebridge_gsm8k": gsm8k_task, "poebridge_math": math_group}
