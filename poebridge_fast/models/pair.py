"""A target and its drafter, matched: the `Models` that an engine is built from."""

import copy
import weakref
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..backends import Backend
from ..engine.costs import Reading
from ..engine.interfaces import Drafter, EngineConfig, HiddenStateReader, Target
from .builders import target_of
from .drafters.base import DraftModel, Setup
from .fallback import route
from .families.borrowing import device_of
from .traffic import Traffic
from .vocabulary import Vocabulary
from .weights.formats import PLAIN, WeightFormat
from .weights.modules import QuantizedLinear, parameter_count

STEP_OVERHEAD = 0.02  # of a drafter's step, beside reading its weights, as a share of the target's pass


class Pair:
    """It decides which path each model takes, and keeps neither alive.

    It is good until a model's weights are replaced or moved, or its modules change.
    """

    def __init__(self, model: Any, draft: DraftModel, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        self.device, self.vocab_size = device_of(model), vocabulary.size
        self.has_drafter = draft.is_model
        self.draft_device = draft.device if self.has_drafter else self.device
        formats = (each.format for each in model.modules() if isinstance(each, QuantizedLinear))
        self.format: WeightFormat = next(formats, PLAIN)  # of the target's layers
        self.target_route = route.read(model).route
        self.drafter_route = draft.reading().route
        self.scores_trees = self.target_route.best_path is None
        both_branch = self.scores_trees and self.drafter_route.best_path is None
        self.takes_lookup = both_branch or not self.has_drafter
        self.traffic = Traffic.of(model, self.target_route.own_forward is None)
        self.reading: Reading = self.traffic.growth
        self.first_step = self.later_step = 0.0
        if self.has_drafter:
            size, step = self.traffic.bytes(), draft.step_bytes(model)
            read = max(_bytes(draft), step), step  # a step may read the target's head
            self.first_step, self.later_step = (STEP_OVERHEAD + each / size for each in read)
        self._model, self._draft = weakref.ref(model), weakref.ref(draft)
        self._aligner = draft.aligner(vocabulary, ends)
        unmatched = () if self._aligner is None else self._aligner.lacking
        self.lacking = unmatched + draft.left_out()
        # It is no news that a drafter lacks what its makers left out, or the padding rows of a head.
        self.lacking_named = len(set(unmatched) - vocabulary.unnamed)
        self.named = vocabulary.size - len(vocabulary.unnamed)
        self._least_length = 0  # of the texts that it serves

    @property
    def skips_idle_slots(self) -> bool:
        """Whether a round can skip slots. A model's own forward cannot, nor a CPU's model beside a GPU's."""
        is_split = self.has_drafter and (self.device.type == "cpu") != (self.draft_device.type == "cpu")
        return not (is_split or self.target_route.own_forward or self.drafter_route.own_forward)

    @cached_property
    def past_switches(self) -> "Pair":
        """For texts that start past all the target's `switches`, where the rotary tables are others."""
        pair = copy.copy(self)
        pair._least_length = max((switch.length + 1 for switch in self.target_route.switches), default=0)
        pair.target_route = replace(self.target_route, switches=())
        return pair

    def target(
        self, config: EngineConfig, capacity: int, backend: Backend, reader: HiddenStateReader | None
    ) -> Target:
        return target_of(
            self._model(), self.target_route, config, capacity, backend, reader, self._least_length
        )

    def drafter(self, config: EngineConfig, capacity: int, backend: Backend) -> Drafter:
        draft, routes = self._draft(), (self.target_route, self.drafter_route)
        assert draft is not None, "the drafter has been deleted"
        return draft.drafter(Setup(self._model(), *routes, self._aligner, config, capacity, backend))


def swap_doubt(model: Any, draft: DraftModel) -> str | None:
    """Why a pair of two causal LMs looks swapped, if it does."""
    if not draft.spec.trees or draft.spec.reads_target:
        return None
    ours, theirs = parameter_count(draft), parameter_count(model)
    if ours <= theirs:
        return None
    return f"the drafter has more parameters than the target ({ours:,} to {theirs:,}): are they swapped?"


def _bytes(model: Any) -> int:
    return sum(p.nbytes for p in model.parameters())
