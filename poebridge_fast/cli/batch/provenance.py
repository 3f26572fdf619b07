"""What made an answer, and how that differs from what this run would use."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from ..prompts import Prompt
from ..settings import Settings
from .answers import Answers

Run = Mapping[str, Settings]  # see `settings.of_run`


def fields(run: Run, prompt: Prompt) -> dict[str, Settings]:
    """An answer's "models" and "settings". Those that are off are left out."""
    return {
        group: {name: value for name, value in values.items() if value is not None}
        for group, values in _for_prompt(run, prompt).items()
    }


def warn_of_changes(run: Run, prompts: list[Prompt], answers: Answers) -> None:
    changes: dict[str, str] = {}
    for index, text in answers.made_by.items():
        earlier = json.loads(text)
        for group, values in _for_prompt(run, prompts[index]).items():
            for name, value in values.items():
                if (before := earlier[group].get(name)) != value:
                    changes.setdefault(name, f"{name} was {_shown(before)} and is now {_shown(value)}")
    if changes:
        warnings.warn(
            f"{answers.name} has answers that were made otherwise, and they stay: "
            f"{'; '.join(changes.values())}. Name another --output to keep them apart",
            stacklevel=1,
        )


def warn_of_unknown(answers: Answers) -> None:
    if unknown := len(answers.done) - len(answers.made_by):
        warnings.warn(
            f"{unknown} answers in {answers.name} do not record their models and settings, "
            "so this run's may differ",
            stacklevel=1,
        )


def _for_prompt(run: Run, prompt: Prompt) -> dict[str, Settings]:
    return {"models": run["models"], "settings": run["settings"] | prompt.settings}


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
