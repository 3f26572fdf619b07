"""A loaded pair, and one prompt's call on it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import presets
from ..hf import call
from ..hf.delivery import HostCriterion
from ..hf.inputs import Inputs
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


class LoadedPair:
    def __init__(self, draft: Placed, target: Placed) -> None:
        self.draft = None
        if draft.name != presets.NO_DRAFTER:
            path = presets.draft_path(draft.name)
            self.draft = load_draft_model(path, draft.device, draft.dtype, quantize=draft.quantize)
        self.model, self.tokenizer = load_with_tokenizer(
            presets.target_path(target.name), target.device, target.dtype, quantize=target.quantize
        )
        ends = self.model.generation_config.eos_token_id
        self._end_ids: list[int] = [] if ends is None else torch.tensor(ends).flatten().tolist()

    def completion(self, prompt: Encoded) -> Completion:
        context = prompt.ids if prompt.continues else ()
        return Completion(self.tokenizer, self._end_ids, prompt.settings.get("stop", ()), context)

    def read(self, prompt: Encoded, stream: int = 0) -> Inputs:
        """As `fast_generate` would read it, so the target's generation config fills in the rest."""
        ids, arguments = (
            torch.tensor([prompt.ids], device=self.model.device),
            settings.decoding(prompt.settings),
        )
        options = call.take_options(self.model, self.draft, arguments)
        arguments |= {"attention_mask": torch.ones_like(ids), "num_return_sequences": 1, "do_sample": True}
        *_, inputs = call.read(self.model, ids, self.tokenizer, options, arguments)
        return replace(inputs, sequences=[replace(inputs.sequences[0], stream=stream)], return_dict=True)

    def answer_alone(self, prompt: Encoded, inputs: Inputs, **watchers: Any) -> tuple[Completion, Tally]:
        """`watchers` are a streamer and a trace."""
        if prompt.settings.get("stop"):
            inputs.criteria.append(_AtStopString(self.completion(prompt)))
        out, completion = (
            call.run(self.model, self.tokenizer, inputs, self.draft, **watchers),
            self.completion(prompt),
        )
        for token in out.sequences[0, len(prompt.ids) :].tolist():
            completion.add(token)
        completion.close()
        return completion, Tally(out.stats.new_tokens, out.stats.sequence_rounds)


@dataclass(frozen=True)
class _AtStopString(HostCriterion):
    """A stopping criterion. generate()'s `stop_strings` would see the prompt too."""

    completion: Completion

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.completion.add(int(ids[0, -1]))
        return torch.tensor([self.completion.stopped], device=ids.device)
