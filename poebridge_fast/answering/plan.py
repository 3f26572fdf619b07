"""What a command will run, before any weight is loaded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import presets
from .encoder import Encoder
from .loaded_pair import LoadedPair, Placed
from .settings import Settings


@dataclass(frozen=True)
class Plan:
    draft: Placed
    target: Placed
    options: dict[str, Any]  # those of `fast_generate` that were given. The drafter decides the others
    defaults: Settings  # under a prompt's own
    flags: Settings  # over a record's own, but under a request's
    chat_template: bool | str  # whether to use the target's, or the text of another
    thinks: bool  # or else the chat template's `enable_thinking` is off by default
    provenance: dict[str, dict[str, Any]]  # the "models" and "settings" that every answer records

    @cached_property
    def encoder(self) -> Encoder:
        path = presets.target_path(self.target.name)
        return Encoder(path, self.defaults, self.chat_template, self.thinks, self.flags, self.target.adapter)

    def settings(self, own: Settings | None = None) -> Settings:
        """Those that apply to a record, by default to one with none of its own."""
        return (self.defaults | (own or Settings()) | self.flags).settled()

    def load(self) -> LoadedPair:
        return LoadedPair(self.draft, self.target)
