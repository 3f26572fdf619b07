"""What made an answer. A resumed run goes on with that, and is refused if it is told otherwise.

A model is known by a digest of its content, so its folder may move. That costs each run one more read of the
weights. If a file has no `digests`, the model's name must match, or its old folder must still exist.
"""

import argparse
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from .. import presets
from ..answering.settings import MODEL_FLAGS, OWN, Settings, setting_of
from ..cli import arguments
from ..cli.plan import Plan
from ..config import OPTIONS
from ..models.integrity import Checkpoint
from .answers import Answers
from .prompts import Prompt

Run = Mapping[str, Settings]  # "models", "settings", "flags" and "digests"
_PATHS = {"draft": presets.draft_path, "target": presets.target_path}


def fields(run: Run, prompt: Prompt) -> dict[str, Settings]:
    """An answer's own. Settings that are off are left out."""
    settings = {name: x for name, x in (run["settings"] | prompt.settings).items() if x not in (None, [], {})}
    return {**run, "settings": settings}


def inherited(args: argparse.Namespace, prompts: list[Prompt], answers: Answers) -> tuple[Settings, Settings]:
    """From the earlier answers: the flags that this run lacks, and the records' defaults."""
    if not answers.made_by:
        return {}, {}
    *_, last = answers.made_by.values()
    found: Settings = {}
    if any(map(_is_older, answers.made_by.values())):  # its defaults were these, with any drafter
        found = presets.SAMPLING | presets.settings(*(str(last["models"].get(role)) for role in _PATHS))
    for index, earlier in answers.made_by.items():
        found |= {name: earlier["settings"].get(name) for name in OWN if name not in prompts[index].settings}
    settings = {"quantize": "none", "draft_quantize": "none"} | last["settings"]
    flags = (
        {name: settings.get(name) for name in (*OPTIONS, *MODEL_FLAGS)}
        | last["models"]
        | last.get("flags", {})
    )
    flags |= arguments.given(args, flags)
    flags["no_chat_template"] = args.no_chat_template or not settings.get("chat_template", True)
    flags["keeps_thinking"] = settings.get("keeps_thinking", False)
    return flags, {name: x for name, x in found.items() if x is not None and name in OWN}


def _is_older(made_by: Run) -> bool:
    """Whether a release wrote it that recorded neither digests nor flags, and that let runs differ."""
    return "digests" not in made_by


def checked(plan: Plan, flags: Settings, prompts: list[Prompt], answers: Answers) -> Run:
    """This run's record, if it goes on as the answers began. `flags` are those that override records.

    Of older answers only the last must agree, so that a file whose runs differed still resumes.
    """
    last, made_by = next(reversed(answers.made_by), None), answers.made_by.items()
    binding = {index: earlier for index, earlier in made_by if not _is_older(earlier) or index == last}
    run = plan.provenance | {"flags": flags}
    if last is not None and not _is_older(binding[last]):
        overridden = {setting_of(field) for prompt in prompts for field in prompt.overridden}
        new = (overridden & flags.keys()) - binding[last].get("flags", {}).keys()
        _refuse(answers, (f"no flag overrode the records' {name}" for name in sorted(new)))
    _refuse(
        answers, (x for index, earlier in binding.items() for x in _changes(run, prompts[index], earlier))
    )
    run["digests"] = {role: _digest(role, name) for role, name in run["models"].items()}
    _refuse(answers, (x for earlier in binding.values() for x in _other_models(run, earlier)))
    if unknown := len(answers.done) - len(answers.made_by):
        warnings.warn(
            f"{unknown} answers in {answers.name} do not record their models and settings, "
            "so this run's may differ",
            stacklevel=1,
        )
    return run


def _changes(run: Run, prompt: Prompt, earlier: Run) -> Iterator[str]:
    now, before = ({"min_new_tokens": 0} | each["settings"] for each in (fields(run, prompt), earlier))
    unknown = prompt.settings.keys() - run["flags"].keys() if _is_older(earlier) else set()  # a flag, perhaps
    for name in sorted((now.keys() | before.keys()) - unknown):
        if now.get(name) != before.get(name):
            yield f"{name} was {_shown(before.get(name))} and is now {_shown(now.get(name))}"


def _other_models(run: Run, earlier: Run) -> Iterator[str]:
    for role, name in run["models"].items():
        before, digest = str(earlier["models"].get(role)), earlier.get("digests", {}).get(role)
        if digest is None and before != name and os.path.isdir(_PATHS[role](before)):
            digest = _digest(role, before)
        if digest != run["digests"][role] and (digest is not None or before != name):
            yield (
                f"the files of {name} have changed"
                if before == name
                else f"{role} was {before} and is now {name}"
            )


def _digest(role: str, name: str) -> str:
    if (role, name) == ("draft", presets.NO_DRAFTER):
        return name
    return Checkpoint(_PATHS[role](name)).digest()


def _refuse(answers: Answers, changes: Iterator[str]) -> None:
    if found := list(dict.fromkeys(changes)):
        raise ValueError(
            f"{answers.name} has answers that were made otherwise: {'; '.join(found[:10])}. "
            "The file is unchanged. Resume with the models and settings that it began with, "
            "or name another --output"
        )


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
