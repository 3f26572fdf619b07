"""OpenAI's /v1/responses. It keeps no state. A whole answer is its stream's last event."""

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...chat.events import Arguments, Call, CallEnd, CallStart, Content, Event, Reasoning, Token
from .. import request
from ..errors import ApiError
from ..request import Json, Request, group
from ..worker import Update
from . import responses_input
from .exchange import Exchange, new_id
from .responses_input import CUSTOM_KEY, STATELESS, Tool, Tools

# Codex's limit on a silence counts no comments, so one keep-alive in so many is an event.
_KEEP_ALIVES_AN_EVENT = 12
_OWN = ("tools", "tool_choice", "reasoning")  # they are translated here
_LOGPROBS = "message.output_text.logprobs"
# For each type of item: its id's prefix, and its events' name for what grows in it.
_ITEMS = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
}


class ResponseExchange(Exchange):
    def _read(self, fields: Json) -> Request:
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            if fields.get(name):
                raise ValueError(f'"{name}" is not supported: {STATELESS}')
        request.refuse(fields, "messages")
        self._fields, self._tools, self._id = fields, Tools(), new_id("resp_")
        self._numbers, self._silences = itertools.count(), itertools.count(1)
        self._output: list[Json] = []
        self._item: Json | None = None  # the one that is open, with its texts and its tokens so far
        self._texts: list[str] = []
        self._tokens: list[Token] = []

        self._tools.add(fields.get("tools", []))
        messages, reasoning = responses_input.messages(fields, self._tools), group(fields, "reasoning")
        effort = request.string(reasoning, "effort", '"reasoning"') if "effort" in reasoning else None
        given = {name: value for name, value in fields.items() if name not in _OWN}
        given |= {
            "tools": self._tools.functions,
            "tool_choice": self._tools.choice(fields.get("tool_choice", "auto")),
        }
        given |= {} if effort is None else {"enable_thinking": effort not in ("none", "minimal")}
        shared = Request.of(given | _response_format(group(fields, "text")), own=["top_logprobs"])
        if not isinstance(include := fields.get("include", []), list):
            raise TypeError('"include" must be a list')
        top = request.top_logprobs(fields, "top_logprobs")
        return replace(
            shared,
            messages=messages,
            effort=effort,
            top_logprobs=top if top or _LOGPROBS in include else None,
        )

    def whole(self) -> str:
        events: list[Event] = []
        for item in self._parts[0].items():
            if isinstance(item, Call):
                events += CallStart(item.id, item.name), Arguments(item.arguments), CallEnd(True)
            else:
                events.append(item)
        *_, last = *self._streamed(events, self._parts[0].tokens), *self.last_events(None)
        return json.dumps(last["response"])

    def first_events(self) -> list[Json]:
        return [
            self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")
        ]

    def last_events(self, error: ApiError | None) -> Iterator[Json]:
        is_cut = error is not None or self._last[0].finish_reason == "length"
        yield from self._close(not is_cut)
        if error is not None:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            yield self._event("", code=error.code or code, message=str(error), param=None) | {"type": "error"}
            failure = {"error": {"code": code, "message": str(error)}}
            yield self._event("failed", response=self._response("failed") | failure)
        elif is_cut:
            details = {"incomplete_details": {"reason": "max_output_tokens"}}
            yield self._event("incomplete", response=self._response("incomplete") | details)
        else:
            yield self._event(
                "completed", response=self._response("completed") | {"completed_at": int(time.time())}
            )

    def keep_alive(self) -> str:
        if next(self._silences) % _KEEP_ALIVES_AN_EVENT:
            return super().keep_alive()
        return self.written([self._event("in_progress", response=self._response("in_progress"))])

    def _events(self, update: Update) -> Iterator[Json]:
        return self._streamed(update.parts.events, update.parts.tokens)

    def _streamed(self, events: list[Event], tokens: list[Token]) -> Iterator[Json]:
        """Log-probabilities go with the next text, so they cover a thought before it too."""
        self._tokens += tokens
        for event in events:
            match event:
                case CallStart(call_id, name):
                    tool = self._tools.by_name.get(name, Tool(name))
                    own = {"call_id": call_id, "name": tool.name} | (
                        {"namespace": tool.namespace} if tool.namespace else {}
                    )
                    yield from self._open("custom_tool_call" if tool.is_custom else "function_call", **own)
                case CallEnd(is_whole):
                    yield from self._close(is_whole)
                case Content(text) | Reasoning(text):
                    kind = "message" if isinstance(event, Content) else "reasoning"
                    if self._item is None or self._item["type"] != kind:
                        yield from self._open(kind)
                    yield from self._grow(text)
                case Arguments(text):
                    yield from self._grow(text)

    def _open(self, kind: str, **own: str) -> Iterator[Json]:
        yield from self._close(True)
        self._item, self._texts = {"id": new_id(_ITEMS[kind][0]), "type": kind} | own, []
        self._item_logprobs: list[Json] = []
        item = self._item | self._body("") | {"status": "in_progress"}
        yield self._event(
            "output_item.added",
            output_index=len(self._output),
            item=item | ({"content": []} if "content" in item else {}),
        )
        if "content" in item:
            yield self._inner("content_part.added", part=item["content"][0])

    def _grow(self, text: str) -> Iterator[Json]:
        """A custom tool's text is known only once its JSON is whole."""
        assert self._item is not None
        self._texts.append(text)
        name = f"{_ITEMS[kind := self._item['type']][1]}.delta"
        if kind == "message":
            logprobs, self._tokens = self._logprobs(self._tokens), []
            self._item_logprobs += logprobs
            yield self._inner(name, delta=text, logprobs=logprobs)
        elif kind != "custom_tool_call":
            yield self._inner(name, delta=text)

    def _close(self, is_whole: bool) -> Iterator[Json]:
        if self._item is None:
            return
        kind, text = self._item["type"], "".join(self._texts)
        name = _ITEMS[kind][1]
        if kind == "custom_tool_call":
            text = _custom_input(text) if is_whole else ""
            yield self._inner(f"{name}.delta", delta=text)
        if kind == "message":  # the last tokens may have no text of their own
            self._item_logprobs, self._tokens = self._item_logprobs + self._logprobs(self._tokens), []
        body = self._body(text)
        if "content" in body:
            (part,) = body["content"]
            yield self._inner(f"{name}.done", **{x: part[x] for x in ("text", "logprobs") if x in part})
            yield self._inner("content_part.done", part=part)
        else:
            yield self._inner(f"{name}.done", name=self._item["name"], **body)
        item = self._item | body | {"status": "completed" if is_whole else "incomplete"}
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item = None

    def _body(self, text: str) -> Json:
        """The open item's fields that hold its text."""
        assert self._item is not None
        match self._item["type"]:
            case "message":
                part = {
                    "type": "output_text",
                    "text": text,
                    "annotations": [],
                    "logprobs": [*self._item_logprobs],
                }
                return {"role": "assistant", "content": [part]}
            case "reasoning":
                return {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            case kind:
                return {"arguments" if kind == "function_call" else "input": text}

    def _inner(self, kind: str, **fields: Any) -> Json:
        """An event within the open item."""
        assert self._item is not None
        part = {"content_index": 0} if self._item["type"] in ("message", "reasoning") else {}
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **part, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def _response(self, status: str) -> Json:
        fields, settings, (prompt, cached, new, thought) = self._fields, self.prompts[0].settings, self.usage
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": prompt + new,
        }
        echoed = ("instructions", "max_output_tokens", "reasoning", "user")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "output": [*self._output],
            "usage": None if status == "in_progress" else usage,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id")),
            **{name: fields.get(name) for name in echoed},
            "metadata": fields.get("metadata", {}),
            "text": {"format": {"type": "text"}} | group(fields, "text"),
            "tools": self._tools.accepted,
            "tool_choice": fields.get("tool_choice", "auto"),
            "parallel_tool_calls": settings.parallel_tool_calls is not False,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "store": False,
            "truncation": "disabled",
        }


def _response_format(text: Json) -> Json:
    match shape := text.get("format"):
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"response_format": {"type": "json_object"}}
        case {"type": "json_schema", "schema": dict(schema)}:
            wanted = {"schema": schema, "strict": shape.get("strict")}
            return {"response_format": {"type": "json_schema", "json_schema": wanted}}
    raise ValueError(
        '"text.format" needs the "type" "text" or "json_object", or "json_schema" with a "schema"'
    )


def _custom_input(arguments: str) -> str:
    """Arguments of another form are passed on as they are, for the tool to refuse."""
    value = json.loads(arguments).get(CUSTOM_KEY)
    return value if isinstance(value, str) else arguments
