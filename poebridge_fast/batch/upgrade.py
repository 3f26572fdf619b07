"""What an earlier answer says of its making, in today's form. Only this module knows the older forms.

- The first release with "models" and "settings" recorded neither "digests" nor "flags".
- Until "format" came, some of a record's fields were passed over, and the seed was kept apart from the flags.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import presets
from ..answering.fields import TEMPLATE
from ..answering.settings import NAMES, Settings
from ..config import SAMPLING
from .prompts import FilePrompt

FORMAT = 2
Json = dict[str, Any]
_DEFAULTS = (*SAMPLING, "system_prompt", "stop", TEMPLATE)  # the settings that need not be a record's own


class Made(NamedTuple):
    models: Json
    settings: Json
    flags: Json
    digests: Json  # by role, where they are known
    has_all_flags: bool  # or else any setting may have come from a flag


class Earlier(NamedTuple):
    binding: dict[int, Made]  # the answers that a resume must agree with, by index
    defaults: Json  # what applied where a record had no setting of its own


def upgraded(made_by: Mapping[int, Json], prompts: Sequence[FilePrompt]) -> Earlier:
    binding, defaults, last = {}, {}, next(reversed(list(made_by)), -1)
    if any("digests" not in line for line in made_by.values()):  # then, every drafter had these defaults
        draft, target = (str(made_by[last]["models"].get(role)) for role in ("draft", "target"))
        defaults = presets.SAMPLING | presets.settings(draft, target)
    for index, line in made_by.items():
        own, settings, flags = prompts[index].settings, line["settings"], line.get("flags", {})
        implied = ["temperature"] * ("do_sample" in settings)  # by the other settings
        defaults |= {
            x: settings.get(x) for x in _DEFAULTS if x not in (*own.given, *prompts[index].unread, *implied)
        }
        if line["format"] is None:  # the fields that were passed over count as applied
            flags = flags | {name: settings[name] for name in ("seed",) if name in settings}
            settings = recorded(settings | (_typed(settings) | own | _typed(flags)).settled().given)
        if "digests" in line or index == last:  # without digests, a file's runs were allowed to differ
            binding[index] = Made(line["models"], settings, flags, line.get("digests", {}), "digests" in line)
    return Earlier(binding, {name: value for name, value in defaults.items() if value is not None})


def recorded(settings: Json) -> Json:
    """Without those that are off, and without the salt, which is a secret."""
    return {name: x for name, x in settings.items() if x not in (None, [], {}) and name != "cache_salt"}


def _typed(settings: Json) -> Settings:
    return Settings(**{name: value for name, value in settings.items() if name in NAMES})
