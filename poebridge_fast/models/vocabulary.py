"""Matching the drafter's tokens to the target's, and the end-of-text rule."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .drafters.checkpoint import TokenDraftModel


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The target's tokens. Rows of its head from `size` on, and its `unused_ids` below that, are padding."""

    size: int
    width: int
    unused_ids: tuple[int, ...]
    tokens: dict[str, int] | None  # None if its tokenizer is unknown

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Vocabulary":
        width = model.config.get_text_config().vocab_size
        if tokenizer is None:
            return cls(width, width, (), None)
        tokens = {token: i for token, i in tokenizer.get_vocab().items() if i < width}
        size = max(tokens.values()) + 1
        return cls(size, width, tuple(sorted(set(range(size)) - set(tokens.values()))), tokens)


def end_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """A model's own end ids, from its configs and tokenizer."""
    found: set[int] = set()
    for source in (model.config, getattr(model, "generation_config", None), tokenizer):
        if (ids := getattr(source, "eos_token_id", None)) is not None:
            found.update(torch.as_tensor(ids, device="cpu").flatten().tolist())
    return frozenset(found)


def _match(vocabulary: Vocabulary, draft: TokenDraftModel) -> list[int]:
    """For each of the target's ids, the drafter's id of the same token, or -1."""
    theirs = Vocabulary.of(draft.model, draft.tokenizer)
    if vocabulary.tokens is None or theirs.tokens is None:
        return [i if i < theirs.size else -1 for i in range(vocabulary.size)]
    source = [-1] * vocabulary.size
    for token, i in vocabulary.tokens.items():
        source[i] = theirs.tokens.get(token, -1)
    shared = vocabulary.size - source.count(-1)
    if 2 * shared < len(vocabulary.tokens):
        raise ValueError(
            f"draft_model and model have unrelated tokenizers: they share {shared:,} of the target's "
            f"{len(vocabulary.tokens):,} tokens, and PoE-Bridge needs at least half"
        )
    return source


class Aligner:
    """Turns the drafter's logits into logits over the target's tokens. It lives on the drafter's device."""

    def __init__(self, vocabulary: Vocabulary, target_ends: frozenset[int], draft: TokenDraftModel) -> None:
        size, source = vocabulary.size, _match(vocabulary, draft)
        width = draft.model.config.get_text_config().vocab_size
        draft_ends = {i for i in end_ids(draft.model, draft.tokenizer) if 0 <= i < width}
        ends = {i for i in range(size) if i in target_ends or source[i] in draft_ends}
        by_id = vocabulary.tokens is None or draft.tokenizer is None
        is_mask = by_id and draft.kind == "masked" and draft.filler_id < size
        banned = {*vocabulary.unused_ids, *([draft.filler_id] if is_mask else [])}

        def indices(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=draft.device)

        padded = source + [-1] * (vocabulary.width - size)
        self.to_draft = indices([draft.filler_id if i < 0 else i for i in padded])
        self._size = size
        self._ends, self._banned = indices(sorted(ends)), indices(sorted(banned))
        self._end_sources = indices(sorted(draft_ends | {source[i] for i in ends} - {-1}))
        absent = [i for i in range(size) if source[i] < 0]
        self._absent = indices(absent)
        # Real tokens for which the drafter has no logit. Where the target wants one, the drafter drops out.
        self.lacking = tuple(sorted(set(absent) - banned - (ends if len(self._end_sources) else set())))
        # Rows are padded to a multiple of 16 tokens, for the kernels' sake.
        self._source = (
            None if source == list(range(size)) else indices([max(i, 0) for i in source] + [0] * (-size % 16))
        )

    def __call__(self, logits: Tensor) -> Tensor:
        """[..., drafter's width] -> [..., V]. May overwrite `logits`."""
        end = logits[..., self._end_sources].amax(-1, keepdim=True) if len(self._end_sources) else None
        out = (logits if self._source is None else logits.index_select(-1, self._source))[..., : self._size]
        if len(self._absent):
            finite = out.index_fill_(-1, self._absent, math.inf).index_fill_(-1, self._banned, math.inf)
            out[..., self._absent] = finite.nan_to_num(math.inf, math.inf, math.inf).amin(-1, keepdim=True)
        if end is not None:
            out[..., self._ends] = end
        return out.index_fill_(-1, self._banned, -math.inf) if len(self._banned) else out
