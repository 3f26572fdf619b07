"""DFlash 2: a block drafter with convolutions along the block, and a selector among likely tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from poebridge_kernels.layout import Layout

from ...backends import Backend
from ...backends.interface import Attend
from ...engine.interfaces import Drafter
from ..decoder.cache import KVCache
from ..decoder.decoder import Decoder
from ..decoder.layers import Weights
from ..weights.formats import Linear
from ..weights.quantized import linear_of
from .base import Setup
from .block import BlockDraftModel, ConditionedBlockDrafter, block_spec


class DFlash2DraftModel(BlockDraftModel):
    spec = block_spec("dflash2", lambda network: DFlash2DraftModel(network, None))

    def drafter(self, setup: Setup) -> Drafter:
        return DFlash2Drafter(self, setup)

    def step_bytes(self) -> int:
        return 0  # a few rows of its codebooks


class Convolution(NamedTuple):
    """Two causal convolutions along the block: one of a sublayer's input, and one of its output."""

    fixed: Tensor  # [2, taps, groups, channels of a group]
    projection: Linear  # from a row of the input to its own part of both kernels

    def around(self, sublayer: Callable[[Tensor], Tensor], x: Tensor, backend: Backend) -> Tensor:
        own = self.projection(x, backend).unflatten(-1, (*self.fixed.shape[:3], 1))
        before, after = (self.fixed + own).flatten(-2).unbind(2)
        return _convolve(sublayer(_convolve(x, before)), after)


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """x [B, T, width], with each row's kernel [B, T, taps, width]."""
    out = x * kernels[:, :, 0]
    for back in range(1, min(kernels.shape[2], x.shape[1])):
        out[:, back:].addcmul_(x[:, :-back], kernels[:, back:, back])
    return out


class ConvolvingDecoder(Decoder):
    """It runs a block, in which attention and the MLP each lie between convolutions."""

    def __init__(self, weights: Weights, backend: Backend, cache: KVCache, network: Any) -> None:
        super().__init__(weights, backend, cache)

        def borrow(module: Any) -> Convolution:
            fixed = module.base_kernel.unflatten(-1, (-1, network.shape.selector.group))
            return Convolution(fixed, linear_of(module.kernel_projection, network.dtype))

        self._convolutions = [(borrow(each.attention_conv), borrow(each.mlp_conv)) for each in network.layers]

    def hidden(self, ids: Tensor, layout: Layout, attend: Attend, *_: Any, **__: Any) -> Tensor:
        w, run, feed = self.weights, self.backend, self._inputs

        def attention(x: Tensor) -> Tensor:
            q, k, v = self._project(feed.cast(x), layer.qkv, fork=False)
            q = self._rotate_and_store(q, k, v, layer, cache, layout, False)
            x = attend(q, cache, layout.causal if layer.causal else layout, layer.window, layer.scale)
            return layer.out(feed.cast(x.flatten(2)), run)

        def mlp(x: Tensor) -> Tensor:
            gate, up = self._project(feed.cast(x), layer.gate_up, fork=False)
            return layer.down(feed.swiglu(gate, up, w.gelu), run)

        residual, x = w.tokens.embed(ids, run).to(w.norm), None
        for index, (layer, (first, second)) in enumerate(zip(w.layers, self._convolutions, strict=True)):
            cache = self.cache.layer(index)
            x = first.around(attention, run.add_rms_norm(x, residual, layer.attention_norm, w.eps), run)
            x = second.around(mlp, run.add_rms_norm(x, residual, layer.mlp_norm, w.eps), run)
        return run.add_rms_norm(x, residual, w.norm, w.eps)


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

    def _new_decoder(self, network: Any, weights: Weights, setup: Setup) -> Decoder:
        cache = KVCache(weights, setup.config.slots, self._room(setup.capacity), persistent=True)
        return ConvolvingDecoder(weights, setup.backend, cache, network)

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
