"""From the flags of `poebridge generate` to a pair, its places and its settings; nothing is loaded yet."""

import argparse
from functools import cached_property

from .. import presets
from . import arguments, downloads, placement, settings, terminal, torchrun
from .encoder import Encoder
from .runner import Runner


class Plan:
    def __init__(self, args: argparse.Namespace, names: tuple[str, str] | None = None) -> None:
        terminal.quiet_libraries()
        names = names or (None if args.draft is None else (args.draft, args.target))
        self._draft, self._target = placement.place(
            args, names, torchrun.local_rank(), torchrun.local_world_size()
        )
        self.names = (self._draft.name, self._target.name)
        self._settings = presets.settings(*self.names) | arguments.given(args)
        self._chat_template = not args.no_chat_template
        self.provenance = settings.of_run(args, self.names)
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
        return Encoder(presets.target_path(self._target.name), self._settings, self._chat_template)

    def load(self) -> Runner:
        return Runner(self._draft, self._target)
