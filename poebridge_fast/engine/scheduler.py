"""The queue in front of an engine: continuous batching."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence as Many

from .engine import Engine
from .prefixes import BLOCK, Prefix, PrefixIndex, Text
from .rounds import Step
from .sequence import Sequence

WORTH_WAITING = 32  # shared tokens, for which a sequence waits until another's prompt has been read


class Scheduler:
    """Before each step it fills the free slots, in the order of submission.

    A sequence that goes on from a free slot's prompt, as a chat's next turn does, gets that slot. Any other
    gets the slot that has been idle longest, so chats that share only a system prompt leave each other's
    texts alone. Either starts with the longest prefix that `PrefixIndex` lets it share, and reads the rest.
    """

    def __init__(
        self,
        engine: Engine,
        block: int | None = BLOCK,
        kept: Many[Prefix] = (),
        waiting: OrderedDict[Sequence, None] | None = None,
    ) -> None:
        """`block` is the index's. None is for a fixed batch, which fills the slots in order and shares none.

        `kept` are copies from earlier engines, and `waiting` is the queue, if the caller keeps that.
        """
        self.engine, self._block = engine, block
        self._waiting = OrderedDict[Sequence, None]() if waiting is None else waiting
        # By slot: its prompt, and its answer too once that has ended. The copies have numbers below 0.
        self._kept = {-number: prefix for number, prefix in enumerate(kept, 1)}
        self._texts = {number: Text.of(prefix.ids) for number, prefix in self._kept.items()}
        self._prompts: dict[int, Text] = {}  # by slot
        self._unfinished: set[int] = set()  # the slots whose texts lack their answers

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self.engine.busy

    def submit(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def abort(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self.engine.abort(sequence)

    def step(self, run_ahead: bool = False) -> Step:
        """See `Engine.step`."""
        self.fill()
        return self.engine.step(run_ahead)

    def fill(self) -> None:
        engine = self.engine
        if not (first := list(itertools.islice(self._waiting, len(engine.free)))):
            return
        if self._block is None and not self._texts:
            for sequence in first:
                self._admit(sequence)
            return
        self._add_answers()
        held, coming = PrefixIndex(self._block or 1), PrefixIndex(self._block or 1)
        for number, text in self._texts.items():
            (coming if number >= 0 and engine.is_reading(number) else held).add(number, text)
        prompts = {each: Text.of(each.prompt, each.salt) for each in first}
        own = self._own_slots(prompts)
        for sequence in sorted(first, key=lambda each: each not in own):
            prompt = prompts[sequence]
            source, length = held.best(prompt, own.get(sequence))
            if sequence in own or coming.best(prompt).length < length + WORTH_WAITING:
                slot = own.get(sequence, next(iter(engine.free)))
                self._admit(
                    sequence, slot, None if source is None else self._kept.get(source, source), length
                )
                if self._block is not None:
                    self._texts[slot] = self._prompts[slot] = prompt
                    coming.add(slot, prompt)
                    self._unfinished.add(slot)

    def _admit(
        self, sequence: Sequence, slot: int | None = None, source: Prefix | int | None = None, length: int = 0
    ) -> None:
        del self._waiting[sequence]
        self.engine.admit(sequence, slot, source, length, is_offered=self._block is not None)

    def _own_slots(self, prompts: dict[Sequence, Text]) -> dict[Sequence, int]:
        """The free slots that go to their texts' next turns."""
        free = [slot for slot in self.engine.free if slot in self._prompts and slot in self.engine.cached]
        free.sort(key=lambda slot: -len(self._prompts[slot].ids))
        own: dict[int, Sequence] = {}
        for sequence, prompt in prompts.items():
            if (slot := next((x for x in free if prompt.continues(self._prompts[x])), None)) is not None:
                own.setdefault(slot, sequence)
        return {sequence: slot for slot, sequence in own.items()}

    def _add_answers(self) -> None:
        engine = self.engine
        for slot in self._unfinished & engine.free.keys():
            self._unfinished.remove(slot)
            if slot in engine.cached:
                self._texts[slot] = Text.of(engine.text(slot), self._texts[slot].salt)
            else:
                del self._texts[slot]
