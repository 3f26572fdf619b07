"""A batcher for a transformers model. A sequence goes through generate() only if it needs something there."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..compat import GENERATION_DEFAULTS
from ..config import Options
from ..engine.sequence import Penalties, Sequence, Workload
from ..host import engine_cache
from ..host.batcher import Batcher, Prepared, Sizes
from ..models.drafters.base import DraftModel
from ..models.families.borrowing import device_of
from ..models.pair import Pair
from . import arguments, call
from .fallbacks import plan_call
from .inputs import read_call
from .processors import PaddedProcessors


@contextlib.contextmanager
def batching(
    model: Any, draft: DraftModel, tokenizer: Any, options: Options, sizes: Sizes
) -> Iterator[Batcher]:
    """For this thread alone. `options` are those that most sequences will have."""
    workload = Workload(options, sizes.slots, 1, 1, sizes.max_new_tokens)
    with (
        call.explaining_memory(model, workload),
        engine_cache.opened(model, draft, tokenizer, workload) as cache,
    ):
        yield (batcher := Batcher(draft, cache, sizes, _Preparer(model, draft, tokenizer, cache.pair)))
        batcher.close()


class _Preparer:
    """It adds generate()'s own steps, and the config's uncaptured processors and stopping criteria."""

    def __init__(self, model: Any, draft: DraftModel, tokenizer: Any, pair: Pair) -> None:
        self._model, self._draft, self._tokenizer, self._pair = model, draft, tokenizer, pair
        value, names = arguments.lookup(model, {}), (*arguments.UNCAPTURED, "max_time", "stop_strings")
        self._config_asks = any(value(name) not in (None, GENERATION_DEFAULTS.get(name)) for name in names)

    def __call__(self, sequence: Sequence, options: Options, is_traced: bool, is_unserved: bool) -> Prepared:
        is_alone = is_unserved or self._pair.target_route.one_token is not None
        if is_alone and sequence.scores_prompt:
            raise ValueError("this prompt cannot be scored, since only generate()'s own steps run the target")
        if not (is_alone or self._config_asks):
            return Prepared(sequence)
        ids, own = torch.tensor([sequence.prompt], device=device_of(self._model)), sequence.penalties
        given = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": sequence.max_new_tokens,
            "min_new_tokens": own.min_new_tokens,
            "repetition_penalty": own.repetition,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "do_sample": False,  # the sequence has its own sampling settings
            "top_k": None,
        }
        inputs = read_call(self._model, ids, self._tokenizer, options, given)
        processors = inputs.workload.processors
        if isinstance(processors, PaddedProcessors):  # they include generate()'s penalties
            ours = Penalties(biases=own.biases, presence=own.presence, frequency=own.frequency)
            sequence = replace(sequence, penalties=ours)
            processors = replace(processors, stop_ids=sequence.stop_ids)
        inputs = replace(inputs, sequences=[sequence], workload=Workload.of([sequence], options, processors))
        plan = None
        if is_alone or processors is not None:
            plan = plan_call(self._model, self._pair, self._draft, inputs, is_traced=is_traced)

        def stops(made: list[int]) -> bool:
            return bool(inputs.criteria(torch.tensor([sequence.prompt + made]), None).any())

        return Prepared(sequence, plan, stops if inputs.criteria else None)
