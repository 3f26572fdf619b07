"""generate()'s logits processors: as `Penalties` where a graph can hold them, or else as they are.

Processors act on the target's logits in float32, before the bridge, the temperature and truncation.
transformers' own stateless ones see drafts, and so allow several tokens a round at any w.

Any other processor, and `prefix_allowed_tokens_fn`, may keep state, so it gets exactly generate()'s calls. At
w=0 that still allows several tokens a round, because a walk on a tree visits only the tokens that it keeps. A
call that asks for windows therefore gets a tree of 32 rows.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ..engine.sequence import Penalties
from ..engine.state import DeviceState

# These keep no state, so they may see drafts. generate() builds them from its settings.
_STATELESS = (
    transformers.EncoderNoRepeatNGramLogitsProcessor, transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.EpsilonLogitsWarper, transformers.EtaLogitsWarper, transformers.LogitNormalization,
    transformers.ExponentialDecayLengthPenalty, transformers.InfNanRemoveLogitsProcessor,
    transformers.ForcedBOSTokenLogitsProcessor, transformers.ForcedEOSTokenLogitsProcessor,
    transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor, transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor, transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor, transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.MinPLogitsWarper, transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper, transformers.TypicalLogitsWarper,
)  # fmt: skip
# These keep none either, and can judge ids on the host. A subclass may hold tensors on the device.
STOCK_CRITERIA = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)


class _Scored(NamedTuple):
    """A round's pass of the target."""

    made: list[int]  # each sequence's new tokens before it
    tokens: list[list[int]]  # what each row read
    logits: Tensor
    processed: set[tuple[int, int]]


@dataclass
class PaddedProcessors:
    """The engine's `Processors`. Each is called as generate() calls it: with the padded batch, at one length.

    It only sees texts that it allows. So a sequence whose path has ended, or holds a banned token, goes on
    with some allowed token, and those scores are dropped. Padding follows a finished sequence.
    """

    processors: transformers.LogitsProcessorList
    input_ids: Tensor  # on the device where the caller had them
    pad_id: int
    stop_ids: tuple[int, ...]
    criteria: transformers.StoppingCriteriaList

    @property
    def unknown(self) -> str | None:
        """The name of one that is not known to be stateless."""
        unknown = (each for each in self.processors if type(each) not in _STATELESS)
        return next((getattr(each, "__qualname__", type(each).__name__) for each in unknown), None)

    @property
    def in_order(self) -> bool:
        return self.unknown is not None

    def __call__(
        self, state: DeviceState, ids: Tensor, logits: Tensor, paths: Tensor, processed: set[tuple[int, int]]
    ) -> bool:
        texts, before = self._texts(state, paths.shape[-1]), len(processed)
        scored = _Scored(state.new_tokens.tolist(), ids.tolist(), logits, processed)
        for candidate in paths.transpose(0, 1).tolist():
            rows = {b: [row for row in path if row >= 0] for b, path in enumerate(candidate) if path[0] >= 0}
            if any((b, path[-1]) not in processed for b, path in rows.items()):
                self._follow(texts.clone(), scored, rows)
        return len(processed) > before

    def stop_after(self, state: DeviceState, chunks: Tensor) -> bool:
        """Only stock criteria come here, which an extra call cannot disturb."""
        if not self.criteria:
            return False
        texts = self._texts(state, chunks.shape[1])
        active = state.active.to(texts.device)
        texts[active, -chunks.shape[1] :] = chunks.to(texts)[active]
        return bool(self.criteria(texts, None)[active].any())

    def _texts(self, state: DeviceState, room: int) -> Tensor:
        """The padded batch so far, and some more columns of padding."""
        (batch, width), made = self.input_ids.shape, state.new_tokens.tolist()
        texts = self.input_ids.new_full((batch, width + max(made) + room), self.pad_id)
        texts[:, :width] = self.input_ids
        for b, length in enumerate(state.length.tolist()):
            texts[b, width : width + made[b]] = state.token_ids[b, length - made[b] : length]
        return texts

    def _follow(self, texts: Tensor, scored: _Scored, paths: dict[int, list[int]]) -> None:
        """Process one path of each unfinished sequence, extending `texts` as generate() would."""
        (made, tokens, logits, processed), width = scored, self.input_ids.shape[1]
        step = min(made[b] for b in paths)
        while any(step < made[b] + len(path) for b, path in paths.items()):
            here = {b: path[step - made[b]] for b, path in paths.items() if 0 <= step - made[b] < len(path)}
            raw = {b: row for b, row in here.items() if (b, row) not in processed}
            if raw or any(made[b] <= step and b not in here for b in paths):
                sequences, rows = list(raw), list(raw.values())
                scores = logits.new_zeros(len(texts), logits.shape[-1])
                scores[sequences] = logits[sequences, rows]
                out = self.processors(texts[:, : width + step].clone(), scores.to(texts.device))
                if not isinstance(out, Tensor) or out.shape != scores.shape:
                    raise ValueError(f"logits_processor must return scores of shape {list(scores.shape)}")
                logits[sequences, rows] = out[sequences].to(logits)
                processed.update(raw.items())
            for b in [b for b in paths if made[b] <= step]:
                allowed, depth = logits[b, here[b]] if b in here else out[b], step - made[b] + 1
                token = tokens[b][paths[b][depth]] if depth < len(paths[b]) else None
                if token is None or allowed[token] == -math.inf:
                    token, paths[b] = int(allowed.argmax()), paths[b][:depth]
                texts[b, width + step] = token
                if token in self.stop_ids:
                    del paths[b]
            step += 1


def as_penalties(
    processors: list[Any], width: int, padding: Tensor, setting: float | None
) -> Penalties | None:
    """The processors as `Penalties`, or None if any has no such form. Their order does not matter.

    The graph never penalises padding. That stands in for the repetition_penalty `setting` under every version
    of transformers, but for a processor of the caller's only if it too skips the padding.
    """
    repetition, minimum = 1.0, 0
    suppressed: list[int] = []
    too_early: tuple[int, ...] = ()
    for p in processors:
        if type(p) is transformers.RepetitionPenaltyLogitsProcessor and repetition == 1:
            ignored = p.prompt_ignore_length
            if ignored is None:
                ignored = padding if p.penalty == setting else 0
            if not (torch.as_tensor(ignored, device="cpu") == padding).all():
                return None
            repetition = p.penalty
        elif type(p) is transformers.SuppressTokensLogitsProcessor:
            suppressed += p.suppress_tokens.tolist()
        elif type(p) in (
            transformers.MinLengthLogitsProcessor,
            transformers.MinNewTokensLengthLogitsProcessor,
        ):
            ends = tuple(p.eos_token_id.flatten().tolist())
            if too_early not in ((), ends):
                return None
            length = p.min_length if hasattr(p, "min_length") else p.prompt_length_to_skip + p.min_new_tokens
            minimum, too_early = max(minimum, length - width), ends
        else:
            return None
    return Penalties(repetition, tuple(suppressed), minimum, too_early if minimum else ())
