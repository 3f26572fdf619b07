"""The fields of a request or a record: which are honoured, and which are refused. Any other changes nothing.

The names are those of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, Ollama and transformers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import checks
from ..config import OPTIONS
from .settings import NAMES, OPEN_BUDGET, Settings


class Field(NamedTuple):
    setting: str | None  # the one that it gives; None if it is refused
    neutral: tuple[Any, ...] = ()  # values at which it changes nothing, and is passed over


def _each(names: str, setting: str | None, *neutral: Any) -> dict[str, Field]:
    """An empty string or list is neutral too, in a field that is refused or has some neutral value."""
    blanks: tuple[Any, ...] = ("", []) if setting is None or neutral else ()
    return dict.fromkeys(names.split(), Field(setting, (*neutral, *blanks)))


TEMPLATE = "chat_template_kwargs"
# Where two fields give one setting, the first here counts. Stop strings and the template's arguments add up.
FIELDS: dict[str, Field] = {
    **{name: Field(name) for name in NAMES},
    **_each("max_completion_tokens max_output_tokens max_tokens", "max_new_tokens"),
    **_each("num_predict n_predict max_tokens_to_sample", "max_new_tokens"),
    **_each("min_tokens", "min_new_tokens"),
    **_each("seed random_seed sampling_seed", "seed", -1),
    **_each("presence_penalty", "presence_penalty", 0),
    **_each("frequency_penalty", "frequency_penalty", 0),
    **_each("logit_bias", "logit_bias", {}),
    **_each("stop_sequences stop_strings", "stop"),
    **_each("stop_token_ids", "stop_token_ids", {}),
    **_each("ignore_eos", "ignore_eos", False),
    **_each("system", "system_prompt"),
    **_each("tools documents reasoning_effort enable_thinking", TEMPLATE, []),  # each is an argument of it
    **_each("response_format", "response_format", {"type": "text"}),
    **_each("guided_regex regex guided_choice guided_json structured_outputs", "response_format", {}),
    **_each("thinking_budget thinking_token_budget max_thinking_tokens", "thinking_budget", -1),
    **_each("thinking_budget_tokens reasoning_budget reasoning_budget_tokens", "thinking_budget", -1),
    **_each("tool_choice", "tool_choice", "auto"),
    **_each("parallel_tool_calls", "parallel_tool_calls", True),
    # The server reads these itself. A record has one answer, on the command's own engine.
    **_each("n best_of", None, 1),
    **_each("logprobs top_logprobs echo continue_final_message", None, False),
    **_each("add_generation_prompt", None, True),
    **_each(" ".join(name for name in OPTIONS if name != "seed"), None),
    # Other ways to choose tokens.
    **_each("num_beams num_return_sequences typical_p tfs_z repeat_penalty length_penalty", None, 1),
    **_each("use_beam_search mirostat mirostat_mode top_a dry_multiplier xtc_probability", None, 0),
    **_each("dynatemp_range no_repeat_ngram_size epsilon_cutoff eta_cutoff penalty_alpha", None, 0),
    **_each("top_n_sigma", None, 0, -1),
    **_each("samplers logits_processors custom_logit_processor", None),
    **_each("allowed_token_ids bad_words bad_words_ids suppress_tokens sequence_bias", None, {}),
    # Other ways to shape an answer.
    **_each("guided_grammar grammar ebnf json_schema structural_tag format output_format functions", None),
    **_each("output_config", None, {}),
    **_each("function_call", None, "auto"),
    **_each("verbosity", None, "medium"),
    # Other ways to end one, or its thought.
    **_each("stop_regex eos_token_id max_time", None),
    **_each("include_stop_str_in_output no_stop_trim n_indent t_max_predict_ms", None, 0),
    **_each("reasoning thinking think", None),
    # Other prompts, models and outputs.
    **_each("chat_template template suffix input_prefix input_suffix prompt_embeds input_embeds", None),
    **_each("truncate_prompt_tokens add_special_tokens lora lora_path prompt_logprobs", None),
    **_each("images image_data audio audio_data video_data web_search_options mcp_servers", None),
    **_each("raw n_probs return_logprob", None, 0),
    **_each("skip_special_tokens", None, 1),
    **_each("modalities", None, ["text"]),
}
# What to use in place of a refused field. None means quite the same: `repeat_penalty` sees only 64 tokens.
_INSTEAD = {
    "repeat_penalty": '"repetition_penalty", which counts the whole text and not only its last tokens',
    **dict.fromkeys(("json_schema", "format", "output_format"), '"response_format"'),
    **dict.fromkeys(("reasoning", "thinking", "think"), '"reasoning_effort" or "thinking_budget"'),
    "suppress_tokens": '"logit_bias"',
    "eos_token_id": '"stop_token_ids"',
    "functions": '"tools"',
    "function_call": '"tool_choice"',
}
_GROUPS = ("options", "sampling_params", "parameters", "extra_body")  # where other APIs keep their settings


def flattened(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, and with the settings of a group such as Ollama's "options" at the top."""
    flat = {name: value for name, value in fields.items() if value is not None}
    for name in _GROUPS:
        if isinstance(group := flat.get(name), dict) and (known := group.keys() & FIELDS.keys()):
            flat = {key: x for key, x in group.items() if key in known and x is not None} | flat
            if len(known) == len(group):
                del flat[name]
    return flat


def refused(fields: Mapping[str, Any]) -> list[str]:
    """Those that would change the answer, but are not implemented."""
    rules = ((name, FIELDS[name], value) for name, value in fields.items() if name in FIELDS)
    return [name for name, rule, value in rules if rule.setting is None and value not in rule.neutral]


def remedy(name: str) -> str:
    """For a field that is refused."""
    return f"leave it out, or use {_INSTEAD[name]}" if name in _INSTEAD else "leave it out"


def read(fields: Mapping[str, Any], origin: str) -> Settings:
    """The settings that these fields give. `origin` names their request or record in an error."""
    found: dict[str, Any] = {}
    for name, (setting, neutral) in FIELDS.items():
        if setting is None or name not in fields or fields[name] in neutral:
            continue
        try:
            value = getattr(Settings(**{setting: _respelt(name, setting, fields[name])}), setting)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f'{origin}: "{name}" {str(error).removeprefix(setting).strip()}') from error
        if setting == "stop":
            found[setting] = found.get(setting, []) + value
        elif setting == TEMPLATE:
            found[setting] = value | found.get(setting, {})
        elif setting == "response_format" and found.get(setting, value) != value:
            raise ValueError(f'{origin}: "{name}" and another field both give the answer a shape: keep one')
        else:
            found.setdefault(setting, value)
    own = Settings(**found | {TEMPLATE: found.get(TEMPLATE) or None})
    return own if own.seed is None else own.sampled()


def _respelt(name: str, setting: str, value: Any) -> Any:
    """As `Settings` takes it."""
    if setting == TEMPLATE:
        return value if name == TEMPLATE else {name: value}
    if setting == "response_format" and name != setting:
        return _shape(name.removeprefix("guided_"), value)
    if setting in ("max_new_tokens", "min_new_tokens", "top_k", "seed", "thinking_budget") and isinstance(
        value, float
    ):
        value = int(value) if value.is_integer() else value  # JSON has one kind of number
    match setting, value:
        case "max_new_tokens", -1 | -2:  # llama.cpp's and Ollama's words for no limit
            return OPEN_BUDGET
        case "seed", _:
            checks.integer(setting, value, -(2**63), 2**64 - 1)
            return value % 2**64
        case "repetition_penalty", _:
            checks.number(setting, value, 0.01, 100)  # or logits overflow
        case "stop", str():
            return [value] * bool(value)
        case "stop_token_ids", int():
            return [value]
    return value


def _shape(kind: str, value: Any) -> dict[str, Any]:
    """vLLM's and SGLang's constraints, as a `response_format`."""
    match kind, value:
        case "structured_outputs", dict() if (
            len(given := [x for x in value.items() if x[1] is not None]) == 1
        ):
            return _shape(*given[0])
        case "choice", list() if not (value and all(isinstance(x, str) and x for x in value)):
            raise ValueError("must give a choice of one or more strings, none of them empty")
        case ("regex", str()) | ("choice", list()):
            return {"type": kind, kind: value}
        case "json", dict():
            return {"type": "json_schema", "json_schema": {"schema": value, "strict": True}}
        case "json_object", True:
            return {"type": kind}
    raise ValueError(
        'must give one "regex" as a string, one "choice" as a list of strings, or one "json" as a schema'
    )
