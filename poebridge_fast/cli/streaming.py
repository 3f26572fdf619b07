"""One answer on the terminal, as it comes."""

import sys
import time
from collections.abc import Sized

import rich.console

from ..answering.loaded_pair import Tally
from ..chat.events import Parts
from ..chat.reply import Reply
from ..checks import naming
from ..engine.sequence import Delta
from ..host.batcher import Batcher
from .terminal import printable


class Printer:
    """A thought goes to stderr, dimmed, so that stdout has only the answer."""

    def __init__(self, reply: Reply, is_silent: bool = False) -> None:
        self.reply, self.said, self._is_silent = reply, Parts(), is_silent
        self.error: str | None = None
        self._rounds, self._began = 0, time.perf_counter()
        self._console = rich.console.Console(stderr=True)

    def follow(self, batcher: Batcher, interrupts: Sized = ()) -> None:
        """Step a batcher that has only this answer, until the answer ends or there are `interrupts`."""
        try:
            while self.reply.finish_reason is None and not interrupts:
                for delta in batcher.step():
                    self.add(delta)
        finally:
            if self.said and not self.said.content.endswith("\n"):
                self._show("", "\n")

    def add(self, delta: Delta) -> None:
        parts, said = self.reply.add(delta), self.said
        follows_thought = parts.content and not said.content and (parts.reasoning or said.reasoning)
        self._show(parts.reasoning + "\n\n" * bool(follows_thought), parts.content)
        self.said += parts
        self._rounds, self.error = self._rounds + bool(delta.tokens), delta.error

    def summary(self) -> str:
        return Tally(self.reply.completion.tokens, self._rounds).summary(time.perf_counter() - self._began)

    def _show(self, reasoning: str, content: str) -> None:
        if self._is_silent:
            return
        if reasoning:
            thought = printable(reasoning, sys.stderr.encoding)
            self._console.out(thought, style="dim", end="", highlight=False)
        with naming("standard output"):
            print(printable(content, sys.stdout.encoding), end="", flush=True)
