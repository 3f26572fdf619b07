"""The queue in front of an engine: continuous batching."""

from collections import OrderedDict
from collections.abc import Sequence as Many

from .engine import Engine
from .prefixes import Prefix, PrefixIndex
from .rounds import Step
from .sequence import Sequence


class Scheduler:
    """Before each step it fills the free slots, in the order of submission.

    A sequence gets the free slot whose cached text shares the longest prefix with its prompt. If none shares
    any, it gets the slot that has been idle longest, and the best of the `prefixes` from earlier engines.
    """

    def __init__(self, engine: Engine, prefixes: Many[Prefix] = (), reuses_slots: bool = True) -> None:
        self.engine, self._prefixes, self._reuses_slots = engine, prefixes, reuses_slots
        self._index = PrefixIndex(enumerate(prefix.ids for prefix in prefixes))
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self.engine.busy

    @property
    def room(self) -> int:
        """How many more sequences would get a slot at the next step."""
        return len(self.engine.free) - len(self._waiting)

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
        if not (self._waiting and engine.free):
            return
        if not self._reuses_slots:
            engine.cached.clear()
        cached = PrefixIndex((slot, engine.text(slot)) for slot in engine.cached)
        taken = [
            self._waiting.popitem(last=False)[0] for _ in range(min(len(self._waiting), len(engine.free)))
        ]
        # The longest prompts choose first, so that a chat's next turn keeps its slot from a newcomer.
        longest_first = sorted(taken, key=lambda each: -len(each.prompt))
        slots = {each: cached.best(each.prompt, take=True) for each in longest_first}
        for sequence in sorted(taken, key=lambda each: slots[each] is None):
            number = self._index.best(sequence.prompt) if slots[sequence] is None else None
            engine.admit(sequence, slots[sequence], None if number is None else self._prefixes[number])
