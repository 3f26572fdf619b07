"""How to answer a prompt: what a request, a record or the flags say, as one value. It needs no torch."""

from dataclasses import dataclass, fields, replace
from typing import Any

from .. import checks
from ..config import SAMPLING, check_settings

OPEN_BUDGET = 2**31  # as `max_new_tokens`: the rest of the context
TEXT_SHAPES = ("regex", "choice")  # the types of a `response_format` that is no JSON


@dataclass(frozen=True)
class Settings:
    """Checked values. None leaves a setting to the layer below: `defaults | own` lays one over another.

    An error begins with the setting's name. All values are JSON's, so that an answer can record them.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool | None = None  # False is greedy, until a layer above asks for sampling
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None  # by token id
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # "tools" is among them
    response_format: dict[str, Any] | None = None  # this and the next two are in OpenAI's forms
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    thinking_budget: int | None = None  # tokens
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            object.__setattr__(self, name, _checked(name, value))

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __or__(self, over: "Settings") -> "Settings":
        """The chat template's arguments are merged. Any sampling setting turns sampling on."""
        merged = vars(self) | over.given
        if self.chat_template_kwargs and over.chat_template_kwargs is not None:
            merged["chat_template_kwargs"] = self.chat_template_kwargs | over.chat_template_kwargs
        if over.do_sample is None and over.temperature is not None:
            merged["do_sample"] = None
        elif over.do_sample is None and self.do_sample is False:
            merged["do_sample"] = not over.given.keys().isdisjoint(("top_p", "top_k", "min_p"))
        return Settings(**merged)

    def sampled(self) -> "Settings":
        """For a prompt whose seed, or whose several answers, would mean nothing to greedy decoding."""
        is_open = self.temperature is None and self.do_sample is None
        return replace(self, do_sample=True) if is_open else self

    def settled(self) -> "Settings":
        """For when no other layer will come: greedy decoding has a temperature of 0."""
        return replace(self, temperature=0.0) if self.do_sample is False else self


NAMES = tuple(each.name for each in fields(Settings))


def _checked(name: str, value: Any) -> Any:
    """The value in its one spelling."""
    match name, value:
        case "top_k", -1:  # other programs' word for off
            return 0
        case _ if name in SAMPLING or name == "seed":
            check_settings(**{name: value})
            return float(value) if name == "temperature" else value
        case "presence_penalty" | "frequency_penalty", _:
            checks.number(name, value, -2, 2)
        case "thinking_budget", _:
            checks.integer(name, value, 0)
        case "do_sample" | "ignore_eos" | "parallel_tool_calls", _:
            checks.choice(name, value, (True, False))
            return bool(value)
        case "logit_bias", dict() if all(str(token).isdecimal() for token in value):
            for bias in value.values():
                checks.number(name, bias, -100, 100)
            return {str(int(token)): bias for token, bias in value.items()}
        case "stop", list() if all(isinstance(each, str) and each for each in value):
            pass
        case "stop_token_ids", list() if all(type(each) is int and each >= 0 for each in value):
            pass
        case ("system_prompt" | "cache_salt", str()) | ("chat_template_kwargs", dict()):
            pass
        case "response_format", {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's form
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case "response_format", {"type": "json_object"}:
            pass
        case "response_format", {"type": "json_schema", "json_schema": {"schema": _}}:
            pass  # `Encoder.shaped` judges the schema, so that a bad one costs only its own prompt
        case "response_format", {"type": "regex", "regex": str(pattern)} if pattern:
            pass
        case "response_format", {"type": "choice", "choice": [_, *_] as texts} if all(
            isinstance(x, str) and x for x in texts
        ):
            pass
        case "tool_choice", {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required", "tools": list(tools)},
        } if all(map(_names_function, tools)):
            pass
        case "tool_choice", "none" | "required":
            pass
        case "tool_choice", _ if _names_function(value):
            pass
        case _:
            raise ValueError(f"{name} must {_FORMS[name]}")
    return value


def _names_function(value: Any) -> bool:
    match value:
        case {"type": "function", "function": {"name": str()}}:
            return True
    return False


_FORMS = {
    "logit_bias": "be an object from token ids to numbers",
    "stop": "be a string or a list of strings, none of them empty",
    "stop_token_ids": "be a list of token ids, such as [2, 7]",
    "system_prompt": "be a string",
    "cache_salt": "be a string",
    "chat_template_kwargs": 'be an object such as {"enable_thinking": false}',
    "response_format": 'have the "type" "text" or "json_object"; or "json_schema" with a "json_schema" '
    'that holds a "schema"; or "regex" with a "regex"; or "choice" with a "choice" that lists strings',
    "tool_choice": 'be "auto", "none", "required", {"type": "function", "function": {"name": NAME}}, or '
    '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [such objects]}}',
}
