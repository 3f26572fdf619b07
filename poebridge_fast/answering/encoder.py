"""Prompts as the target's ids, checked from its tokenizer and config before any weights load."""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from ..chat import chats, grammar, infill, token_bytes
from ..chat.form import Form
from ..chat.rendering import Renderer
from ..models.checkpoints.checkpoint import Checkpoint
from ..models.checkpoints.loading import load_with_tokenizer
from ..models.fallback.abilities import position_limit
from .prompt import Prompt
from .settings import OPEN_BUDGET, TEXT_SHAPES, Settings

_MOST_TOKENS = 2**20  # in a text, for a target that names no limit
_PIECE = 8192  # characters of a huge text that are tokenised at a time
# A run of spaces can have over 100 characters a token, so megabytes of it fit a long context, and take many
# seconds to tokenise. A server takes about four times the characters that would fill its context as prose.
_CHARACTERS_A_TOKEN, _LEAST_CHARACTER_LIMIT = 16, 2**20


class TooLongError(ValueError):
    pass


class SchemaError(ValueError):
    """A prompt's schemas cannot be enforced."""


@dataclass(frozen=True)
class Encoded:
    ids: Sequence[int]
    origin: str  # how an error names it
    settings: Settings  # the defaults included
    budget: int  # `max_new_tokens`, within the context
    continues: bool  # whether the answer goes on with the prompt's text, rather than begin a message
    form: Form = field(default_factory=Form)
    grammar: str | None = None
    # A chat's lengths up to its first turn, to the end of the user's last message, and to its last message's.
    boundaries: tuple[int, ...] = ()

    @property
    def has_schemas(self) -> bool:
        """Whether `Encoder.shaped` has any to compile, which can be slow."""
        return self.settings.response_format is not None or self.form.is_enforced

    @property
    def is_strict(self) -> bool:
        """Whether any of its schemas is."""
        shape = self.settings.response_format or {}
        wanted = {"strict": True} if shape.get("type") in TEXT_SHAPES else shape.get("json_schema")
        return any(isinstance(x, dict) and x.get("strict") for x in (wanted, *self.form.functions.values()))


class Encoder:
    def __init__(
        self,
        target: str,
        defaults: Settings,
        chat_template: bool | str,  # whether to use the target's, or the text of another
        thinks: bool = True,
        flags: Settings | None = None,  # over a prompt's own settings
        adapter: str | None = None,
    ) -> None:
        """Unless it `thinks`, a template's `enable_thinking` is off by default."""
        # Where this fails, the loader names the cause, and does so before it reads any weights.
        unloaded, self._tokenizer = _without_weights(target, adapter) or load_with_tokenizer(
            target, "cpu", adapter=adapter
        )
        self.positions, self._defaults, self.flags = position_limit(unloaded), defaults, flags or Settings()
        self._vocab_size = unloaded.config.get_text_config().vocab_size
        self._added, self._is_live = token_bytes.special(self._tokenizer), False
        self._over_defaults = Settings()  # a server's flags
        if isinstance(chat_template, str):
            self._tokenizer = copy.copy(self._tokenizer)
            self._tokenizer.chat_template = chat_template
        self.chats = bool(chat_template) and self._tokenizer.chat_template is not None
        self._render = Renderer(self._tokenizer, thinks)
        if isinstance(chat_template, str):
            self._render(
                chats.Chat([{"role": "user", "content": "Hello?"}], "--chat-template: a trial chat"), False
            )

    @property
    def reads_effort(self) -> bool:
        """Whether the chat template has levels of `reasoning_effort`."""
        return "reasoning_effort" in str(self._tokenizer.chat_template)

    def live(self, context: int | None) -> "Encoder":
        """For a server or a chat. The flags are only defaults, budgets are cut, and a reply has a `Form`."""
        live = copy.copy(self)
        live._is_live, live._over_defaults, live.flags = True, self.flags, Settings()
        live._render = Renderer(self._tokenizer, self._render.thinks, is_live=True)
        return live.within(context)

    def within(self, context: int | None, defaults: Settings | None = None) -> "Encoder":
        """A live one for this context. These `defaults` lie over the target's, and under the flags."""
        own = copy.copy(self)
        own.positions, own._defaults = context or _MOST_TOKENS, self._defaults | (defaults or Settings())
        return own

    def __call__(self, prompt: Prompt) -> Encoded:
        return self.shaped(self.read(prompt))

    def read(self, prompt: Prompt, continues: bool | None = None) -> Encoded:
        """With no grammar yet. By default it `continues` a chat that ends on the assistant's message."""
        settings = self._settings(prompt.settings)
        if not self.chats:
            return self.read_plain(_plain(prompt, settings), prompt.settings, prompt.origin)
        if self._is_live and chats.own_system(prompt.messages) is not None:  # which a default yields to
            settings = replace(settings, system_prompt=prompt.settings.system_prompt)
        if continues is None:
            continues = chats.role_of(prompt.messages[-1]) == "assistant"
        text, form, places = self._render(_chat(prompt, settings), continues)
        ids, boundaries = self._ids(text, prompt.origin, is_chat=True, places=places)
        encoded = replace(
            self._checked(ids, prompt.origin, settings, continues), form=form, boundaries=boundaries
        )
        if continues and encoded.has_schemas:
            raise ValueError(f"{prompt.origin} continues a message, but a schema can only shape a whole one")
        return encoded

    def read_plain(
        self, text: str | list[int], own: Settings, origin: str, suffix: str | None = None
    ) -> Encoded:
        """A text, or its ids, with no chat template. A text that starts with BOS gets no second one.

        With a `suffix`, the answer is what lies between the two.
        """
        if (settings := self._settings(own)).tool_choice not in (None, "none"):
            raise ValueError(f'{origin} has "tool_choice", but no chat template is in use: leave it out')
        if own.thinking_budget is not None:
            raise ValueError(f'{origin} has "thinking_budget", but no chat template is in use: leave it out')
        if suffix is not None:
            if not isinstance(text, str):
                raise ValueError('"suffix" needs a prompt of text, not of token ids')
            text, ends = infill.around(text, suffix, self._tokenizer.get_added_vocab())
            settings = replace(settings, stop_token_ids=[*(settings.stop_token_ids or ()), *ends])
        ids = self._ids(text, origin, is_chat=False)[0] if isinstance(text, str) else text
        return self._checked(ids, origin, settings, continues=True)

    def shaped(self, encoded: Encoded) -> Encoded:
        """With the grammar that its schemas ask for."""
        own, origin = encoded.settings, encoded.origin
        match own.response_format:
            case {"type": "json_schema", "json_schema": {"schema": schema}} if not isinstance(schema, dict):
                raise SchemaError(f'{origin}: the "schema" of "response_format" must be an object')
        try:
            if (rules := grammar.of_reply(encoded.form, own.response_format, self._added)) is not None:
                from ..chat import matcher

                matcher.check(rules)
        except ValueError as error:
            raise SchemaError(f"{origin}: {error}") from error
        except RecursionError as error:
            raise SchemaError(f"{origin}: a schema is nested too deeply") from error
        if rules is not None and (own.min_new_tokens or own.ignore_eos):
            raise ValueError(
                f'{origin}: a schema says where an answer ends, so leave out "min_tokens" and "ignore_eos"'
            )
        return replace(encoded, grammar=rules)

    def warn_of_losses(self) -> None:
        """Of the arguments and fields that the chat template has passed over so far."""
        self._render.warn_of_losses()

    def _settings(self, own: Settings) -> Settings:
        return (self._defaults | self._over_defaults | own | self.flags).settled()

    def _ids(
        self, text: str, origin: str, is_chat: bool, places: Sequence[int] = ()
    ) -> tuple[list[int], tuple[int, ...]]:
        """The text's ids, and how many of them lie before each of these places in it.

        A huge text is first counted in pieces. Whole, it would take 75 bytes a character, and seconds.
        """
        limit, count = self.positions or _MOST_TOKENS, 0
        if self._is_live and len(text) > (most := max(_CHARACTERS_A_TOKEN * limit, _LEAST_CHARACTER_LIMIT)):
            raise TooLongError(f"{origin} is too long: its {len(text)} characters pass the limit of {most}")
        for start in range(0, len(text), _PIECE) if len(text) > 8 * limit else ():
            count += len(self._tokenizer(text[start : start + _PIECE], add_special_tokens=False).input_ids)
            if count > 1.25 * limit:  # well over, since a cut word takes more
                raise TooLongError(f"{origin} is too long: its {len(text)} characters pass {limit} tokens")
        encoding = self._tokenizer(text, add_special_tokens=not is_chat, return_special_tokens_mask=True)
        ids, added = encoding.input_ids, encoding.special_tokens_mask
        second_bos = ids[:2] == [self._tokenizer.bos_token_id] * 2 and added[0]
        if not (places and encoding.is_fast):
            return ids[1:] if second_bos else ids, ()
        counts = (
            bisect.bisect(range(len(ids)), x, key=lambda i: encoding.token_to_chars(i).end) for x in places
        )
        return ids, tuple(counts)

    def _checked(self, ids: list[int], origin: str, settings: Settings, continues: bool) -> Encoded:
        if not ids:
            raise ValueError(f"{origin} has nothing that the target's tokenizer can read")
        budget, size = (
            self._budget(settings.max_new_tokens or OPEN_BUDGET, len(ids), origin),
            self._vocab_size,
        )
        if max(ids) >= size:
            raise ValueError(f"{origin} has the token {max(ids)}, but the last id is {size - 1}")
        for name in ("logit_bias", "stop_token_ids"):
            if unknown := [token for token in getattr(settings, name) or () if int(token) >= size]:
                raise ValueError(f'{origin}: "{name}" has {unknown[0]}, but the last id is {size - 1}')
        return Encoded(ids, origin, settings, budget, continues)

    def _budget(self, wanted: int, length: int, origin: str) -> int:
        if self._is_live or wanted == OPEN_BUDGET:
            if (context := self.positions or _MOST_TOKENS) <= length:
                raise TooLongError(
                    f"{origin} is too long: it has {length} tokens, but the maximum context length is "
                    f"{context} tokens, with the answer"
                )
            return min(wanted, context - length)
        if length + wanted > (self.positions or 2**63):
            raise TooLongError(
                f"{origin} is too long: its {length} tokens and a budget of {wanted} new ones "
                f"pass the target's {self.positions} positions"
            )
        return wanted


def _chat(prompt: Prompt, settings: Settings) -> chats.Chat:
    return chats.Chat(
        prompt.messages,
        prompt.origin,
        settings.system_prompt,
        settings.chat_template_kwargs or {},
        settings.response_format,
        settings.tool_choice or "auto",
        settings.parallel_tool_calls is not False,
        settings.thinking_budget,
    )


def _plain(prompt: Prompt, settings: Settings) -> str:
    if not isinstance(prompt.content, str):
        need, remedy = '"messages"', 'give a "prompt"'
    elif settings.system_prompt:
        need, remedy = "a system prompt", "make it part of the prompt, or pass --system-prompt ''"
    elif arguments := settings.chat_template_kwargs:
        need, remedy = f'"{next(iter(arguments))}"', "leave it out"
    else:
        return prompt.content
    raise ValueError(f"{prompt.origin} has {need}, but no chat template is in use: {remedy}")


def _without_weights(name: str, adapter: str | None) -> tuple[Any, Any] | None:
    """A target without its weights, and its tokenizer. None for a drafter."""
    checkpoint = Checkpoint(name, adapter)
    if checkpoint.is_trained_drafter or any(a.endswith("MaskedLM") for a in checkpoint.architectures):
        return None
    try:
        return SimpleNamespace(config=checkpoint.config()), checkpoint.tokenizer()
    except ValueError:
        return None
