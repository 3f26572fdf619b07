"""`poebridge chat`: the loop of reading a message and streaming its answer."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Iterator

import rich.console

from ..answering import settings
from ..answering.encoder import OPEN_BUDGET, Encoded, Encoder, TooLongError
from ..answering.loaded_pair import LoadedPair, Tally
from ..batch.prompts import Prompt
from ..chat.chats import Message
from ..chat.reply import Parts
from ..checks import naming
from ..host.batcher import Batcher, Sizes
from . import terminal
from .plan import Plan

HELP = (
    "Ctrl-C ends an answer, and Ctrl-D or /exit the chat. /clear forgets it. A line that ends in \\ goes on"
)
ANSWER_SHARE = 1 / 8  # of the context; old turns are forgotten to leave an answer so much


def converse(args: argparse.Namespace) -> None:
    plan = Plan(args, budget={"max_new_tokens": OPEN_BUDGET})
    if not plan.encoder.chats:
        raise ValueError(
            f"{plan.names[1]} has no chat template: use poebridge generate, or an instruct model"
        )
    pair = plan.load()
    encoder = plan.encoder.live(plan.encoder.positions, pair.switches)
    sizes = Sizes(1, encoder.positions or OPEN_BUDGET, plan.settings["temperature"])
    with pair.batching(plan.settings, sizes) as batcher:
        conversation = Conversation(pair, encoder, batcher, settings.from_flags(args))
        terminal.note(HELP)
        for line in _messages():
            match line.strip():
                case "/exit" | "/quit" | "/bye":
                    return
                case "/clear":
                    conversation.history.clear()
                case "/help":
                    terminal.note(HELP)
                case _:
                    conversation.answer(line)


class Conversation:
    """Its one slot keeps the last turn's text, so each turn reads only what is new."""

    def __init__(
        self, pair: LoadedPair, encoder: Encoder, batcher: Batcher, flags: settings.Settings
    ) -> None:
        self._pair, self._encoder, self._batcher, self._flags = pair, encoder, batcher, flags
        self._console = rich.console.Console(stderr=True)
        self.history: list[Message] = []

    def answer(self, text: str) -> None:
        """A message that cannot be answered is named, and leaves the history as it was."""
        try:
            messages, encoded = self._fitted([*self.history, {"role": "user", "content": text}])
        except ValueError as error:
            return terminal.note(f"error: {error}")
        if forgotten := (len(self.history) + 1 - len(messages)) // 2:
            terminal.note(f"the context is full, so the oldest turns are forgotten: {forgotten} of them")
        if content := self._streamed(encoded, turn=len(messages) // 2):
            self.history = [*messages, {"role": "assistant", "content": content}]

    def _fitted(self, messages: list[Message]) -> tuple[list[Message], Encoded]:
        """Dropping a turn means reading the others again, so it frees half of the context at once."""
        context, most = self._encoder.positions or OPEN_BUDGET, 1 - ANSWER_SHARE
        while len(messages) > 1:
            with contextlib.suppress(TooLongError):
                if len((encoded := self._encoded(messages)).ids) <= most * context:
                    return messages, encoded
            messages, most = messages[2:], 1 / 2
        return messages, self._encoded(messages)

    def _encoded(self, messages: list[Message]) -> Encoded:
        return self._encoder(Prompt(messages, "the message", self._flags))

    def _streamed(self, encoded: Encoded, turn: int) -> str:
        reply, said, rounds, began = self._pair.reply(encoded), Parts(), 0, time.perf_counter()
        with _interrupts() as interrupted:
            inputs = self._pair.read(encoded, stream=turn << 32)
            sequence = self._batcher.submit(inputs.sequences[0], inputs.workload.options)
            while reply.finish_reason is None and not interrupted:
                for delta in self._batcher.step():
                    self._show(parts := reply.add(delta), said)
                    said += parts
                    rounds += bool(delta.tokens)
                    if delta.error is not None:
                        terminal.note(f"error: {delta.error}")
            self._batcher.abort(sequence)
        print(flush=True)
        ending = {None: "interrupted; ", "length": "cut off at the budget; "}.get(reply.finish_reason, "")
        terminal.note(ending + Tally(reply.completion.tokens, rounds).summary(time.perf_counter() - began))
        return said.content

    def _show(self, parts: Parts, earlier: Parts) -> None:
        """A thought goes to stderr, dimmed, so that stdout has only the answers."""
        gap = (
            "\n\n" if parts.content and not earlier.content and (parts.reasoning or earlier.reasoning) else ""
        )
        if thought := parts.reasoning + gap:
            self._console.out(
                terminal.printable(thought, sys.stderr.encoding), style="dim", end="", highlight=False
            )
        with naming("standard output"):
            print(terminal.printable(parts.content, sys.stdout.encoding), end="", flush=True)


@contextlib.contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Notes each Ctrl-C. Raising one in the middle of a round would cost the engine and its cache."""
    seen: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: seen.append(number))
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, before)


def _messages() -> Iterator[str]:
    """Until the input ends. Ctrl-C drops what has been typed."""
    prompts = (">>> ", "... ") if sys.stdin.isatty() and sys.stdout.isatty() else ("", "")
    with contextlib.suppress(ImportError):  # Windows has none
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    lines: list[str] = []
    while True:
        try:
            lines.append(input(prompts[bool(lines)]))
        except EOFError:
            return print(end="\n" if prompts[0] else "")
        except KeyboardInterrupt:
            if not prompts[0]:
                raise
            lines.clear()
            print()
        if lines and not lines[-1].endswith("\\"):
            text, lines = "\n".join(line.removesuffix("\\") for line in lines), []
            if text.strip():
                yield text
