"""A loaded pair with its settings: token ids in, text out."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import presets
from ..hf.generation import fast_generate
from ..models.loading import load_draft_model, load_target
from .placement import Placed


@dataclass(frozen=True)
class Tally:
    tokens: int = 0
    rounds: int = 0  # summed over the sequences

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.tokens + other.tokens, self.rounds + other.rounds)

    def summary(self, seconds: float) -> str:
        return (
            f"{self.tokens} tokens in {seconds:.2f} s ({self.tokens / seconds:.1f} tokens/s), "
            f"{self.rounds} rounds ({self.tokens / max(self.rounds, 1):.2f} tokens a round)"
        )


class Runner:
    def __init__(self, draft: Placed, target: Placed, settings: dict[str, Any]) -> None:
        self._draft = load_draft_model(presets.draft_path(draft.name), draft.device, draft.dtype)
        self._model, self.tokenizer = load_target(
            presets.target_path(target.name), target.device, target.dtype
        )
        ends = self._model.generation_config.eos_token_id
        self.end_ids: list[int] = [] if ends is None else torch.tensor(ends).flatten().tolist()
        self.settings = settings

    def __call__(self, prompts: list[list[int]], **more: Any) -> tuple[list[str], Tally]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=self._model.device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=ids.device)
        out = fast_generate(
            self._model,
            ids,
            attention_mask=mask,
            draft_model=self._draft,
            tokenizer=self.tokenizer,
            num_return_sequences=1,
            return_dict_in_generate=True,
            **(self.settings | more),
        )
        texts = [self._text(row) for row in out.sequences[:, width:].tolist()]
        return texts, Tally(out.stats.new_tokens, out.stats.sequence_rounds)

    def _text(self, ids: list[int]) -> str:
        end = next((i for i, token in enumerate(ids) if token in self.end_ids), len(ids))
        return self.tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
