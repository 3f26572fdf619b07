"""Prompts as the target's ids, checked from its tokenizer and config before any weights load."""

import re
import warnings
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import transformers

from ..models.families import position_limit
from ..models.loading import find_tokenizer, load_with_tokenizer
from . import chats
from .prompts import Prompt
from .settings import Settings

_MOST_TOKENS = 2**20  # in a prompt, for a target that names no limit
# A template may serve these without naming them.
_PLAIN_FIELDS = ("role", "content", "weight", "tool_call_id")
_NEEDED = ("tools", "documents", "tool_calls")  # without these, the target would answer another question
_MARK = "a mark to look for"


class TooLongError(ValueError):
    pass


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    settings: Settings  # the pair's defaults included
    continues: bool  # whether the answer goes on with the prompt's text, rather than begin a message


class Encoder:
    def __init__(self, target: str, settings: Settings, chat_template: bool, thinks: bool = True) -> None:
        """Unless it `thinks`, a template's `enable_thinking` is off by default."""
        # Where this fails, the loader names the cause, and does so before it reads any weights.
        unloaded, self._tokenizer = _without_weights(target) or load_with_tokenizer(target, "cpu")
        self._positions, self._settings = position_limit(unloaded), settings
        self._chat = chat_template and self._tokenizer.chat_template is not None
        self._thinks = thinks
        self._losses: dict[
            str, str
        ] = {}  # what the template has no use for, and the first prompt that had it

    def __call__(self, prompt: Prompt) -> Encoded:
        if prompt.unsupported:
            raise ValueError(
                f'{prompt.origin} has "{prompt.unsupported[0]}", which is not implemented. '
                "Remove that field to get an answer without it"
            )
        prompt = replace(prompt, settings=(settings := self._settings | prompt.settings))
        continues = not self._chat or chats.role_of(prompt.messages[-1]) == "assistant"
        text = self._rendered(prompt, continues) if self._chat else _plain(prompt)
        self._refuse_huge(text, prompt.origin)
        ids, budget = self._ids(text), settings["max_new_tokens"]
        if not ids:
            raise ValueError(f"{prompt.origin} has nothing that the target's tokenizer can read")
        if self._positions is not None and len(ids) + budget > self._positions:
            raise TooLongError(
                f"{prompt.origin} is too long: its {len(ids)} tokens and a budget of {budget} new ones "
                f"pass the target's {self._positions} positions"
            )
        return Encoded(ids, settings, continues)

    def warn_of_losses(self) -> None:
        """Of the arguments and fields that the chat template has passed over so far."""
        for loss, origin in self._losses.items():
            warnings.warn(f"the target's chat template {loss} (first in {origin})", stacklevel=1)

    def _ids(self, text: str) -> list[int]:
        encoding = self._tokenizer(text, add_special_tokens=not self._chat, return_special_tokens_mask=True)
        ids, added = encoding.input_ids, encoding.special_tokens_mask
        second_bos = ids[:2] == [self._tokenizer.bos_token_id] * 2 and added[0]
        return ids[1:] if second_bos else ids

    def _refuse_huge(self, text: str, origin: str) -> None:
        """Tokenising takes some 75 bytes a character, so ever longer beginnings are tried first."""
        limit = self._positions or _MOST_TOKENS
        size = 8 * limit
        while size < len(text):
            if len(self._ids(text[:size])) > 1.5 * limit:  # well over, since a cut word takes more tokens
                raise TooLongError(f"{origin} is too long: its {len(text)} characters pass {limit} tokens")
            size *= 2

    def _rendered(self, prompt: Prompt, continues: bool) -> str:
        arguments = prompt.settings.get("chat_template_kwargs", {})
        try:
            template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
            messages = chats.for_template(prompt.messages, prompt.settings.get("system_prompt"), template)
            if not self._thinks and "enable_thinking" in template:
                arguments = {"enable_thinking": False} | arguments
            ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
            render = partial(
                self._tokenizer.apply_chat_template,
                chat_template=template,
                tokenize=False,
                **ending,
                **arguments,
            )
            text = render(messages)
            # A template passes over what it does not know, in silence. It may also rewrite what it does know.
            lost = [
                f'a "{m["role"]}" message'
                for i, m in enumerate(messages)
                if m["content"].strip() not in text
                and _MARK not in render([*messages[:i], m | {"content": _MARK}, *messages[i + 1 :]])
            ]
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"{prompt.origin} does not suit the target's chat template: {error}") from error
        fields = [name for m in messages for name, value in m.items() if value and name not in _PLAIN_FIELDS]
        unused = [
            name for name in (*arguments, *fields) if not re.search(rf"\b{re.escape(name)}\b", template)
        ]
        if lost := lost + [f'"{name}"' for name in unused if name in _NEEDED]:
            raise ValueError(
                f"{prompt.origin} has {lost[0]}, which the target's chat template would leave out"
            )
        for name in unused:
            self._losses.setdefault(f'has no use for "{name}"', prompt.origin)
        return text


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
