"""What drafters that are trained for one target share: its tokens, its embedding and head, and its device."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ...engine.interfaces import Drafter
from ..decoder.layers import EmbeddingAndHead, Weights
from ..families import borrowing
from ..families.lender import Lender
from ..weights.modules import embedding_scale
from .base import DraftModel, Setup, logits_dtype

Method = TypeVar("Method", bound=Callable[..., Any])


def without_autocast(method: Method) -> Method:
    """For a method of an object with a `device`. A caller's autocast would change its dtypes."""

    @functools.wraps(method)
    def wrapped(self: Any, *arguments: Any) -> Any:
        with torch.autocast(self.device.type, enabled=False):
            return method(self, *arguments)

    return cast(Method, wrapped)


class TrainedDraftModel(DraftModel):
    """`model` is a `TrainedModel`, unless a subclass replaces `misfit`, `token_ids` and `weights`."""

    @property
    def token_ids(self) -> Tensor | None:
        """The target's id for each row of a reduced head."""
        return self.model.token_ids

    def misfit(self, target: Any) -> str | None:
        """How this target differs from the one that the drafter was made for; None if in nothing known."""
        return self.model.misfit(target)

    def check(self, target: Any) -> None:
        if (reason := self.misfit(target)) is not None:
            raise ValueError(f"this {self.kind} drafter was made for another target: {reason}")
        if self.device not in (device := borrowing.device_of(target), next(target.parameters()).device):
            raise ValueError(
                f"this {self.kind} drafter reads the target's hidden states, so it must be on {device}, "
                f"not on {self.device}"
            )

    def left_out(self) -> tuple[int, ...]:
        if self.token_ids is None:
            return ()
        return tuple(sorted(set(range(self.model.config.vocab_size)).difference(self.token_ids.tolist())))

    def weights(self, setup: Setup) -> Weights:
        """The network's, with the target's embedding and head where it has none of its own."""
        network, target, on_decoder = self.model, setup.target, setup.target_route.own_forward is None
        tokens, lend = (
            borrowing.embedding_and_head(target) if on_decoder else _called(target),
            Lender(network),
        )
        scale = embedding_scale(target.get_input_embeddings())
        if network.embed_tokens is not None:
            tokens = tokens._replace(embed=lend.embedding(network.embed_tokens))
        elif scale is not None and getattr(network.config, "unscaled_embedding", False):
            scaled, factor = tokens.embed, scale.to(target.dtype)
            tokens = tokens._replace(embed=lambda ids, backend: scaled(ids, backend) / factor)
        if network.lm_head is not None:
            tokens = tokens._replace(head=lend.linear(network.lm_head))
        return borrowing.borrow_body(network, tokens)


class TrainedDrafter(Drafter):
    def __init__(self, draft: TrainedDraftModel, setup: Setup) -> None:
        network, on_decoder = draft.model, setup.target_route.own_forward is None
        self._head_dtype = setup.target.dtype if network.lm_head is None else draft.dtype
        self.device, self.dtype = draft.device, logits_dtype(self._head_dtype)
        self.capturable = setup.backend.capturable and on_decoder
        self._slots = torch.arange(setup.config.slots, device=self.device)[:, None]
        self._zeros = torch.zeros_like(self._slots[:, 0])

        # For each of the target's tokens, its row of a reduced head, or the place after the last row.
        self._size, self._rows, ids = network.config.get_text_config().vocab_size, None, draft.token_ids
        if ids is not None:  # padded to a multiple of 16, for the kernels' sake
            rows = ids.new_full((self._size + -self._size % 16,), len(ids))
            self._rows = rows.scatter_(0, ids, torch.arange(len(ids), device=ids.device)).to(self.device)

    def _over_all_tokens(self, logits: Tensor) -> Tensor:
        """A token that a reduced head lacks gets the row's lowest logit, since -inf would ban it at w>0."""
        if self._rows is None:
            return logits
        with_lowest = torch.cat([logits, logits.amin(-1, keepdim=True)], -1)
        return with_lowest.gather(-1, self._rows.expand(*logits.shape[:-1], -1))[..., : self._size]


def _called(target: Any) -> EmbeddingAndHead:
    """For a target on its own forward, whose embedding and head may be adapted, quantised or offloaded."""
    model: Any = weakref.proxy(target)
    return EmbeddingAndHead(
        lambda ids, _: model.get_input_embeddings()(ids), lambda x, _: model.get_output_embeddings()(x)
    )
