"""Matching the drafter's tokens to the target's, and the end-of-text rule.

Output ids are the target's. Tokens are matched by string if both tokenizers are known, and otherwise by id. A
pair is refused if the drafter knows fewer than half of the target's tokens, and warned about if it lacks over
1%.

- A token that only the drafter has, such as its mask, gets -inf before any truncation.
- So does a row of the target's head that its tokenizer does not name. The target can still generate it.
- A token that only the target has, or that a reduced head leaves out, gets the row's lowest finite logit. If
  the target gives one at least a tenth of its likeliest token's probability, at temperature 1 and after its
  penalties, then w is 0 at that position. The drafter reads such a token as a mask, or as its unknown token.
- Both models' end ids get the highest logit among them. Dream ends on <|endoftext|> and Qwen on <|im_end|>,
  so their product would otherwise favour neither. End ids are verified like any other token.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A model's tokens: one for each row of its head."""

    size: int
    tokens: dict[str, int] | None  # None if its tokenizer is unknown
    unnamed: frozenset[int] = frozenset()  # rows that the tokenizer lacks: padding, or tokens added since

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Vocabulary":
        size = model.config.get_text_config().vocab_size
        if tokenizer is None:
            return cls(size, None)
        tokens = {token: i for token, i in tokenizer.get_vocab().items() if i < size}
        return cls(size, tokens, frozenset(range(size)).difference(tokens.values()))


def end_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """A model's own end ids, from its configs and tokenizer."""
    found: set[int] = set()
    for source in (model.config, getattr(model, "generation_config", None), tokenizer):
        if (ids := getattr(source, "eos_token_id", None)) is not None:
            found.update(torch.as_tensor(ids, device="cpu").flatten().tolist())
    return frozenset(found)


def _match(ours: Vocabulary, theirs: Vocabulary) -> list[int]:
    """For each of the target's ids, the drafter's id of the same token, or -1."""
    if ours.tokens is None or theirs.tokens is None:
        unnamed = ours.unnamed | theirs.unnamed
        return [i if i < theirs.size and i not in unnamed else -1 for i in range(ours.size)]
    source = [-1] * ours.size
    for token, i in ours.tokens.items():
        source[i] = theirs.tokens.get(token, -1)
    shared = ours.size - source.count(-1)
    if 2 * shared < len(ours.tokens):
        raise ValueError(
            f"draft_model and model have unrelated tokenizers: they share {shared:,} of the target's "
            f"{len(ours.tokens):,} tokens, and PoE-Bridge needs at least half"
        )
    return source


class Aligner:
    """Turns the drafter's logits into logits over the target's tokens. It lives on the drafter's device."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        target_ends: frozenset[int],
        model: Any,  # the drafter's, like the rest
        tokenizer: Any,
        device: torch.device,
        mask_id: int | None = None,
    ) -> None:
        size, theirs = vocabulary.size, Vocabulary.of(model, tokenizer)
        source = _match(vocabulary, theirs)
        draft_ends = {i for i in end_ids(model, tokenizer) if 0 <= i < theirs.size}
        ends = {i for i in range(size) if i in target_ends or source[i] in draft_ends}
        by_id = vocabulary.tokens is None or tokenizer is None
        masks = {mask_id} if by_id and mask_id is not None and mask_id < size else set()

        def indices(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        filler = getattr(tokenizer, "unk_token_id", None) or 0 if mask_id is None else mask_id
        self.to_draft = indices([filler if i < 0 else i for i in source])
        self._size = size
        self._ends, self._banned = indices(sorted(ends)), indices(sorted(vocabulary.unnamed | masks))
        self._end_sources = indices(sorted(draft_ends | {source[i] for i in ends} - {-1}))
        absent = {i for i in range(size) if source[i] < 0}
        self._absent = indices(sorted(absent - vocabulary.unnamed))
        # Tokens for which the drafter has no logit. Where the target wants one, the drafter drops out.
        served = (ends - vocabulary.unnamed) if len(self._end_sources) else set()
        self.lacking = tuple(sorted(absent - masks - served))
        is_in_place = size <= theirs.size and all(source[i] in (i, -1) for i in range(size))
        # Rows are padded to a multiple of 16 tokens, for the kernels' sake.
        self._source = None if is_in_place else indices([max(i, 0) for i in source] + [0] * (-size % 16))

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
