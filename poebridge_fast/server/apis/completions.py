"""OpenAI's /v1/chat/completions and /v1/completions."""

import itertools
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

from ... import checks
from ...answering.encoder import Encoded
from ...answering.settings import Settings
from ...chat.chats import Message
from ...chat.events import Arguments, Call, CallStart, Content, Parts, Token
from .. import request
from ..errors import ApiError
from ..request import MAX_CHOICES, MAX_MESSAGES, Json, Request, flag
from ..worker import Update
from .exchange import Exchange, data_line, new_id

COMPLETION_BUDGET = 16  # OpenAI's default for /v1/completions
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_CHAT_ONLY = ("messages", "tools", "documents", "system", "system_prompt", "chat_template_kwargs")


class _Completion(Exchange):
    _PREFIX: ClassVar[str]
    _OBJECTS: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    def whole(self) -> str:
        """A choice at a time, since `json.dumps` holds up every other thread."""
        choices = (self._choice(x.number, self._parts[x.number], x.finish_reason) for x in self._last)
        rest = json.dumps(self._head | {"object": self._OBJECTS[0], "usage": self._usage()})
        return f'{rest[:-1]}, "choices": [{", ".join(map(json.dumps, choices))}]}}'

    def last_events(self, error: ApiError | None) -> list[Json]:
        if error is not None:
            return [self.error_body(error)]
        return [self._chunk() | {"usage": self._usage()}] if self._streams_usage else []

    def written(self, events: Iterable[Json], is_last: bool = False) -> str:
        return "".join(map(data_line, events)) + "data: [DONE]\n\n" * is_last

    def _shared(self, fields: Json, *own: str, may_only_read: bool = False) -> Request:
        checks.integer('"n"', n := fields.get("n", 1), 1, MAX_CHOICES)
        self._streams_usage = flag(request.group(fields, "stream_options"), "include_usage")
        self._head = {"id": new_id(self._PREFIX), "created": self._created, "model": self.model}
        own += ("n", "logprobs", "top_logprobs", *["best_of"] * (fields.get("best_of") == n))
        return replace(Request.of(fields, own, may_only_read), n=n)

    def _events(self, update: Update) -> Iterator[Json]:
        if update.parts:
            yield self._chunk(self._choice(update.number, update.parts))
        if update.finish_reason:
            yield self._chunk(self._choice(update.number, Parts(), update.finish_reason))

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return self._head | {"object": self._OBJECTS[1], "choices": choices} | usage

    def _choice(self, number: int, parts: Parts, finish_reason: str | None = None) -> Json:
        own = {"index": number, "logprobs": None, "finish_reason": finish_reason}
        has_logprobs = self.request.top_logprobs is not None and bool(
            parts.tokens or not self.request.streams
        )
        return own | self._said(number, parts, has_logprobs)

    @abstractmethod
    def _said(self, number: int, parts: Parts, has_logprobs: bool) -> Json:
        """A choice's other fields."""

    def _usage(self) -> Json:
        prompt, cached, new, thought = self.usage
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        details = {"completion_tokens_details": {"reasoning_tokens": thought}}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}} | details


class ChatCompletion(_Completion):
    _PREFIX, _OBJECTS = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def _read(self, fields: Json) -> Request:
        request.refuse(fields, "prompt")
        shared = self._shared(fields, "continue_final_message", "add_generation_prompt")
        top = request.top_logprobs(fields, "top_logprobs") if flag(fields, "logprobs") else None
        if top is None and fields.get("top_logprobs"):
            raise ValueError('"top_logprobs" needs "logprobs": true')
        messages, continues = _messages(fields.get("messages")), flag(fields, "continue_final_message")
        if continues and messages[-1]["role"] != "assistant":
            raise ValueError('"continue_final_message" needs a chat that ends on the assistant\'s message')
        if fields.get("add_generation_prompt", not continues) == continues:
            raise ValueError('"add_generation_prompt" must be the opposite of "continue_final_message"')
        self._calls = [0] * shared.n  # that each choice's stream has begun
        return replace(shared, messages=messages, continues=continues, top_logprobs=top)

    def first_events(self) -> Iterator[Json]:
        for number in range(self.request.n):
            yield self._chunk(self._choice(number, Parts()) | {"delta": {"role": "assistant", "content": ""}})

    def _said(self, number: int, parts: Parts, has_logprobs: bool) -> Json:
        streams = self.request.streams
        calls = self._call_deltas(number, parts) if streams else [call.as_openai() for call in parts.calls]
        # Some clients read the one name for a thought, and some the other.
        fields = {"content": parts.content, "tool_calls": calls}
        fields |= {"reasoning": parts.reasoning, "reasoning_content": parts.reasoning}
        present = {name: value for name, value in fields.items() if value}
        message = {"role": "assistant", "content": None if calls else ""} | present
        logprobs = {"content": self._logprobs(parts.tokens), "refusal": None} if has_logprobs else None
        return {"logprobs": logprobs} | ({"delta": present} if streams else {"message": message})

    def _call_deltas(self, number: int, parts: Parts) -> list[Json]:
        deltas: dict[int, Json] = {}
        for event in parts.events:
            if isinstance(event, CallStart):
                deltas[self._calls[number]] = Call(event.name, "", event.id).as_openai()
                self._calls[number] += 1
            elif isinstance(event, Arguments):
                delta = deltas.setdefault(self._calls[number] - 1, {"function": {}})
                delta["function"]["arguments"] = event.text
        return [delta | {"index": index} for index, delta in deltas.items()]


class TextCompletion(_Completion):
    """With `echo`, a choice begins with its prompt, and so do its log-probabilities."""

    _PREFIX, _OBJECTS = "cmpl-", ("text_completion", "text_completion")

    def _read(self, fields: Json) -> Request:
        request.refuse(fields, *_CHAT_ONLY)
        self._echoes, suffix = flag(fields, "echo"), fields.get("suffix") or None
        shared = self._shared(fields, "echo", "suffix", may_only_read=self._echoes)
        top = None if fields.get("logprobs", False) is False else request.top_logprobs(fields, "logprobs")
        if not isinstance(suffix, str | None) or (suffix and self._echoes):
            raise ValueError('"suffix" must be a string, and does not work with "echo"')
        return replace(
            shared,
            defaults=Settings(max_new_tokens=COMPLETION_BUDGET),
            texts=_texts(fields.get("prompt"), shared.n),
            suffix=suffix,
            top_logprobs=top,
            scores_prompts=self._echoes and top is not None,
        )

    def begin(self, prompts: list[Encoded]) -> None:
        super().begin(prompts)
        self._unechoed = set(range(len(self._last) * self._echoes))
        # Each prompt's text, and where each of its tokens begins.
        self._echoed = list(map(self._echo, self.request.texts, prompts)) if self._echoes else []

    def _extended(self, update: Update) -> Update:
        if not self._echoes:
            return update
        place, parts = update.number // self.request.n, Parts()
        (text, offsets), ids = self._echoed[place], self.prompts[place].ids
        if update.number in self._unechoed:
            self._unechoed.remove(update.number)
            parts.add(Content(text))
            if self.request.scores_prompts:
                parts.tokens += map(Token, ids, offsets, (None, *update.prompt_logprobs))
        parts.add(*update.parts.events)
        parts.tokens += [each._replace(offset=len(text) + each.offset) for each in update.parts.tokens]
        return update._replace(parts=parts)

    def _echo(self, given: str | list[int], prompt: Encoded) -> tuple[str, list[int]]:
        """A token that the tokenizer has put before a text, such as BOS, has no place in it."""
        if isinstance(given, str) and not self.request.scores_prompts:
            return given, []
        pieces = self._pair.pieces(prompt.ids)
        text = given if isinstance(given, str) else "".join(pieces)
        starts = itertools.accumulate(map(len, pieces[:-1]), initial=len(text) - sum(map(len, pieces)))
        return text, [max(start, 0) for start in starts]

    def _said(self, number: int, parts: Parts, has_logprobs: bool) -> Json:
        return {
            "text": parts.content,
            "logprobs": self._text_logprobs(parts.tokens) if has_logprobs else None,
        }

    def _text_logprobs(self, tokens: list[Token]) -> Json:
        """Nothing predicts a prompt's first token, so it has nulls."""
        names, chosen, tops = [], list[float | None](), list[Json | None]()
        for token, _, logprobs in tokens:
            own = self._logprob(token, logprobs.chosen if logprobs else 0)
            names.append(own["token"])
            chosen.append(own["logprob"] if logprobs else None)
            # Of two tokens with one name, the likelier keeps it.
            found = [*(self._logprob(*x) for x in logprobs.top), own] if logprobs else []
            best = {x["token"]: x["logprob"] for x in found[::-1]}
            tops.append({x["token"]: best[x["token"]] for x in found} or None)
        offsets = [each.offset for each in tokens]
        return {"tokens": names, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets}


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


def _messages(items: Any) -> list[Message]:
    known = []
    for number, item in enumerate(request.objects(items, "messages", MAX_MESSAGES, 1), 1):
        if item.get("role") not in _ROLES:
            raise ValueError(f'message {number} needs a "role" that is one of {", ".join(_ROLES)}')
        if lost := [name for name in ("function_call", "audio", "images") if item.get(name)]:
            raise ValueError(f'message {number} has "{lost[0]}", which is not supported')
        item = {"reasoning_content": item.get("reasoning")} | item
        message = {name: item[name] for name in _MESSAGE_FIELDS if item.get(name) not in (None, [])}
        known.append({"content": ""} | message if item["role"] in ("assistant", "tool") else message)
    return known
