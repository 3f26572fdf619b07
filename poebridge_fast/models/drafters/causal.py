"""Small causal LMs as drafters. One takes a step for each level of a tree.

Each step reads the whole tree so far, since on a GPU its few rows cost little beside the weights. So any
model that can score a tree as a `Target` can draft one. On the native decoder, a step reads only the new
nodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from poebridge_kernels.layout import TreeLayout, WindowLayout

from ...backends import pytorch
from ...engine.busy import put, take
from ...engine.interfaces import Drafter, Target
from ...engine.paths import Path
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from ..builders import target_of
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import supports, target_from
from ..decoder.native_target import NativeTarget
from ..fallback import abilities, route
from ..vocabulary import Aligner, Vocabulary, end_ids
from .base import DrafterSpec, DraftModel, Setup, Shape, logits_dtype
from .nodes import NodeByNode


def _recognises(checkpoint: Checkpoint) -> bool:
    names = checkpoint.architectures
    generates = checkpoint.is_causal_lm or all(name.endswith("ForConditionalGeneration") for name in names)
    return generates and supports(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, checkpoint.settings["model_type"])


def _load(*arguments: Any) -> DraftModel:
    return CausalDraftModel(*target_from(*arguments))


class CausalDraftModel(DraftModel):
    spec = DrafterSpec("causal", _recognises, _load, trees=(Shape(4, 3), Shape(64, 6)), drafts_windows=False)

    def drafter(self, setup: Setup) -> Drafter:
        network = target_of(
            self.model, setup.route, setup.config, setup.capacity, setup.backend, is_drafter=True
        )
        return (NativeCausalDrafter if isinstance(network, NativeTarget) else CausalDrafter)(
            self, network, setup
        )

    def reading(self) -> route.Reading:
        reading = route.read(self.model, is_target=False)
        if reading.route.one_token is not None:
            raise ValueError(f"this causal LM cannot be a drafter, since {reading.route.one_token}")
        return reading._replace(borrowed=(reading.borrowed, end_ids(self.model, self.tokenizer)))

    def aligner(self, vocabulary: Vocabulary, target_ends: frozenset[int]) -> Aligner:
        return Aligner(vocabulary, target_ends, self.model, self.tokenizer, self.device)


class CausalDrafter(Drafter):
    """`propose` reads the tokens that each text has gained since it was last asked."""

    is_conditional = reads_gains = True
    _state: DeviceState  # the round's, in its own tokens

    def __init__(self, draft: CausalDraftModel, network: Target, setup: Setup) -> None:
        assert setup.aligner is not None
        self.network, self._aligner = network, setup.aligner
        self.device, self.dtype, self.capturable = draft.device, logits_dtype(draft.dtype), network.capturable
        self.needs_snapshots = network.needs_snapshots
        self.branches = setup.target_route.best_path is None and setup.route.best_path is None
        self.max_length = abilities.position_limit(draft.model)
        self._zeros = torch.zeros(setup.config.slots, dtype=torch.int64, device=self.device)
        self._cached = torch.zeros_like(self._zeros)  # tokens of each text

    def grow(self, capacity: int) -> None:
        self.network.grow(capacity)

    def rearrange(self, arrangement: Arrangement) -> None:
        self.network.rearrange(arrangement)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.network.admit(saved)

    def prefill(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        if self.max_length is not None:
            start, end = start.clip(max=self.max_length - 1), end.clip(max=self.max_length - 1)
        self.network.prefill(self._translated(state), slots, start, end)
        self._cached[slots] = self._cached.new_tensor(end)

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        self.network.compile_prefill(self._translated(state), longest, resumes)

    def snapshot(self, slot: int, length: int) -> Any:
        is_read = self.max_length is None or length < self.max_length
        return self.network.snapshot(slot, length) if is_read else None

    def save(self, slot: int, host: Snapshot) -> Saved:
        return self.network.save(slot, host).up_to(int(self._cached[slot]))

    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        own = self._state = self._translated(state)
        cached = take(self._cached, own.slots)
        count = (own.length - cached) * wanted
        put(self._cached, own.slots, cached + count)
        self._roots = own.last_tokens()
        # A graph's rounds all ask it, so a text has gained one chunk at most.
        rows, start = own.max_gain if self.capturable else max(int(count.max()), 1), own.length - count
        places = start[:, None] + torch.arange(rows, device=self.device)
        ids = own.token_ids.gather(1, places.clamp(max=own.token_ids.shape[1] - 1))
        layout = WindowLayout(
            rows, self._zeros[: len(start)], start, count, max_kv_len, rows, slots=own.slots
        )
        return self._aligner(self._score_text(ids, layout, (count - 1).clamp(min=0)[:, None]))

    def expand(self, state: DeviceState, layout: TreeLayout) -> Tensor:
        tokens = layout.tree.tokens
        ids = torch.where(tokens < 0, self._roots, self._aligner.to_draft[tokens])
        return self._aligner(self.network.score(self._state, ids, layout))

    def _score_text(self, ids: Tensor, layout: WindowLayout, last: Tensor) -> Tensor:
        """The network's own logits for the rows `last` [B, 1]."""
        return self.network.score(self._state, ids, layout).take_along_dim(last[..., None], 1)

    def _translated(self, state: DeviceState) -> DeviceState:
        return state.but(token_ids=self._aligner.to_draft[state.token_ids])


class NativeCausalDrafter(NodeByNode, CausalDrafter):
    network: NativeTarget

    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        d = super().propose(state, wanted, positions, max_kv_len)
        self._begin_trees(d, state.length - 1)
        return d

    def expand_paths(self, state: DeviceState, paths: Sequence[Path], new: int) -> Tensor:
        decoder = self.network.decoder
        rows = self._placed(paths[-new:], decoder.links)
        rows["token"] = self._aligner.to_draft.numpy()[rows["token"]]
        return self._aligner(decoder.logits(decoder.read(rows)[0]))

    def _score_text(self, ids: Tensor, layout: WindowLayout, last: Tensor) -> Tensor:
        return self.network.decoder.logits(self.network.decoder.hidden(ids, layout, pytorch.attend, last))
