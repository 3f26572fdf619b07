"""Growing a tree with a `FeatureDecoder`: each node reads its token beside its parent's feature."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Layout, TreeLayout

from ...backends.interface import Attend
from ...engine.paths import Path, tree_of
from ...engine.state import DeviceState
from ..decoder.programs import is_native
from .base import Setup
from .feature_decoder import FeatureDecoder, NativeFeatureDecoder
from .nodes import NodeByNode
from .trained import TrainedDrafter, TrainedDraftModel, without_autocast


class FeatureDrafter(TrainedDrafter, NodeByNode):
    """On tensors a step reads the whole tree so far. On the native decoder it reads only the new nodes."""

    is_conditional = True
    decoder: FeatureDecoder
    _attend: Attend
    _root_rows: Tensor  # [B]: the roots' positions, which `propose` sets

    def __init__(self, draft: TrainedDraftModel, setup: Setup) -> None:
        super().__init__(draft, setup)
        self.branches = setup.target_route.best_path is None
        self._outputs: dict[Path, Tensor] = {}  # at the nodes that the host has asked about in this round

    @abstractmethod
    def _tree_layout(self, layout: TreeLayout) -> Layout:
        """Where its decoder has the rows of a tree, from where the target has them."""

    @abstractmethod
    def _node_rows(self, paths: Sequence[Path], decoder: NativeFeatureDecoder) -> np.ndarray:
        """The same for new nodes on the native decoder."""

    def _begin(self, state: DeviceState, features: Tensor, final: Tensor, made: Tensor) -> Tensor:
        """`propose`'s logits, from what the roots [B, 1] read and what the decoder made of that."""
        self._roots, self._root_features, self._features = state.last_tokens(), features, made
        self._outputs, d = {}, self._logits(final)
        if isinstance(self.decoder, NativeFeatureDecoder):
            self._begin_trees(d, self._root_rows)
        return d

    @without_autocast
    def expand(self, state: DeviceState, layout: TreeLayout) -> Tensor:
        """A node's parent was in the last step's tree, at the row that `draft_rows` gives."""
        if isinstance(self.decoder, NativeFeatureDecoder):
            return super().expand(state, layout)
        tree = layout.tree
        is_root, batch = tree.tokens < 0, self._slots[: len(self._roots)]
        sources = tree.draft_rows[batch, tree.parents].masked_fill_(is_root, -1)
        features = torch.cat([self._features, self._root_features], 1)[batch, sources]
        ids = torch.where(is_root, self._roots, tree.tokens)
        final, self._features = self.decoder.step(ids, features, self._tree_layout(layout), self._attend)
        return self._logits(final)

    @without_autocast
    def expand_paths(self, state: DeviceState, paths: Sequence[Path], new: int) -> Tensor:
        decoder, nodes = self.decoder, paths[-new:]
        self._outputs = self._outputs or {(b,): x for b, x in enumerate(self._features[:, 0])}
        if isinstance(decoder, NativeFeatureDecoder):
            features = torch.stack([self._outputs[path[:-1]] for path in nodes])
            final, made = decoder.step_rows(self._node_rows(nodes, decoder), features)
        else:
            final, made = (x[:, 0] for x in self._read_tree(state, paths, nodes))
        self._outputs |= zip(nodes, made, strict=True)
        return self._logits(final)

    def _read_tree(
        self, state: DeviceState, paths: Sequence[Path], kept: Sequence[Path]
    ) -> tuple[Tensor, Tensor]:
        tree, rows = tree_of(paths, len(self._slots), self.device)
        features, size = self._root_features.repeat(1, tree.tokens.shape[1], 1), tree.tokens.shape[1]
        for path in paths:
            if len(path) > 1:
                features[path[0], rows[path]] = self._outputs[path[:-1]]
        extent = (size, self._zeros, state.length - 1, tree.sizes, int(self._root_rows.max()) + size)
        layout = self._tree_layout(TreeLayout(*extent, tree, size))
        ids = torch.where(tree.tokens < 0, self._roots, tree.tokens)
        keep = self._zeros.new_tensor([(path[0], rows[path]) for path in kept])
        return self.decoder.step(ids, features, layout, self._attend, (keep[:, :1], keep[:, 1:]))

    def _logits(self, final: Tensor) -> Tensor:
        decoder = self.decoder
        if not (isinstance(decoder, NativeFeatureDecoder) and is_native(decoder.weights.tokens.head)):
            final = final.to(self._head_dtype)
        return self._over_all_tokens(decoder.logits(final))
