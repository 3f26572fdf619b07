"""A chat's messages, from OpenAI's and ShareGPT's forms to the one that chat templates take."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

LAST_ASSISTANT = ("drop", "continue")
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant"),
}


@dataclass(frozen=True)
class Chat:
    """Messages, with all that shapes their prompt and their reply."""

    messages: list[Message]
    origin: str  # how an error names it
    system_prompt: str | None = None  # see `for_template`
    template_arguments: dict[str, Any] = field(default_factory=dict)  # "tools" is among them
    response_format: dict[str, Any] | None = None  # this and the next two are in OpenAI's forms
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None


def functions(tools: Any) -> dict[str, dict[str, Any]]:
    """The tools by name, each as OpenAI's "function" object."""
    found = {}
    for tool in tools if isinstance(tools, list) else [None]:
        tool = tool if isinstance(tool, dict) else {}
        function = tool.get("function", tool) if tool.get("type", "function") == "function" else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
            raise ValueError(
                '"tools" must be a list, each with the type "function" and a "function" with a "name"'
            )
        if not isinstance(function.get("parameters") or {}, dict):
            raise ValueError(f'the "parameters" of the tool "{name}" must be a JSON schema')
        if name in found:
            raise ValueError(f'"tools" has two functions that are named "{name}"')
        found[name] = function
    return found


def is_chat(value: Any) -> bool:
    match value:
        case [{"role": _, "content": _} | {"from": _, "value": _}, *_]:
            return True
    return False


def read_messages(items: list[Any], origin: str, last_assistant: str | None) -> list[Message]:
    """Checked, and with the fields that they came with, since an answer repeats them."""
    messages = [_message(item, f"{origin}: message {number}") for number, item in enumerate(items, 1)]
    if role_of(messages[-1]) == "assistant" and last_assistant is None:
        raise ValueError(
            f"{origin} ends on the assistant's message: pass --last-assistant drop to answer in its place, "
            "or --last-assistant continue to write on from it"
        )
    while last_assistant == "drop" and role_of(messages[-1]) == "assistant":
        messages.pop()
        if not messages:
            raise ValueError(f"{origin} has no message but the assistant's")
    return messages


def for_template(messages: list[Message], system: str | None, template: str) -> list[Message]:
    """`system` takes the place of a chat's own system message; if it is empty, nothing does."""
    if not re.search(r"""["']developer["']""", template):  # OpenAI's newer name for the system's role
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if system is not None:
        rest = messages[1:] if own_system(messages) is not None else messages
        messages = [{"role": "system", "content": system}, *rest] if system else rest
    return [m | {"role": role_of(m), "content": _text(m)} | _tool_calls(m) for m in messages]


def role_of(message: Message) -> str:
    """As templates spell it."""
    role: str = message["role"]
    return _SHAREGPT_ROLES.get(role.lower(), role)


def own_system(messages: list[Message]) -> str | None:
    return _text(messages[0]) if role_of(messages[0]) in ("system", "developer") else None


def unreadable(part: Any, origin: str) -> ValueError:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    return ValueError(
        f'{origin} has a part of type "{kind}": only parts with a "text" can be read, '
        "and images, audio and files are not supported"
    )


def _message(item: Any, origin: str) -> Message:
    message = item if isinstance(item, dict) else {}
    if "from" in message and "role" not in message:
        if (role := _SHAREGPT_ROLES.get(str(message["from"]).lower())) is None:
            raise ValueError(
                f"{origin} is from {json.dumps(message['from'])}, not one of {', '.join(_SHAREGPT_ROLES)}"
            )
        message = {"role": role, "content": message.get("value")}
    content = message.get("content")
    only_calls = content is None and bool(message.get("tool_calls"))
    if not isinstance(message.get("role"), str) or not (isinstance(content, str | list) or only_calls):
        raise ValueError(f'{origin} needs a "role" and a "content" of text')
    if (calls := message.get("tool_calls")) and not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise ValueError(f'{origin} has "tool_calls" that are not a list of objects, each with a "function"')
    for part in content if isinstance(content, list) else ():
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise unreadable(part, origin)
    return message


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function", call), dict)


def _text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _tool_calls(message: Message) -> Message:
    """OpenAI keeps a call's arguments as a string of JSON, which a template would quote a second time."""

    def opened(call: Any) -> Any:
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(found := json.loads(arguments.strip() or "{}"), list | dict):
                        return {**call, "function": {**function, "arguments": found}}
        return call

    calls = message.get("tool_calls")
    return {"tool_calls": [opened(call) for call in calls]} if isinstance(calls, list) else {}
