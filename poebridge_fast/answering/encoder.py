"""Prompts as the target's ids, checked from its tokenizer and config before any weights load."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import transformers

from ..batch.prompts import Prompt
from ..chat import chats, grammar
from ..chat.dialect import Form
from ..chat.rendering import Renderer
from ..models.families import position_limit
from ..models.loading import find_tokenizer, load_with_tokenizer
from .settings import Settings

OPEN_BUDGET = 2**31  # as `max_new_tokens` of a `live` encoder: the rest of the context
_MOST_TOKENS = 2**20  # in a prompt, for a target that names no limit
_LEAST_OPEN_BUDGET = 512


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
        self._added = self._tokenizer.get_added_vocab()
        self._is_live, self._switches = False, list[int]()
        self.chats = chat_template and self._tokenizer.chat_template is not None
        self._render = Renderer(self._tokenizer, thinks)

    def live(self, context: int | None, switches: Sequence[int]) -> "Encoder":
        """For a server or a chat. It fits budgets into the context, and every reply has a `Form`.

        Past its `switches` the target is slow, so an open budget ends at the next one.
        """
        live = copy.copy(self)
        live.positions, live._switches, live._is_live = context or _MOST_TOKENS, list(switches), True
        live._render = Renderer(self._tokenizer, self._render.thinks, is_live=True)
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
        text, form = self._render(_chat(prompt), continues)
        ids = self._ids(text, prompt.origin, is_chat=True)
        encoded = self._finished(Encoded(ids, prompt.settings, continues, form), prompt.origin)
        if continues and encoded.grammar is not None:
            raise ValueError(f"{prompt.origin} continues a message, but a schema can only shape a whole one")
        return encoded

    def plain(self, text: str | list[int], settings: Settings, origin: str) -> Encoded:
        """A text, or its ids, with no chat template. A text that starts with BOS gets no second one."""
        if settings.get("tool_choice", "none") not in ("auto", "none"):
            raise ValueError(f'{origin} has "tool_choice", but no chat template is in use: leave it out')
        ids = self._ids(text, origin, is_chat=False) if isinstance(text, str) else text
        return self._finished(Encoded(ids, self._settings | settings, continues=True), origin)

    def warn_of_losses(self) -> None:
        """Of the arguments and fields that the chat template has passed over so far."""
        self._render.warn_of_losses()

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
            wanted, choice = settings.get("response_format"), settings.get("tool_choice", "auto")
            if (rules := grammar.of_reply(encoded.form, wanted, choice, self._added)) is not None:
                from ..chat import matcher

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


def _chat(prompt: Prompt) -> chats.Chat:
    own = prompt.settings
    return chats.Chat(
        prompt.messages,
        prompt.origin,
        own.get("system_prompt"),
        own.get("chat_template_kwargs", {}),
        own.get("response_format"),
        own.get("tool_choice", "auto"),
        own.get("parallel_tool_calls", True),
    )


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
