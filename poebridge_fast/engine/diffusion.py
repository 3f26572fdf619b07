"""The diffusion baseline: the drafter alone, unmasking the positions of lowest entropy first.

It fills one block of `max_lookahead` masks after another. A block's decided prefix is committed after
every step, so decoding ends as soon as everything before an end id is decided.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from poebridge_kernels.layout import Broken
from poebridge_kernels.outputs import Chunks

from ..backends.pytorch.rows import probability
from ..config import DraftPolicy
from .interfaces import EngineConfig, Models
from .method import DEFAULT_RUNTIME, Method, RoundKey, Runtime
from .rounds import Outcome
from .sequence import Workload
from .settings import SamplingKey


@dataclass(frozen=True)
class DiffusionKey(RoundKey):
    tokens_per_step: int


class DiffusionMethod(Method[DiffusionKey]):
    """It serves one batch for each `reset`. `verify_window_size` counts the tokens unmasked in a step."""

    uses_target: ClassVar[bool] = False

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        batch, block = self.config.slots, self.config.max_chunk
        self._canvas = self.state.table.new_full((batch, block), -1)  # the block; -1 is a mask
        self._steps = self.state.table.new_zeros(batch)
        self.drafter = self._add_drafter(models, block, self._canvas)

    @classmethod
    def config_for(cls, models: Models, workload: Workload) -> EngineConfig:
        block = min(workload.options.max_lookahead, workload.max_new_tokens)
        return EngineConfig.of(workload, 1, block, block, DraftPolicy(lookahead=block))

    def reset(self, workload: Workload) -> None:
        self._canvas.fill_(-1)
        self._steps.zero_()
        super().reset(workload)

    def _round(self, key: DiffusionKey) -> Outcome:
        state, params, block = self.state, self.settings.params(key.sampling), key.draft.positions
        i = torch.arange(block, device=self.device)
        offsets = (state.length - state.draft_start)[:, None]
        inside = i < state.draft_left[:, None]
        ahead = self._canvas.gather(1, (offsets + i).clamp(max=block - 1))  # in line with the logits
        masked = inside & (ahead < 0)

        u = self._uniforms(self._steps, block)
        d = self.drafter.drafted(key.draft).d
        tokens, _, stats = self.backend.draft(d, u.draft, params)
        d = d.float()
        ids, t = torch.arange(d.shape[-1], device=self.device), params.temperatures[..., None]
        # A greedy distribution has no entropy to rank by.
        p = torch.where(t == 0, d.softmax(-1), probability(stats[:, 0, :, None], d, ids, t))
        entropy = torch.where(masked, torch.special.entr(p).sum(-1), math.inf)
        ranks = entropy.argsort(dim=1, stable=True).argsort(dim=1)
        ahead = torch.where(masked & (ranks < key.tokens_per_step), tokens[:, 0], ahead)
        self._canvas.copy_(
            torch.where(i < offsets, self._canvas, ahead.gather(1, (i - offsets).clamp(min=0)))
        )

        decided = (inside & (ahead >= 0)).long().cumprod(1)
        stops = self.settings.stops.gather(1, ahead.clamp(min=0)).long()
        lengths = (decided * (stops.cumsum(1) == stops)).sum(1, keepdim=True)  # up to the first stop id
        broken = (masked & (tokens[:, 0] < 0)).any(1, keepdim=True)
        self._canvas.masked_fill_(lengths == state.draft_left[:, None], -1)  # the next block
        self._steps += 1
        chunks = Chunks(ahead[:, None], lengths, broken, broken.float(), broken * Broken.DRAFTER.value)
        self._commit(torch.zeros_like(self._steps), chunks)
        return Outcome(chunks)

    def _keys(self, sampling: SamplingKey, length: int) -> list[DiffusionKey]:
        tokens_per_step = int(self.workload.options.verify_window_size)
        return [DiffusionKey(sampling, self._draft_key(self.config.max_chunk, length), tokens_per_step)]
