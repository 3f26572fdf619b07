"""A call to `generate()`, read into sequences and what their delivery needs.

transformers itself resolves settings, infers the mask and builds processors and criteria: we enter its
`generate()` with a decoding method of our own. So the contract is that of the installed version.

A wrapper, such as PEFT's, is entered through its own `generate()`, and the call runs inside it. So whatever
the wrapper adds applies: its arguments, the hooks that it sets for the call, and its changes to the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from .. import compat
from ..backends.params import Sampling
from ..config import MAX_BATCH, Options
from ..engine.sequence import Penalties, Sequence, Workload
from ..models.drafters.base import DraftModel
from ..models.fallback import abilities
from . import arguments as supported
from .processors import STOCK_CRITERIA, PaddedProcessors, as_penalties
from .scores import Wanted

# What generate() adds to the model's arguments by itself, and what PEFT's learned prompts read from them.
_PREPARED = ("attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep", "task_ids")


@dataclass(frozen=True)
class Inputs:
    """What the engine gets, and the rest of the call."""

    sequences: list[Sequence]
    workload: Workload
    input_ids: Tensor  # [B, P] on the CPU, left-padded
    device: torch.device  # where the caller's ids were
    criteria: transformers.StoppingCriteriaList  # those beyond the budget and the stop ids
    pad_id: int | None  # follows a finished sequence; None keeps it going until all have finished
    return_dict: bool
    outputs: Wanted | None
    model_arguments: dict[str, Any]  # as generate() prepared them for its first step

    @property
    def has_stock_criteria(self) -> bool:
        return all(type(each) in STOCK_CRITERIA for each in self.criteria)


def unwrap(model: Any) -> Any:
    """Check that `model` can be a target, and take off torch.compile's wrapper."""
    if isinstance(model, DraftModel):
        raise TypeError("model is a drafter: are model and draft_model swapped?")
    if not abilities.is_causal_lm(model := compat.uncompiled(model)):
        raise TypeError(f"model must be a transformers causal LM, not {type(model).__name__}")
    return model


def read_call(
    model: Any,
    input_ids: Any,
    tokenizer: Any,
    options: Options,
    arguments: dict[str, Any],
    decode: Callable[[Inputs], Any] = lambda inputs: inputs,
) -> Any:
    """What the model's generate() returns, with `decode` as its decoding method."""
    arguments = {
        name: x.item() if isinstance(x, np.generic) else x
        for name, x in arguments.items()
        if not supported.says_nothing(model, name, x)
    }
    if input_ids is None:
        input_ids = arguments.pop("inputs", None)
    supported.check_arguments(arguments, supported.added_arguments(model))
    arguments = {name: value for name, value in arguments.items() if name not in supported.REFUSED_ARGUMENTS}
    value = supported.lookup(model, arguments)
    supported.check_values(value)
    _check_prompts(model, input_ids, arguments.get("attention_mask"))
    _check_batch(len(input_ids) * (value("num_return_sequences") or 1))

    if value("temperature") == 0:
        arguments.update(do_sample=False, temperature=None)
    for name in ("temperature", "repetition_penalty"):  # transformers takes floats only
        if isinstance(arguments.get(name), int):
            arguments[name] = float(arguments[name])
    if value("stop_strings") is not None:  # generate() would withhold the tokenizer from a custom method
        criteria = with_stop_strings(arguments.get("stopping_criteria"), value("stop_strings"), tokenizer)
        arguments.update(stop_strings=None, stopping_criteria=criteria)

    faults: list[BaseException] = []

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        prepared = (logits_processor, stopping_criteria, generation_config, model_kwargs)
        try:
            return decode(read_prepared(model, input_ids, *prepared, options))
        except BaseException as fault:  # PEFT would leave its hooks in place, so it must not see this
            faults.append(fault)

    try:  # not `model.generate`, which the caller may have pointed at us
        return type(model).generate(model, input_ids, custom_generate=method, **arguments)
    finally:
        if faults:
            raise faults.pop()


def with_stop_strings(criteria: Any, strings: Any, tokenizer: Any) -> transformers.StoppingCriteriaList:
    """As in generate(), a criterion of the caller's takes the place of one that a setting would make."""
    if tokenizer is None:
        raise ValueError("stop_strings needs the tokenizer argument of fast_generate() or poe_bridge()")
    criteria = transformers.StoppingCriteriaList(criteria or ())
    if not any(type(each) is transformers.StopStringCriteria for each in criteria):
        criteria.append(transformers.StopStringCriteria(tokenizer, strings))
    return criteria


def read_prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: transformers.GenerationConfig,
    model_kwargs: dict[str, Any],
    options: Options,
) -> Inputs:
    """Read what generate() hands to a decoding method."""
    supported.check_values(lambda name: getattr(config, name, None))
    supported.check_extra_entries(config, model.generation_config)
    mask = model_kwargs.get("attention_mask")
    _check_prompts(model, input_ids, mask)
    _check_batch(len(input_ids))
    ids = input_ids.to("cpu", torch.int64)
    mask = torch.ones_like(ids) if mask is None else mask.to(ids)
    lengths, width = mask.sum(1), ids.shape[1]
    _check_model_arguments(model, model_kwargs, mask)

    limit = min(
        (int(c.max_length) for c in stopping_criteria if type(c) is transformers.MaxLengthCriteria),
        default=stopping_criteria.max_length,
    )
    if limit is None or limit <= width:
        raise ValueError(
            f"max_length={limit} leaves no room after a prompt of {width} tokens; set max_new_tokens"
        )
    positions = abilities.position_limit(model)
    if positions is not None and int(lengths.max()) + limit - width > positions:
        raise ValueError(
            f"a prompt of {int(lengths.max())} tokens and max_new_tokens={limit - width} pass the target's "
            f"{positions} positions: shorten the prompt, or lower max_new_tokens or max_length"
        )

    sampled = bool(config.do_sample)
    temperature = (1.0 if config.temperature is None else config.temperature) if sampled else 0.0
    top_k = config.top_k or 0 if sampled else 0
    top_p = config.top_p if sampled and config.top_p is not None else 1.0
    min_p = config.min_p if sampled else None
    # generate() ends the list with these, each if it is on. The kernels take their place.
    warpers = (sampled and temperature != 1) + (top_k != 0) + (top_p < 1) + (min_p is not None)
    first_warper = len(logits_processor) - warpers - (config.renormalize_logits is True)
    processors, outputs = list(logits_processor)[:first_warper], None
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        last = transformers.LogitsProcessorList(logits_processor[first_warper:])
        outputs = Wanted(bool(config.output_scores), bool(config.output_logits), last)
    penalties = as_penalties(processors, width, width - lengths, config.repetition_penalty)

    stops = [c for c in stopping_criteria if type(c) is transformers.EosTokenCriteria]
    others = [
        c for c in stopping_criteria if c not in stops and type(c) is not transformers.MaxLengthCriteria
    ]
    stop_ids = tuple(i for c in stops for i in c.eos_token_id.flatten().tolist())
    pads = any(hasattr(c, "eos_token_id") for c in stopping_criteria)
    pad_id = next(i for i in (compat.pad_id(config), *stop_ids, 0) if i is not None) if pads else None
    criteria, uncaptured = transformers.StoppingCriteriaList(others), None
    if penalties is None:
        listed = transformers.LogitsProcessorList(processors)
        uncaptured = PaddedProcessors(listed, input_ids.long(), pad_id or 0, stop_ids, criteria)
    seed, ladder, budget = seed_of(options, temperature), options.temperatures(temperature), limit - width
    sampling = Sampling(ladder, options.mixture_weight, temperature, top_k, top_p, min_p or 0.0)
    sequences = [
        Sequence(text[width - length :], budget, sampling, seed, row, stop_ids, penalties or Penalties())
        for row, (text, length) in enumerate(zip(ids.tolist(), lengths.tolist(), strict=True))
    ]
    workload = Workload.of(sequences, options, uncaptured, keeps_logits=outputs is not None)
    return_dict = bool(config.return_dict_in_generate)
    return Inputs(
        sequences, workload, ids, input_ids.device, criteria, pad_id, return_dict, outputs, model_kwargs
    )


def seed_of(options: Options, temperature: float) -> int:
    """Like generate(), greedy decoding leaves the global generator alone."""
    if options.seed is not None:
        return options.seed
    return int(torch.randint(2**63 - 1, (), device="cpu")) if temperature > 0 else 0


def _check_batch(size: int) -> None:
    if size > MAX_BATCH:
        raise ValueError(
            f"input_ids and num_return_sequences make a batch of {size}; the limit is {MAX_BATCH}"
        )


def _check_prompts(model: Any, ids: Any, mask: Any) -> None:
    if not isinstance(ids, Tensor):
        hint = "; pass a tokenizer's output as **inputs" if hasattr(ids, "keys") else ""
        raise TypeError(f"input_ids must be a tensor [batch, length], not {type(ids).__name__}{hint}")
    if ids.numel() == 0:
        raise ValueError("input_ids is empty: a prompt needs at least one token")
    if ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"input_ids must be integers of shape [batch, length], not {ids.dtype} {list(ids.shape)}"
        )
    size = model.config.get_text_config().vocab_size
    if len(outside := ids[(ids < 0) | (ids >= size)]):
        raise ValueError(f"input_ids holds {int(outside[0])}, but the target's ids run from 0 to {size - 1}")
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"attention_mask must be a tensor of zeros and ones, shaped as input_ids: {list(ids.shape)}"
        )
    if not mask.any(1).all():
        raise ValueError(f"attention_mask leaves prompt {int(mask.any(1).byte().argmin())} empty")
    if (mask.long().diff() < 0).any():
        raise ValueError(
            "attention_mask shows right padding or a gap: set tokenizer.padding_side = 'left' "
            "(if you passed no mask, it was inferred from pad_token_id: pass one)"
        )


def _check_model_arguments(model: Any, arguments: dict[str, Any], mask: Tensor) -> None:
    for name, value in arguments.items():
        if isinstance(value, transformers.Cache):
            unsupported = compat.is_callers_cache(value)
        elif name == "position_ids" and value is not None:
            unsupported = value.shape[-2:] == mask.shape and ((value.cpu() - mask.cumsum(1) + 1) * mask).any()
        else:
            unsupported = not (
                name in _PREPARED or value is None or supported.says_nothing(model, name, value)
            )
        if unsupported:
            raise supported.refusal(name)
