"""From the flags of `poebridge generate` to a pair, its places and its settings; nothing is loaded yet."""

import argparse
from functools import cached_property
from typing import Any

from .. import presets
from ..config import BY_DRAFTER, Options, drafter_defaults
from ..models.dflash import BlockShape
from ..models.drafters.loading import drafter_kind
from ..models.integrity import Checkpoint
from . import arguments, downloads, placement, settings, terminal, torchrun
from .encoder import Encoder
from .runner import Runner


def kind_and_defaults(draft: str, device: str) -> tuple[str, dict[str, Any]]:
    """A drafter's, from its config alone."""
    if draft in (presets.PAPER[0], presets.SMALL[0]):  # nothing may download before the notice
        return "masked", {}
    kind = drafter_kind(checkpoint := Checkpoint(presets.draft_path(draft)))
    block = {"verify_window_size": BlockShape.of(checkpoint.settings).block_size} if kind == "block" else {}
    return kind, drafter_defaults(kind, device) | block


class Plan:
    def __init__(self, args: argparse.Namespace, names: tuple[str, str] | None = None) -> None:
        terminal.quiet_libraries()
        names = names or (None if args.draft is None else (args.draft, args.target))
        self._draft, self._target = placement.place(
            args, names, torchrun.local_rank(), torchrun.local_world_size()
        )
        self.names = (self._draft.name, self._target.name)
        self._kind, defaults = kind_and_defaults(self._draft.name, self._target.device)
        self._settings = defaults | presets.settings(*self.names) | arguments.given(args)
        self._chat_template = not args.no_chat_template
        self.provenance = settings.of_run(args, self.names)
        by_drafter = {name: defaults.get(name, getattr(Options, name)) for name in BY_DRAFTER}
        self.provenance["settings"] = by_drafter | self.provenance["settings"]
        for name, model in (("draft_dtype", self._draft), ("dtype", self._target)):
            self.provenance["settings"][name] = model.dtype or (
                "float32" if model.device == "cpu" else "auto"
            )
        if names is None:
            why = (
                "" if self.names == presets.PAPER else "; the paper's pair needs a 40 GB GPU, or two of 24 GB"
            )
            terminal.note(f"using {self.names[0]} with {self.names[1]}{why}")
        if torchrun.local_rank() == 0 and (notice := downloads.notice(self.names)):
            terminal.note(notice)

    @cached_property
    def encoder(self) -> Encoder:
        path = presets.target_path(self._target.name)
        # DFlash's drafters are trained on answers without thoughts, and accept far less of others.
        return Encoder(path, self._settings, self._chat_template, thinks=self._kind != "block")

    def load(self) -> Runner:
        return Runner(self._draft, self._target)
