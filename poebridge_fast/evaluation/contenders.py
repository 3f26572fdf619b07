"""The ways of decoding that `poebridge compare` sets side by side: transformers' own, and ours.

transformers runs generate() alone, and then assisted generation if the drafter is causal or plain DFlash. It
also runs its own lossy mode, with `assistant_ensemble_weight` at 1 - w for each w. With no drafter it runs
its prompt lookup, and the bridge is left out. A quantised model uses our matmuls there too.

We run plain decoding, exact decoding for each --tree-size, and the bridge for each --mixture-weight and size.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import compat
from ..baselines import autoregressive_generate
from ..hf.generation import fast_generate
from ..models.drafters.base import DraftModel
from ..models.families import cache_argument
from ..models.quantized import float_weights

Sampling = dict[str, Any]  # generate()'s arguments; a temperature of 0 is greedy
THEIR_LOOKUP = 10  # tokens, as in the examples of transformers' docs
_DFLASH_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "rope_parameters",
    "layer_types",
)


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    seconds: float  # the whole call's
    # Without the prefill. transformers' first step is also its prefill, so it is left out with its tokens.
    decoded: int
    rounds: int
    decode_seconds: float


@dataclass(frozen=True)
class Contender:
    label: str
    answer: Callable[[Tensor, Sampling, int], Answer]  # given a prompt [1, n], the sampling and a seed
    is_exact: bool = True
    is_ours: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)  # of `fast_generate`; none for plain decoding


def contenders(
    model: Any, tokenizer: Any, draft: DraftModel | None, grid: Sequence[dict[str, Any]]
) -> Iterator[Contender]:
    """generate() comes first. `grid` holds `fast_generate`'s options, with w and the tree's size in each."""
    yield Contender("generate()", partial(_theirs, model))
    if draft is None:
        if cache_argument(model) is not None:  # or else transformers' lookup gives a wrong text
            yield Contender("prompt lookup", partial(_theirs, model, prompt_lookup_num_tokens=THEIR_LOOKUP))
    elif (assistance := _assistance(model, tokenizer, draft)) is not None:
        yield Contender("assisted generation", partial(_theirs, model, **assistance))
        weights = dict.fromkeys(w for options in grid if 0 < (w := options["mixture_weight"]) < 1)
        for weight in weights if "assistant_ensemble_weight" in compat.GENERATION_SETTINGS else ():
            answer = partial(_theirs, model, **assistance, assistant_ensemble_weight=1 - weight)
            yield Contender(f"assisted, assistant_ensemble_weight={1 - weight:g}", answer, is_exact=False)
    backend = grid[0].get("backend", "auto")
    plain = partial(autoregressive_generate, model, tokenizer=tokenizer, backend=backend)
    yield Contender("plain decoding", partial(_ours, plain), is_ours=True)
    for options in grid:
        weight, size = options["mixture_weight"], options["tree_size"]
        label = f"{f'bridge, w={weight:g}' if weight else 'exact'}, {f'tree={size}' if size else 'windows'}"
        generate = partial(fast_generate, model, draft_model=draft, tokenizer=tokenizer, **options)
        yield Contender(label, partial(_ours, generate), weight == 0, True, options)


def dflash_assistant(draft: DraftModel) -> Any:
    """A plain DFlash drafter's weights in transformers' own class for them."""
    ours, shape = draft.model.config, draft.model.shape
    config = transformers.MuseGlimmerAssistantConfig(
        block_size=shape.block_size,
        mask_token_id=shape.mask_id,
        target_layer_ids=list(shape.target_layers),
        **{name: getattr(ours, name) for name in _DFLASH_SIZES},
    )
    with draft.device:
        assistant = compat.from_config(transformers.MuseGlimmerAssistantModel, config, draft.dtype)
    renamed = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    weights = {renamed.get(name, name): x.detach().to(draft.dtype) for name, x in float_weights(draft.model)}
    assistant.load_state_dict(weights, assign=True)
    return assistant.eval()


def _assistance(model: Any, tokenizer: Any, draft: DraftModel) -> dict[str, Any] | None:
    """generate()'s arguments for this drafter; None if it takes no such drafter."""
    if draft.kind == "block" and draft.model.is_plain and hasattr(transformers, "MuseGlimmerAssistantModel"):
        return {"assistant_model": dflash_assistant(draft), "speculation_type": "dflash"}
    if draft.kind != "causal":
        return None
    if len({each.config.get_text_config().vocab_size for each in (model, draft.model)}) == 1:
        return {"assistant_model": draft.model}
    return {"assistant_model": draft.model, "tokenizer": tokenizer, "assistant_tokenizer": draft.tokenizer}


def _ours(generate: Callable[..., Any], prompt: Tensor, sampling: Sampling, seed: int) -> Answer:
    began = time.perf_counter()
    out = generate(prompt, **_arguments(prompt, sampling), seed=seed, return_dict_in_generate=True)
    tokens, stats = out.sequences[0, prompt.shape[1] :].tolist(), out.stats
    return Answer(
        tokens, time.perf_counter() - began, len(tokens), stats.sequence_rounds, stats.decode_seconds
    )


def _theirs(model: Any, prompt: Tensor, sampling: Sampling, seed: int, **more: Any) -> Answer:
    torch.manual_seed(seed)
    clock, began = _StepClock(), time.perf_counter()
    out = model.generate(prompt, **_arguments(prompt, sampling), **more, streamer=clock)
    tokens, ended = out[0, prompt.shape[1] :].tolist(), time.perf_counter()
    return Answer(
        tokens, ended - began, len(tokens) - clock.first_tokens, clock.steps - 1, ended - clock.first_ended
    )


def _arguments(prompt: Tensor, sampling: Sampling) -> dict[str, Any]:
    arguments = sampling | {"attention_mask": torch.ones_like(prompt), "num_return_sequences": 1}
    if sampling["temperature"] == 0:
        return arguments | {"do_sample": False} | dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
    return arguments


class _StepClock:
    """A streamer. generate() gives it the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.steps, self.first_tokens, self.first_ended = -1, 0, 0.0

    def put(self, tokens: Tensor) -> None:
        self.steps += 1
        if self.steps == 1:
            self.first_tokens, self.first_ended = tokens.numel(), time.perf_counter()

    def end(self) -> None:
        """Nothing waits for it."""
