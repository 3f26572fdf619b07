"""A loaded pair: token ids in, text out."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import presets
from ..hf.delivery import HostCriterion
from ..hf.generation import fast_generate
from ..models.drafters.loading import load_draft_model
from ..models.loading import load_with_tokenizer
from . import settings
from .completion import Completion
from .encoder import Encoded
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
    def __init__(self, draft: Placed, target: Placed) -> None:
        self.draft = load_draft_model(
            presets.draft_path(draft.name), draft.device, draft.dtype, quantize=draft.quantize
        )
        self.model, self.tokenizer = load_with_tokenizer(
            presets.target_path(target.name), target.device, target.dtype, quantize=target.quantize
        )
        ends = self.model.generation_config.eos_token_id
        self._end_ids: list[int] = [] if ends is None else torch.tensor(ends).flatten().tolist()

    def completion(self, prompt: Encoded) -> Completion:
        context = prompt.ids if prompt.continues else ()
        return Completion(self.tokenizer, self._end_ids, prompt.settings.get("stop", ()), context)

    def __call__(self, prompts: list[Encoded], **more: Any) -> tuple[list[Completion], Tally]:
        """The prompts must agree on their decoding settings."""
        rows = [prompt.ids for prompt in prompts]
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=self.model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=ids.device)
        if any(prompt.settings.get("stop") for prompt in prompts):
            more["stopping_criteria"] = [_AtStopString([self.completion(prompt) for prompt in prompts])]
        out = fast_generate(
            self.model,
            ids,
            attention_mask=mask,
            draft_model=self.draft,
            tokenizer=self.tokenizer,
            num_return_sequences=1,
            return_dict_in_generate=True,
            **(settings.decoding(prompts[0].settings) | more),
        )
        completions = [self.completion(prompt) for prompt in prompts]
        for completion, tokens in zip(completions, out.sequences[:, width:].tolist(), strict=True):
            for token in tokens:
                completion.add(token)
            completion.close()
        return completions, Tally(out.stats.new_tokens, out.stats.sequence_rounds)


@dataclass(frozen=True)
class _AtStopString(HostCriterion):
    """A stopping criterion. generate()'s `stop_strings` is one list for all rows, and sees the prompt."""

    completions: list[Completion]

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        for completion, token in zip(self.completions, ids[:, -1].tolist(), strict=True):
            completion.add(token)
        return torch.tensor([completion.stopped for completion in self.completions], device=ids.device)
