"""A loaded pair, and a prompt's call on it."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from .. import presets
from ..chat.completion import Completion
from ..chat.reply import Reply
from ..cli.placement import Placed
from ..config import Options
from ..hf import call
from ..hf.batching import batching
from ..hf.delivery import HostCriterion
from ..hf.inputs import Inputs
from ..host.batcher import Batcher, Sizes
from ..models import route
from ..models.drafters.loading import load_draft_model
from ..models.loading import load_with_tokenizer
from . import settings
from .encoder import Encoded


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

    @cached_property
    def vocabulary(self) -> Any:
        """llguidance's, which has each token's bytes."""
        from ..chat import matcher

        return matcher.vocabulary(
            self.tokenizer, self.model.config.get_text_config().vocab_size, self._end_ids
        )

    @property
    def switches(self) -> list[int]:
        """The lengths past which the target takes a slower way."""
        return [each.length for each in route.read(self.model).route.switches]

    def options(self, given: settings.Settings) -> Options:
        return call.take_options(self.model, self.draft, settings.decoding(given))

    def batching(
        self, defaults: settings.Settings, sizes: Sizes
    ) -> contextlib.AbstractContextManager[Batcher]:
        """For this thread alone."""
        return batching(self.model, self.draft, self.tokenizer, self.options(defaults), sizes)

    def completion(self, prompt: Encoded) -> Completion:
        context, stops = prompt.ids if prompt.continues else (), prompt.settings.get("stop", ())
        end_ids = () if prompt.settings.get("ignore_eos") else self._end_ids
        return Completion(self.tokenizer, end_ids, stops, context, prompt.form.tags)

    def reply(self, prompt: Encoded) -> Reply:
        return Reply(self.completion(prompt), prompt.form, prompt.settings["max_new_tokens"])

    def read(self, prompt: Encoded, stream: int = 0) -> Inputs:
        """As `fast_generate` would read it, so the target's generation config fills in the rest."""
        own, ids = prompt.settings, torch.tensor([prompt.ids], device=self.model.device)
        arguments = settings.decoding(own)
        options = call.take_options(self.model, self.draft, arguments)
        arguments |= {"attention_mask": torch.ones_like(ids), "num_return_sequences": 1, "do_sample": True}
        *_, inputs = call.read(self.model, ids, self.tokenizer, options, arguments)
        (sequence,) = inputs.sequences
        penalties = replace(
            sequence.penalties,
            biases=tuple((int(token), bias) for token, bias in own.get("logit_bias", {}).items()),
            presence=own.get("presence_penalty", 0),
            frequency=own.get("frequency_penalty", 0),
        )
        stop_ids = () if own.get("ignore_eos") else sequence.stop_ids
        sequence = replace(sequence, stream=stream, stop_ids=stop_ids, penalties=penalties)
        if prompt.grammar is not None:
            from ..chat.matcher import Matcher

            if not stop_ids:
                raise ValueError(
                    "a schema cannot be enforced: the target's generation config has no end token"
                )
            sequence = replace(sequence, constraint=Matcher(self.vocabulary, prompt.grammar))
        return replace(inputs, sequences=[sequence], return_dict=True)

    def read_many(self, prompt: Encoded, count: int) -> Iterator[Inputs]:
        """For streams 0, 1 and so on. They share the ids and the compiled grammar, but no cache."""
        yield (first := self.read(prompt))
        (shared,) = first.sequences
        for stream in range(1, count):
            own = self.read(replace(prompt, grammar=None))
            yield replace(
                own, sequences=[replace(shared, stream=stream, constraint=copy.copy(shared.constraint))]
            )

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
