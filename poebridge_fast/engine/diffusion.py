"""The diffusion baseline: the drafter alone, unmasking the positions of lowest entropy first.

It fills one block of `max_lookahead` masks after another. A block's decided prefix is committed after
every step, so decoding ends as soon as everything before an end id is decided.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from poebridge_kernels.layout import Broken
from poebridge_kernels.outputs import Chunks

from ..backends.pytorch.rows import probability
from ..config import DraftPolicy
from .engine import DEFAULT_RUNTIME, Engine, RoundKey, Runtime
from .interfaces import EngineConfig, Models
from .prefixes import Prefix
from .request import Request
from .rounds import Outcome


@dataclass(frozen=True)
class DiffusionKey(RoundKey):
    tokens_per_step: int
    greedy: bool


class DiffusionEngine(Engine[DiffusionKey]):
    """A request's `verify_window_size` is the number of tokens unmasked in a step."""

    uses_target: ClassVar[bool] = False

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, request, runtime)
        batch, block = self.config.batch, self.config.max_chunk
        self._canvas = self.state.table.new_full((batch, block), -1)  # the block; -1 is a mask
        self._steps = self.state.table.new_zeros(batch)
        self.drafter = self._add_drafter(models, runtime, block, self._canvas)

    @classmethod
    def config_for(cls, models: Models, request: Request) -> EngineConfig:
        block = min(request.options.max_lookahead, request.max_new_tokens)
        return EngineConfig.of(request, 1, block, block, DraftPolicy(lookahead=block))

    def begin(self, request: Request, prefixes: Sequence[Prefix] = ()) -> None:
        self._canvas.fill_(-1)
        self._steps.zero_()
        super().begin(request, prefixes)

    def _round(self, key: DiffusionKey) -> Outcome:
        state, params, block = self.state, self._params_for(key), key.draft.positions
        i = torch.arange(block, device=self.device)
        offsets = (state.length - state.draft_start)[:, None]
        inside = i < state.draft_left[:, None]
        ahead = self._canvas.gather(1, (offsets + i).clamp(max=block - 1))  # in line with the logits
        masked = inside & (ahead < 0)

        u = self._uniforms(self._steps, block)
        d = self.drafter.logits(key.draft)
        tokens, _, stats = self.backend.draft(d, u.draft, params)
        d = d.float()
        if key.greedy:  # a greedy distribution has no entropy to rank by
            p = d.softmax(-1)
        else:
            ids = torch.arange(d.shape[-1], device=self.device)
            p = probability(stats[:, 0, :, None], d, ids, params.temperatures)
        entropy = torch.where(masked, torch.special.entr(p).sum(-1), math.inf)
        ranks = entropy.argsort(dim=1, stable=True).argsort(dim=1)
        ahead = torch.where(masked & (ranks < key.tokens_per_step), tokens[:, 0], ahead)
        self._canvas.copy_(
            torch.where(i < offsets, self._canvas, ahead.gather(1, (i - offsets).clamp(min=0)))
        )

        decided = (inside & (ahead >= 0)).long().cumprod(1)
        stops = self._stops[ahead.clamp(min=0)].long()
        lengths = (decided * (stops.cumsum(1) == stops)).sum(1, keepdim=True)  # up to the first stop id
        broken = (masked & (tokens[:, 0] < 0)).any(1, keepdim=True)
        self._canvas.masked_fill_(lengths == state.draft_left[:, None], -1)  # the next block
        self._steps += 1
        chunks = Chunks(ahead[:, None], lengths, broken, broken.float(), broken * Broken.DRAFTER.value)
        self._commit(torch.zeros_like(self._steps), chunks)
        return Outcome(chunks)

    def _keys(self, length: int) -> list[DiffusionKey]:
        tokens_per_step, greedy = int(self.request.options.verify_window_size), self.request.temperature == 0
        return [
            DiffusionKey(
                self._sampling_key, self._draft_key(self.config.max_chunk, length), tokens_per_step, greedy
            )
        ]
