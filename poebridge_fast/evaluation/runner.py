"""Scoring a method on a loaded task, through lm-eval."""

import itertools
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

from lm_eval.evaluator import evaluate

from ..presets import Setup
from .harness import PoeBridgeLM
from .methods import Method
from .report import Result


def configure(loaded: Mapping[str, Any], setup: Setup, sampling: Mapping[str, Any]) -> None:
    """Lay the sampling settings, the budget and the number of examples over those of each task."""
    settings = {**sampling, "do_sample": sampling["temperature"] > 0}
    if setup.max_new_tokens is not None:
        settings["max_gen_toks"] = setup.max_new_tokens
    for task in loaded["tasks"].values():
        task.set_config("generation_kwargs", settings, update=True)
        shots = task.get_config("num_fewshot") if setup.num_fewshot is None else setup.num_fewshot
        task.set_config("num_fewshot", shots or 0)


def score(
    lm: PoeBridgeLM, method: Method, loaded: Mapping[str, Any], setup: Setup, metric: str | None = None
) -> Result | None:
    """Run `method` on tasks from `tasks.load`. Of several processes, only the first gets the result."""
    lm.use(method)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(0)  # every method sees the same examples
    output = evaluate(
        lm,
        loaded,
        limit=setup.limit,
        system_instruction=setup.system_prompt,
        apply_chat_template=setup.chat_template,
        fewshot_as_multiturn=setup.chat_template,
        confirm_run_unsafe_code=True,  # tasks.load has refused whatever was not allowed
    )
    gathered = lm.gather_object(lm.stats)
    if output is None:
        return None

    scores = {
        key: float(value)
        for key, value in output["results"][setup.task].items()
        if "," in key and isinstance(value, Real)
    }
    metric = _headline(scores, metric)
    name, _, filter_name = metric.partition(",")
    samples = [s for s in itertools.chain(*output["samples"].values()) if s["filter"] == filter_name]
    stats = list(itertools.chain(*gathered))
    new_tokens = sum(batch.new_tokens for batch in stats)
    return Result(
        method=method,
        problems=len(samples),
        metric=metric,
        right_or_wrong=all(sample.get(name) in (0, 1) for sample in samples),
        accuracy=scores[metric],
        stderr=scores.get(f"{name}_stderr,{filter_name}"),
        tokens_per_round=new_tokens / sum(batch.sequence_rounds for batch in stats),
        tokens_per_second=new_tokens / sum(batch.seconds for batch in stats),
        new_tokens=new_tokens,
        scores=scores,
    )


def _headline(scores: Mapping[str, float], wanted: str | None) -> str:
    """A task's metrics are known only once it has run, so a wrong name must not cost the run."""
    metrics = [key for key in scores if "_stderr," not in key]
    if not metrics:
        raise ValueError("the task gave no numeric score")
    found = [key for key in metrics if wanted in (None, key, *key.split(","))]
    if not found:
        warnings.warn(f"the task has no metric {wanted!r}, only {metrics}; showing the first", stacklevel=2)
    return (found or metrics)[0]
