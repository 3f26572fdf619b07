"""What a drafter's config says, and which drafter a target gets when the flags name none."""

import argparse
from typing import Any, NamedTuple

from .. import devices, presets
from ..models.checkpoints.checkpoint import Checkpoint
from ..models.checkpoints.loading import why_not_quantizable
from ..models.drafters.base import DrafterSpec
from ..models.drafters.loading import spec_named, spec_of
from ..models.drafters.lookup import LOOKUP
from . import placement, terminal, torchrun


class DrafterConfig(NamedTuple):
    spec: DrafterSpec
    is_quantizable: bool = True
    max_depth: int | None = None

    @classmethod
    def named(cls, name: str) -> "DrafterConfig":
        if name == presets.NO_DRAFTER:
            return cls(LOOKUP.spec, is_quantizable=False)
        if name in presets.DRAFTER_KINDS:  # nothing may download before the notice
            return cls(spec_named(presets.DRAFTER_KINDS[name]))
        spec = spec_of(checkpoint := Checkpoint(presets.draft_path(name)))
        return cls(spec, why_not_quantizable(checkpoint) is None, spec.max_depth(checkpoint))

    def defaults(self, devices: tuple[str, str], given: dict[str, Any]) -> dict[str, Any]:
        depth = {} if self.max_depth is None else {"verify_window_size": self.max_depth}
        return self.spec.defaults(devices, depth | given)


def choose(args: argparse.Namespace, target: str) -> tuple[str, DrafterConfig, placement.Choice | None]:
    """The known drafter and the pair's places, if it can be had and fits; or else none. It says which."""
    name, why = presets.KNOWN_DRAFTERS.get(target), f"none is known for {target}"
    if name is not None:
        try:
            config = DrafterConfig.named(name)
            placed = placement.fitted(
                args, (name, target), torchrun.local_rank(), torchrun.local_world_size()
            )
        except ValueError as error:
            name, why = None, str(error)
        else:
            # A GPU takes about as long for each step of a small causal model as for its small target's pass.
            if config.spec.kind == "causal" and devices.choose(args.device, "--device").type != "cpu":
                name, why = None, f"{name} is for a CPU"
    if torchrun.local_rank() == 0:
        terminal.note(
            f"using the lookup, with no drafter: {why}"
            if name is None
            else f"using the drafter {name}; --draft {presets.NO_DRAFTER} uses the lookup alone"
        )
    if name is None:
        return presets.NO_DRAFTER, DrafterConfig.named(presets.NO_DRAFTER), None
    return name, config, placed
