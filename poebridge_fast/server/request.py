"""A request's body, read into prompts. Whatever would change the answer is honoured or refused."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import checks
from ..answering import settings
from ..answering.encoder import OPEN_BUDGET, Encoded, Encoder, TooLongError
from ..answering.settings import Settings
from ..batch.prompts import Prompt, check_unicode
from ..chat import chats
from ..config import OPTIONS, check_settings
from .errors import ApiError

MAX_CHOICES = 128  # n, times the prompts
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**19  # in all of a request's answers
COMPLETION_BUDGET = 16  # OpenAI's default for /v1/completions

_ORIGIN = "the request"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
# Beside those that a prompt file may not have. Each with the values at which it would change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(OPTIONS.keys() - {"seed", "mixture_weight"}, ()),  # these are the server's flags
    **dict.fromkeys(("chat_template", "suffix", "functions", "audio", "web_search_options"), ()),
    **dict.fromkeys(("grammar", "json_schema", "regex", "structural_tag", "lora", "lora_path"), ()),
    **dict.fromkeys(("do_sample", "n_predict", "prompt_logprobs", "prompt_embeds", "logits_processors"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "add_special_tokens", "reasoning", "thinking"), ()),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "mirostat", "mirostat_mode"), (0,)),
    **dict.fromkeys(("top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("repeat_penalty", "length_penalty", "tfs_z", "skip_special_tokens"), (1,)),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
_CHAT_ONLY = ("messages", "tools", "documents", "system", "system_prompt", "chat_template_kwargs")
# Of `apply_chat_template` itself, and not of the template.
_NOT_TEMPLATE_ARGUMENTS = (
    "chat_template", "conversation", "conversations", "messages", "tools", "tokenize",
    "add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "tokenizer_kwargs",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    is_chat: bool
    prompts: list[Encoded]
    n: int  # answers to each
    streams: bool
    streams_usage: bool
    top_logprobs: int | None
    echoed: list[str]  # each prompt's text, if its answers begin with it


class Reader:
    """`defaults` are the prompting flags. `names` are those that the model answers to."""

    def __init__(self, encoder: Encoder, defaults: Settings, names: Sequence[str], has_budget: bool) -> None:
        self._encoder, self._defaults, self.names = encoder, defaults, names
        self._completion_budget = {} if has_budget else {"max_new_tokens": COMPLETION_BUDGET}

    def read(self, body: bytes, is_chat: bool) -> Request:
        try:
            return self._read(_fields(body), is_chat)
        except TooLongError as error:
            raise ApiError(400, str(error), "context_length_exceeded") from error
        except RecursionError as error:
            raise ApiError(400, f"{_ORIGIN} is nested too deeply") from error
        except (ValueError, TypeError, OverflowError) as error:
            raise ApiError(400, str(error)[:1000]) from error

    def check_model(self, name: Any) -> None:
        if name and name not in self.names:
            message = f'the model {json.dumps(name)[:200]} is not served here; "{self.names[0]}" is'
            raise ApiError(404, message, "model_not_found")

    def _read(self, fields: dict[str, Any], is_chat: bool) -> Request:
        self.check_model(fields.get("model"))
        checks.integer('"n"', n := fields.get("n", 1), 1, MAX_CHOICES)
        top_logprobs, options = _top_logprobs(fields, is_chat), fields.get("stream_options", {})
        if not isinstance(options, dict):
            raise TypeError('"stream_options" must be an object')
        if (echoes := _flag(fields, "echo")) and (is_chat or top_logprobs is not None):
            raise ValueError('"echo" works only in /v1/completions, and without "logprobs"')
        _refuse_unsupported(fields, n, is_chat)
        texts = [] if is_chat else _texts(fields.get("prompt"), n)
        prompts = [self._chat(fields)] if is_chat else self._plain(fields, texts)
        if top_logprobs is not None:
            prompts = _with_room_for_logprobs(prompts, n * (top_logprobs + 1), fields)
        if echoes and not all(isinstance(each, str) for each in texts):
            raise ValueError('"echo" needs a prompt of text, not of token ids')
        echoed = texts if echoes else []
        streams, streams_usage = _flag(fields, "stream"), _flag(options, "include_usage")
        return Request(is_chat, prompts, n, streams, streams_usage, top_logprobs, echoed)

    def _chat(self, fields: dict[str, Any]) -> Encoded:
        if not self._encoder.chats:
            raise ValueError("no chat template is in use, so only /v1/completions is served")
        messages, own = _messages(fields.get("messages")), _settings(fields)
        continues = _flag(fields, "continue_final_message")
        if continues and messages[-1]["role"] != "assistant":
            raise ValueError('"continue_final_message" needs a chat that ends on the assistant\'s message')
        if fields.get("add_generation_prompt", not continues) == continues:
            raise ValueError('"add_generation_prompt" must be the opposite of "continue_final_message"')
        defaults = self._defaults.copy()
        if chats.own_system(messages) is not None:
            defaults.pop("system_prompt", None)
            if "system_prompt" in own:
                raise ValueError(f'{_ORIGIN} has both a "system" field and a system message: keep one')
        return self._encoder(Prompt(messages, _ORIGIN, settings.overlaid(defaults, own)), continues)

    def _plain(self, fields: dict[str, Any], texts: list[Any]) -> list[Encoded]:
        own = self._completion_budget | _settings(fields)
        check_unicode("the prompt", [texts, own])
        return [self._encoder.plain(each, own, "the prompt") for each in texts]


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise TypeError("the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def _flag(fields: dict[str, Any], name: str) -> bool:
    checks.choice(f'"{name}"', fields.get(name), (True, False, None))
    return bool(fields.get(name))


def _texts(prompt: Any, n: int) -> list[Any]:
    def is_one(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(each) is int and 0 <= each < 2**31 for each in value)
        return is_ids or isinstance(value, str)

    texts = [prompt] if is_one(prompt) else prompt
    if not (isinstance(texts, list) and all(map(is_one, texts))):
        raise TypeError('"prompt" must be a string, a list of token ids, or a list of either')
    if n * len(texts) > MAX_CHOICES:
        raise ValueError(f'{len(texts)} prompts with an "n" of {n} pass the limit of {MAX_CHOICES} answers')
    return texts


def _refuse_unsupported(fields: dict[str, Any], n: int, is_chat: bool) -> None:
    table = _UNSUPPORTED | dict.fromkeys(("prompt",) if is_chat else _CHAT_ONLY, ())
    names = [name for name, x in fields.items() if name in table and x not in ("", [], *table[name])]
    names += [name for name in settings.unsupported(fields) if (name, fields[name]) != ("best_of", n)]
    if names and names[0] in OPTIONS:
        raise ValueError(f'"{names[0]}" cannot change between requests: start the server with its flag')
    if names:
        raise ValueError(f'"{names[0]}" is not supported here, and would change the answer: leave it out')


def _top_logprobs(fields: dict[str, Any], is_chat: bool) -> int | None:
    name = "top_logprobs" if is_chat else "logprobs"
    if is_chat and not _flag(fields, "logprobs"):
        if fields.get(name):
            raise ValueError('"top_logprobs" needs "logprobs": true')
        return None
    if not is_chat and fields.get(name, False) is False:
        return None
    checks.integer(f'"{name}"', top := fields.get(name, 0), 0, MAX_TOP_LOGPROBS)
    return top


def _with_room_for_logprobs(prompts: list[Encoded], each: int, fields: dict[str, Any]) -> list[Encoded]:
    """There are `each` for a token of a prompt's budget. Only a budget that was left open is cut."""
    most, name = MAX_LOGPROBS // (len(prompts) * each), "max_new_tokens"
    if any(x.settings[name] > most for x in prompts) and name in _settings(fields):
        raise ValueError(f'the answers could hold over {MAX_LOGPROBS} logprobs: "max_tokens" can be {most}')
    return [replace(x, settings=x.settings | {name: min(x.settings[name], most)}) for x in prompts]


def _messages(items: Any) -> list[chats.Message]:
    if not (isinstance(items, list) and 0 < len(items) <= MAX_MESSAGES):
        raise ValueError(f'"messages" must be a list of 1 to {MAX_MESSAGES} messages')
    known = []
    for number, item in enumerate(items, 1):
        if not (isinstance(item, dict) and item.get("role") in _ROLES):
            raise ValueError(f'message {number} needs a "role" that is one of {", ".join(_ROLES)}')
        if lost := [name for name in ("function_call", "audio", "images") if item.get(name)]:
            raise ValueError(f'message {number} has "{lost[0]}", which is not supported')
        item = {"reasoning_content": item.get("reasoning")} | item
        message = {name: item[name] for name in _MESSAGE_FIELDS if item.get(name) not in (None, [])}
        known.append({"content": ""} | message if item["role"] in ("assistant", "tool") else message)
    return chats.read_messages(known, _ORIGIN, "continue")


def _settings(fields: dict[str, Any]) -> Settings:
    """Those that a prompt file's record can have too, and a request's own."""
    rest, template = fields.copy(), fields.get("chat_template_kwargs", {})
    if not isinstance(template, dict) or (template.keys() & _NOT_TEMPLATE_ARGUMENTS):
        raise ValueError(
            '"chat_template_kwargs" must be an object, and can hold only the template\'s variables'
        )
    tools = rest.pop("tools", [])
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise ValueError(f'"tools" must be a list of at most {MAX_TOOLS}')
    named = {name: fields[name] for name in ("reasoning_effort", "enable_thinking") if name in fields}
    rest["chat_template_kwargs"] = named | template | ({"tools": tools} if tools else {})
    if rest.get("max_tokens") == -1:  # llama.cpp's word for no limit
        rest["max_tokens"] = OPEN_BUDGET
    own, _ = settings.take(rest, {}, _ORIGIN)
    if len(stops := own.get("stop", [])) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise ValueError(f'"stop" can have {MAX_STOPS} strings, of up to {MAX_STOP_LENGTH} characters')
    if "parallel_tool_calls" in fields:
        own["parallel_tool_calls"] = _flag(fields, "parallel_tool_calls")
    if "mixture_weight" in fields:
        check_settings(mixture_weight=fields["mixture_weight"])
        own["mixture_weight"] = fields["mixture_weight"]
    checks.number('"repetition_penalty"', own.get("repetition_penalty", 1), 0.01, 100)  # or logits overflow
    if (seed := fields.get("seed")) is not None:
        checks.integer('"seed"', seed, -(2**63), 2**64 - 1)
        own["seed"] = None if seed == -1 else seed % 2**64  # -1 is llama.cpp's word for a new one
    return own
