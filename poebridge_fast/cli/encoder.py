"""Prompts as the target's ids, checked from its tokenizer and config before any weights load."""

from types import SimpleNamespace
from typing import Any

import transformers

from ..models.families import position_limit
from ..models.loading import find_tokenizer, load_target
from .prompts import Prompt


class TooLongError(ValueError):
    pass


class Encoder:
    def __init__(self, target: str, budget: int, chat_template: bool) -> None:
        # Where there is no outline, the loader names the cause, and does so before it reads any weights.
        outline, self._tokenizer = _outline(target) or load_target(target, "cpu")
        self._positions, self._budget = position_limit(outline), budget
        self._chat = chat_template and self._tokenizer.chat_template is not None
        if self._positions is not None and budget >= self._positions:
            raise ValueError(
                f"--max-new-tokens {budget} leaves no room for a prompt "
                f"in the target's {self._positions} positions"
            )

    def __call__(self, prompt: Prompt) -> list[int]:
        ids = self._tokenizer(self._text(prompt), add_special_tokens=not self._chat).input_ids
        if not ids:
            raise ValueError(f"{prompt.origin} has nothing that the target's tokenizer can read")
        if self._positions is not None and len(ids) + self._budget > self._positions:
            raise TooLongError(
                f"{prompt.origin} is too long: its {len(ids)} tokens and --max-new-tokens {self._budget} "
                f"pass the target's {self._positions} positions"
            )
        return ids

    def _text(self, prompt: Prompt) -> str:
        content = prompt.content
        if not self._chat:
            if not isinstance(content, str):
                raise ValueError(
                    f'{prompt.origin} has "messages", but no chat template is in use: give a "prompt"'
                )
            return content
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"{prompt.origin} does not suit the target's chat template: {error}") from error


def _outline(name: str) -> tuple[Any, Any] | None:
    """A target without its weights, and its tokenizer."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception:
        return None
    if any(architecture.endswith("MaskedLM") for architecture in config.architectures or ()):
        return None
    outline = SimpleNamespace(name_or_path=name, config=config)
    tokenizer = find_tokenizer(outline)
    return None if tokenizer is None else (outline, tokenizer)
