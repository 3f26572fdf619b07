"""What a drafter's config says, and which drafter a target gets when the flags name none."""

import argparse
from typing import Any, NamedTuple

from .. import devices, presets
from ..models.checkpoints.loading import why_not_quantizable
from ..models.drafters.base import DrafterSpec
from ..models.drafters.known import offered_for
from ..models.drafters.loading import drafter_at, spec_named, spec_of
from ..models.drafters.lookup import LOOKUP
from . import placement, terminal, torchrun


class DrafterConfig(NamedTuple):
    spec: DrafterSpec
    is_quantizable: bool = True
    max_depth: int | None = None

    @classmethod
    def named(cls, name: str, target: str | None = None) -> "DrafterConfig":
        if name == presets.NO_DRAFTER:
            return cls(LOOKUP.spec, is_quantizable=False)
        if name in presets.DRAFTER_KINDS:  # nothing may download before the notice
            return cls(spec_named(presets.DRAFTER_KINDS[name]))
        spec = spec_of(checkpoint := drafter_at(name, target))
        return cls(spec, why_not_quantizable(checkpoint) is None, spec.max_depth(checkpoint))

    def defaults(self, devices: tuple[str, str], given: dict[str, Any]) -> dict[str, Any]:
        depth = {} if self.max_depth is None else {"verify_window_size": self.max_depth}
        return self.spec.defaults(devices, depth | given)


def choose(args: argparse.Namespace, target: str) -> tuple[str, DrafterConfig, placement.Choice | None]:
    """The first drafter on offer that can be had and fits, and the pair's places. It says which it took."""
    why, rank = f"none is known for {target}", torchrun.local_rank()
    note = terminal.note if rank == 0 else lambda _: None
    for name in offered_for(target):
        try:
            config = DrafterConfig.named(name, target)
            placed = placement.fitted(args, (name, target), rank, torchrun.local_world_size())
        except ValueError as error:
            why = str(error)
            continue
        # A GPU takes about as long for each step of a small causal model as for its small target's pass.
        if config.spec.kind == "causal" and devices.choose(args.device, "--device").type != "cpu":
            why = f"{name} is for a CPU"
            continue
        which = "the target's own multi-token head" if name == target else f"the drafter {name}"
        note(f"using {which}; --draft {presets.NO_DRAFTER} uses the lookup alone")
        return name, config, placed
    note(f"using the lookup, with no drafter: {why}")
    return presets.NO_DRAFTER, DrafterConfig.named(presets.NO_DRAFTER), None
