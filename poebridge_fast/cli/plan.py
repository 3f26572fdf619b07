"""From the flags of `poebridge generate` to a pair, its places and its settings; nothing is loaded yet."""

import argparse
from functools import cached_property
from typing import Any, NamedTuple

from .. import presets
from ..config import by_drafter
from ..models.dflash import BlockShape
from ..models.drafters.loading import default_format, drafter_kind
from ..models.integrity import Checkpoint
from ..models.loading import why_not_quantizable
from . import arguments, downloads, placement, settings, terminal, torchrun
from .encoder import Encoder
from .runner import Runner


class Drafter(NamedTuple):
    """What a drafter's config says."""

    kind: str
    is_quantizable: bool = True
    block_size: int | None = None

    @classmethod
    def named(cls, name: str) -> "Drafter":
        if name in presets.DRAFTER_KINDS:  # nothing may download before the notice
            return cls(presets.DRAFTER_KINDS[name])
        kind = drafter_kind(checkpoint := Checkpoint(presets.draft_path(name)))
        block_size = BlockShape.of(checkpoint.settings).block_size if kind == "block" else None
        return cls(kind, why_not_quantizable(checkpoint) is None, block_size)

    def defaults(self, devices: tuple[str, str], given: dict[str, Any]) -> dict[str, Any]:
        """See `by_drafter`."""
        block = {} if self.block_size is None else {"verify_window_size": self.block_size}
        return by_drafter(self.kind, devices, block | given)


class Plan:
    def __init__(self, args: argparse.Namespace, names: tuple[str, str] | None = None) -> None:
        terminal.quiet_libraries()
        names = names or (None if args.draft is None else (args.draft, args.target))
        self._draft, self._target = placement.place(
            args, names, torchrun.local_rank(), torchrun.local_world_size()
        )
        self.names = (self._draft.name, self._target.name)
        drafter = Drafter.named(self._draft.name)
        self._kind, self._settings = drafter.kind, presets.settings(*self.names) | arguments.given(args)
        self._chat_template = not args.no_chat_template
        self.provenance = settings.of_run(args, self.names)
        defaults = drafter.defaults((self._draft.device, self._target.device), self._settings)
        defaults["draft_quantize"] = (
            default_format(drafter.kind, self._draft.device) if drafter.is_quantizable else None
        )
        self.provenance["settings"] = defaults | self.provenance["settings"]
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
