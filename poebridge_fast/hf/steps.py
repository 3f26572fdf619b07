"""The target exactly as generate() steps it, for a model that is right in no other way."""

from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..models import families


class GenerateSteps:
    """The engine's `Steps`. It starts from the padded batch and the arguments that generate() prepared."""

    def __init__(self, model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> None:
        self._model, self._ids, self._arguments = model, input_ids, dict(arguments)
        self._is_first = True

    def __call__(self, last_tokens: Tensor) -> Tensor:
        if self._is_first:
            step: dict[str, Any] = {"is_first_iteration": True, "next_sequence_length": None}
        else:
            self._ids = torch.cat([self._ids, last_tokens.to(self._ids)], 1)
            step = {"next_sequence_length": 1 if self._arguments.get("use_cache") else None}
        # As under PEFT's generate(), the wrapper prepares the inputs, and the model inside it runs.
        inputs = self._model.prepare_inputs_for_generation(self._ids, **step, **self._arguments)
        base = families.base_of(self._model)
        outputs = base(**inputs, return_dict=True)
        self._arguments, self._is_first = compat.next_model_arguments(base, outputs, self._arguments), False
        return outputs.logits[:, -1:].to(last_tokens.device, torch.float32, copy=True)
