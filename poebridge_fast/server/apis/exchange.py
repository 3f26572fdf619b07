"""What the APIs share: one request, and the sum of its answers so far."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from ...answering.encoder import Encoded
from ...answering.loaded_pair import LoadedPair
from ...chat.events import Parts, Token
from ..errors import ApiError
from ..request import Json, Request
from ..worker import Update

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Usage(NamedTuple):
    """In tokens. A prompt counts once, whatever n."""

    prompt: int
    cached: int  # of those
    new: int
    thought: int  # of those


class Exchange(ABC):
    """It reads a body. After `begin`, `add` takes updates until it `is_whole`.

    A stream sends what `first_events`, `add` and `last_events` return. Any other request gets `whole`.
    """

    def __init__(self, fields: Json, model: str, pair: LoadedPair) -> None:
        self.model, self._pair, self._created = model, pair, int(time.time())
        self.request = self._read(fields)

    def begin(self, prompts: list[Encoded]) -> None:
        self.prompts, count = prompts, len(prompts) * self.request.n
        self._last = [Update(number, Parts()) for number in range(count)]
        self._parts = [Parts() for _ in range(count)]

    @property
    def is_whole(self) -> bool:
        return all(each.finish_reason for each in self._last)

    @property
    def usage(self) -> Usage:
        last, prompt = self._last, sum(len(each.ids) for each in self.prompts)
        cached = sum(x.reused for x in last[:: self.request.n])
        return Usage(prompt, cached, sum(x.tokens for x in last), sum(x.thought_tokens for x in last))

    def add(self, update: Update) -> list[Json]:
        if self.request.only_reads:
            update = update._replace(parts=Parts(), tokens=0, thought_tokens=0, finish_reason="length")
        update = self._extended(update)
        self._last[update.number] = update
        if self.request.streams:
            return list(self._events(update))
        self._parts[update.number] += update.parts
        return []

    @abstractmethod
    def whole(self) -> str:
        """As JSON."""

    def first_events(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def last_events(self, error: ApiError | None) -> Iterable[Json]: ...

    def written(self, events: Iterable[Json], is_last: bool = False) -> str:
        """As server-sent events."""
        return "".join(f"event: {event['type']}\n{data_line(event)}" for event in events)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    @staticmethod
    def error_body(error: ApiError) -> Json:
        """OpenAI's, unless an API has another."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}

    @staticmethod
    def model_card(name: str, context: int, created: int) -> Json:
        own = {"owned_by": "poebridge", "max_model_len": context}
        return {"id": name, "object": "model", "created": created} | own

    @staticmethod
    def model_list(card: Json) -> Json:
        return {"object": "list", "data": [card]}

    @abstractmethod
    def _read(self, fields: Json) -> Request: ...

    @abstractmethod
    def _events(self, update: Update) -> Iterable[Json]: ...

    def _extended(self, update: Update) -> Update:
        """With what the API adds to a reply."""
        return update

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        return [
            self._logprob(token, chosen) | {"top_logprobs": [self._logprob(*each) for each in top]}
            for token, (chosen, top) in ((each.id, each.logprobs) for each in tokens if each.logprobs)
        ]

    def _logprob(self, token: int, logprob: float) -> Json:
        raw = self._pair.vocabulary.decode_bytes([token])
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(raw)}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def data_line(event: Json) -> str:
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
