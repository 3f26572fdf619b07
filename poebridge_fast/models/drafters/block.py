"""Block diffusion drafters in DFlash's format: one pass drafts a block, from the target's hidden states."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from poebridge_kernels.layout import Layout

from ... import backends
from ...config import Options
from ...engine.interfaces import Drafter
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from .. import dflash, layers
from ..decoder import Decoder
from ..integrity import Checkpoint
from ..layers import EmbeddingAndHead
from ..loading import load_model
from ..native_decoder import decoder_for
from ..quantized import linear_of
from .base import DrafterSpec, DraftModel, Setup, Shape, logits_dtype


def _recognises(checkpoint: Checkpoint) -> bool:
    """A relative that needs other arithmetic is refused by name."""
    if is_block := "dflash_config" in checkpoint.settings:
        dflash.check(checkpoint)
    return is_block


def _load(*arguments: Any) -> DraftModel:
    return BlockDraftModel(load_model(dflash.DFlashModel, *arguments), None)


class BlockDraftModel(DraftModel):
    """`model` is a `DFlashModel`."""

    spec = DrafterSpec(
        "block",
        _recognises,
        _load,
        trees=(Shape(16, 32), Shape(64, 32)),
        max_depth=lambda checkpoint: dflash.BlockShape.of(checkpoint.settings).block_size,
        reads_target=True,
        drafts_thoughts=False,
    )

    def drafter(self, setup: Setup) -> Drafter:
        return BlockDrafter(self, setup)

    def check(self, target: Any) -> None:
        if (reason := dflash.misfit(self.model.config, target)) is not None:
            raise ValueError(f"this block drafter was made for another target: {reason}")
        if self.device not in (device := layers.device_of(target), next(target.parameters()).device):
            raise ValueError(
                f"a block drafter uses the target's embedding and head, so it must be on {device}, "
                f"not on {self.device}"
            )

    def _fitted(self, options: Options) -> Options:
        block, window = self.model.shape.block_size, options.verify_window_size
        window = block if isinstance(window, str) else min(window, block)
        if options.tree_size:
            return replace(
                options, verify_window_size=window, max_lookahead=min(options.max_lookahead, block - 1)
            )
        # A pass is cheap, so each serves one window. The position after its block is the target's alone.
        window = min(options.max_lookahead, window)
        return replace(options, verify_window_size=window, max_lookahead=window)


def _called(target: Any) -> EmbeddingAndHead:
    """For a target on its own forward, whose embedding and head may be adapted, quantised or offloaded."""
    model: Any = weakref.proxy(target)
    return EmbeddingAndHead(
        lambda ids, _: model.get_input_embeddings()(ids), lambda x, _: model.get_output_embeddings()(x)
    )


class Context:
    """The `HiddenStateReader`. It fills the drafter's cache with the very tokens that the target's holds."""

    def __init__(self, network: Any, decoder: Decoder) -> None:
        self.layers: tuple[int, ...] = network.shape.target_layers
        self._fc, self._norm = linear_of(network.fc, network.dtype), network.hidden_norm.weight
        self._decoder = decoder

    def read(self, states: Tensor, start: Tensor, count: Tensor, slots: slice) -> None:
        decoder = self._decoder
        with torch.autocast(decoder.device.type, enabled=False):
            joined = self._fc(states.to(self._norm.dtype), decoder.backend)
        context = decoder.backend.add_rms_norm(None, joined, self._norm, decoder.weights.eps)
        # Nothing attends in this pass, so only where its rows lie matters.
        decoder.store_context(
            context, Layout(states.shape[1], start, start, count, decoder.cache.capacity), slots
        )


class BlockDrafter(Drafter):
    """A pass reads the text's last token and then masks. Each mask's row predicts its own position."""

    def __init__(self, draft: BlockDraftModel, setup: Setup) -> None:
        network, target, config, backend = draft.model, setup.target, setup.config, setup.backend
        self._block, on_decoder = network.shape.block_size, setup.target_route.own_forward is None
        weights = layers.borrow_body(
            network, layers.embedding_and_head(target) if on_decoder else _called(target)
        )
        self.decoder = decoder_for(
            weights, backend, config.slots, self._room(setup.capacity), True, config.attention
        )
        self._attend = backends.choose_attention(config.attention, backend, draft.device).text
        self.reader, self.positions = Context(network, self.decoder), self._block - 1
        self.device, self.dtype, self._head_dtype = draft.device, logits_dtype(target.dtype), target.dtype
        self.capturable = backend.capturable and on_decoder
        self._masks = torch.full((config.slots, self._block - 1), network.shape.mask_id, device=self.device)
        self._kv_start = self._masks.new_zeros(config.slots)

    def grow(self, capacity: int) -> None:
        self.decoder.grow(self._room(capacity))

    def _room(self, capacity: int) -> int:
        """A block is whole even where the budget ends inside it, as it was in training."""
        return capacity + self._block + -self._block % 32

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.decoder.cache.admit(saved)

    def save(self, slot: int, host: Snapshot) -> Saved:
        return self.decoder.cache.save(slot, int(host.length[slot]) - 1)

    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        ids = torch.cat([state.last_tokens(), self._masks], 1)
        layout = Layout(self._block, self._kv_start, state.length - 1, wanted * self._block, max_kv_len)
        rows = torch.arange(1, positions + 1, device=self.device).clamp(max=self._block - 1)
        return self.decoder.logits(
            self.decoder.hidden(ids, layout, self._attend)[:, rows].to(self._head_dtype)
        )
