"""A request as prompts for the target, and as the worker's choices."""

import contextlib
import copy
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..answering.encoder import Encoded, Encoder, TooLongError
from ..answering.loaded_pair import LoadedPair
from ..answering.plan import Plan
from ..answering.prompt import Prompt, check_unicode
from ..answering.settings import Settings
from ..chat import chats
from ..config import Options
from .capacity import Capacity
from .errors import ApiError
from .request import ORIGIN, Request
from .worker import Choice

MAX_LOGPROBS = 2**19  # in all of a request's answers
LEAST_COUNTED = 2**16  # tokens. A prompt is counted up to twice the context, or so many
# Claude Code's. It changes in every request and means nothing to a model, so it would only defeat the cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


class Reader:
    def __init__(
        self, plan: Plan, pair: LoadedPair, capacity: Capacity, names: Sequence[str], takes_any_name: bool
    ) -> None:
        """`names` are those that the model answers to."""
        self._plan, self._pair, self._capacity = plan, pair, capacity
        self._encoder, self.names, self._takes_any_name = (
            plan.encoder.live(capacity.context),
            names,
            takes_any_name,
        )
        self._is_bridge = pair.options(plan.options).mixture_weight > 0

    def check_model(self, name: Any) -> None:
        if name and name not in self.names and not self._takes_any_name:
            message = (
                f'the model {json.dumps(name)[:200]} is not served here; "{self.names[0]}" is. '
                "With --any-model-name, the server answers to every name"
            )
            raise ApiError(404, message, "model_not_found")

    def prompts(self, request: Request) -> list[Encoded]:
        """With no grammar yet, so it does no work on schemas."""
        is_usual = (self._options(request).mixture_weight > 0) == self._is_bridge
        prompts = self._encoded(request, self._capacity.context if is_usual else self._capacity.other_context)
        return prompts if request.top_logprobs is None else _with_room_for_logprobs(prompts, request)

    def count(self, request: Request) -> int:
        """Its prompt may pass the context, since a client counts in order to shorten it."""
        return len(self._encoded(request, max(2 * self._capacity.context, LEAST_COUNTED))[0].ids)

    def choices(self, request: Request, prompts: list[Encoded]) -> list[Choice]:
        """As with `num_return_sequences`, each answer to a prompt draws from a stream of its own."""
        choices, options = list[Choice](), self._options(request)
        if request.top_logprobs is not None:
            _ = self._pair.vocabulary  # which names the tokens
        grammar = self._encoder.shaped(prompts[0]).grammar  # all have the same schemas
        for prompt in (replace(each, grammar=grammar) for each in prompts):
            shared = self._pair.sequence(prompt, options)
            shared = replace(shared, top_logprobs=request.top_logprobs, scores_prompt=request.scores_prompts)
            for stream in range(request.n):
                own = replace(shared, stream=stream, constraint=copy.copy(shared.constraint))
                choices.append(Choice(len(choices), own, options, self._pair.reply(prompt)))
        return choices

    def _options(self, request: Request) -> Options:
        return self._pair.options(self._plan.options | request.options)

    def _encoded(self, request: Request, context: int) -> list[Encoded]:
        self.check_model(request.model)
        encoder = self._encoder.within(context, request.defaults)
        own = request.settings.sampled() if request.n > 1 else request.settings
        if request.messages:
            return [_chat(encoder, request, own)]
        check_unicode("the prompt", [request.texts, request.suffix, own.given])
        return [encoder.read_plain(each, own, "the prompt", request.suffix) for each in request.texts]


def _chat(encoder: Encoder, request: Request, own: Settings) -> Encoded:
    if not encoder.chats:
        raise ValueError("no chat template is in use, so only /v1/completions is served: see --chat-template")
    messages = chats.read_messages(request.messages, ORIGIN, "continue")
    if (system := chats.own_system(messages)) is not None:
        if own.system_prompt is not None:
            raise ValueError(f'{ORIGIN} has both a "system" field and a system message: keep one')
        if (kept := _BILLING_HEADER.sub("", system)) != system:
            messages = [messages[0] | {"content": kept}] * bool(kept or len(messages) == 1) + messages[1:]
    if request.effort is not None and encoder.reads_effort:
        level = Settings(chat_template_kwargs={"reasoning_effort": request.effort})
        with contextlib.suppress(ValueError):
            return encoder.read(Prompt(messages, ORIGIN, level | own), request.continues)
    return encoder.read(Prompt(messages, ORIGIN, own), request.continues)


def _with_room_for_logprobs(prompts: list[Encoded], request: Request) -> list[Encoded]:
    """Only a budget that was left open is cut."""
    assert request.top_logprobs is not None
    tokens = MAX_LOGPROBS // (request.n * (request.top_logprobs + 1))
    if (most := (tokens - request.scores_prompts * sum(len(x.ids) for x in prompts)) // len(prompts)) < 1:
        raise TooLongError(f"the prompts would have over {MAX_LOGPROBS} logprobs: send fewer at a time")
    if any(x.budget > most for x in prompts) and request.settings.max_new_tokens is not None:
        raise ValueError(f'the answers could hold over {MAX_LOGPROBS} logprobs: "max_tokens" can be {most}')
    return [replace(x, budget=min(x.budget, most)) for x in prompts]
