"""What a reply may hold beside its content: a thought, and tool calls in the model's format."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .events import Call
from .rules import Rules
from .scanner import Scanner, T


@dataclass(frozen=True)
class Tags:
    """Those around a thought."""

    open: str
    close: str
    label: str = ""  # plain text that follows `open`, and is no part of the thought
    answer: "Tags | None" = None  # those that the model puts around the content that follows

    def __iter__(self) -> Iterator[str]:
        """The tags that may be tokens of their own."""
        return iter((self.open, self.close, *(self.answer or ())))


def new_call_id() -> str:
    """Mistral's templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class MalformedError(ValueError):
    """What has been read since the last call is content after all."""


class Preview(NamedTuple):
    """More of the arguments of a call that is still being written.

    Joined, a call's previews begin its arguments and lack at least the closing brace. Even if the call is
    never finished, they do not depend on how the text was cut.
    """

    name: str
    text: str


Previewing = Generator[Preview | None, None, T]  # None waits for more text
Reading = Generator[Call | Preview | None, None, None]


class CallFormat(ABC):
    """How one family of models writes its calls. `read` must take whatever `grammar` allows."""

    sign: str  # a pattern that the template's text of a call matches
    tags: tuple[str, ...] = ()  # those that may be tokens of their own
    openings: tuple[str, ...]  # where `read` takes over
    opens_anywhere = True  # or only at the start of the answer
    handovers: tuple[str, ...] = ()  # tags with which the model asks for results, and so ends its reply
    result_role = "tool"  # in a template that writes no calls itself

    @abstractmethod
    def read(self, text: Scanner, form: "Form") -> Reading:
        """From an opening on, yield each call's previews, and the call once it is known to be whole."""

    @abstractmethod
    def grammar(self, rules: Rules, form: "Form", may_talk: bool) -> str:
        """A whole answer with calls. If it `may_talk`, text may come before them, or in their place."""

    @abstractmethod
    def written(self, calls: list[tuple[str, Any]]) -> str:
        """Names and arguments, as the model would have written them."""


@dataclass(frozen=True)
class Form:
    thought: Tags | None = None
    in_thought: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that it may call, by name
    one_call: bool = False
    must_call: bool = False
    may_be_json: bool = False  # a `response_format` shapes an answer that is no call
    bans_some: bool = False  # the prompt lists more functions than it may call

    @property
    def tags(self) -> list[str]:
        return [*(self.thought or ()), *(self.calls.tags if self.calls else ())]

    @property
    def may_talk(self) -> bool:
        return not (self.must_call or self.may_be_json)

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar shapes the calls."""
        return not self.may_talk or self.bans_some or any(x.get("strict") for x in self.functions.values())
