"""A loaded drafter: the network, and what is needed to read it."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...config import Options, by_drafter
from .. import packing
from ..quantized import widen_off_cpu


def logits_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


class DraftModel(nn.Module):
    """What `load_draft_model` returns. Public: `kind`, `tokenizer`, `device`, `dtype` and `to()`."""

    kind: ClassVar[str]

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(p.dtype for p in self.parameters() if p.is_floating_point())

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Behind `to()`, `half()` and the like, which convert each tensor on its own."""
        was_packed = packing.is_packed(self)
        super()._apply(fn, recurse)
        widen_off_cpu(self, self.dtype)
        if was_packed:
            packing.pack(self)
        return self

    def options(self, device: torch.device | None = None, /, **given: Any) -> Options:
        """A call's options: those given, over this kind's defaults, and within what it can draft.

        `device` is the target's, which pays for a tree's rows; by default, the drafter's own.
        """
        if self.kind != "masked" and given.get("kv_window") is not None:
            raise ValueError(f"kv_window has no meaning for a {self.kind} drafter, which caches all its text")
        devices = (self.device.type, (device or self.device).type)
        return self._fitted(Options(**given | by_drafter(self.kind, devices, given)))

    def _fitted(self, options: Options) -> Options:
        return options


class BlockDraftModel(DraftModel):
    """One pass drafts a block, from the target's hidden states. `model` is a `DFlashModel`."""

    kind = "block"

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


class TokenDraftModel(DraftModel):
    """It reads tokens, which are matched to the target's by string; without a tokenizer, by id."""

    @property
    def filler_id(self) -> int:
        """Stands in its input for a token that it lacks."""
        return getattr(self.tokenizer, "unk_token_id", None) or 0


class CausalDraftModel(TokenDraftModel):
    """A small causal LM, which takes one pass for each depth of a tree."""

    kind = "causal"

    def _fitted(self, options: Options) -> Options:
        if not options.tree_size:
            raise ValueError("tree_size must be at least 1 for a causal drafter, which drafts no windows")
        return options


class MaskedDraftModel(TokenDraftModel):
    """A masked diffusion LM: one pass over the text and some masks gives logits for all of them."""

    kind = "masked"

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        mask_id: int,
        context: int,  # the most tokens, masks included, that one pass may read
        shifted: bool = False,  # output i-1 predicts position i
        causal_class: bool = False,  # `model` is a causal LM class, which must be told to look both ways
        frame: tuple[list[int], list[int]] = ([], []),  # special tokens before and after the input
    ) -> None:
        super().__init__(model, tokenizer)
        self.context, self.shifted, self.causal_class, self.frame = context, shifted, causal_class, frame
        self.mask_id = mask_id

    @property
    def filler_id(self) -> int:
        return self.mask_id

    def forward(self, ids: Tensor) -> Tensor:
        """The network's own logits [B, T, width] for ids [B, T], unshifted."""
        before, after = (ids.new_tensor(part).expand(len(ids), -1) for part in self.frame)
        framed = torch.cat([before, ids, after], 1)
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(framed)}
        if self.causal_class:
            everything = ids.new_zeros(len(ids), 1, ids.shape[1], ids.shape[1], dtype=self.dtype)
            arguments = {"attention_mask": everything, "use_cache": False}
        return self.model(input_ids=framed, **arguments).logits[:, before.shape[1] :][:, : ids.shape[1]]
