"""A loaded pair, and a prompt's `Sequence` and `Reply` on it."""

import codecs
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .. import presets
from ..chat import token_bytes
from ..chat.completion import Completion
from ..chat.reply import Reply
from ..chat.thought_budget import ThoughtBudget
from ..config import Options
from ..engine.sequence import Constraint, Sequence
from ..hf import call
from ..hf.batching import batching
from ..hf.defaults import Defaults
from ..host.batcher import Batcher, Sizes
from ..models.checkpoints.loading import load_with_tokenizer
from ..models.drafters.base import DraftModel
from ..models.drafters.loading import load_draft_model
from ..models.drafters.lookup import LOOKUP
from .encoder import Encoded, SchemaError

# The settings that a generation config can hold too.
_OF_CONFIGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_new_tokens")


@dataclass(frozen=True)
class Placed:
    """A model, and where and how to load it."""

    name: str
    device: str
    dtype: str | None
    quantize: str | None = None
    adapter: str | None = None  # a target's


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
        self.draft: DraftModel = LOOKUP
        if draft.name != presets.NO_DRAFTER:
            path = presets.draft_path(draft.name)
            self.draft = load_draft_model(path, draft.device, draft.dtype, quantize=draft.quantize)
        self.model, self.tokenizer = load_with_tokenizer(
            presets.target_path(target.name),
            target.device,
            target.dtype,
            quantize=target.quantize,
            adapter=target.adapter,
        )
        self.draft = self.draft.for_target(self.model)
        self._config = Defaults.of(self.model, top_k=0)  # a plan has read the config's, which may be -1

    @cached_property
    def vocabulary(self) -> Any:
        """llguidance's, which has each token's bytes."""
        size = self.model.config.get_text_config().vocab_size
        return token_bytes.vocabulary(self.tokenizer, size, self._config.stop_ids)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each token's share of their text, in which special tokens are spelt out."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [decoder.decode(self.vocabulary.decode_bytes([token])) for token in ids]

    def options(self, given: dict[str, Any]) -> Options:
        """Those given, over the drafter's defaults."""
        return call.take_options(self.model, self.draft, dict(given))

    def batching(self, options: Options, sizes: Sizes) -> contextlib.AbstractContextManager[Batcher]:
        """For this thread alone."""
        return batching(self.model, self.draft, self.tokenizer, options, sizes)

    def sequence(self, prompt: Encoded, options: Options, stream: int = 0) -> Sequence:
        """The one that `fast_generate` would make, with the settings that generate() lacks."""
        own = prompt.settings
        given = {name: value for name, value in own.given.items() if name in _OF_CONFIGS}
        given |= {"do_sample": True} if own.temperature is not None else {}
        config = replace(
            self._config, **given, stop_ids=(*self._config.stop_ids, *(own.stop_token_ids or ()))
        )
        sequence = config.sequence(list(prompt.ids), prompt.budget, replace(options, seed=own.seed))
        penalties = replace(
            sequence.penalties,
            min_new_tokens=min(sequence.penalties.min_new_tokens, prompt.budget),
            biases=tuple((int(token), bias) for token, bias in (own.logit_bias or {}).items()),
            presence=own.presence_penalty or 0.0,
            frequency=own.frequency_penalty or 0.0,
        )
        return replace(
            sequence,
            stream=stream,
            stop_ids=self._stop_ids(prompt),
            penalties=penalties,
            constraint=self._constraint(prompt),
            salt=own.cache_salt or "",
            boundaries=prompt.boundaries,
            interjection=self._thought_budget(prompt),
        )

    def reply(self, prompt: Encoded) -> Reply:
        context, stops = prompt.ids if prompt.continues else (), prompt.settings.stop or ()
        completion = Completion(self.tokenizer, self._stop_ids(prompt), stops, context, prompt.form.tags)
        is_json = prompt.settings.response_format is not None
        return Reply(completion, prompt.form, prompt.budget, is_json, self._config.stop_ids)

    def _stop_ids(self, prompt: Encoded) -> tuple[int, ...]:
        own = prompt.settings
        return (*(() if own.ignore_eos else self._config.stop_ids), *(own.stop_token_ids or ()))

    def _thought_budget(self, prompt: Encoded) -> ThoughtBudget | None:
        form, tokens = prompt.form, prompt.settings.thinking_budget
        if tokens is None or form.thought is None or tokens >= prompt.budget:
            return None
        return ThoughtBudget(self.tokenizer, form.thought, form.in_thought, tokens)

    def _constraint(self, prompt: Encoded) -> Constraint | None:
        if prompt.grammar is None:
            return None
        from ..chat.matcher import Matcher

        try:
            if not self._config.stop_ids:
                raise ValueError(
                    "a schema cannot be enforced: the target's generation config has no end token"
                )
            return Matcher(self.vocabulary, prompt.grammar, prompt.is_strict)
        except ValueError as error:
            raise SchemaError(f"{prompt.origin}: {error}") from error
