"""Running a `Method` on loaded models, and the methods that `poebridge compare` sets side by side.

There, transformers runs generate() alone, and then assisted generation if the drafter is causal or plain
DFlash. It also runs its own lossy mode, with `assistant_ensemble_weight` at 1 - w for each w. With no drafter
it runs its prompt lookup, and the bridge is left out. A quantised model uses our matmuls there too.

We run plain decoding, exact decoding for each --tree-size, and the bridge for each --mixture-weight and size.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import compat
from ..baselines import autoregressive_generate, diffusion_generate
from ..config import Options
from ..hf.call import take_options
from ..hf.generation import fast_generate
from ..models.drafters.base import DraftModel
from ..models.fallback.abilities import cache_argument
from ..models.weights.modules import float_weights
from .methods import Method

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


class Decoding:
    def __init__(self, model: Any, tokenizer: Any, draft: DraftModel) -> None:
        self.model, self.tokenizer, self._draft = model, tokenizer, draft

    def methods(self, grid: Sequence[dict[str, Any]]) -> Iterator[Method]:
        """generate() comes first, and the `grid` last. Its points are `fast_generate`'s options, with w."""
        exact = Options(mixture_weight=0, backend=grid[0].get("backend", "auto"))
        yield Method("generate", exact, label="generate()")
        if self._assistance is not None:
            label = "assisted generation" if self._draft.is_model else "prompt lookup"
            yield Method("assisted", exact, label=label)
            weights = dict.fromkeys(w for point in grid if 0 < (w := point["mixture_weight"]) < 1)
            for weight in weights if "assistant_ensemble_weight" in compat.GENERATION_SETTINGS else ():
                label = f"assisted, assistant_ensemble_weight={1 - weight:g}"
                yield Method("assisted", Options(mixture_weight=weight), label=label)
        yield Method("target", exact, label="plain decoding")
        for point in grid:
            options, weight = take_options(self.model, self._draft, dict(point)), point["mixture_weight"]
            shape = f"tree={options.tree_size}" if options.tree_size else "windows"
            label = f"{f'bridge, w={weight:g}' if weight else 'exact'}, {shape}"
            yield Method("bridge" if weight else "speculative", options, label=label)

    def function(self, method: Method) -> Callable[..., Any]:
        """It takes a batch of prompts and generate()'s arguments. One of ours takes a `seed` too."""
        options, ours = method.options, {"tokenizer": self.tokenizer, "backend": method.options.backend}
        match method.name:
            case "generate":
                return self.model.generate
            case "assisted":
                lossy = {} if method.is_exact else {"assistant_ensemble_weight": 1 - options.mixture_weight}
                return partial(self.model.generate, **self._assistance or {}, **lossy)
            case "target":
                return partial(autoregressive_generate, self.model, **ours)
            case "drafter":
                return partial(
                    diffusion_generate,
                    self.model,
                    draft_model=self._draft,
                    tokens_per_step=method.tokens_per_step,
                    max_lookahead=options.max_lookahead,
                    **ours,
                )
        return partial(fast_generate, self.model, draft_model=self._draft, **asdict(options) | ours)

    def answer(self, method: Method, prompt: Tensor, sampling: Sampling, seed: int) -> Answer:
        """Timed, for a prompt [1, n]."""
        return (_ours if method.is_ours else _theirs)(self.function(method), prompt, sampling, seed)

    @cached_property
    def _assistance(self) -> dict[str, Any] | None:
        """generate()'s arguments for this drafter; None if it takes no such drafter."""
        model, draft = self.model, self._draft
        if not draft.is_model:  # without a cache, transformers' lookup gives a wrong text
            return None if cache_argument(model) is None else {"prompt_lookup_num_tokens": THEIR_LOOKUP}
        if (
            draft.kind == "block"
            and draft.model.is_plain
            and hasattr(transformers, "MuseGlimmerAssistantModel")
        ):
            return {"assistant_model": dflash_assistant(draft), "speculation_type": "dflash"}
        if draft.kind != "causal":
            return None
        if len({each.config.get_text_config().vocab_size for each in (model, draft.model)}) == 1:
            return {"assistant_model": draft.model}
        return {
            "assistant_model": draft.model,
            "tokenizer": self.tokenizer,
            "assistant_tokenizer": draft.tokenizer,
        }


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


def _ours(generate: Callable[..., Any], prompt: Tensor, sampling: Sampling, seed: int) -> Answer:
    began = time.perf_counter()
    out = generate(prompt, **_arguments(prompt, sampling), seed=seed, return_dict_in_generate=True)
    tokens, stats = out.sequences[0, prompt.shape[1] :].tolist(), out.stats
    return Answer(
        tokens, time.perf_counter() - began, len(tokens), stats.sequence_rounds, stats.decode_seconds
    )


def _theirs(generate: Callable[..., Any], prompt: Tensor, sampling: Sampling, seed: int) -> Answer:
    torch.manual_seed(seed)
    clock, began = _StepClock(), time.perf_counter()
    out = generate(prompt, **_arguments(prompt, sampling), streamer=clock)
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
