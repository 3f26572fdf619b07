"""Finding and loading a task, and refusing one that cannot or must not run, before any model loads.

A task must generate text, since a multiple-choice task never decodes, and a group must have an overall score.
lm-eval's `mbpp_instruct` and `mbpp_plus_instruct` run with a warning, because they drop the first word of the
code. Use `--preset mbpp` instead.
"""

import difflib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from . import boxed_tasks, code_tasks

TASKS = boxed_tasks.TASKS | code_tasks.TASKS


def load(name: str, include_path: Path | None = None, allow_code_execution: bool = False) -> dict[str, Any]:
    """The task or group `name`, as `lm_eval.evaluate` takes it."""
    if include_path is not None and not include_path.is_dir():
        raise ValueError(f"--include-path {include_path} is not a folder")
    manager = TaskManager(include_defaults=False) if name in TASKS else _manager_with(name, include_path)
    if allow_code_execution:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # the code_eval metric asks for it as well
    elif name in code_tasks.TASKS or _executes_code(name, manager.task_index):
        raise _refusal(name)  # before loading the task, which may run a sample
    if name in ("mbpp_instruct", "mbpp_plus_instruct"):
        warnings.warn(
            f"lm-eval's {name} drops the first word of the code, so right answers fail: use --preset mbpp",
            stacklevel=2,
        )

    try:
        loaded = manager.load([TASKS[name]() if name in TASKS else name])
    except OSError as error:
        raise ValueError(f"the data or metric of {name} does not load: {error}") from error
    for task in loaded["tasks"].values():
        if task.config.unsafe_code and not allow_code_execution:
            raise _refusal(name)
        if task.OUTPUT_TYPE != "generate_until":
            raise ValueError(
                f"{task.task_name} generates no text (its type is {task.OUTPUT_TYPE}), "
                "so every decoding method would score the same"
            )
    group = loaded["groups"].get(name)
    if name not in loaded["tasks"] and not (group and group.aggregate_metric_list):
        raise ValueError(f"{name} has no overall score; name one of its tasks: {', '.join(loaded['tasks'])}")
    return loaded


def _manager_with(name: str, include_path: Path | None) -> TaskManager:
    if include_path is not None:  # lm-eval's own tasks take seconds to index, and a plain task needs none
        manager = TaskManager(include_path=include_path, include_defaults=False)
        if name in manager.all_subtasks:
            return manager
    manager = TaskManager(include_path=include_path)
    if name not in manager.all_tasks:
        close = difflib.get_close_matches(name, [*TASKS, *manager.all_tasks], 1)
        raise ValueError(f"lm-eval has no task {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return manager


def _executes_code(spec: str | Mapping[str, Any], index: Mapping[str, Any]) -> bool:
    """Whether a task, or any member of a group or tag, is marked `unsafe_code`."""
    if isinstance(spec, str):
        entry = index.get(spec)
        if entry is None:
            return False
        config = entry.cfg or {}
        members = entry.tags if entry.kind.name == "TAG" else []
    else:  # a group's member with settings of its own
        config = spec
        members = [name for name in (spec.get("task"), spec.get("group")) if isinstance(name, str)]
    if isinstance(config.get("task"), list):
        members = [*members, *config["task"]]
    return bool(config.get("unsafe_code")) or any(_executes_code(member, index) for member in members)


def _refusal(name: str) -> ValueError:
    return ValueError(
        f"{name} executes the code that the model writes, with your permissions; "
        "pass --allow-code-execution, in a sandbox"
    )
