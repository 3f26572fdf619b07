"""The queue in front of an engine: continuous batching."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence as Many

import numpy as np

from .engine import Engine
from .prefixes import Prefix, PrefixIndex
from .rounds import Step
from .sequence import Sequence

WORTH_WAITING = 32  # shared tokens, for which a sequence waits until another's prompt has been read


class Scheduler:
    """Before each step it fills the free slots, in the order of submission.

    No prompt is read twice. A sequence that goes on from a free slot's prompt, as a chat's next turn does,
    gets that slot. Any other gets the slot that has been idle longest, with a copy of the longest prefix
    that some slot holds. So chats that share only a system prompt leave each other's texts alone.
    """

    def __init__(self, engine: Engine, prefixes: Many[Prefix] | None = None) -> None:
        """With `prefixes` from earlier engines, it reuses those alone, and fills the slots in order."""
        self.engine, self._prefixes = engine, prefixes
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._texts: dict[
            int, np.ndarray
        ] = {}  # by slot: its prompt; and its answer too, once that has ended
        self._unfinished: set[int] = set()  # the slots whose texts lack their answers

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self.engine.busy

    @property
    def waiting(self) -> int:
        return len(self._waiting)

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
        if not (first := list(itertools.islice(self._waiting, len(self.engine.free)))):
            return
        if self._prefixes is None:
            return self._fill_from_slots(first)
        index = PrefixIndex(enumerate(prefix.ids for prefix in self._prefixes))
        for sequence in first:
            del self._waiting[sequence]
            number = index.best(sequence.prompt).number
            self.engine.admit(sequence, prefix=None if number is None else self._prefixes[number])

    def _fill_from_slots(self, sequences: list[Sequence]) -> None:
        engine, texts = self.engine, self._current_texts()
        held = PrefixIndex(item for item in texts.items() if not engine.is_reading(item[0]))
        coming = PrefixIndex(item for item in texts.items() if engine.is_reading(item[0]))
        found = {each: held.best(each.prompt) for each in sequences}
        own: dict[int, Sequence] = {}  # the slots that go to their texts' next turns
        for sequence, (source, common) in found.items():
            if source in engine.cached and common >= engine.snapshot.prompt_len[source] - 1:
                own.setdefault(source, sequence)
        slots = {sequence: slot for slot, sequence in own.items()}
        for sequence in sorted(sequences, key=lambda each: each not in slots):
            source, common = found[sequence]
            if sequence in slots or coming.best(sequence.prompt).common < common + WORTH_WAITING:
                slot = slots.get(sequence, next(iter(engine.free)))
                del self._waiting[sequence]
                engine.admit(sequence, slot, source)
                texts[slot] = np.asarray(sequence.prompt, dtype=np.int64)
                coming.add(slot, texts[slot])
                self._unfinished.add(slot)

    def _current_texts(self) -> dict[int, np.ndarray]:
        engine = self.engine
        for slot in self._unfinished & engine.free.keys():
            self._unfinished.remove(slot)
            if slot in engine.cached:
                self._texts[slot] = engine.text(slot)
            else:
                del self._texts[slot]
        return self._texts
