"""The one stream of events that a reply makes. Each API, the terminal and an answers file read it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..engine.sequence import Logprobs


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    """Only `Arguments` follow it, until its `CallEnd`."""

    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of a call's JSON. It is a whole object only once the call is known to be whole."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    is_whole: bool  # or else it was cut off or malformed, and all of its text follows as `Content`


Event = Reasoning | Content | CallStart | Arguments | CallEnd


class Call(NamedTuple):
    name: str
    arguments: str  # JSON
    id: str = ""

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Token(NamedTuple):
    id: int
    offset: int  # where its text begins
    logprobs: Logprobs | None  # a prompt's first token has none


@dataclass
class Parts:
    """A stretch of a reply. Neighbouring texts of one kind are one event."""

    events: list[Event] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if log-probabilities were asked for

    def add(self, *events: Event) -> None:
        for event in events:
            if isinstance(event, CallStart | CallEnd):
                self.events.append(event)
            elif self.events and isinstance(last := self.events[-1], type(event)):
                self.events[-1] = type(event)(last.text + event.text)
            elif event.text:
                self.events.append(event)

    def __iadd__(self, later: "Parts") -> "Parts":
        self.add(*later.events)
        self.tokens += later.tokens
        return self

    def __bool__(self) -> bool:
        return bool(self.events or self.tokens)

    @property
    def reasoning(self) -> str:
        return "".join(each.text for each in self.events if isinstance(each, Reasoning))

    @property
    def content(self) -> str:
        return "".join(each.text for each in self.events if isinstance(each, Content))

    @property
    def calls(self) -> list[Call]:
        """The whole ones."""
        return [each for each in self.items() if isinstance(each, Call)]

    def items(self) -> Iterator[Reasoning | Content | Call]:
        """In order, without the calls that are not whole."""
        call = Call("", "")
        for event in self.events:
            match event:
                case CallStart(call_id, name):
                    call = Call(name, "", call_id)
                case Arguments(text):
                    call = call._replace(arguments=text)
                case CallEnd(is_whole):
                    yield from [call] * is_whole
                case _:
                    yield event
