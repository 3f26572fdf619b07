"""What the target's generation config adds to a sequence that is made without generate()."""

from dataclasses import dataclass
from typing import Any

import torch

from ..backends.params import Sampling
from ..config import Options
from ..engine.sequence import Penalties, Sequence
from . import arguments
from .inputs import seed_of


@dataclass(frozen=True)
class Defaults:
    """The config's values, over transformers' own. A batcher applies its other processors and criteria."""

    do_sample: bool
    temperature: float  # whether or not it samples, like the next three
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    min_new_tokens: int | None
    min_length: int  # with the prompt. It counts only where `min_new_tokens` is None
    suppressed: tuple[int, ...]
    stop_ids: tuple[int, ...]

    @classmethod
    def of(cls, model: Any, **over: Any) -> "Defaults":
        """A config with an unsupported setting raises, as in `fast_generate`."""
        arguments.check_values(value := arguments.lookup(model, over))
        arguments.check_extra_entries(model.generation_config, model.generation_config)
        return cls(
            do_sample=bool(value("do_sample")),
            temperature=value("temperature"),
            top_k=value("top_k"),
            top_p=value("top_p"),
            min_p=value("min_p") or 0.0,
            repetition_penalty=value("repetition_penalty"),
            min_new_tokens=value("min_new_tokens"),
            min_length=value("min_length"),
            suppressed=_ids(value("suppress_tokens")),
            stop_ids=_ids(value("eos_token_id")),
        )

    def sequence(self, prompt: list[int], max_new_tokens: int, options: Options) -> Sequence:
        """As `fast_generate` would make it. Lay a request's values over these with `dataclasses.replace`."""
        temperature = float(self.temperature) if self.do_sample else 0.0
        truncation = (self.top_k, self.top_p, self.min_p) if temperature > 0 else (0, 1.0, 0.0)
        sampling = Sampling(
            options.temperatures(temperature), options.mixture_weight, temperature, *truncation
        )
        least = self.min_length - len(prompt) if self.min_new_tokens is None else self.min_new_tokens
        ending = (least, self.stop_ids) if least > 0 and self.stop_ids else (0, ())
        penalties = Penalties(float(self.repetition_penalty), self.suppressed, *ending)
        seed = seed_of(options, temperature)
        return Sequence(prompt, max_new_tokens, sampling, seed, 0, self.stop_ids, penalties)


def _ids(ids: Any) -> tuple[int, ...]:
    return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())
