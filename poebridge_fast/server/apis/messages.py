"""Anthropic's /v1/messages."""

import datetime
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ... import checks
from ...answering.encoder import Encoded
from ...answering.settings import Settings
from ...chat.events import Arguments, Call, CallEnd, CallStart, Content, Event, Reasoning
from .. import request
from ..errors import ApiError
from ..request import MAX_MESSAGES, MAX_TOOLS, Json, Request, flag, group, objects, string
from ..worker import Update
from .exchange import Exchange, new_id
from .history import History, parts_of, text_of

# Clients send back only thoughts that have a signature, and nothing checks it. After these letters it holds
# any text that was omitted from its block, so that the model sees its thought again, and the cache fits.
_SIGNATURE = "unsigned"
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# They are translated here, or ask for hosted tools, which are skipped.
_OWN = ("system", "tools", "tool_choice", "thinking", "output_config", "output_format", "mcp_servers")


class MessageExchange(Exchange):
    def _read(self, fields: Json) -> Request:
        request.refuse(fields, "prompt", "prefill", "thread", "resumption", "compaction")
        thinking, output = group(fields, "thinking"), group(fields, "output_config")
        self._hides_thoughts = thinking.get("display") == "omitted"
        self._id, self._blocks = new_id("msg_"), -1  # those that are closed, once the stream has begun
        self._has_broken_call = False  # in the stream, which cannot take it back
        self._open: str | None = None  # that block's type
        self._omitted: list[str] = []  # of its text
        others = {name: value for name, value in fields.items() if name not in _OWN}
        shape = _response_format(output.get("format", fields.get("output_format")))
        shared = Request.of(others | _tools(fields) | _thinking(thinking) | shape, may_only_read=True)
        messages = _messages(fields)
        if messages[-1] == {"role": "assistant", "content": ""} and len(messages) > 1:
            messages.pop()
        return replace(
            shared,
            defaults=Settings(chat_template_kwargs={"enable_thinking": False}),
            messages=messages,
            continues=messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
            effort=string(output, "effort", '"output_config"') if "effort" in output else None,
        )

    def begin(self, prompts: list[Encoded]) -> None:
        if self.request.settings.max_new_tokens is None:  # only a count goes without
            raise ValueError('"max_tokens" is required')
        super().begin(prompts)

    def whole(self) -> str:
        blocks = [self._block(item) for item in self._parts[0].items()]
        return json.dumps(self._message() | {"content": blocks} | self._ending())

    def last_events(self, error: ApiError | None) -> Iterator[Json]:
        if error is not None:
            yield self.error_body(error)
            return
        yield from self._close()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._message()["usage"]}
        yield {"type": "message_stop"}

    def keep_alive(self) -> str:
        return self.written([{"type": "ping"}])

    @staticmethod
    def error_body(error: ApiError) -> Json:
        """Claude Code shortens its conversation at these first words."""
        message = "prompt is too long: " * (error.code == "context_length_exceeded") + str(error)
        kind = _ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @staticmethod
    def model_card(name: str, context: int, created: int) -> Json:
        date = datetime.datetime.fromtimestamp(created, datetime.UTC).isoformat()
        own = {"lifecycle": "active", "max_input_tokens": context, "max_tokens": context}
        return {"id": name, "type": "model", "display_name": name, "created_at": date} | own

    @staticmethod
    def model_list(card: Json) -> Json:
        return {"data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}

    def _events(self, update: Update) -> Iterator[Json]:
        if self._blocks < 0:  # only now is it known how much of the prompt was cached
            self._blocks = 0
            yield {"type": "message_start", "message": self._message()}
        for event in update.parts.events:
            yield from self._streamed(event)

    def _streamed(self, event: Event) -> Iterator[Json]:
        match event:
            case CallStart(call_id, name):
                yield from self._start(self._block(Call(name, "{}", call_id)))
            case Arguments(text):
                yield self._delta("input_json_delta", partial_json=text)
            case CallEnd(is_whole):
                self._has_broken_call |= not is_whole
                yield from self._close()
            case Content(text):
                if self._open != "text":
                    yield from self._start(self._block(Content("")))
                yield self._delta("text_delta", text=text)
            case Reasoning(text):
                if self._open != "thinking":
                    yield from self._start(self._block(Reasoning("")) | {"signature": ""})
                if self._hides_thoughts:
                    self._omitted.append(text)
                else:
                    yield self._delta("thinking_delta", thinking=text)

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._blocks, "delta": {"type": kind} | fields}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature="".join([_SIGNATURE, *self._omitted]))
            self._omitted.clear()
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._blocks}
            self._blocks, self._open = self._blocks + 1, None

    def _block(self, item: Reasoning | Content | Call) -> Json:
        if isinstance(item, Call):
            arguments = json.loads(item.arguments, parse_float=_finite)
            return {"type": "tool_use", "id": item.id, "name": item.name, "input": arguments}
        if isinstance(item, Content):
            return {"type": "text", "text": item.text}
        shown, omitted = ("", item.text) if self._hides_thoughts else (item.text, "")
        return {"type": "thinking", "thinking": shown, "signature": _SIGNATURE + omitted}

    def _message(self) -> Json:
        """With no content yet. This API's `input_tokens` leaves out the cached ones."""
        prompt, cached, new, thought = self.usage
        usage: Json = {"input_tokens": prompt - cached, "output_tokens": new}
        usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        usage |= {"output_tokens_details": {"thinking_tokens": thought}}
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self) -> Json:
        """Clients mend a call's unfinished JSON, unless they are told that the message was cut off."""
        (last,), (prompt,) = self._last, self.prompts
        reason = "length" if self._has_broken_call else str(last.finish_reason)
        if reason == "stop" and last.stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop}
        is_full = last.tokens == prompt.budget < (self.request.settings.max_new_tokens or 0)
        cut = "model_context_window_exceeded" if is_full else "max_tokens"
        reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": cut}
        return {"stop_reason": reasons[reason], "stop_sequence": None}


def _finite(number: str) -> float | str:
    """JSON has no infinity, so 1e999 stays a text."""
    return value if abs(value := float(number)) < float("inf") else number


def _messages(fields: Json) -> list[Json]:
    history = History()
    if system := text_of(fields.get("system", ""), '"system"'):
        history.say("system", system)
    for number, message in enumerate(objects(fields.get("messages"), "messages", MAX_MESSAGES, 1), 1):
        origin, texts = f"message {number}", []
        checks.choice(f'the "role" of {origin}', role := message.get("role"), ("user", "assistant", "system"))
        for block in (blocks := parts_of(message.get("content"), origin)):
            match role, block.get("type"):
                case "user", "tool_result":
                    text = "Error: " * flag(block, "is_error") + _text(block.get("content", ""), origin)
                    history.result(string(block, "tool_use_id", f"a tool_result in {origin}"), text)
                case "assistant", "tool_use":
                    call_id, name = (string(block, x, f"a tool_use in {origin}") for x in ("id", "name"))
                    if not isinstance(arguments := block.get("input"), dict):
                        raise TypeError(f'a tool_use in {origin} needs an "input" that is an object')
                    history.call(call_id, name, arguments)
                case "assistant", "thinking":
                    history.think(_thought(block, f"a thinking block in {origin}"))
                case "assistant", "redacted_thinking":  # only its maker can read it
                    pass
                case _:
                    texts.append(block)
        if texts or not blocks:
            history.say(str(role), _text(texts, origin))
    return history.messages()


def _thought(block: Json, origin: str) -> str:
    signature = string({"signature": ""} | block, "signature", origin)
    omitted = signature.removeprefix(_SIGNATURE) if signature.startswith(_SIGNATURE) else ""
    return string(block, "thinking", origin) or omitted


def _text(content: Any, origin: str) -> str:
    return text_of(content, origin, _other_text)


def _other_text(block: Json, origin: str) -> str | None:
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(body)}}:
            pass
        case {"type": "document", "source": {"type": "content", "content": content}}:
            body = _text(content, origin)
        case {"type": "search_result", "content": content}:
            body = _text(content, origin)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case _:
            return None
    labels = (block.get(name) for name in ("title", "source", "context"))
    return "\n".join([*(label for label in labels if isinstance(label, str)), body])


def _tools(fields: Json) -> Json:
    """As a chat completion has them. Tools of Anthropic's own types come with no schema, and are skipped."""
    tools, choice = list[Json](), group(fields, "tool_choice")
    for tool in objects(fields.get("tools", []), "tools", MAX_TOOLS):
        if tool.get("type", "custom") == "custom":
            name = string(tool, "name", "each tool")
            if not isinstance(schema := tool.get("input_schema"), dict):
                raise ValueError(f'the tool "{name}" needs an "input_schema" that is a JSON schema')
            function = {"name": name, "description": tool.get("description", ""), "parameters": schema}
            tools.append(
                {
                    "type": "function",
                    "function": function | ({"strict": True} if flag(tool, "strict") else {}),
                }
            )
    checks.choice(
        'the "type" of "tool_choice"', kind := choice.get("type", "auto"), ("auto", "any", "tool", "none")
    )
    wanted: Any = "required" if kind == "any" else kind
    if kind == "tool":
        wanted = {"type": "function", "function": {"name": string(choice, "name", '"tool_choice"')}}
    is_single = flag(choice, "disable_parallel_tool_use")
    return {"tools": tools, "tool_choice": wanted, "parallel_tool_calls": not is_single}


def _thinking(thinking: Json) -> Json:
    if not thinking:
        return {}
    checks.choice('the "type" of "thinking"', kind := thinking.get("type"), _THINKING)
    if kind != "enabled":
        return {"enable_thinking": kind != "disabled"}
    checks.integer('"budget_tokens"', budget := thinking.get("budget_tokens"), 0)
    return {"enable_thinking": True, "thinking_budget": budget}


def _response_format(shape: Any) -> Json:
    match shape:
        case None:
            return {}
        case {"type": "json_schema", "schema": dict(schema)}:
            wanted = {"schema": schema, "strict": True}
            return {"response_format": {"type": "json_schema", "json_schema": wanted}}
    raise ValueError('the "format" of "output_config" needs the "type" "json_schema" and a "schema"')
