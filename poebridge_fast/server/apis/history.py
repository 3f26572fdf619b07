"""A chat's messages, built from an API in which texts, thoughts and calls are items of their own."""

import json
from collections.abc import Callable
from typing import Any

from ...chat.chats import Message, unreadable
from ...chat.events import Call
from ..request import MAX_MESSAGES, ORIGIN, Json, objects

MAX_PARTS = 8192  # of one message


class History:
    """Neighbouring items of the assistant's become one message, and so do the system's at the start."""

    def __init__(self) -> None:
        self._messages: list[Message] = []  # each with its texts in lists, so that joining takes linear time

    def say(self, role: str, text: str) -> None:
        messages = self._messages
        is_leading = role == "system" and [each["role"] for each in messages[:2]] == [role]
        message = self._turn() if role == "assistant" else messages[0] if is_leading else self._new(role)
        message["content"] += [text] * bool(text)

    def think(self, text: str) -> None:
        self._turn().setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._turn().setdefault("tool_calls", []).append(Call(name, text, call_id).as_openai())

    def result(self, call_id: str, text: str) -> None:
        self._new("tool").update(content=[text], tool_call_id=call_id)

    def messages(self) -> list[Message]:
        if not self._messages:
            raise ValueError(f"{ORIGIN} has no message")
        texts = ("content", "reasoning_content")
        return [m | {name: "\n\n".join(m[name]) for name in texts if name in m} for m in self._messages]

    def _turn(self) -> Message:
        is_open = self._messages and self._messages[-1]["role"] == "assistant"
        return self._messages[-1] if is_open else self._new("assistant")

    def _new(self, role: str) -> Message:
        if len(self._messages) == MAX_MESSAGES:
            raise ValueError(f"{ORIGIN} has over {MAX_MESSAGES} messages, with the tools' results")
        self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def parts_of(content: Any, origin: str) -> list[Json]:
    """A string is one part."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    try:
        return objects(content, "content", MAX_PARTS)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}, or a string") from error


def text_of(content: Any, origin: str, other: Callable[[Json, str], str | None] = lambda *_: None) -> str:
    """The texts of its parts. `other` may know that of a part without a "text"."""
    texts = []
    for part in parts_of(content, origin):
        if not isinstance(text := part["text"] if "text" in part else other(part, origin), str):
            raise unreadable(part, origin)
        texts.append(text)
    return "\n".join(texts)
