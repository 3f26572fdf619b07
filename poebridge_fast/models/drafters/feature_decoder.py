"""Decoders whose rows each read a token beside a feature, and make the feature for that token's children."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.layout import Layout

from ...backends import Backend
from ...backends.interface import Attend
from ..decoder.cache import ALL, Cache
from ..decoder.decoder import Decoder
from ..decoder.eager import AllCached, EagerSteps, Index, Kept
from ..decoder.layers import Weights
from ..decoder.native_decoder import NativeDecoder, scattered
from ..decoder.programs import Columns, NativeSteps
from ..decoder.steps import Steps, X


class Step(Protocol):
    def __call__(self, features: X, steps: Steps[X]) -> tuple[X, X]:
        """The final states, and the children's features. It may overwrite `features`."""


class Scheme(NamedTuple):
    """How one kind of drafter runs its weights."""

    step: Step
    feature_width: int


class FeatureDecoder(Decoder):
    def __init__(self, weights: Weights, backend: Backend, cache: Cache, scheme: Scheme) -> None:
        super().__init__(weights, backend, cache)
        self._scheme = scheme

    def step(
        self,
        ids: Tensor,  # [B, T]
        features: Tensor,  # [B, T, feature width]; it may be overwritten
        layout: Layout,
        attend: Attend,
        keep: Index | None = None,
        slots: slice = ALL,
    ) -> tuple[Tensor, Tensor]:
        """Cache the rows. For all, or those to `keep`: the final states, and their children's features."""
        w, view = self.weights, self.cache.view(layout, slots)
        steps = EagerSteps(self.backend, self.rotary_tables, view, ids, attend, drafts=True)
        if keep is not None and (w.ends_in_attention or keep[1].numel() == 0):
            steps.kept, keep = Kept(w.last_with_state, keep), None
        try:
            final, children = self._scheme.step(features, steps)
        except AllCached:
            return features[:, :0], features[:, :0]
        return (final, children) if keep is None else (final[keep], children[keep])


class NativeFeatureDecoder(FeatureDecoder, NativeDecoder):
    def step(
        self,
        ids: Tensor,
        features: Tensor,
        layout: Layout,
        attend: Attend,
        keep: Index | None = None,  # a row that is not real gives zeros
        slots: slice = ALL,
    ) -> tuple[Tensor, Tensor]:
        rows, real = self.rows_of(ids, layout, slots.start or 0)
        wanted, kept = real, None
        if keep is not None:
            index, numbers = tuple(each.numpy() for each in keep), real.cumsum().reshape(real.shape) - 1
            kept = numbers[index][wanted := real[index]]
        final, children = self.step_rows(rows, features[torch.from_numpy(real)], kept)
        return scattered(final, wanted), scattered(children, wanted)

    def step_rows(
        self, rows: np.ndarray, features: Tensor, keep: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        """`step` for rows as in `read`, with features [rows, feature width]."""
        steps, given, final, children = self._feature_pass
        work = steps.matrix(rows["token"], self.backend)
        given.of(work).copy_(features)
        kept = self._run(steps, work, rows, keep)
        return final.of(kept), children.of(kept)

    @cached_property
    def _feature_pass(self) -> tuple[NativeSteps, Columns, Columns, Columns]:
        steps = self._steps()
        features = steps.new(self._scheme.feature_width)
        return steps, features, *self._scheme.step(features, steps)

    def _forget_programs(self) -> None:
        super()._forget_programs()
        vars(self).pop("_feature_pass", None)
