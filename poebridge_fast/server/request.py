"""The one type of request, and reading the fields that all APIs share.

Whatever would change the answer is honoured or refused.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .. import checks
from ..answering import fields as table
from ..answering.settings import Settings
from ..chat.chats import Message
from ..config import OPTIONS

MAX_CHOICES = 128  # n, times the prompts
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_STOPS, MAX_STOP_LENGTH, MAX_STOP_IDS = 32, 256, 256
MAX_TOP_LOGPROBS = 20

Json = dict[str, Any]
ORIGIN = "the request"
# Of `apply_chat_template` itself, and not of the template.
_NOT_TEMPLATE_ARGUMENTS = (
    "chat_template", "conversation", "conversations", "messages", "tools", "tokenize",
    "add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "tokenizer_kwargs",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    """It has either `messages` or `texts`."""

    settings: Settings
    model: Any  # the name that it asks for, if any
    streams: bool
    options: Json  # those of `fast_generate` that it changes
    defaults: Settings = field(default_factory=Settings)  # its API's, which the server's flags override
    messages: list[Message] = field(default_factory=list)  # in the form of OpenAI's chats
    continues: bool = False  # the last of those
    effort: str | None = None  # a `reasoning_effort` that is passed over if the template has no such level
    texts: list[str | list[int]] = field(default_factory=list)
    suffix: str | None = None  # each answer fills the gap between its text and this
    n: int = 1  # answers to each prompt
    top_logprobs: int | None = None
    scores_prompts: bool = False
    only_reads: bool = False  # its budget is 0

    @classmethod
    def of(cls, fields: Json, own: Collection[str] = (), may_only_read: bool = False) -> "Request":
        """From the fields of `answering.fields`. The API has read its `own`, which that table refuses."""
        _refuse_unsupported([x for x in table.refused(fields) if x not in (*own, "mixture_weight")])
        only_reads = may_only_read and type(fields.get("max_tokens")) is int and fields["max_tokens"] == 0
        settings = _settings(fields | {"max_tokens": 1} if only_reads else fields)
        options = {name: value for name, value in fields.items() if name == "mixture_weight"}
        return cls(settings, fields.get("model"), flag(fields, "stream"), options, only_reads=only_reads)


def fields_of(body: bytes) -> Json:
    try:
        fields = json.loads(body)
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise TypeError("the body must be a JSON object")
    return table.flattened(fields)


def flag(fields: Json, name: str) -> bool:
    checks.choice(f'"{name}"', fields.get(name), (True, False, None))
    return bool(fields.get(name))


def group(fields: Json, name: str) -> Json:
    """An object that may be left out, without its nulls."""
    if not isinstance(found := fields.get(name, {}), dict):
        raise TypeError(f'"{name}" must be an object')
    return {key: value for key, value in found.items() if value is not None}


def objects(value: Any, name: str, most: int, least: int = 0) -> list[Json]:
    """Without their nulls."""
    if not (
        isinstance(value, list) and least <= len(value) <= most and all(isinstance(x, dict) for x in value)
    ):
        raise ValueError(f'"{name}" must be a list of {least} to {most} objects')
    return [{key: x for key, x in each.items() if x is not None} for each in value]


def string(item: Json, name: str, origin: str) -> str:
    if not isinstance(value := item.get(name), str):
        raise TypeError(f'{origin} needs a "{name}" that is a string')
    return value


def top_logprobs(fields: Json, name: str) -> int:
    checks.integer(f'"{name}"', top := fields.get(name, 0), 0, MAX_TOP_LOGPROBS)
    return top


def refuse(fields: Json, *names: str) -> None:
    """Those of the fields that have a value."""
    _refuse_unsupported([name for name in names if fields.get(name)])


def _refuse_unsupported(names: list[str]) -> None:
    if names and names[0] in OPTIONS:
        raise ValueError(f'"{names[0]}" cannot change between requests: start the server with its flag')
    if names:
        raise ValueError(
            f'"{names[0]}" is not supported here, and would change the answer: {table.remedy(names[0])}'
        )


def _settings(fields: Json) -> Settings:
    """As in a prompt file's record, but within the limits of a server that others share."""
    template, tools = fields.get("chat_template_kwargs", {}), fields.get("tools", [])
    if not isinstance(template, dict) or (template.keys() & _NOT_TEMPLATE_ARGUMENTS):
        raise ValueError(
            '"chat_template_kwargs" must be an object, and can hold only the template\'s variables'
        )
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise ValueError(f'"tools" must be a list of at most {MAX_TOOLS}')
    own = table.read(fields, ORIGIN)
    if len(stops := own.stop or []) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise ValueError(f'"stop" can have {MAX_STOPS} strings, of up to {MAX_STOP_LENGTH} characters')
    if len(own.stop_token_ids or []) > MAX_STOP_IDS:
        raise ValueError(f'"stop_token_ids" can have {MAX_STOP_IDS} ids')
    return own
