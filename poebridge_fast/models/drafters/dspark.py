"""DSpark: a block drafter whose Markov head adds to a position's logits by the token before it."""

from typing import Any

from torch import Tensor

from ...engine.interfaces import Drafter
from ..weights.modules import linear_of
from .base import Setup
from .block import BlockDraftModel, ConditionedBlockDrafter, block_spec


class DSparkDraftModel(BlockDraftModel):
    spec = block_spec("dspark", lambda network: DSparkDraftModel(network, None))

    def drafter(self, setup: Setup) -> Drafter:
        return DSparkDrafter(self, setup)

    def step_bytes(self, target: Any) -> int:
        return self.model.markov_head.markov_w2.weight.nbytes


class DSparkDrafter(ConditionedBlockDrafter):
    def __init__(self, draft: DSparkDraftModel, setup: Setup) -> None:
        super().__init__(draft, setup)
        head = draft.model.markov_head
        self._codes, self._bias = (linear_of(each, draft.dtype) for each in (head.markov_w1, head.markov_w2))

    def _prepare(self, states: Tensor) -> None:
        self._unconditioned = self._logits(states)

    def _after(self, slots: Tensor, depths: Tensor, tokens: Tensor) -> Tensor:
        backend, logits = self.decoder.backend, self._unconditioned[slots, depths]
        codes = self._codes.embed(tokens, backend).to(self._bias.dtype)
        return self._over_all_tokens(logits.add_(self._bias(codes, backend)))
