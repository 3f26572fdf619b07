"""A job's updates in the forms of OpenAI's API. A whole answer is the sum of its stream's."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ..answering.loaded_pair import LoadedPair
from ..chat.events import Content, Parts, Token
from .request import Request
from .worker import Update

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer:
    """`add` takes updates until it `is_whole`. It returns a stream's chunks, or keeps all for `whole`."""

    def __init__(self, request: Request, model: str, pair: LoadedPair) -> None:
        self._request, self._pair, count = request, pair, len(request.prompts) * request.n
        prefix = "chatcmpl" if request.is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
        self._last = [Update(number, Parts(), None, 0, 0) for number in range(count)]
        self._parts = [Parts([Content(self._echo(number))] * bool(request.echoed)) for number in range(count)]
        self._calls, self.streams = [0] * count, request.streams

    @property
    def is_whole(self) -> bool:
        return all(each.finish_reason for each in self._last)

    def first_chunks(self) -> Iterator[Json]:
        for number, parts in enumerate(self._parts):
            if self._request.is_chat:
                yield self._chunk(
                    self._choice(number, Parts()) | {"delta": {"role": "assistant", "content": ""}}
                )
            elif parts:
                yield self._chunk(self._choice(number, parts))

    def add(self, update: Update) -> list[Json]:
        number, parts, finish_reason, *_ = self._last[update.number] = update
        if not self._request.streams:
            self._parts[number] += parts
            return []
        choices = [self._choice(number, parts)] if parts else []
        choices += [self._choice(number, Parts(), finish_reason)] if finish_reason else []
        return list(map(self._chunk, choices))

    def last_chunks(self) -> list[Json]:
        return [self._chunk() | {"usage": self._usage()}] if self._request.streams_usage else []

    def whole(self) -> str:
        """As JSON. A choice at a time, since `json.dumps` holds up every other thread."""
        choices = (
            json.dumps(self._choice(x.number, self._parts[x.number], x.finish_reason)) for x in self._last
        )
        kind = "chat.completion" if self._request.is_chat else "text_completion"
        rest = json.dumps(self._head | {"object": kind, "usage": self._usage()})
        return f'{rest[:-1]}, "choices": [{", ".join(choices)}]}}'

    def _chunk(self, *choices: Json) -> Json:
        kind = "chat.completion.chunk" if self._request.is_chat else "text_completion"
        usage = {"usage": None} if self._request.streams_usage else {}
        return self._head | {"object": kind, "choices": choices} | usage

    def _choice(self, number: int, parts: Parts, finish_reason: str | None = None) -> Json:
        request, logprobs = self._request, None
        if request.top_logprobs is not None and (parts.tokens or not request.streams):
            logprobs = (self._chat_logprobs if request.is_chat else self._text_logprobs)(parts.tokens)
        choice = {"index": number, "logprobs": logprobs, "finish_reason": finish_reason}
        if not request.is_chat:
            return choice | {"text": parts.content}
        calls = [call.as_openai() for call in parts.calls]
        if request.streams:
            calls = [call | {"index": index} for index, call in enumerate(calls, self._calls[number])]
            self._calls[number] += len(calls)
        # Some clients read the one name for a thought, and some the other.
        fields = {"content": parts.content, "tool_calls": calls}
        fields |= {"reasoning": parts.reasoning, "reasoning_content": parts.reasoning}
        present = {name: value for name, value in fields.items() if value}
        if request.streams:
            return choice | {"delta": present}
        return choice | {"message": {"role": "assistant", "content": None if calls else ""} | present}

    def _usage(self) -> Json:
        """A prompt counts once, whatever n."""
        prompt = sum(len(each.ids) for each in self._request.prompts)
        made, reused = (
            sum(x.tokens for x in self._last),
            sum(x.reused for x in self._last[:: self._request.n]),
        )
        counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": reused}}

    def _echo(self, number: int) -> str:
        return self._request.echoed[number // self._request.n] if self._request.echoed else ""

    def _chat_logprobs(self, tokens: list[Token]) -> Json:
        content = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*each) for each in top]}
            for token, _, (chosen, top) in tokens
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, tokens: list[Token]) -> Json:
        chosen = [self._entry(each.id, each.logprobs.chosen) for each in tokens]
        tops = [
            [own, *(self._entry(*x) for x in each.logprobs.top)]
            for own, each in zip(chosen, tokens, strict=True)
        ]
        return {
            "tokens": [each["token"] for each in chosen],
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": [{each["token"]: each["logprob"] for each in (*top, own)} for own, *top in tops],
            "text_offset": [each.offset for each in tokens],
        }

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._pair.vocabulary.decode_bytes([token])
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(raw)}
