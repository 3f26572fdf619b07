"""What made an answer. A resumed run goes on with that, and is refused if it is told otherwise.

A model is known by a digest of its content, so its folder may move. That costs each run one more read of the
weights. If a file has no `digests`, the model's name must match, or its old folder must still exist.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import presets
from ..answering.fields import FIELDS, TEMPLATE
from ..answering.plan import Plan
from ..answering.settings import NAMES
from ..config import OPTIONS
from ..models.checkpoints import files
from ..models.checkpoints.adapter import Adapter
from ..models.checkpoints.checkpoint import Checkpoint
from .answers import Answers
from .prompts import FilePrompt
from .upgrade import FORMAT, Json, Made, recorded, upgraded

_PATHS: dict[str, Callable[[str], str]] = {
    "draft": presets.draft_path,
    "target": presets.target_path,
    "adapter": str,
}
_FLAGS = (
    *(name for name in OPTIONS if name not in NAMES),
    "dtype",
    "draft_dtype",
    "quantize",
    "draft_quantize",
)


class Inherited(NamedTuple):
    """What a run takes from the earlier answers. It travels between processes as JSON."""

    flags: Json  # for those that it lacks
    defaults: Json  # for the settings that neither a flag nor a record gives
    thinks: bool | None  # whether a drafter that is trained without thinking leaves it on


class Run(NamedTuple):
    plan: Plan
    digests: dict[str, str] | None  # None for an output that cannot be resumed

    def fields(self, prompt: FilePrompt) -> Json:
        """An answer's own."""
        made = self.plan.provenance
        settings = recorded(made["settings"] | self.plan.settings(prompt.settings).given)
        digests = {} if self.digests is None else {"digests": self.digests}
        return {**made, "settings": settings, "flags": self.plan.flags.given, **digests, "format": FORMAT}


class History:
    """The earlier answers of an output."""

    def __init__(self, prompts: list[FilePrompt], answers: Answers) -> None:
        self._prompts, self._answers = prompts, answers
        self._lines, self._defaults = upgraded(answers.made_by, prompts)
        self._last = next(reversed(self._lines.values()), None)

    def inherited(self) -> Inherited:
        if (last := self._last) is None:
            return Inherited({}, {}, None)
        settings: Json = {"quantize": "none", "draft_quantize": "none"} | last.settings
        flags = {name: settings.get(name) for name in _FLAGS} | last.models | last.flags
        flags["no_chat_template"] = not settings.get("chat_template", True)
        flags["chat_template"] = settings.get("chat_template_file")
        return Inherited(flags, self._defaults, settings.get("keeps_thinking", False))

    def continued(self, plan: Plan) -> Run:
        """This run, if it goes on as the answers began."""
        answers, run = self._answers, Run(plan, None)
        _refuse(answers, self._new_overrides(plan))
        _refuse(
            answers, (x for i, line in self._lines.items() for x in _changes(run, self._prompts[i], line))
        )
        if not answers.is_file:
            return run
        models = plan.provenance["models"]
        digests = {role: _digest(role, name) for role, name in models.items()}
        _refuse(answers, (x for line in self._lines.values() for x in _other_models(models, digests, line)))
        if unknown := len(answers.done) - len(answers.made_by):
            warnings.warn(
                f"{unknown} answers in {answers.name} do not record their models and settings, "
                "so this run's may differ",
                stacklevel=1,
            )
        return Run(plan, digests)

    def _new_overrides(self, plan: Plan) -> Iterator[str]:
        if self._last is not None and self._last.has_all_flags:
            fields = {name for prompt in self._prompts for name in prompt.overridden}
            settings = {(FIELDS[name].setting if name in FIELDS else None) or TEMPLATE for name in fields}
            for name in sorted((settings & plan.flags.given.keys()) - self._last.flags.keys()):
                yield f"no flag overrode the records' {name}"


def _changes(run: Run, prompt: FilePrompt, line: Made) -> Iterator[str]:
    now, before = ({"min_new_tokens": 0} | each for each in (run.fields(prompt)["settings"], line.settings))
    passed = {"do_sample", "chat_template_file", *prompt.unread}  # the temperature and a digest tell of those
    for name in sorted((now.keys() | before.keys()) - passed):
        if now.get(name) != before.get(name):
            yield f"{name} was {_shown(before.get(name))} and is now {_shown(now.get(name))}"


def _other_models(models: Json, digests: dict[str, str], line: Made) -> Iterator[str]:
    for role, name in models.items():
        before, digest = str(line.models.get(role)), line.digests.get(role)
        if digest is None and before != name and os.path.exists(_PATHS[role](before)):
            digest = _digest(role, before)
        if digest != digests[role] and (digest is not None or before != name):
            yield (
                f"the files of {name} have changed"
                if before == name
                else f"{role} was {before} and is now {name}"
            )


def _digest(role: str, name: str) -> str:
    if (role, name) == ("draft", presets.NO_DRAFTER):
        return name
    if role == "adapter":
        return files.digest(Adapter(name, {}).paths())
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
