"""A request's body, read into prompts. Whatever would change the answer is honoured or refused."""

import contextlib
import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import checks
from ..answering import fields as table
from ..answering.encoder import Encoded, TooLongError
from ..answering.loaded_pair import LoadedPair
from ..answering.plan import Plan
from ..answering.prompt import Prompt, check_unicode
from ..answering.settings import Settings
from ..chat import chats
from ..config import OPTIONS, Options
from .errors import ApiError
from .worker import Choice

MAX_CHOICES = 128  # n, times the prompts
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_STOPS, MAX_STOP_LENGTH, MAX_STOP_IDS = 32, 256, 256
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**19  # in all of a request's answers
COMPLETION_BUDGET = 16  # OpenAI's default for /v1/completions

_ORIGIN = "the request"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
# The table of fields refuses these, which only a request can have.
_READ_HERE = (
    "n", "logprobs", "top_logprobs", "echo", "continue_final_message", "add_generation_prompt",
    "mixture_weight",
)  # fmt: skip
_CHAT_ONLY = ("messages", "tools", "documents", "system", "system_prompt", "chat_template_kwargs")
# Of `apply_chat_template` itself, and not of the template.
_NOT_TEMPLATE_ARGUMENTS = (
    "chat_template", "conversation", "conversations", "messages", "tools", "tokenize",
    "add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "tokenizer_kwargs",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    is_chat: bool
    prompts: list[Encoded]  # with no grammar yet
    options: Options
    n: int  # answers to each
    streams: bool
    streams_usage: bool
    top_logprobs: int | None
    echoed: list[str]  # each prompt's text, if its answers begin with it


class Reader:
    def __init__(self, plan: Plan, pair: LoadedPair, context: int, names: Sequence[str]) -> None:
        """`names` are those that the model answers to."""
        self._plan, self._pair, self._encoder, self.names = plan, pair, plan.encoder.live(context), names

    def read(self, body: bytes, is_chat: bool) -> Request:
        """It does no work on schemas."""
        with _refusals():
            return self._read(_fields(body), is_chat)

    def choices(self, request: Request) -> list[Choice]:
        """As with `num_return_sequences`, each answer to a prompt draws from a stream of its own."""
        choices: list[Choice] = []
        with _refusals():
            if request.top_logprobs is not None:
                _ = self._pair.vocabulary  # which names the tokens
            grammar = self._encoder.shaped(request.prompts[0]).grammar  # all have the same schemas
            for prompt in (replace(each, grammar=grammar) for each in request.prompts):
                shared = replace(
                    self._pair.sequence(prompt, request.options), top_logprobs=request.top_logprobs
                )
                for stream in range(request.n):
                    own = replace(shared, stream=stream, constraint=copy.copy(shared.constraint))
                    choices.append(Choice(len(choices), own, request.options, self._pair.reply(prompt)))
        return choices

    def check_model(self, name: Any) -> None:
        if name and name not in self.names:
            message = f'the model {json.dumps(name)[:200]} is not served here; "{self.names[0]}" is'
            raise ApiError(404, message, "model_not_found")

    def _read(self, fields: dict[str, Any], is_chat: bool) -> Request:
        self.check_model(fields.get("model"))
        checks.integer('"n"', n := fields.get("n", 1), 1, MAX_CHOICES)
        top_logprobs, streaming = _top_logprobs(fields, is_chat), fields.get("stream_options", {})
        if not isinstance(streaming, dict):
            raise TypeError('"stream_options" must be an object')
        if (echoes := _flag(fields, "echo")) and (is_chat or top_logprobs is not None):
            raise ValueError('"echo" works only in /v1/completions, and without "logprobs"')
        _refuse_unsupported(fields, n, is_chat)
        texts, own = [] if is_chat else _texts(fields.get("prompt"), n), _settings(fields)
        own = own.sampled() if n > 1 else own
        prompts = [self._chat(fields, own)] if is_chat else self._plain(texts, own)
        if top_logprobs is not None:
            prompts = _with_room_for_logprobs(prompts, n * (top_logprobs + 1), own)
        if echoes and not all(isinstance(each, str) for each in texts):
            raise ValueError('"echo" needs a prompt of text, not of token ids')
        echoed = texts if echoes else []
        streams, streams_usage = _flag(fields, "stream"), _flag(streaming, "include_usage")
        weight = {name: value for name, value in fields.items() if name == "mixture_weight"}
        options = self._pair.options(self._plan.options | weight)
        return Request(is_chat, prompts, options, n, streams, streams_usage, top_logprobs, echoed)

    def _chat(self, fields: dict[str, Any], own: Settings) -> Encoded:
        if not self._encoder.chats:
            raise ValueError("no chat template is in use, so only /v1/completions is served")
        messages, continues = _messages(fields.get("messages")), _flag(fields, "continue_final_message")
        if continues and messages[-1]["role"] != "assistant":
            raise ValueError('"continue_final_message" needs a chat that ends on the assistant\'s message')
        if fields.get("add_generation_prompt", not continues) == continues:
            raise ValueError('"add_generation_prompt" must be the opposite of "continue_final_message"')
        if chats.own_system(messages) is not None and own.system_prompt is not None:
            raise ValueError(f'{_ORIGIN} has both a "system" field and a system message: keep one')
        return self._encoder.read(Prompt(messages, _ORIGIN, own), continues)

    def _plain(self, texts: list[Any], own: Settings) -> list[Encoded]:
        check_unicode("the prompt", [texts, own.given])
        own = Settings(max_new_tokens=self._plan.flags.max_new_tokens or COMPLETION_BUDGET) | own
        return [self._encoder.read_plain(each, own, "the prompt") for each in texts]


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        raise ApiError(400, str(error), "context_length_exceeded") from error
    except RecursionError as error:
        raise ApiError(400, f"{_ORIGIN} is nested too deeply") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise ApiError(400, str(error)[:1000]) from error


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise TypeError("the body must be a JSON object")
    return table.flattened(fields)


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
    names = [name for name in (("prompt",) if is_chat else _CHAT_ONLY) if fields.get(name)]
    names += [x for x in table.refused(fields) if x not in _READ_HERE and (x, fields[x]) != ("best_of", n)]
    if names and names[0] in OPTIONS:
        raise ValueError(f'"{names[0]}" cannot change between requests: start the server with its flag')
    if names:
        raise ValueError(
            f'"{names[0]}" is not supported here, and would change the answer: {table.remedy(names[0])}'
        )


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


def _with_room_for_logprobs(prompts: list[Encoded], each: int, own: Settings) -> list[Encoded]:
    """There are `each` for a token of a prompt's budget. Only a budget that was left open is cut."""
    most = MAX_LOGPROBS // (len(prompts) * each)
    if any(x.budget > most for x in prompts) and own.max_new_tokens is not None:
        raise ValueError(f'the answers could hold over {MAX_LOGPROBS} logprobs: "max_tokens" can be {most}')
    return [replace(x, budget=min(x.budget, most)) for x in prompts]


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
    """As in a prompt file's record, but within the limits of a server that others share."""
    template, tools = fields.get("chat_template_kwargs", {}), fields.get("tools", [])
    if not isinstance(template, dict) or (template.keys() & _NOT_TEMPLATE_ARGUMENTS):
        raise ValueError(
            '"chat_template_kwargs" must be an object, and can hold only the template\'s variables'
        )
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise ValueError(f'"tools" must be a list of at most {MAX_TOOLS}')
    own = table.read(fields, _ORIGIN)
    if len(stops := own.stop or []) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise ValueError(f'"stop" can have {MAX_STOPS} strings, of up to {MAX_STOP_LENGTH} characters')
    if len(own.stop_token_ids or []) > MAX_STOP_IDS:
        raise ValueError(f'"stop_token_ids" can have {MAX_STOP_IDS} ids')
    return own
