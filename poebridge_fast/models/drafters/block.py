"""The `Drafter` for block diffusion in DFlash's format: it drafts from the target's hidden states."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Layout
from poebridge_kernels.outputs import Expanded

from ...backends import Attention, Backend
from ...engine import buckets
from ...engine.interfaces import DraftPlan, EngineConfig, Observer
from ...engine.paths import Path
from ...engine.prefixes import Saved
from ...engine.request import Request
from ...engine.state import DeviceState, Snapshot
from .. import layers
from ..decoder import Decoder
from ..layers import Ends
from ..native_decoder import decoder_for
from ..quantized import linear_of
from .checkpoint import BlockDraftModel, logits_dtype


def called_ends(target: Any) -> Ends:
    """For a target on its own forward, whose embedding and head may be adapted, quantised or offloaded."""
    model: Any = weakref.proxy(target)
    return Ends(
        lambda ids, _: model.get_input_embeddings()(ids), lambda x, _: model.get_output_embeddings()(x)
    )


class Context:
    """The `Observer`. It fills the drafter's cache, which so holds the very tokens that the target's does."""

    def __init__(self, network: Any, decoder: Decoder) -> None:
        self.layers: tuple[int, ...] = network.shape.target_layers
        self._fc, self._norm = linear_of(network.fc, network.dtype), network.hidden_norm.weight
        self._decoder = decoder

    def observe(self, states: Tensor, start: Tensor, count: Tensor) -> None:
        decoder = self._decoder
        with torch.autocast(decoder.device.type, enabled=False):
            joined = self._fc(states.to(self._norm.dtype), decoder.backend)
        context = decoder.backend.add_rms_norm(None, joined, self._norm, decoder.weights.eps)
        # Nothing attends in this pass, so only its rows' slots matter.
        decoder.store_context(context, Layout(states.shape[1], start, start, count, decoder.cache.capacity))


class BlockDrafter:
    """A pass reads the text's last token and then masks. Each mask's row predicts its own position."""

    expanded: Expanded | None = None
    branches, steps = True, False

    def __init__(
        self,
        draft: BlockDraftModel,
        target: Any,
        on_decoder: bool,  # the target, that is
        vocab: int,
        config: EngineConfig,
        capacity: int,
        backend: Backend,
        attention: Attention,
    ) -> None:
        network, batch = draft.model, config.batch
        self._block, self._vocab = network.shape.block_size, vocab
        weights = layers.borrow_body(network, layers.ends_of(target) if on_decoder else called_ends(target))
        self.decoder = decoder_for(weights, backend, batch, self._slots(capacity), True, config.attention)
        self._attend = attention.text
        self.observer: Observer | None = Context(network, self.decoder)
        self.positions: int | None = self._block - 1
        self.device, self.dtype = draft.device, logits_dtype(target.dtype)
        self._bucketed, self.capturable = backend.capturable, backend.capturable and on_decoder
        self.working_bytes = self.decoder.working_bytes(batch * self._block)
        self._masks = torch.full((batch, self._block - 1), network.shape.mask_id, device=self.device)
        self._kv_start = self._masks.new_zeros(batch)
        self._outputs = self._masks.new_zeros(*self._masks.shape, len(weights.norm), dtype=target.dtype)

    def grow(self, capacity: int) -> None:
        self.decoder.grow(self._slots(capacity))

    def _slots(self, capacity: int) -> int:
        """A block is whole even where the budget ends inside it, as it was in training."""
        return capacity + self._block + -self._block % 32

    def resumes(self, request: Request) -> bool:
        return True

    def prefill(self, state: DeviceState, lengths: Sequence[int], saved: Sequence[Saved]) -> None:
        self.decoder.cache.restore(saved)

    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        """The target's prefill is the drafter's too."""

    def save(self, b: int, host: Snapshot) -> Saved:
        return self.decoder.cache.save(b, int(host.length[b]) - 1)

    def pass_length(self, host: Snapshot, wanted: np.ndarray) -> int:
        return self._block

    def plan(self, host: Snapshot, wanted: np.ndarray) -> DraftPlan:
        return self._plan(int((host.length * wanted).max()))

    def plans(self, max_length: int) -> Iterable[DraftPlan]:
        return dict.fromkeys(map(self._plan, range(1, max_length + 1))) if self._bucketed else ()

    def steady_plan(self, length: int) -> DraftPlan | None:
        return self._plan(length) if self.capturable else None

    def _plan(self, length: int) -> DraftPlan:
        end = length - 1 + self._block
        return DraftPlan(self._block, buckets.slots(end) if self._bucketed else end)

    def run(self, plan: DraftPlan, state: DeviceState, wanted: Tensor, canvas: Tensor | None) -> None:
        """Every round ends its pass, so a sequence that is not `wanted` is done."""
        ids = torch.cat([state.last_tokens(), self._masks], 1)
        layout = Layout(plan.rows, self._kv_start, state.length - 1, wanted * plan.rows, plan.max_kv_len)
        self._outputs.copy_(self.decoder.hidden(ids, layout, self._attend)[:, 1:])

    def propose(self, state: DeviceState, positions: int) -> Tensor:
        rows = torch.arange(positions, device=self.device).clamp(max=self._block - 2)
        return self.decoder.logits(self._outputs[:, rows])[..., : self._vocab]

    def guess(self, state: DeviceState, paths: Sequence[Path]) -> Tensor:
        if len(paths[0]) == 1:
            self.run(self._plan(int(state.length.max())), state, state.active, None)
            self._guessed = self.propose(state, self._block - 1)
        return torch.stack([self._guessed[path[0], len(path) - 1] for path in paths])
