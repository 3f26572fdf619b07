"""From the flags of `poebridge generate` to a pair, its places and its settings; no weight is loaded yet."""

import argparse
import os
import warnings
from dataclasses import asdict
from functools import cached_property

from .. import compat, presets
from ..answering.encoder import Encoder
from ..answering.loaded_pair import LoadedPair
from ..answering.settings import Settings
from ..config import Options
from ..models.integrity import Checkpoint
from . import arguments, downloads, drafter_choice, placement, terminal, torchrun


class Plan:
    """`settings` are the flags, over `defaults`, over the pair's own. Only flags override a record's."""

    def __init__(
        self,
        args: argparse.Namespace,
        names: tuple[str, str] | None = None,
        defaults: Settings | None = None,
        budget: Settings = presets.BUDGET,
    ) -> None:
        """`budget` holds `max_new_tokens`, for a target that has none of its own."""
        terminal.quiet_libraries()
        if is_chosen := names is None and args.target is not None and args.draft is None:
            names = drafter_choice.choose(args, args.target), args.target
        names = names or (None if args.draft is None else (args.draft, args.target))
        self._draft, self._target = placement.place(
            args, names, torchrun.local_rank(), torchrun.local_world_size()
        )
        self.names, self._args = (self._draft.name, self._target.name), args
        self._drafter = drafter_choice.DrafterConfig.named(self._draft.name)
        # A drafter that nobody asked for must not change the answer by turning thinking off.
        self.keeps_thinking = args.keeps_thinking or (is_chosen and not self._drafter.spec.drafts_thoughts)
        if names is None:
            why = (
                "" if self.names == presets.PAPER else "; the paper's pair needs a 40 GB GPU, or two of 24 GB"
            )
            terminal.note(f"using {self.names[0]} with {self.names[1]}{why}")
        if torchrun.local_rank() == 0 and (notice := downloads.notice(self.names)):
            terminal.note(notice)
        given = arguments.given(args)
        sampling = _own_sampling(self._target.name) if self._drafter.spec.trees else presets.SAMPLING
        self.settings = budget | sampling | presets.settings(*self.names) | (defaults or {}) | given
        if (
            self.settings["temperature"] == 0
            and "temperature" not in given
            and given.keys() & {"top_p", "top_k", "min_p"}
        ):
            warnings.warn(
                "the target's config says greedy, so truncation has no effect: give --temperature",
                stacklevel=1,
            )

    @cached_property
    def provenance(self) -> dict[str, Settings]:
        """The "models" and "settings" that an answer records. Defaults are spelt out."""
        args, drafter, devices = self._args, self._drafter, (self._draft.device, self._target.device)
        default_format = drafter.spec.default_format(devices[0]) if drafter.is_quantizable else None
        formats = {"quantize": args.quantize, "draft_quantize": args.draft_quantize or default_format}
        settings = asdict(Options()) | self.settings | drafter.defaults(devices, self.settings)
        settings |= {"dtype": args.dtype or "auto", "draft_dtype": args.draft_dtype or args.dtype or "auto"}
        settings |= {name: None if form == "none" else form for name, form in formats.items()}
        settings |= {"keeps_thinking": True} if self.keeps_thinking else {}
        bundled = (presets.TOY, presets.TOY_BLOCK, presets.NO_DRAFTER)
        draft, target = (
            os.path.abspath(n) if n not in bundled and os.path.isdir(n) else n for n in self.names
        )
        return {
            "models": {"draft": draft, "target": target},
            "settings": settings | {"chat_template": not args.no_chat_template},
        }

    @cached_property
    def encoder(self) -> Encoder:
        path = presets.target_path(self._target.name)
        thinks = self._drafter.spec.drafts_thoughts or self.keeps_thinking
        return Encoder(path, self.settings, not self._args.no_chat_template, thinks)

    def load(self) -> LoadedPair:
        return LoadedPair(self._draft, self._target)


def _own_sampling(target: str) -> Settings:
    """What generate() would use for this target."""
    checkpoint, file = Checkpoint(presets.target_path(target)), "generation_config.json"
    stored = checkpoint.read_json(file) if checkpoint.has(file) else checkpoint.settings
    own = (
        {"min_p": 0.0} | compat.GENERATION_DEFAULTS | {name: x for name, x in stored.items() if x is not None}
    )
    found = {name: own[name] for name in (*presets.SAMPLING, "max_new_tokens") if own.get(name) is not None}
    return (
        found
        | ({} if own["do_sample"] else {"temperature": 0.0})
        | ({"top_k": 0} if own["top_k"] == -1 else {})
    )
