"""The target exactly as generate() steps it, for a model that is known to be right in no other way."""

from typing import Any

import torch
from torch import Tensor

from poebridge_kernels.layout import CausalLayout

from .. import compat
from ..backends import Backend
from ..engine.interfaces import EngineConfig, HiddenStateReader, Target
from ..engine.state import DeviceState
from ..models.fallback import abilities
from ..models.pair import Pair
from .inputs import Inputs


class GenerateSteps(Target):
    """It starts from the padded batch and the arguments that generate() prepared. Every round has one row.

    It runs the model inside any wrapper, so it is right only within that wrapper's generate().
    """

    def __init__(self, model: Any, inputs: Inputs) -> None:
        self._model, self._pad_id, self._is_first = abilities.base_of(model), inputs.pad_id or 0, True
        self._ids, self._arguments = inputs.input_ids.to(inputs.device), dict(inputs.model_arguments)

    def score(self, state: DeviceState, ids: Tensor, layout: CausalLayout) -> Tensor:
        if self._is_first:
            step: dict[str, Any] = {"is_first_iteration": True, "next_sequence_length": None}
        else:
            # A sequence that has ended reads its last token, and then padding.
            last = torch.where(state.new_tokens[:, None] == state.new_tokens.max(), ids, self._pad_id)
            self._ids = torch.cat([self._ids, last.to(self._ids)], 1)
            step = {"next_sequence_length": 1 if self._arguments.get("use_cache") else None}
        inputs = self._model.prepare_inputs_for_generation(self._ids, **step, **self._arguments)
        outputs, self._is_first = self._model(**inputs, return_dict=True), False
        self._arguments = compat.next_model_arguments(self._model, outputs, self._arguments)
        return outputs.logits[:, -1:].to(ids.device, torch.float32, copy=True)

    def accept(self, state: DeviceState, layout: CausalLayout, paths: Tensor) -> None:
        """It has read nothing but kept tokens."""


class SteppedPair(Pair):
    """A pair with such a target, for one call. At w=0 a drafter could add nothing, so none runs."""

    def __init__(self, pair: Pair, steps: GenerateSteps, mixture_weight: float) -> None:
        vars(self).update(vars(pair))
        self._steps, self.has_drafter = steps, pair.has_drafter and mixture_weight > 0

    def target(
        self, config: EngineConfig, capacity: int, backend: Backend, reader: HiddenStateReader | None
    ) -> Target:
        assert reader is None, "these steps give a drafter no hidden states"
        return self._steps
