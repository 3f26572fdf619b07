"""Block diffusion drafters in DFlash's format: one pass drafts a block, from the target's hidden states."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from poebridge_kernels.layout import Layout, TreeLayout

from ... import backends
from ...config import MAX_WINDOW, Options
from ...engine.interfaces import Drafter
from ...engine.paths import Path
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from ..checkpoints.checkpoint import Checkpoint
from ..decoder.cache import ALL, Room
from ..decoder.decoder import Decoder
from ..decoder.layers import Weights
from ..decoder.native_decoder import decoder_for
from ..weights.modules import linear_of
from . import block_network, trained_network
from .base import DrafterSpec, DraftModel, Setup, Shape
from .trained import TrainedDrafter, TrainedDraftModel, without_autocast


def block_spec(kind: str, wrap: Callable[[Any], DraftModel]) -> DrafterSpec:
    """For the drafters whose `BlockShape` is of this kind. `wrap` takes the loaded `DFlashModel`."""

    def recognises(checkpoint: Checkpoint) -> bool:
        return (shape := block_network.shape_of(checkpoint)) is not None and shape.kind == kind

    def load(checkpoint: Checkpoint, *arguments: Any) -> DraftModel:
        settings = block_network.settings_of(checkpoint)
        assert settings is not None
        return wrap(trained_network.load(block_network.DFlashModel, settings, checkpoint, *arguments))

    def max_depth(checkpoint: Checkpoint) -> int | None:
        return (
            None
            if (shape := block_network.shape_of(checkpoint)) is None
            else min(shape.positions + 1, MAX_WINDOW)
        )

    trees = Shape(16, 32), Shape(64, 32)
    traits = {"reads_target": True, "drafts_thoughts": False, "drafts_windows": kind == "block"}
    return DrafterSpec(kind, recognises, load, trees, max_depth, **traits)


class BlockDraftModel(TrainedDraftModel):
    """`model` is a `DFlashModel`."""

    spec = block_spec("block", lambda network: BlockDraftModel(network, None))

    def drafter(self, setup: Setup) -> Drafter:
        return BlockDrafter(self, setup)

    def _fitted(self, options: Options) -> Options:
        positions, window = self.model.shape.positions, options.verify_window_size
        window = min(MAX_WINDOW if isinstance(window, str) else window, positions + 1)
        if options.tree_size:
            return replace(
                options, verify_window_size=window, max_lookahead=min(options.max_lookahead, positions)
            )
        # A pass is cheap, so each serves one window. The position after its block is the target's alone.
        window = min(options.max_lookahead, window)
        return replace(options, verify_window_size=window, max_lookahead=window)


class Context:
    """The `HiddenStateReader`. It fills the drafter's cache with the very tokens that the target's holds."""

    def __init__(self, network: Any, decoder: Decoder) -> None:
        self.layers: tuple[int, ...] = network.shape.target_layers
        self._fc, self._norm = linear_of(network.fc, network.dtype), network.hidden_norm.weight
        self._decoder = decoder

    def read(self, states: Tensor, start: Tensor, count: Tensor, slots: slice | Tensor) -> None:
        decoder = self._decoder
        with torch.autocast(decoder.device.type, enabled=False):
            joined = self._fc(states.to(self._norm.dtype), decoder.backend)
        context = decoder.backend.add_rms_norm(None, joined, self._norm, decoder.weights.norm.eps)
        # Nothing attends in this pass, so only where its rows lie matters.
        run, index = (slots, None) if isinstance(slots, slice) else (ALL, slots)
        layout = Layout(states.shape[1], start, start, count, decoder.cache.capacity, slots=index)
        decoder.store_context(context, layout, run)


class BlockDrafter(TrainedDrafter):
    """A pass reads the text's last token, which is the anchor, and then masks."""

    positions: int

    def __init__(self, draft: BlockDraftModel, setup: Setup) -> None:
        super().__init__(draft, setup)
        network, config = draft.model, setup.config
        self._block, self.positions = network.shape.block_size, network.shape.positions
        weights = draft.weights(setup).with_heads([{"causal": each} for each in network.causal_layers])
        weights = replace(weights, logit_cap=network.shape.logit_cap)
        # A block is whole even where the budget ends inside it, as it was in training.
        self._overhang = self._block + -self._block % 32
        room = Room.of(config, setup.capacity, self._overhang)
        self.decoder = self._new_decoder(network, weights, setup, room)
        self._attend = backends.choose_attention(config.attention, setup.backend, draft.device).text
        self.reader = Context(network, self.decoder)
        self._masks = torch.full((config.slots, self._block - 1), network.shape.mask_id, device=self.device)

    def _new_decoder(self, network: Any, weights: Weights, setup: Setup, room: Room) -> Decoder:
        return decoder_for(weights, setup.backend, room, setup.config.attention)

    def grow(self, capacity: int) -> None:
        self.decoder.grow(capacity + self._overhang)

    def rearrange(self, arrangement: Arrangement) -> None:
        self.decoder.cache.rearrange(arrangement)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.decoder.cache.admit(saved)

    def save(self, slot: int, host: Snapshot) -> Saved:
        return self.decoder.cache.save(slot, int(host.length[slot]) - 1)

    @without_autocast
    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        states = self._pass(state.last_tokens(), state, wanted, positions, max_kv_len)
        return self._over_all_tokens(self._logits(states))

    def _pass(
        self, anchors: Tensor, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int
    ) -> Tensor:
        """The final states [B, positions, width] that predict the positions after the texts."""
        zeros, masks = self._zeros[: len(wanted)], self._masks[: len(wanted)]
        layout = Layout(
            self._block, zeros, state.length - 1, wanted * self._block, max_kv_len, slots=state.slots
        )
        states = self.decoder.hidden(torch.cat([anchors, masks], 1), layout, self._attend)
        first = self._block - self.positions
        if positions <= self.positions:
            return states[:, first : first + positions].contiguous()
        return states[
            :, torch.arange(first, first + positions, device=self.device).clamp(max=self._block - 1)
        ]

    def _logits(self, states: Tensor) -> Tensor:
        return self.decoder.logits(states.to(self._head_dtype))


class ConditionedBlockDrafter(BlockDrafter):
    """One pass serves the whole tree. A small head then fits a depth's logits to each node's own token."""

    is_conditional = True

    def __init__(self, draft: BlockDraftModel, setup: Setup) -> None:
        super().__init__(draft, setup)
        self.branches = setup.target_route.best_path is None
        self._depth = min(max(setup.config.draft_depth, 1), self.positions)

    @abstractmethod
    def _prepare(self, states: Tensor) -> None:
        """Keep what `_after` needs of a pass's states [B, depths, width]."""

    @abstractmethod
    def _after(self, slots: Tensor, depths: Tensor, tokens: Tensor) -> Tensor:
        """Logits [..., V] after nodes with these tokens [...]. The slots and depths broadcast to them."""

    @without_autocast
    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        self._anchors = state.last_tokens()
        self._prepare(self._pass(self._anchors, state, wanted, self._depth, max_kv_len))
        return self._after(self._slots[: len(wanted)], self._zeros[: len(wanted), None], self._anchors)

    @without_autocast
    def expand(self, state: DeviceState, layout: TreeLayout) -> Tensor:
        tree, batch = layout.tree, self._slots[: len(self._anchors)]
        return self._after(batch, tree.depths, torch.where(tree.tokens < 0, self._anchors, tree.tokens))

    @without_autocast
    def expand_paths(self, state: DeviceState, paths: Sequence[Path], new: int) -> Tensor:
        nodes = self._zeros.new_tensor([(path[0], len(path) - 1, path[-1]) for path in paths[-new:]])
        return self._after(*nodes.T)
