"""EAGLE's scheme: one layer that takes a step for each level of a tree, from the target's hidden states.

Row i reads token i + 1 beside a feature of position i, and predicts token i + 2. In the text, a feature comes
from the target's states. In the tree, it is the layer's own output at the parent node. So a text's root
has the row of the position before it, and a whole tree lies one position earlier than in the target.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import TreeLayout, WindowLayout

from ... import backends
from ...engine.busy import put, take
from ...engine.interfaces import Drafter
from ...engine.paths import Path
from ...engine.pool import Arrangement
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from ..checkpoints.checkpoint import Checkpoint
from ..decoder.cache import ALL, Cache, Room
from ..decoder.eager import Index
from ..decoder.layers import Weights
from ..decoder.native_decoder import runs_natively
from ..decoder.steps import Steps, X
from ..decoder.stores import KeysAndValues
from ..weights.modules import linear_of
from . import eagle_network, trained_network
from .base import DrafterSpec, DraftModel, Setup, Shape
from .feature_decoder import FeatureDecoder, NativeFeatureDecoder, Scheme
from .feature_drafter import FeatureDrafter
from .trained import TrainedDraftModel, without_autocast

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
        network, shape = self.model, self.model.shape
        weights = self.weights(setup).with_heads([{"window": shape.window}])
        feature_norm = weights.norm._replace(weight=network.layers[0].hidden_norm.weight)

        def step(features: X, steps: Steps[X]) -> tuple[X, X]:
            """The layer's attention reads the token's normed embedding beside the normed feature."""
            (layer,), normed = weights.layers, steps.norm(features, feature_norm)
            both = steps.join(steps.norm(weights.embed(steps), layer.before_mixer), normed)
            steps.residual = normed if shape.norm_before_residual else features
            layer(both, steps)
            final = steps.normed(weights.norm)
            return final, final if shape.norm_output else steps.residual

        return EagleDrafter(self, setup, weights, Scheme(step, weights.width), _fusion(network, setup))

    def step_bytes(self, target: Any) -> int:
        return sum(p.nbytes for each in (*self.model.layers, self.model.lm_head) for p in each.parameters())


def _fusion(network: Any, setup: Setup) -> Callable[[Tensor], Tensor]:
    """EAGLE-3's way from several layers' states to one feature."""
    fc, norm = linear_of(network.fc, network.dtype), setup.backend.add_rms_norm
    eps, shape, backend = network.config.rms_norm_eps, network.shape, setup.backend
    joint_norm = network.input_norm.weight if shape.norm_before_fc else None
    own_norms = [each.weight for each in network.fc_norm] if shape.fc_norm else []

    def fuse(x: Tensor) -> Tensor:
        if joint_norm is not None:
            x = norm(None, x.contiguous(), joint_norm, eps)
        if own_norms:
            parts = zip(x.chunk(len(own_norms), -1), own_norms, strict=True)
            x = torch.cat([norm(None, part.contiguous(), weight, eps) for part, weight in parts], -1)
        return fc(x, backend)

    return fuse


class Features:
    """The `HiddenStateReader`. It keeps a feature for each position that the target's cache holds.

    These are what is saved of a text. Its keys and values depend on the next token too, and are soon remade.
    """

    def __init__(self, network: Any, setup: Setup, fuse: Callable[[Tensor], Tensor]) -> None:
        depth = setup.target.config.get_text_config().num_hidden_layers
        self.layers: tuple[int, ...] = network.target_layers(depth)
        self._fuse, self.device, like = fuse, network.device, network.norm.weight
        room = Room.of(setup.config, setup.capacity)
        shape = (1, 1, room.slots, room.capacity, 1, len(like))  # as a single plane of a single head
        self.store = KeysAndValues(like, shape, False, room.runs(self.device))
        self._slots = torch.arange(room.slots, device=self.device)[:, None]

    @property
    def rows(self) -> Tensor:
        return self.store.entries[0, 0, :, :, 0]

    def index(self, slots: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """Into `rows`. A place that lies past its slot's text may be another slot's."""
        if (runs := self.store.runs) is None:
            return slots, places
        return torch.zeros_like(slots), (runs.on_device[slots] + places).clamp(max=runs.capacity - 1)

    @without_autocast
    def read(self, states: Tensor, start: Tensor, count: Tensor, slots: slice | Tensor) -> None:
        """The rows past `count` land in the last position, which no text uses."""
        steps = torch.arange(states.shape[1], device=self.device)
        index, places = self.index(self._slots[slots], start[:, None] + steps)
        places = places.masked_fill_(steps >= count[:, None], self.store.capacity - 1)
        self.rows[index, places] = self._fuse(states.to(self.rows.dtype))


class EagleDrafter(FeatureDrafter):
    """`propose` reads the rows that each text has gained.

    A text of one token has no feature, so its root gets zeros in row 0, which the next round replaces.
    """

    reads_gains = True
    reader: Features

    def __init__(
        self,
        draft: TrainedDraftModel,
        setup: Setup,
        weights: Weights,
        scheme: Scheme,
        fuse: Callable[[Tensor], Tensor] = lambda states: states,
    ) -> None:
        super().__init__(draft, setup)
        config, self.reader = setup.config, Features(draft.model, setup, fuse)
        is_native = runs_natively(weights, setup.backend, config.attention)
        cache = Cache(weights, Room.of(config, setup.capacity), is_native)
        kind = NativeFeatureDecoder if is_native else FeatureDecoder
        self.decoder = kind(weights, setup.backend, cache, scheme)
        self._attend = backends.choose_attention(config.attention, setup.backend, draft.device).candidates
        # A target on its own forward may put off reading a prompt, so that its features come late.
        self._prefills = setup.target_route.own_forward is None
        self._cached = torch.zeros_like(self._zeros)  # rows of each text
        self._prefilled = np.zeros(config.slots, dtype=np.int64)  # on the host, so a prefill never waits

    def grow(self, capacity: int) -> None:
        self.decoder.grow(capacity)
        self.reader.store.grow(capacity)

    def rearrange(self, arrangement: Arrangement) -> None:
        self.decoder.cache.rearrange(arrangement)
        assert self.reader.store.runs is not None
        self.reader.store.runs.rearrange(arrangement, [self.reader.store])

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.decoder.cache.admit(dict.fromkeys(saved, Saved()))
        self._cached[list(saved)] = self._prefilled[list(saved)] = 0
        for slot, (features, length, *_) in saved.items():
            self.reader.store.run(slot)[:, :, : max(length, 1)] = features[:, :, :length] if length else 0

    def save(self, slot: int, host: Snapshot) -> Saved:
        return self.reader.store.save(slot, int(host.length[slot]) - 1)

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
        self._root_rows = (state.length - 2).clamp(min=0)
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
        read = self._read_text(state, ALL, cached, last + wanted, rows, max_kv_len, keep)
        put(self._cached, state.slots, (state.length - 1).where(wanted, cached))
        features = self.reader.rows[
            self.reader.index(take(self._slots, state.slots), self._root_rows[:, None])
        ]
        return self._begin(state, features, *read)

    def _tree_layout(self, layout: TreeLayout) -> TreeLayout:
        return replace(layout, prefix_len=self._root_rows)

    def _node_rows(self, paths: Sequence[Path], decoder: NativeFeatureDecoder) -> np.ndarray:
        return self._placed(paths, decoder.links)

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
        """`FeatureDecoder.step` for `count` rows of each text, from `start` on. By default it keeps none."""
        last = state.length[slots, None] - 1
        places = start[:, None] + torch.arange(rows, device=self.device)
        ids = state.token_ids[slots].gather(1, torch.minimum(places + 1, last))
        index = self.reader.index(take(self._slots, state.slots)[slots], torch.minimum(places, last))
        features = self.reader.rows[index]
        layout = WindowLayout(
            rows, self._zeros[: len(start)], start, count, max_kv_len, rows, slots=state.slots
        )
        return self.decoder.step(ids, features, layout, self._attend, keep or (ids[:, :0], ids[:, :0]), slots)
