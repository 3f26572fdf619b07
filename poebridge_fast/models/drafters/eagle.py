"""EAGLE-3: one layer that takes a step for each level of a tree, from the target's hidden states.

Row i reads token i + 1 beside a feature of position i, and predicts token i + 2. In the text, a feature comes
from the target's states. In the tree, it is the layer's own output at the parent node. So a text's root
has the row of the position before it, and a whole tree lies one position earlier than in the target.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from ... import backends
from ...backends import Backend
from ...backends.interface import Attend
from ...engine.busy import put, take
from ...engine.interfaces import Drafter
from ...engine.paths import Path, tree_of
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from ..checkpoints.checkpoint import Checkpoint
from ..decoder.cache import ALL, Cache, Room
from ..decoder.decoder import Decoder
from ..decoder.eager import AllCached, EagerSteps, Index, Kept
from ..decoder.layers import Weights
from ..weights.modules import linear_of
from . import eagle_network, trained_network
from .base import DrafterSpec, DraftModel, Setup, Shape
from .trained import TrainedDrafter, TrainedDraftModel, without_autocast

PREFILL_ROWS = 512  # of each slot, at a time


def _load(checkpoint: Checkpoint, device: torch.device, *arguments: Any) -> DraftModel:
    settings = eagle_network.settings_of(checkpoint)
    assert settings is not None
    stored = () if device.type == "meta" else checkpoint.stored_tensors()
    settings["is_midlayer"] = any(name.startswith("midlayer.") for name in stored)
    return EagleDraftModel(
        trained_network.load(eagle_network.EagleModel, settings, checkpoint, device, *arguments), None
    )


class EagleDraftModel(TrainedDraftModel):
    """`model` is an `EagleModel`."""

    spec = DrafterSpec(
        "eagle3",
        lambda checkpoint: eagle_network.settings_of(checkpoint) is not None,
        _load,
        trees=(Shape(4, 3), Shape(64, 6)),
        reads_target=True,
        keeps_states=True,
        drafts_windows=False,
    )

    def drafter(self, setup: Setup) -> Drafter:
        return EagleDrafter(self, setup)

    def step_bytes(self) -> int:
        return sum(p.nbytes for each in (*self.model.layers, self.model.lm_head) for p in each.parameters())


class Features:
    """The `HiddenStateReader`. It keeps a feature for each position that the target's cache holds.

    These are what is saved of a text. Its keys and values depend on the next token too, and are soon remade.
    """

    def __init__(self, network: Any, setup: Setup) -> None:
        self.layers: tuple[int, ...] = network.target_layers(
            setup.target.config.get_text_config().num_hidden_layers
        )
        self._fc, self._backend, self.device = (
            linear_of(network.fc, network.dtype),
            setup.backend,
            network.device,
        )
        self._eps, shape = network.config.rms_norm_eps, network.shape
        self._joint_norm = network.input_norm.weight if shape.norm_before_fc else None
        self._own_norms = [norm.weight for norm in network.fc_norm] if shape.fc_norm else []
        self.rows = network.norm.weight.new_zeros(setup.config.slots, setup.capacity, self._fc.outputs)
        self._slots = torch.arange(setup.config.slots, device=self.device)[:, None]

    @without_autocast
    def read(self, states: Tensor, start: Tensor, count: Tensor, slots: slice | Tensor) -> None:
        """The rows past `count` land in the last position, which no text uses."""
        x, norm = states.to(self.rows.dtype), self._backend.add_rms_norm
        if self._joint_norm is not None:
            x = norm(None, x.contiguous(), self._joint_norm, self._eps)
        if self._own_norms:
            parts = zip(x.chunk(len(self._own_norms), -1), self._own_norms, strict=True)
            x = torch.cat([norm(None, part.contiguous(), weight, self._eps) for part, weight in parts], -1)
        features = self._fc(x, self._backend)
        steps = torch.arange(x.shape[1], device=self.device)
        places = (start[:, None] + steps).masked_fill_(steps >= count[:, None], self.rows.shape[1] - 1)
        self.rows[self._slots[slots], places] = features


class EagleDecoder(Decoder):
    """Its one layer reads a token's normed embedding beside a normed feature. It runs only on tensors."""

    def __init__(self, weights: Weights, backend: Backend, room: Room, network: Any) -> None:
        weights = weights.with_heads([{"window": network.shape.window}])
        super().__init__(weights, backend, Cache(weights, room))
        self._shape = network.shape
        self._feature_norm = weights.norm._replace(weight=network.layers[0].hidden_norm.weight)

    def read(
        self,
        ids: Tensor,
        features: Tensor,
        layout: Layout,
        attend: Attend,
        keep: Index | None = None,
        slots: slice = ALL,
    ) -> tuple[Tensor, Tensor]:
        """Cache the rows. For all, or those to `keep`: the final states, and their children's features.

        It may overwrite `features`.
        """
        w, (layer,), kept = self.weights, self.weights.layers, None if keep is None else Kept(0, keep)
        view = self.cache.view(layout, slots)
        steps = EagerSteps(self.backend, self.rotary_tables, view, ids, attend, kept, drafts=True)
        tokens, normed = (
            steps.norm(w.embed(steps), layer.before_mixer),
            steps.norm(features, self._feature_norm),
        )
        steps.residual = normed if self._shape.norm_before_residual else features
        try:
            layer(torch.cat([tokens, normed], -1), steps)
        except AllCached:
            return features[:, :0], features[:, :0]
        final = steps.normed(w.norm)
        return final, final if self._shape.norm_output else steps.residual


class EagleDrafter(TrainedDrafter):
    """`propose` reads the rows that each text has gained. `expand` reads the whole tree so far.

    A text of one token has no feature, so its root gets zeros in row 0, which the next round replaces.
    """

    is_conditional = reads_gains = True
    reader: Features

    def __init__(self, draft: EagleDraftModel, setup: Setup) -> None:
        super().__init__(draft, setup)
        config, self.reader = setup.config, Features(draft.model, setup)
        self.decoder = EagleDecoder(
            self.weights, setup.backend, Room(config.slots, setup.capacity), draft.model
        )
        self._attend = backends.choose_attention(config.attention, setup.backend, draft.device).candidates
        self.branches = setup.target_route.best_path is None
        # A target on its own forward may put off reading a prompt, so that its features come late.
        self._prefills = setup.target_route.own_forward is None
        self._cached = torch.zeros_like(self._zeros)  # rows of each text
        self._prefilled = np.zeros(config.slots, dtype=np.int64)  # on the host, so a prefill never waits
        self._outputs: dict[Path, Tensor] = {}  # at the nodes that the host has asked about in this round

    def grow(self, capacity: int) -> None:
        self.decoder.grow(capacity)
        self.reader.rows = F.pad(self.reader.rows, (0, 0, 0, capacity - self.reader.rows.shape[1]))

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.decoder.cache.admit(dict.fromkeys(saved, Saved()))
        self._cached[list(saved)] = self._prefilled[list(saved)] = 0
        for slot, (features, length, *_) in saved.items():
            self.reader.rows[slot, : max(length, 1)] = features[:length] if length else 0

    def save(self, slot: int, host: Snapshot) -> Saved:
        length = int(host.length[slot]) - 1
        return Saved(self.reader.rows[slot, :length], length)

    @without_autocast
    def prefill(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        """It begins at row 0 even after a saved prefix, and leaves the root's row to `propose`."""
        if self._prefills:
            self._store(state, slots, self._prefilled[slots], end := (end - 1).clip(min=0))
            self._prefilled[slots] = end

    @without_autocast
    def compile_prefill(self, state: DeviceState, longest: int, resumes: bool) -> None:
        if self.capturable:
            self._read_text(state, ALL, self._zeros, self._zeros, 32, self.decoder.cache.capacity)

    @without_autocast
    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        self._root_rows, self._roots = (state.length - 2).clamp(min=0), state.last_tokens()
        rows = state.max_gain  # a graph's rounds all ask it, so a text has gained one chunk at most
        cached = take(self._cached, state.slots)
        if not self.capturable:
            rows = int((self._root_rows - cached).where(wanted, 0).max()) + 1
            if rows > state.max_gain and state.slots is None:  # features that came late
                self._store(
                    state, ALL, cached.cpu().numpy(), self._root_rows.where(wanted, cached).cpu().numpy()
                )
                rows = 1
        last = (self._root_rows - cached) * wanted
        keep = self._slots[: len(last)], last[:, None]
        final, self._features = self._read_text(state, ALL, cached, last + wanted, rows, max_kv_len, keep)
        self._root_features = self.reader.rows[take(self._slots, state.slots), self._root_rows[:, None]]
        put(self._cached, state.slots, (state.length - 1).where(wanted, cached))
        self._outputs.clear()
        return self._logits(final)

    @without_autocast
    def expand(self, state: DeviceState, layout: TreeLayout) -> Tensor:
        """A node's parent was in the last step's tree, at the row that `draft_rows` gives."""
        tree = layout.tree
        is_root, batch = tree.tokens < 0, self._slots[: len(self._roots)]
        sources = tree.draft_rows[batch, tree.parents].masked_fill_(is_root, -1)
        features = torch.cat([self._features, self._root_features], 1)[batch, sources]
        layout = replace(layout, prefix_len=self._root_rows)
        ids = torch.where(is_root, self._roots, tree.tokens)
        final, self._features = self.decoder.read(ids, features, layout, self._attend)
        return self._logits(final)

    @without_autocast
    def expand_paths(self, state: DeviceState, paths: Sequence[Path], new: int) -> Tensor:
        """Only the new nodes go through the MLP and the head."""
        outputs = self._outputs or {(b,): x for b, x in enumerate(self._features[:, 0])}
        tree, rows = tree_of(paths, len(self._slots), self.device)
        features, size = self._root_features.repeat(1, tree.tokens.shape[1], 1), tree.tokens.shape[1]
        for path in paths:
            if len(path) > 1:
                features[path[0], rows[path]] = outputs[path[:-1]]
        extent = (size, self._zeros, self._root_rows, tree.sizes, int(self._root_rows.max()) + size)
        layout = TreeLayout(*extent, tree, size)
        ids = torch.where(tree.tokens < 0, self._roots, tree.tokens)
        keep = self._zeros.new_tensor([(path[0], rows[path]) for path in paths[-new:]])
        final, made = self.decoder.read(ids, features, layout, self._attend, (keep[:, :1], keep[:, 1:]))
        self._outputs = outputs | dict(zip(paths[-new:], made[:, 0], strict=True))
        return self._logits(final[:, 0])

    def _logits(self, final: Tensor) -> Tensor:
        return self._over_all_tokens(self.decoder.logits(final))

    def _store(self, state: DeviceState, slots: slice, start: np.ndarray, end: np.ndarray) -> None:
        """Cache the texts' rows from `start` up to `end`."""
        first, last, most = (
            self._zeros.new_tensor(start),
            self._zeros.new_tensor(end),
            int((end - start).max()),
        )
        for done in range(0, most, PREFILL_ROWS):
            rows = min(PREFILL_ROWS, most - done)
            rows += -rows % 32 * self.capturable  # so that the kernels have one variant
            count = (last - first - done).clamp(0, rows)
            self._read_text(state, slots, first + done, count, rows, self.decoder.cache.capacity)
        self._cached[slots] = last

    def _read_text(
        self,
        state: DeviceState,
        slots: slice,
        start: Tensor,
        count: Tensor,
        rows: int,
        max_kv_len: int,
        keep: Index | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`EagleDecoder.read` for `count` rows of each text, from `start` on. By default it keeps none."""
        last = state.length[slots, None] - 1
        places = start[:, None] + torch.arange(rows, device=self.device)
        ids = state.token_ids[slots].gather(1, torch.minimum(places + 1, last))
        features = self.reader.rows[take(self._slots, state.slots)[slots], torch.minimum(places, last)]
        layout = WindowLayout(
            rows, self._zeros[: len(start)], start, count, max_kv_len, rows, slots=state.slots
        )
        return self.decoder.read(ids, features, layout, self._attend, keep or (ids[:, :0], ids[:, :0]), slots)
