"""A chat's history, kept within the context."""

import contextlib
import logging

from ..chat.chats import Message
from .encoder import Encoded, Encoder, TooLongError
from .prompt import Prompt
from .settings import OPEN_BUDGET

log = logging.getLogger(__name__)
ANSWER_SHARE = 1 / 8  # of the context; old turns are forgotten to leave an answer so much


class Conversation:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder.live(encoder.positions)
        self.context = self._encoder.positions or OPEN_BUDGET
        self.history: list[Message] = []

    def asking(self, text: str) -> tuple[list[Message], Encoded]:
        """The turns that fit, with this message. The history stays as it is."""
        messages, encoded = self._fitted([*self.history, {"role": "user", "content": text}])
        if forgotten := (len(self.history) + 1 - len(messages)) // 2:
            log.info("the context is full, so the oldest turns are forgotten: %d of them", forgotten)
        return messages, encoded

    def _fitted(self, messages: list[Message]) -> tuple[list[Message], Encoded]:
        """Dropping a turn means reading the others again, so it frees half of the context at once."""
        most = 1 - ANSWER_SHARE
        while len(messages) > 1:
            with contextlib.suppress(TooLongError):
                if (
                    len((encoded := self._encoder(Prompt(messages, "the message"))).ids)
                    <= most * self.context
                ):
                    return messages, encoded
            messages, most = messages[2:], 1 / 2
        return messages, self._encoder(Prompt(messages, "the message"))
