"""Which of `generate()`'s settings are supported. The others are refused by name.

A refused setting passes at its default, and at the values in `_NEUTRAL`. Our own arguments are keywords only,
and raise if a generation config holds them. docs/generate-arguments.md lists the main differences from
generate(). These are the smaller ones:

- Tokens that tie at the `top_p` cut all stay in.
- `repetition_penalty` ignores padding, as in transformers 5.27. Under 5.17, which penalises padding, we do so
  only beside an uncaptured processor.
- A left-padded prompt gets the result of that prompt alone, even in a family whose result depends on padding,
  such as BART, RWKV or a learned prompt. A gap in the attention mask raises.
- An unknown keyword raises TypeError, not ValueError. Only `input_ids` and `generation_config` are
  positional.
- `stop_strings` without a `tokenizer` use the one that is saved with the model.
- The streamer is ended after an error.
- Scores and logits are zeros once a sequence has ended.
- NaN, +inf or no finite logit, in a row inside any candidate's chunk, raises a RuntimeError that names the
  model. Later rows are ignored, so a float16 target may overflow on a draft that it rejects. A tree that
  sizes itself ignores the drafter's broken rows.
"""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from .. import checks
from ..compat import GENERATION_DEFAULTS
from ..compat import GENERATION_SETTINGS as NAMES
from ..config import OPTIONS, SAMPLING, check_settings

IN_GRAPH = (
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "do_sample", "temperature", "top_k",
    "top_p", "min_p", "repetition_penalty", "suppress_tokens", "eos_token_id", "num_return_sequences",
)  # fmt: skip
UNCAPTURED = (
    "bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty",
    "exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size",
    "remove_invalid_values", "sequence_bias",
)  # fmt: skip
ON_HOST = (
    "max_time",
    "stop_strings",
    "pad_token_id",
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
)
WITHOUT_EFFECT = (
    "bos_token_id",
    "decoder_start_token_id",
    "early_stopping",  # only a search with several beams reads this, and the next
    "length_penalty",
    "renormalize_logits",
    "use_cache",
    "transformers_version",
)
# These choose transformers' drafts, which never changes the tokens. Of them, only the first steers ours.
DRAFTING = (
    "prompt_lookup_num_tokens", "max_matching_ngram_size", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind",
    "target_lookbehind",
)  # fmt: skip
ARGUMENTS = (
    "attention_mask", "generation_config", "logits_processor", "stopping_criteria",
    "prefix_allowed_tokens_fn",
)  # fmt: skip
REFUSED_ARGUMENTS = (
    "cache", "custom_generate", "inputs_embeds",
    "negative_prompt_attention_mask", "negative_prompt_ids", "past_key_values", "position_ids", "synced_gpus",
    "token_type_ids", "trust_remote_code", "mm_token_type_ids", "pixel_values", "pixel_values_videos",
    "image_grid_thw", "video_grid_thw", "image_sizes", "input_features",
)  # fmt: skip
PEFT_ARGUMENTS = ("adapter_names", "alora_offsets", "task_ids")

REFUSED = tuple(
    name for name in NAMES if name not in IN_GRAPH + UNCAPTURED + ON_HOST + WITHOUT_EFFECT + DRAFTING
)
# Values beside the default that leave the tokens as they are; generate() itself drops "hybrid".
_NEUTRAL = {"guidance_scale": (1,), "cache_implementation": ("dynamic", "hybrid"), "disable_compile": (True,)}
_OURS = (*OPTIONS, "draft_model", "assistant_model", "streamer", "tokenizer", "trace")
_CHECKS: dict[str, tuple[Any, ...]] = {  # beside those in `SAMPLING`
    "max_length": (checks.integer, 1),
    "min_length": (checks.integer, 0),
    "num_return_sequences": (checks.integer, 1),
    "no_repeat_ngram_size": (checks.integer, 0),
    "do_sample": (checks.choice, (True, False)),
    "max_time": (checks.number, 0),
    "eos_token_id": (checks.token_ids, True),
    "pad_token_id": (checks.token_ids, True),
    "suppress_tokens": (checks.token_ids, False),
    "begin_suppress_tokens": (checks.token_ids, False),
}

Lookup = Callable[[str], Any]


def lookup(model: Any, arguments: Mapping[str, Any]) -> Lookup:
    """generate()'s precedence: keyword, passed config, the model's config, global default."""
    passed = arguments.get("generation_config")
    if passed is not None and not isinstance(passed, GenerationConfig):
        raise TypeError(f"generation_config must be a GenerationConfig, not {type(passed).__name__}")

    def value(name: str) -> Any:
        if name in arguments:
            return arguments[name]
        found = (getattr(config, name, None) for config in (passed, model.generation_config))
        return next((v for v in found if v is not None), GENERATION_DEFAULTS.get(name))

    return value


def added_arguments(model: Any) -> Collection[str]:
    """The keywords that the generate() of a wrapper or subclass takes beyond transformers' own."""
    if (generate := type(model).generate) is GenerationMixin.generate:
        return ()
    own, stock = (inspect.signature(each).parameters for each in (generate, GenerationMixin.generate))
    return {*own.keys() - stock.keys(), *(PEFT_ARGUMENTS if hasattr(model, "peft_config") else ())}


def check_arguments(arguments: Mapping[str, Any], added: Collection[str] = ()) -> None:
    for name, value in arguments.items():
        if name in REFUSED_ARGUMENTS:
            if value is not None and value is not False:
                raise refusal(name)
        elif name in ("logits_processor", "stopping_criteria") and value is not None:
            checks.functions(name, value)
        elif name not in (*NAMES, *ARGUMENTS, *added):
            raise TypeError(f"unknown argument {name!r}{_hint(name)}")


def refusal(name: str) -> ValueError:
    """For an argument of the model's."""
    if name in ("cache", "past_key_values"):
        return ValueError(
            "a cache (past_key_values) is not supported by PoE-Bridge decoding; with reuse_prefix=True, "
            "a call reads only what follows the last call's text"
        )
    return ValueError(f"{name} is not supported by PoE-Bridge decoding, which takes text as input_ids alone")


def says_nothing(model: Any, name: str, value: Any) -> bool:
    """Whether it is what an image-text model's processor, or generate(), adds to a prompt of text alone."""
    if name == "mm_encoder_outputs":
        return not value
    marks_images = name == "mm_token_type_ids" or (
        name == "token_type_ids" and model.config.model_type.startswith("gemma3")
    )
    return marks_images and isinstance(value, Tensor) and not value.any()


def check_extra_entries(config: GenerationConfig, models_own: GenerationConfig) -> None:
    """A config takes any name. A checkpoint's may hold notes for other tools, but ours and typos raise."""
    for name in vars(config):
        if name.startswith("_") or name in NAMES:
            continue
        if name in _OURS:
            raise ValueError(f"{name} is not read from a generation_config: pass it as a keyword")
        if _hint(name) or not hasattr(models_own, name):
            raise ValueError(f"generation_config has an unknown setting {name!r}{_hint(name)}")


def _hint(name: str) -> str:
    if name == "verifier_model":
        return "; the target is the first argument"
    if name == "quantize":
        return "; pass it to load_target or load_draft_model"
    known = [known for known in (*NAMES, *ARGUMENTS, *_OURS) if name not in _OURS]
    close = difflib.get_close_matches(name, known, 1, 0.8) or [k for k in known if k.startswith(f"{name}_")]
    return f"; did you mean {close[0]!r}?" if close else ""


def check_values(value: Lookup) -> None:
    for name in REFUSED:
        default = GENERATION_DEFAULTS.get(name)
        neutral = (None, default, *_NEUTRAL.get(name, ()), *([False] if default is None else []))
        if value(name) not in neutral:
            raise ValueError(
                f"{name}={value(name)!r} is not supported by PoE-Bridge decoding; pass {name}={default!r}"
            )
    for name, (check, *bounds) in _CHECKS.items():
        if value(name) is not None:
            check(name, value(name), *bounds)
    check_settings(**{name: value(name) for name in SAMPLING if value(name) is not None})
