"""Where a checkpoint may keep each of a model's matrices.

A layer's experts are one tall matrix in the model. A checkpoint has a module for each expert's gate, up and
down, or else tensors whose first axis runs over the experts.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..families import BY_MODEL_TYPE
from ..weights.stacked import StackedExperts
from .checkpoint import Checkpoint
from .tensors import Stored

ONE_EXPERT = re.compile(r"\.experts\.\d+\.")  # in a stored name
APART = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Place(NamedTuple):
    """Of a matrix, or of one expert's rows of it."""

    module: str  # as the checkpoint spells it
    outputs: int
    experts: tuple[int, ...] = ()  # the first axis of its tensors, if they hold all the experts
    expert: int = 0  # along that axis
    is_bare: bool = False  # the weight is named `module`, and its scales `module_scale`

    def name(self, tensor: str) -> str:
        """Of the module's tensor, such as "weight"."""
        return self.module + tensor.removeprefix("weight") if self.is_bare else f"{self.module}.{tensor}"

    def within(self, stored: Stored) -> Stored:
        """This place's share of one of its tensors."""
        return stored.at(self.expert) if self.experts else stored


def spellings(model: Any, checkpoint: Checkpoint, name: str) -> list[str]:
    """The names that one of the model's modules or tensors can be stored under."""
    renamed = (name.replace(*pair) for pair in BY_MODEL_TYPE[model.base_model.config.model_type].stored_as)
    found = (each for own in (name, *renamed) for each in checkpoint.spellings(own, model.base_model_prefix))
    return list(dict.fromkeys(found))


def is_stack(model: Any, module: str) -> bool:
    return isinstance(model.get_submodule(module.rpartition(".")[0]), StackedExperts)


def ways(model: Any, checkpoint: Checkpoint, module: str) -> Iterator[list[Place]]:
    """Each way to store a module's weight. A way's places hold equally many rows, in their order."""
    outputs, names = len(model.get_submodule(module).weight), spellings(model, checkpoint, module)
    if not is_stack(model, module):
        yield from ([Place(name, outputs)] for name in names)
        return
    count = model.get_submodule(module.rpartition(".")[0]).num_experts
    for name in names:
        is_bare = name.rpartition(".")[2] in APART
        yield [Place(name, outputs // count, (count,), expert, is_bare) for expert in range(count)]
        if is_bare:
            yield apart(model, module, name)


def apart(model: Any, module: str, name: str) -> list[Place]:
    """For a stack of experts that is spelt `name`: a module for each expert's gate, up or down."""
    (parent, _, last), stack = name.rpartition("."), model.get_submodule(module)
    count, parts = model.get_submodule(module.rpartition(".")[0]).num_experts, APART[last]
    rows = stack.out_features // count // len(parts)
    return [Place(f"{parent}.{expert}.{part}", rows) for expert in range(count) for part in parts]
