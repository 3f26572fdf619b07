"""The queue in front of an engine: continuous batching."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable
from collections.abc import Sequence as Many
from typing import NamedTuple

from .engine import Engine
from .prefixes import BLOCK, Found, Prefix, PrefixIndex, Text
from .rounds import Step
from .sequence import Sequence

WORTH_WAITING = 32  # shared tokens, for which a sequence waits until another's prompt has been read
CHEAP = 256  # tokens. Among texts that are worth no more, the one that has been idle longest goes first
REMEMBERED = 64  # prompts, whose next turns are recognised even after their slots have gone to others


class _Turn(NamedTuple):
    """A prompt that has been given a slot."""

    head: Text  # the part of it that the chat's next turn repeats
    length: int
    time: int  # how many next turns had come before


class Scheduler:
    """Before each step it fills the free slots, in the order of submission.

    A sequence that goes on from a free slot's prompt, as a chat's next turn does, gets that slot. Any other
    gets an empty slot, or else the one whose text is worth least. Either starts with the longest prefix that
    `PrefixIndex` lets it share, and reads the rest.

    A text is worth the tokens that no other slot holds, divided by its age. Age counts other chats' next
    turns, and not seconds or requests. So no number of one-off requests evicts a long conversation while a
    shorter text would do, but a conversation that has been left gives way to those that go on.

    In an engine with a `Pool`, idle texts are also dropped in that order until a sequence fits.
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
        self._turns: dict[int, _Turn] = {}  # by slot
        self._recent, self._time = deque[_Turn](maxlen=REMEMBERED), 0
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
        engine, pool = self.engine, self.engine.method.pool
        if not (first := list(itertools.islice(self._waiting, len(engine.free)))):
            return
        if self._block is None and not self._texts:
            for sequence in first:
                self._admit(sequence)
        elif pool is None:
            self._fill(first)
        else:  # one at a time, since each may drop a text that the next would have shared
            for sequence in first:
                if sequence.max_length > pool.unused + pool.sizes[list(engine.free)].sum():
                    break
                self._fill([sequence])
                engine.load()

    def _fill(self, sequences: list[Sequence]) -> None:
        engine = self.engine
        self._add_answers()
        held, coming = PrefixIndex(self._block or 1), PrefixIndex(self._block or 1)
        for number, text in self._texts.items():
            (coming if number >= 0 and engine.is_reading(number) else held).add(number, text)
        prompts = {each: Text.of(each.prompt, each.salt) for each in sequences}
        own = self._own_slots(prompts)
        for sequence in sorted(sequences, key=lambda each: each not in own):
            prompt = prompts[sequence]
            found = Found(None, 0) if sequence.scores_prompt else held.best(prompt, own.get(sequence))
            waits = not sequence.scores_prompt and coming.best(prompt).length >= found.length + WORTH_WAITING
            if sequence in own or not waits:
                slot = own[sequence] if sequence in own else self._cheapest(engine.free, held, found)
                slot = self._make_room(sequence, slot, held, found)
                source = None if found.number is None else self._kept.get(found.number, found.number)
                self._admit(sequence, slot, source, found.length)
                if self._block is not None:
                    self._note(slot, sequence, prompt)
                    coming.add(slot, prompt)

    def _admit(
        self, sequence: Sequence, slot: int | None = None, source: Prefix | int | None = None, length: int = 0
    ) -> None:
        del self._waiting[sequence]
        self.engine.admit(sequence, slot, source, length, is_offered=self._block is not None)

    def _note(self, slot: int, sequence: Sequence, prompt: Text) -> None:
        length = len(sequence.prompt)
        if not sequence.resumed:
            self._time += any(length > each.length and prompt.continues(each.head) for each in self._recent)
        head = Text.of(sequence.prompt[: max(sequence.boundaries, default=length) + 1], sequence.salt)
        self._texts[slot], self._turns[slot] = prompt, _Turn(head, length, self._time)
        self._recent.append(self._turns[slot])
        self._unfinished.add(slot)

    def _own_slots(self, prompts: dict[Sequence, Text]) -> dict[Sequence, int]:
        """The free slots that go to their texts' next turns."""
        free = [slot for slot in self.engine.free if slot in self._turns and slot in self.engine.cached]
        free.sort(key=lambda slot: -len(self._turns[slot].head.ids))
        own: dict[int, Sequence] = {}
        for sequence, prompt in prompts.items():
            if (slot := next((x for x in free if prompt.continues(self._turns[x].head)), None)) is not None:
                own.setdefault(slot, sequence)
        return {sequence: slot for slot, sequence in own.items()}

    def _cheapest(self, slots: Iterable[int], held: PrefixIndex, found: Found) -> int:
        """The slot whose text is worth least, beside a prompt that takes up the prefix that was `found`."""

        def worth(slot: int) -> float:
            if slot not in self._turns or slot not in self.engine.cached:
                return -1
            shared = max(held.overlap(slot), found.length if found.number == slot else 0)
            return max((self._texts[slot].length - shared) / (1 + self._time - self._turns[slot].time), CHEAP)

        return min(slots, key=worth)

    def _make_room(self, sequence: Sequence, slot: int, held: PrefixIndex, found: Found) -> int:
        """Drop idle texts until it fits. Return its slot: its prefix's, if there is no room for a copy."""
        engine, source = self.engine, found.number
        if (pool := engine.method.pool) is None:
            return slot
        idle = [each for each in engine.free if each in engine.cached and each != source]
        if (
            source is not None
            and source in engine.free
            and sequence.max_length > pool.unused + pool.sizes[idle].sum()
        ):
            slot = source
        while sequence.max_length > pool.unused + pool.sizes[slot]:
            victim = self._cheapest((x for x in idle if x != slot and x in engine.cached), held, found)
            engine.forget(victim)
            held.remove(victim)
            del self._texts[victim]
        return slot

    def _add_answers(self) -> None:
        engine = self.engine
        for slot in self._unfinished & engine.free.keys():
            self._unfinished.remove(slot)
            if slot in engine.cached:
                self._texts[slot] = Text.of(engine.text(slot), self._texts[slot].salt)
            else:
                del self._texts[slot]
