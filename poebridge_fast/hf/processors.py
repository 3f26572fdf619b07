"""generate()'s logits processors: as `Penalties` where a graph can hold them, or else as they are."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ..engine.request import Penalties
from ..engine.state import DeviceState
from . import stateful


class _Scored(NamedTuple):
    """A round's pass of the target."""

    made: list[int]  # each sequence's new tokens before it
    tokens: list[list[int]]  # what each row read
    logits: Tensor
    processed: set[tuple[int, int]]


class KeepsStateError(Exception):
    """A processor changed in its very first call, so the call can start again, one token a round."""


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
    in_order: bool = False  # every round has one row, so the calls are exactly generate()'s
    _states: list[Any] | None = None  # each processor's, from before its first call
    _replay: Tensor | None = None  # that call's result, after a `KeepsStateError`

    def __call__(
        self, state: DeviceState, ids: Tensor, logits: Tensor, paths: Tensor, processed: set[tuple[int, int]]
    ) -> bool:
        (batch, width), made = self.input_ids.shape, state.new_tokens.tolist()
        texts = self.input_ids.new_full((batch, width + max(made) + paths.shape[-1]), self.pad_id)
        texts[:, :width] = self.input_ids
        for b, length in enumerate(state.length.tolist()):
            texts[b, width : width + made[b]] = state.token_ids[b, length - made[b] : length]
        scored, before = _Scored(made, ids.tolist(), logits, processed), len(processed)
        for candidate in paths.transpose(0, 1).tolist():
            rows = {b: [row for row in path if row >= 0] for b, path in enumerate(candidate) if path[0] >= 0}
            if any((b, path[-1]) not in processed for b, path in rows.items()):
                self._follow(texts.clone(), scored, rows)
        if not self.in_order and (name := self._changed()):
            raise ValueError(
                f"the logits processor {name} keeps state, but drafts call it out of order: "
                "pass tree_size=1, which calls it once for each token"
            )
        return len(processed) > before

    def _process(self, texts: Tensor, scores: Tensor) -> Tensor:
        if self._replay is not None:
            out, self._replay = self._replay, None
            return out
        is_first = self._states is None and not self.in_order
        if is_first:
            self._states = list(map(stateful.snapshot, self.processors))
        try:
            out = self.processors(texts, scores)
        except Exception as error:
            if not self.in_order:
                names = ", ".join(map(stateful.name_of, self.processors))
                error.add_note(
                    f"Drafts call the logits processors ({names}) out of order; tree_size=1 does not."
                )
            raise
        if not isinstance(out, Tensor) or out.shape != scores.shape:
            raise ValueError(f"logits_processor must return scores of shape {list(scores.shape)}")
        if is_first and (name := self._changed()):
            self._replay = out
            raise KeepsStateError(f"the logits processor {name} keeps state")
        return out

    def _changed(self) -> str | None:
        pairs = zip(self.processors, self._states or (), strict=False)
        return next((stateful.name_of(p) for p, state in pairs if stateful.snapshot(p) != state), None)

    def _follow(self, texts: Tensor, scored: _Scored, paths: dict[int, list[int]]) -> None:
        """Process one path of each unfinished sequence, extending `texts` as generate() would."""
        (made, tokens, logits, processed), width = scored, self.input_ids.shape[1]
        step = min(made[b] for b in paths)
        while any(step < made[b] + len(path) for b, path in paths.items()):
            here = {b: path[step - made[b]] for b, path in paths.items() if 0 <= step - made[b] < len(path)}
            raw = {b: row for b, row in here.items() if (b, row) not in processed}
            sequences, rows = list(raw), list(raw.values())
            scores = logits.new_zeros(len(texts), logits.shape[-1])
            scores[sequences] = logits[sequences, rows]
            out = self._process(texts[:, : width + step], scores.to(texts.device))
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
