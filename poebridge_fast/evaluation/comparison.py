"""Timing each method on the same prompts, judging its texts by the target, and reporting both.

Each method is warmed up, with one prompt on a CPU and with all on a GPU, and then answers one prompt at a
time. By default decoding is greedy, and the budget is 128 tokens. Only a record's first turn is answered, and
stop strings are not applied.

- "tokens/s" is new tokens over the calls' whole time, and "speed-up" is its ratio to generate()'s.
- "after prefill" and "tokens/round" leave out the prefill. transformers makes its first tokens in that step,
  so those are left out too.
- "log-prob" is the target's mean log-probability of the new tokens, at temperature 1 and with no truncation.
- "same text" is the share of greedy answers that equal generate()'s.

--output saves the figures, completions, settings and hardware after each method. Nothing reads it back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from poebridge_kernels.layout import WindowLayout

from .. import backends
from ..config import DraftPolicy
from ..engine.interfaces import EngineConfig
from ..engine.prefixes import Saved
from ..engine.state import DeviceState
from ..models.drafters.lookup import LOOKUP
from ..models.pair import Pair
from ..models.vocabulary import Vocabulary
from . import report
from .decoding import Answer, Decoding, Sampling
from .methods import Method

Case = tuple[list[int], Sampling]  # a prompt's ids, and how to answer it


@dataclass(frozen=True)
class Row:
    """A method's figures over all prompts. A ratio with nothing to divide by is None."""

    label: str
    is_exact: bool
    tokens_per_second: float
    speed_up: float
    decode_tokens_per_second: float | None
    tokens_per_round: float | None
    mean_log_probability: float
    same_as_target: float | None  # the share of the greedy answers


class Comparison:
    """The first method that it runs is the one that all are measured against."""

    def __init__(self, decoding: Decoding, cases: Sequence[Case], seed: int) -> None:
        self._decoding, self._model, self._cases, self._seed = decoding, decoding.model, cases, seed
        self._vocabulary = Vocabulary.of(decoding.model, decoding.tokenizer)
        self._judged: dict[tuple[int, ...], float] = {}
        self.results: list[tuple[Method, Row, list[Answer]]] = []

    def run(self, method: Method, advance: Callable[[], Any]) -> None:
        """`advance` is called after each prompt."""
        self._warm_up(method)
        answers = []
        for index in range(len(self._cases)):
            answers.append(self._answer(method, index))
            advance()
        self.results.append((method, self._row(method, answers), answers))

    def _answer(self, method: Method, index: int) -> Answer:
        ids, sampling = self._cases[index]
        seed = (self._seed + index) % 2**64
        return self._decoding.answer(method, torch.tensor([ids], device=self._model.device), sampling, seed)

    def _warm_up(self, method: Method) -> None:
        """A GPU must meet every graph. The longest goes first, since a larger engine starts with none."""
        lengths = [len(ids) + sampling["max_new_tokens"] for ids, sampling in self._cases]
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        for index in order if self._model.device.type == "cuda" else order[-1:]:
            self._answer(method, index)

    def _row(self, method: Method, answers: list[Answer]) -> Row:
        tokens, decoded = sum(len(a.tokens) for a in answers), sum(a.decoded for a in answers)
        speed, rounds = tokens / sum(a.seconds for a in answers), sum(a.rounds for a in answers)
        _, base, targets = self.results[0] if self.results else (None, None, answers)
        greedy = [i for i, (_, sampling) in enumerate(self._cases) if sampling["temperature"] == 0]
        texts = zip(self._cases, answers, strict=True)
        return Row(
            label=method.label,
            is_exact=method.is_exact,
            tokens_per_second=speed,
            speed_up=speed / base.tokens_per_second if base else 1.0,
            decode_tokens_per_second=decoded / sum(a.decode_seconds for a in answers) if rounds else None,
            tokens_per_round=decoded / rounds if rounds else None,
            mean_log_probability=sum(self._log_probability(ids, a.tokens) for (ids, _), a in texts) / tokens,
            same_as_target=sum(answers[i].tokens == targets[i].tokens for i in greedy) / len(greedy)
            if greedy
            else None,
        )

    def _log_probability(self, prompt: list[int], answer: list[int]) -> float:
        if (key := (len(prompt), *prompt, *answer)) not in self._judged:
            self._judged[key] = log_probability(self._model, self._vocabulary, prompt, answer)
        return self._judged[key]

    def table(self) -> str:
        def cells(name: str, form: str) -> list[str]:
            values = (getattr(row, name) for _, row, _ in self.results)
            return ["" if value is None else form.format(value) for value in values]

        columns = {
            "method": cells("label", "{}"),
            "tokens/s": cells("tokens_per_second", "{:.1f}"),
            "speed-up": cells("speed_up", "{:.2f}x"),
            "after prefill": cells("decode_tokens_per_second", "{:.1f}"),
            "tokens/round": cells("tokens_per_round", "{:.2f}"),
            "log-prob": cells("mean_log_probability", "{:.3f}"),
            "same text": cells("same_as_target", "{:.0%}"),
        }
        return report.markdown({heading: column for heading, column in columns.items() if any(column)})

    def fastest_exact(self) -> tuple[Method, Row]:
        return max((r[:2] for r in self.results if r[0].is_exact), key=lambda r: r[1].tokens_per_second)


@torch.no_grad()
def log_probability(model: Any, vocabulary: Vocabulary, prompt: list[int], answer: list[int]) -> float:
    """Of the answer under the target, at temperature 1 and with no penalty or truncation."""
    pair, rows = Pair(model, LOOKUP, vocabulary, frozenset()), len(answer)
    capacity = len(prompt) + rows
    state = DeviceState(1, capacity, 1, pair.device)
    state.write_texts([0], [prompt])
    state.length[0], state.max_length[0] = len(prompt), capacity
    backend = backends.eager(pair.device)
    config = EngineConfig(1, 1, rows, rows, DraftPolicy(1), backend.name, "auto")
    target = pair.target(config, capacity, backend, None)
    target.admit({0: Saved()})
    target.prefill(state, slice(0, 1), np.array([0]), np.array([len(prompt) - 1]))
    ids, zero = state.length.new_tensor([[prompt[-1], *answer]]), torch.zeros_like(state.length)
    logits = target.score(
        state, ids[:, :-1], WindowLayout(rows, zero, state.length - 1, zero + rows, capacity, rows)
    )
    return float(logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).sum())
