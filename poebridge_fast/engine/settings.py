"""Each slot's sampling settings, seed and stop ids, as rows of tensors. So one graph serves any mixture."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import SamplingParams

from ..backends.params import Sampling, sampling_params
from ..backends.pytorch.random import keys_of
from .busy import take
from .interfaces import EngineConfig, Models
from .penalties import ActivePenalties, PenaltyBuffers, mark
from .sequence import Sequence


@dataclass(frozen=True)
class SamplingKey:
    """Which of the sampling's optional parts run, because some sequence of the round needs them."""

    truncates: bool
    drops_out: bool  # the drafter has a say, and lacks tokens
    constrained: bool
    keeps_logits: bool
    penalties: ActivePenalties

    @property
    def needs_host(self) -> bool:
        """Whether the host must see this round before the next is launched."""
        return self.constrained or self.keeps_logits


class SlotSettings:
    def __init__(self, models: Models, config: EngineConfig) -> None:
        slots, device, self._candidates = config.slots, models.device, config.candidates
        greedy = Sampling([0.0] * config.candidates, 0, 0, 0, 1, 0)
        self._params = sampling_params([greedy] * slots, device, models.lacking)
        self.keys = torch.zeros(slots, dtype=torch.int64, device=device)  # of the seeds
        self.is_lone = torch.zeros(slots, dtype=torch.bool, device=device)  # it runs one candidate
        self.stops = torch.zeros(slots, models.vocab_size, dtype=torch.bool, device=device)
        self.stop_ids: list[tuple[int, ...]] = [()] * slots
        self.penalties = PenaltyBuffers(slots, models.vocab_size, device)
        self._needs = np.zeros((slots, 8), dtype=bool)  # each slot's share of the `SamplingKey`

    def load(self, slots: list[int], sequences: list[Sequence]) -> None:
        device, rows = self.keys.device, [each.sampling for each in sequences]
        index, is_lone = self.keys.new_tensor(slots), [len(each.temperatures) == 1 for each in rows]
        # Beside sequences with K candidates, a lone one runs K times, and its method keeps the first's chunk.
        ladders = ([*each.temperatures] * (self._candidates // len(each.temperatures)) for each in rows)
        loaded = sampling_params(
            [x._replace(temperatures=t) for x, t in zip(rows, ladders, strict=True)], device
        )
        self._params.temperatures[index], self._params.settings[index] = loaded[:2]
        keys = keys_of([each.seed for each in sequences], [each.stream for each in sequences])
        self.keys[index], self.is_lone[index] = (
            torch.from_numpy(keys).to(device),
            self.is_lone.new_tensor(is_lone),
        )
        mark(self.stops, index, [each.stop_ids for each in sequences])
        self.penalties.load(index, [each.penalties for each in sequences])
        for slot, each in zip(slots, sequences, strict=True):
            self.stop_ids[slot] = each.stop_ids
            drops_out = self._params.lacking is not None and each.sampling.mixture_weight > 0
            on_host = each.constraint is not None, each.top_logprobs is not None
            self._needs[slot] = (
                each.sampling.truncates,
                drops_out,
                *on_host,
                *ActivePenalties.of(each.penalties),
            )

    def key(self, slots: np.ndarray) -> SamplingKey:
        """For a round of the slots that this mask marks."""
        truncates, drops_out, constrained, keeps_logits, *penalties = self._needs[slots].any(0).tolist()
        return SamplingKey(truncates, drops_out, constrained, keeps_logits, ActivePenalties(*penalties))

    def params(self, key: SamplingKey, slots: Tensor | None = None) -> SamplingParams:
        lacking = self._params.lacking if key.drops_out else None
        temperatures, settings = (take(x, slots) for x in (self._params.temperatures, self._params.settings))
        return SamplingParams(temperatures, settings, key.truncates, lacking)
