"""Prompts as the target's ids, checked from its tokenizer and config before any weights load."""

import copy
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import transformers

from ..models.families import position_limit
from ..models.loading import find_tokenizer, load_with_tokenizer
from . import chats, extras, grammar
from .dialect import HERMES, Dialect, Form
from .prompts import Prompt
from .settings import Settings

OPEN_BUDGET = 2**31  # as `max_new_tokens` of a `live` encoder: the rest of the context
_MOST_TOKENS = 2**20  # in a prompt, for a target that names no limit
_LEAST_OPEN_BUDGET = 512
# A template may serve these without naming them.
_PLAIN_FIELDS = ("role", "content", "weight", "tool_call_id")
_NEEDED = ("tools", "documents", "tool_calls")  # without these, the target would answer another question
_MARK = "mark {} to look for"


class TooLongError(ValueError):
    pass


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    settings: Settings  # the pair's defaults included
    continues: bool  # whether the answer goes on with the prompt's text, rather than begin a message
    form: Form = field(default_factory=Form)
    grammar: str | None = None


class Encoder:
    def __init__(self, target: str, settings: Settings, chat_template: bool, thinks: bool = True) -> None:
        """Unless it `thinks`, a template's `enable_thinking` is off by default."""
        # Where this fails, the loader names the cause, and does so before it reads any weights.
        unloaded, self._tokenizer = _without_weights(target) or load_with_tokenizer(target, "cpu")
        self.positions, self._settings = position_limit(unloaded), settings
        self._vocab_size = unloaded.config.get_text_config().vocab_size
        self._dialect, self._added = Dialect(self._tokenizer), self._tokenizer.get_added_vocab()
        self._is_live, self._switches = False, list[int]()
        self.chats = chat_template and self._tokenizer.chat_template is not None
        self._thinks = thinks
        # What the template has no use for, and the first prompt that had it.
        self._losses: dict[str, str] = {}

    def live(self, context: int | None, switches: Sequence[int]) -> "Encoder":
        """For a server or a chat. It fits budgets into the context, and every reply has a `Form`.

        Past its `switches` the target is slow, so an open budget ends at the next one.
        """
        live = copy.copy(self)
        live.positions, live._switches, live._is_live = context or _MOST_TOKENS, list(switches), True
        return live

    def __call__(self, prompt: Prompt, continues: bool | None = None) -> Encoded:
        """By default it `continues` a chat that ends on the assistant's message."""
        if prompt.unsupported:
            raise ValueError(
                f'{prompt.origin} has "{prompt.unsupported[0]}", which is not implemented. '
                "Remove that field to get an answer without it"
            )
        prompt = replace(prompt, settings=self._settings | prompt.settings)
        if not self.chats:
            return self.plain(_plain(prompt), prompt.settings, prompt.origin)
        if continues is None:
            continues = chats.role_of(prompt.messages[-1]) == "assistant"
        text, form = self._rendered(prompt, continues)
        ids = self._ids(text, prompt.origin, is_chat=True)
        encoded = self._finished(Encoded(ids, prompt.settings, continues, form), prompt.origin)
        if continues and encoded.grammar is not None:
            raise ValueError(f"{prompt.origin} continues a message, but a schema can only shape a whole one")
        return encoded

    def plain(self, text: str | list[int], settings: Settings, origin: str) -> Encoded:
        """A text, or its ids, with no chat template."""
        if settings.get("tool_choice", "none") not in ("auto", "none"):
            raise ValueError(f'{origin} has "tool_choice", but no chat template is in use: leave it out')
        ids = self._ids(text, origin, is_chat=False) if isinstance(text, str) else text
        return self._finished(Encoded(ids, self._settings | settings, continues=True), origin)

    def warn_of_losses(self) -> None:
        """Of the arguments and fields that the chat template has passed over so far."""
        for loss, origin in self._losses.items():
            warnings.warn(f"the target's chat template {loss} (first in {origin})", stacklevel=1)

    def _ids(self, text: str, origin: str, is_chat: bool) -> list[int]:
        """Tokenising takes some 75 bytes a character, so ever longer beginnings of a huge text go first."""
        tokenise = partial(self._tokenizer, add_special_tokens=not is_chat, return_special_tokens_mask=True)
        limit = self.positions or _MOST_TOKENS
        size = 8 * limit
        while size < len(text):
            if len(tokenise(text[:size]).input_ids) > 1.5 * limit:  # well over, since a cut word takes more
                raise TooLongError(f"{origin} is too long: its {len(text)} characters pass {limit} tokens")
            size *= 2
        encoding = tokenise(text)
        ids, added = encoding.input_ids, encoding.special_tokens_mask
        second_bos = ids[:2] == [self._tokenizer.bos_token_id] * 2 and added[0]
        return ids[1:] if second_bos else ids

    def _finished(self, encoded: Encoded, origin: str) -> Encoded:
        """Checked, and with its budget and its grammar."""
        if not encoded.ids:
            raise ValueError(f"{origin} has nothing that the target's tokenizer can read")
        settings = self._fitted(encoded.settings, len(encoded.ids), origin)
        if unknown := [token for token in settings.get("logit_bias", ()) if int(token) >= self._vocab_size]:
            raise ValueError(
                f'{origin}: "logit_bias" has {unknown[0]}, but the last id is {self._vocab_size - 1}'
            )
        try:
            if (rules := grammar.of_reply(encoded.form, settings, self._added)) is not None:
                from . import matcher

                matcher.check(rules)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from error
        if rules is not None and (settings.get("min_new_tokens") or settings.get("ignore_eos")):
            raise ValueError(
                f'{origin}: a schema says where an answer ends, so leave out "min_tokens" and "ignore_eos"'
            )
        return replace(encoded, settings=settings, grammar=rules)

    def _fitted(self, settings: Settings, length: int, origin: str) -> Settings:
        budget, room = settings["max_new_tokens"], (self.positions or 2**63) - length
        if not self._is_live:
            if budget > room:
                raise TooLongError(
                    f"{origin} is too long: its {length} tokens and a budget of {budget} new ones "
                    f"pass the target's {self.positions} positions"
                )
            return settings
        if room < 1:
            raise TooLongError(
                f"{origin} is too long: it has {length} tokens, but the maximum context length is "
                f"{self.positions} tokens, with the answer"
            )
        if budget == OPEN_BUDGET:
            budget = min([room, *(x - length for x in self._switches if x - length >= _LEAST_OPEN_BUDGET)])
        budgets = {name: settings[name] for name in ("max_new_tokens", "min_new_tokens") if name in settings}
        return settings | {name: min(value, budget, room) for name, value in budgets.items()}

    def _rendered(self, prompt: Prompt, continues: bool) -> tuple[str, Form]:
        settings, arguments = prompt.settings, dict(prompt.settings.get("chat_template_kwargs", {}))
        # A record that asks for neither gets the template's own prompt, and the model's own text.
        has_form = self._is_live or bool(settings.keys() & {"response_format", "tool_choice"})
        form = self._tool_form(prompt) if has_form else Form()
        try:
            template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
            messages = chats.for_template(prompt.messages, settings.get("system_prompt"), template)
            if has_form:
                tools = arguments.pop("tools", [])
                messages, tools = self._dialect.adapted(messages, tools if form.calls else [])
                arguments |= {"tools": tools} if tools else {}
                template = self._tokenizer.get_chat_template(tools=tools or None)
            arguments = self._with_thinking(arguments, template)
            ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
            render = partial(
                self._tokenizer.apply_chat_template,
                chat_template=template,
                tokenize=False,
                **ending,
                **arguments,
            )
            text = render(messages)
            lost = _lost(messages, text, render)
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"{prompt.origin} does not suit the target's chat template: {error}") from error
        fields = [name for m in messages for name, value in m.items() if value and name not in _PLAIN_FIELDS]
        named = set(re.findall(r"\w+", template))
        unused = [name for name in dict.fromkeys((*arguments, *fields)) if name not in named]
        if lost := lost + [
            f'"{name}"' for name in unused if name in _NEEDED + ("reasoning_effort",) * self._is_live
        ]:
            raise ValueError(
                f"{prompt.origin} has {lost[0]}, which the target's chat template would leave out"
            )
        for name in () if self._is_live else unused:
            self._losses.setdefault(f'has no use for "{name}"', prompt.origin)
        if has_form and not continues:
            thought, in_thought = self._dialect.thought(template, text)
            form = replace(form, thought=thought, in_thought=in_thought)
        return text, form

    def _tool_form(self, prompt: Prompt) -> Form:
        settings, choice = prompt.settings, prompt.settings.get("tool_choice", "auto")
        try:
            functions = extras.functions(settings.get("chat_template_kwargs", {}).get("tools") or [])
        except ValueError as error:
            raise ValueError(f"{prompt.origin}: {error}") from error
        if is_named := isinstance(choice, dict):
            functions = {name: x for name, x in functions.items() if name == choice["function"]["name"]}
        if not functions and choice not in ("auto", "none"):
            raise ValueError(f'{prompt.origin}: "tool_choice" needs a function that is not among its "tools"')
        if not functions or choice == "none":
            return Form()
        one_call = is_named or not settings.get("parallel_tool_calls", True)
        return Form(calls=self._dialect.own_calls or HERMES, functions=functions, one_call=one_call)

    def _with_thinking(self, arguments: dict[str, Any], template: str) -> dict[str, Any]:
        """A request's `reasoning_effort` turns thinking on or off, unless the template reads it."""
        has_switch = "enable_thinking" in template
        if self._is_live and "reasoning_effort" in arguments and "reasoning_effort" not in template:
            thinks = arguments["reasoning_effort"] not in ("none", "minimal")
            if has_switch or thinks == (self._dialect.thought(template, "")[0] is not None):
                arguments = {"enable_thinking": thinks} | arguments
                del arguments["reasoning_effort"]
        return {"enable_thinking": False} | arguments if has_switch and not self._thinks else arguments


def _lost(
    messages: list[chats.Message], text: str, render: Callable[[list[chats.Message]], str]
) -> list[str]:
    """A template passes over what it does not know, in silence. It may also rewrite what it does know."""
    marks = {i: _MARK.format(i) for i, m in enumerate(messages) if m["content"].strip() not in text}
    marked = (
        render([m | {"content": marks.get(i, m["content"])} for i, m in enumerate(messages)]) if marks else ""
    )
    return [f'a "{messages[i]["role"]}" message' for i, mark in marks.items() if mark not in marked]


def _plain(prompt: Prompt) -> str:
    if not isinstance(prompt.content, str):
        need, remedy = '"messages"', 'give a "prompt"'
    elif prompt.later_turns:
        need, remedy = "several turns", "give one"
    elif prompt.settings.get("system_prompt"):
        need, remedy = "a system prompt", "make it part of the prompt, or pass --system-prompt ''"
    elif arguments := prompt.settings.get("chat_template_kwargs"):
        need, remedy = f'"{next(iter(arguments))}"', "leave it out"
    else:
        return prompt.content
    raise ValueError(f"{prompt.origin} has {need}, but no chat template is in use: {remedy}")


def _without_weights(name: str) -> tuple[Any, Any] | None:
    """A target without its weights, and its tokenizer."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception:
        return None
    if hasattr(config, "dflash_config") or any(a.endswith("MaskedLM") for a in config.architectures or ()):
        return None
    unloaded = SimpleNamespace(name_or_path=name, config=config)
    tokenizer = find_tokenizer(unloaded)
    return None if tokenizer is None or tokenizer.chat_template == "" else (unloaded, tokenizer)
