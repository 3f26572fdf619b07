"""DFlash 2: a block drafter with convolutions along the block, and a selector among likely tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...engine.interfaces import Drafter
from ..decoder.cache import Cache, Room
from ..decoder.decoder import Decoder
from ..decoder.layers import Weights
from ..decoder.steps import Projections, Steps
from ..weights.formats import PLAIN
from ..weights.modules import linear_of
from .base import Setup
from .block import BlockDraftModel, ConditionedBlockDrafter, block_spec


class DFlash2DraftModel(BlockDraftModel):
    spec = block_spec("dflash2", lambda network: DFlash2DraftModel(network, None))

    def drafter(self, setup: Setup) -> Drafter:
        return DFlash2Drafter(self, setup)

    def step_bytes(self, target: Any) -> int:
        return 0  # a few rows of its codebooks


@dataclass(frozen=True)
class Convolved:
    """A mixer or an MLP between two causal convolutions along the block. It runs only on tensors."""

    sublayer: Callable[[Tensor, Steps[Tensor]], Tensor]
    fixed: Tensor  # [2, taps, groups, channels of a group]
    projection: Projections  # from a row of the input to its own part of both kernels
    format, has_state = PLAIN, True

    def __call__(self, x: Tensor, steps: Steps[Tensor]) -> Tensor:
        own = steps.project(x, self.projection)[0].unflatten(-1, (*self.fixed.shape[:3], 1))
        before, after = (self.fixed + own).flatten(-2).unbind(2)
        return _convolve(self.sublayer(_convolve(x, before), steps), after)


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """x [B, T, width], with each row's kernel [B, T, taps, width]."""
    out = x * kernels[:, :, 0]
    for back in range(1, min(kernels.shape[2], x.shape[1])):
        out[:, back:].addcmul_(x[:, :-back], kernels[:, back:, back])
    return out


class ConvolvingDecoder(Decoder):
    """A block goes through the convolutions. The context goes straight to the keys and values."""

    def __init__(self, weights: Weights, setup: Setup, room: Room, network: Any) -> None:
        def around(sublayer: Any, module: Any) -> Any:
            fixed = module.base_kernel.unflatten(-1, (-1, network.shape.selector.group))
            return Convolved(
                sublayer, fixed, Projections.of(linear_of(module.kernel_projection, network.dtype))
            )

        layers = tuple(
            replace(
                ours, mixer=around(ours.mixer, theirs.attention_conv), mlp=around(ours.mlp, theirs.mlp_conv)
            )
            for ours, theirs in zip(weights.layers, network.layers, strict=True)
        )
        super().__init__(replace(weights, layers=layers), setup.backend, Cache(weights, room))
        self._plain_layers = weights.layers


class DFlash2Drafter(ConditionedBlockDrafter):
    """The selector shares out the probability of a position's likeliest tokens, by the token before.

    DFlash 2's own decoding draws only those candidates. Here every other token keeps the probability that the
    pass gave it, so that the bridge bans none.
    """

    def __init__(self, draft: DFlash2DraftModel, setup: Setup) -> None:
        super().__init__(draft, setup)
        selector, self._count = draft.model.candidate_selector, draft.model.shape.selector.candidates
        self._predecessors, self._successors = selector.predecessor_codebook, selector.successor_codebook
        self._projection = linear_of(selector.hidden_projection, draft.dtype)

    def _new_decoder(self, network: Any, weights: Weights, setup: Setup, room: Room) -> Decoder:
        return ConvolvingDecoder(weights, setup, room, network)

    def _prepare(self, states: Tensor) -> None:
        self._unconditioned = self._logits(states)
        logits, self._candidates = self._unconditioned.topk(self._count)
        self._scores = logits.float()
        self._log_mass = self._scores.logsumexp(-1, keepdim=True)
        self._keys = (
            self._successors[self._candidates] * self._projection(states, self.decoder.backend)[:, :, None]
        )

    def _after(self, slots: Tensor, depths: Tensor, tokens: Tensor) -> Tensor:
        at = slots, depths
        scores = self._scores[at] + (self._keys[at] @ self._predecessors[tokens][..., None])[..., 0]
        logits = self._unconditioned[at]
        shares = scores.log_softmax(-1) + self._log_mass[at]
        return logits.scatter_(-1, self._candidates[at], shares.to(logits.dtype))
