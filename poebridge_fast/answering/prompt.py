"""What is asked, by a request, a record or the terminal."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ..chat.chats import Message
from .settings import Settings


@dataclass(frozen=True)
class Prompt:
    content: str | list[Message]  # a text, or a chat's messages
    origin: str  # how an error names it
    settings: Settings = field(default_factory=Settings)  # its own

    def __post_init__(self) -> None:
        if isinstance(self.content, str) and not self.content.strip():
            raise ValueError(f"{self.origin} is empty")
        check_unicode(self.origin, [self.content, self.settings.given])

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content


def check_unicode(origin: str, value: Any) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except RecursionError as error:
        raise ValueError(f"{origin} is nested too deeply") from error
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{origin} is not valid Unicode: it holds a stray byte or half a character")
