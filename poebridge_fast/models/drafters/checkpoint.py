"""A loaded drafter: the network, and what is needed to read it."""

from typing import Any

import torch
from torch import Tensor, nn


class DraftModel(nn.Module):
    """What `load_draft_model` returns. Public: `tokenizer`, `device`, `dtype` and `to()`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,  # None matches tokens by id
        mask_id: int,
        context: int,  # the most tokens, masks included, that one pass may read
        shifted: bool = False,  # output i-1 predicts position i
        causal_class: bool = False,  # `model` is a causal LM class, which must be told to look both ways
        frame: tuple[list[int], list[int]] = ([], []),  # special tokens before and after the input
    ) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        self.mask_id, self.context, self.shifted = mask_id, context, shifted
        self.causal_class, self.frame = causal_class, frame

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, ids: Tensor) -> Tensor:
        """The network's own logits [B, T, width] for ids [B, T], unshifted."""
        before, after = (ids.new_tensor(part).expand(len(ids), -1) for part in self.frame)
        framed = torch.cat([before, ids, after], 1)
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(framed)}
        if self.causal_class:
            everything = ids.new_zeros(len(ids), 1, ids.shape[1], ids.shape[1], dtype=self.dtype)
            arguments = {"attention_mask": everything, "use_cache": False}
        return self.model(input_ids=framed, **arguments).logits[:, before.shape[1] :][:, : ids.shape[1]]
