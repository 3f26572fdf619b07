"""Gemma 4's assistant: a few small layers that attend to the target's own keys and values.

Its layers have only queries, and read the target's last caching layer of their type. A node reads its token's
embedding in the target beside a feature: for the root, the target's final state of the position before; for
any other, what the assistant made at its parent. All nodes take the root's position and see only the text
before it, so nothing is cached. As in transformers, a sliding layer sees one key more than its window, and
the logits have no cap.
"""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.cpu.program import rows_of
from poebridge_kernels.layout import Layout, TreeLayout, WindowLayout

from ... import backends
from ...backends import Backend, pytorch
from ...backends.interface import Attend
from ...backends.pytorch.layers import gathered
from ...engine.busy import take
from ...engine.interfaces import Drafter
from ...engine.paths import Path
from ...engine.prefixes import Saved
from ...engine.state import DeviceState, Snapshot
from ..decoder.decoder import Decoder
from ..decoder.layers import EmbeddingAndHead, Weights
from ..decoder.native_decoder import NativeDecoder, runs_natively, scattered
from ..decoder.steps import Steps, X
from ..fallback import route
from ..families import borrowing
from ..families.lender import Lender
from ..weights.formats import Linear
from . import assistant_network, trained_network
from .base import DrafterSpec, Setup, Shape
from .feature_decoder import FeatureDecoder, NativeFeatureDecoder, Scheme
from .feature_drafter import FeatureDrafter
from .trained import TrainedDraftModel, without_autocast


class AssistantDraftModel(TrainedDraftModel):
    """`model` is transformers' own class."""

    spec = DrafterSpec(
        "assistant",
        assistant_network.recognises,
        lambda *arguments: AssistantDraftModel(assistant_network.load(*arguments), None),
        trees=(Shape(4, 3), Shape(64, 6)),
        reads_target=True,
        drafts_windows=False,
    )

    @classmethod
    def around(cls, model: Any) -> "AssistantDraftModel":
        """For one that transformers has loaded."""
        trained_network.refuse(
            "assistant_model", assistant_network.NAME, assistant_network.departures(model.config)
        )
        return cls(model, None)

    @property
    def token_ids(self) -> None:
        return None

    def misfit(self, target: Any) -> str | None:
        return assistant_network.misfit(self.model.config, target.config.get_text_config())

    def check(self, target: Any) -> None:
        super().check(target)
        if (reason := route.read(target).route.own_forward) is not None:
            raise ValueError(
                "an assistant drafter reads the keys and values of the built-in decoder, which cannot run "
                f"this target: {reason}. Use a DFlash or a causal drafter, or none"
            )

    def weights(self, setup: Setup) -> Weights:
        network, lend = self.model, Lender(self.model.model)
        head: Any = lend.linear(network.lm_head)
        if (ordered := network.masked_embedding) is not None:
            clusters = ordered.token_ordering.long().view(ordered.num_centroids, -1)
            head = CentroidHead(
                head, lend.linear(ordered.centroids), clusters, ordered.centroid_intermediate_top_k
            )
        tokens = EmbeddingAndHead(borrowing.embedding_and_head(setup.target).embed, head)
        config, target = network.config.get_text_config(), setup.target.config.get_text_config()
        changes = []
        for kind in config.layer_types:
            layer = assistant_network.source(target, kind)
            window = config.sliding_window + 2 if kind == "sliding_attention" else None  # from the root
            key_heads = target.per_layer_config[layer].num_key_value_heads
            changes.append({"layer": layer, "key_heads": key_heads, "window": window})
        return replace(borrowing.borrow_body(network.model, tokens), logit_cap=None).with_heads(changes)

    def drafter(self, setup: Setup) -> Drafter:
        weights, lend = self.weights(setup), Lender(self.model.model)
        entry, way_out = map(lend.projections, (self.model.pre_projection, self.model.post_projection))
        width = self.model.config.backbone_hidden_size

        def step(features: X, steps: Steps[X]) -> tuple[X, X]:
            both = steps.join(steps.embed(weights.tokens.embed, width), features)
            (steps.residual,) = steps.project(both, entry)
            final = weights.run(steps)
            return final, steps.project(final, way_out)[0]

        return AssistantDrafter(self, setup, weights, Scheme(step, width))

    def step_bytes(self, target: Any) -> int:
        config, head = self.model.config, self.model.lm_head.weight.nbytes
        read = config.centroid_intermediate_top_k / config.num_centroids
        unread = head * (1 - read) if config.use_ordered_embeddings and self.device.type == "cpu" else 0
        return super().step_bytes(target) - int(unread)


@dataclass(frozen=True)
class CentroidHead:
    """A head that scores only the tokens of the likeliest clusters.

    Every other token gets 1 less than the row's lowest score, since -inf would ban it at w>0.
    """

    head: Linear
    centroids: Linear
    clusters: Tensor  # [centroids, tokens of each]
    choices: int

    def __call__(self, x: Tensor, backend: Backend) -> Tensor:
        x = x.contiguous()
        tokens = self.clusters[self.centroids(x, backend).topk(self.choices).indices].flatten(-2)
        if x.is_cuda:  # a tree's nodes together would gather as much as the whole head
            scores = self.head(x, backend).gather(-1, tokens)
        else:
            scores = (self.head.embed(tokens, backend).to(x.dtype) @ x[..., None])[..., 0]
        rest = (scores.amin(-1, keepdim=True) - 1).expand(*x.shape[:-1], self.head.outputs)
        return rest.scatter(-1, tokens, scores)


class LastStates:
    """The `CacheReader`. It keeps the target's final state of each text's last cached token."""

    def __init__(self, drafter: "AssistantDrafter", like: Tensor, setup: Setup) -> None:
        config = setup.target.config.get_text_config()
        self.layers: tuple[int, ...] = (config.num_hidden_layers - 1,)
        self.rows = like.new_zeros(setup.config.slots, 1, config.hidden_size)
        self._drafter = weakref.proxy(drafter)

    def follow(self, decoder: Decoder) -> None:
        self._drafter.attend_to(decoder)

    def read(self, states: Tensor, start: Tensor, count: Tensor, slots: slice | Tensor) -> None:
        count = count[:, None, None]
        last = states.take_along_dim((count - 1).clamp(min=0), 1).to(self.rows.dtype)
        self.rows[slots] = last.where(count > 0, self.rows[slots])


class AssistantDrafter(FeatureDrafter):
    """A text of one token has no feature, so its root gets zeros."""

    rereads = 1  # for its feature
    reader: LastStates

    def __init__(self, draft: AssistantDraftModel, setup: Setup, weights: Weights, scheme: Scheme) -> None:
        super().__init__(draft, setup)
        self._weights, self._scheme, self._backend = weights, scheme, setup.backend
        self.reader = LastStates(self, weights.norm.weight, setup)
        self._attention = backends.choose_attention(setup.config.attention, setup.backend, draft.device).text

    def attend_to(self, target: Decoder) -> None:
        cache = copy.copy(target.cache)  # the same stores, for activations of another width
        cache.like = self._weights.norm.weight
        is_native = isinstance(target, NativeDecoder) and runs_natively(self._weights, self._backend)
        kind = NativeFeatureDecoder if is_native else FeatureDecoder
        self.decoder = kind(self._weights, self._backend, cache, self._scheme)
        attend = _attend_in_native_cache if isinstance(target, NativeDecoder) else self._attention
        self._attend = partial(_attend_before, attend)

    def admit(self, saved: Mapping[int, Saved]) -> None:
        self.reader.rows[list(saved)] = 0

    def save(self, slot: int, host: Snapshot) -> Saved:
        return Saved(None, int(host.length[slot]) - 1)

    @without_autocast
    def propose(self, state: DeviceState, wanted: Tensor, positions: int, max_kv_len: int) -> Tensor:
        self._root_rows = (state.length - 1).clamp(min=0)
        ids, features, decoder = state.last_tokens(), take(self.reader.rows, state.slots), self.decoder
        if isinstance(decoder, NativeFeatureDecoder):
            return self._begin(state, features, *self._read_roots(decoder, ids, features, wanted))
        zeros = self._zeros[: len(wanted)]
        layout = WindowLayout(1, zeros, self._root_rows, wanted.long(), max_kv_len, 1, slots=state.slots)
        return self._begin(state, features, *decoder.step(ids, features, layout, self._attend))

    def _read_roots(
        self, decoder: NativeFeatureDecoder, ids: Tensor, features: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        roots = [(b, int(ids[b])) for b in wanted.nonzero()[:, 0].tolist()]
        final, made = decoder.step_rows(self._node_rows(roots, decoder), features[wanted, 0])
        places = wanted.numpy()[:, None]
        return scattered(final, places), scattered(made, places)

    def _tree_layout(self, layout: TreeLayout) -> Layout:
        extent = (layout.rows, layout.kv_start, self._root_rows, layout.query_len, layout.max_kv_len)
        return WindowLayout(*extent, 1, slots=layout.slots)

    def _node_rows(self, paths: Sequence[Path], decoder: NativeFeatureDecoder) -> np.ndarray:
        """A row must see some key. The native prefill has cached a lone root's own."""
        b, token = np.array([(path[0], path[-1]) for path in paths], dtype=np.int64).reshape(-1, 2).T
        position = self._root_rows.numpy()[b]
        end = position.clip(min=1)
        return rows_of(token=token, sequence=b, position=position, end=end, cache_pos=end - 1)


def _attend_before(
    attend: Attend, q: Tensor, cache: Tensor, layout: Layout, window: int | None, scale: float | None
) -> Tensor:
    """Every row sees only the layout's prefix, as in a bidirectional pass over that prefix's last key."""
    end = layout.prefix_len
    start = layout.kv_start if window is None else (end - (window - 1)).clamp(min=0)
    count = torch.minimum(end, layout.query_len).clamp(max=1)
    places = {"slots": layout.slots, "pool_starts": layout.pool_starts}
    seen = Layout(layout.rows, start, end - count, count, layout.max_kv_len, **places)
    return attend(q.to(cache.dtype), cache, seen, None, scale).to(q.dtype)


def _attend_in_native_cache(
    q: Tensor, cache: Tensor, layout: Layout, sliding_window: int | None = None, scale: float | None = None
) -> Tensor:
    """For weights that cannot run natively."""
    return pytorch.attend(q, *gathered(cache, layout), sliding_window, scale)
