"""Snapshots of a state that cannot be cut, such as a recurrent layer's, for later prompts to go on from.

A prefill takes one at each of its sequence's `boundaries`. A chat has three: after its system prompt, where
other chats branch off; after the user's last message, where a template that drops thoughts changes the text
once the user speaks again; and after its last message. Without boundaries it takes one a little before the
prompt's end. It also takes one where the prompt branches off a cached text that has none there.

An engine keeps `most_snapshots` of them. It first drops those whose texts have left their slots, and then the
least recently used.
"""

from collections import OrderedDict
from collections.abc import Iterator
from collections.abc import Sequence as Many

import numpy as np

from .interfaces import Cached
from .prefixes import BLOCK, Saved, StateSnapshot, Text
from .sequence import Sequence

TAIL = 16  # a prompt's last tokens, which open the answer, and which its next turn may spell otherwise


def most_snapshots(slots: int) -> int:
    return 2 * slots + 1


class Snapshots:
    """One model's. It holds none for a model that needs none."""

    def __init__(self, model: Cached, slots: int, rereads: int) -> None:
        """A drafter `rereads` so many shared tokens, so snapshots lie that much before a block's end."""
        self._model, self._most, self._rereads = model, most_snapshots(slots), rereads
        self._kept = OrderedDict[Text, StateSnapshot]()
        # By slot and length: `_kept`'s key, and `is_branch`.
        self._due: dict[int, dict[int, tuple[Text, bool]]] = {}
        self._prompts: dict[int, Text] = {}  # by slot

    def added_to(self, saved: Saved, ids: Many[int] | np.ndarray, salt: str = "") -> Saved:
        """With those that were taken of this text."""
        if not self._kept:
            return saved
        text = Text.of(ids, salt)
        found = (each for start, each in self._kept.items() if text.continues(start))
        return saved._replace(snapshots=(*saved.snapshots, *found))

    def begin(self, slot: int, sequence: Sequence, saved: Saved, shared: int) -> None:
        """For a prompt that goes on from `saved`, though `shared` tokens of it were in a cached text."""
        if not self._model.needs_snapshots:
            return
        prompt, salt = sequence.prompt, sequence.salt
        self._prompts[slot] = Text.of(prompt, salt)
        used = next((each for each in saved.snapshots if each.state is saved.state), None)
        *earlier, turn = (n - n % BLOCK - self._rereads for n in sequence.boundaries or [len(prompt) - TAIL])
        marks = {max(turn, saved.length): False} | {n: False for n in earlier if n >= saved.length}
        branch = shared - shared % BLOCK
        if branch - saved.length >= BLOCK and (used is None or used.is_branch):
            marks[branch - self._rereads] = True
        marks.pop(0 if used is None else used.length, None)
        self._due[slot] = {length: (Text.of(prompt[: length + 1], salt), x) for length, x in marks.items()}
        lengths = [each.length for each in saved.snapshots]
        nearest = {max((n for n in lengths if n <= boundary), default=0) for boundary in earlier}
        for each in saved.snapshots:  # they may come from an earlier engine
            is_wanted = each.is_branch or each.length in nearest or (each is used and not self._due[slot])
            self._keep(Text.of(prompt[: each.length + 1], salt), each, is_wanted)

    def skip(self, slot: int) -> None:
        """No later prompt will go on from this slot's."""
        self._due.pop(slot, None)
        self._prompts.pop(slot, None)

    def pieces(
        self, slots: slice, start: np.ndarray, end: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The caller reads these parts of the slots' prompts in turn. Snapshots are taken in between."""
        due = [self._due.get(slot, {}) for slot in range(slots.start, slots.stop)]
        while True:
            stop = np.array([min((last, *marks)) for last, marks in zip(end.tolist(), due, strict=True)])
            yield start, stop
            for slot, (length, marks) in enumerate(zip(stop.tolist(), due, strict=True), slots.start):
                if length in marks:
                    text, is_branch = marks.pop(length)
                    if (state := self._model.snapshot(slot, length)) is not None:
                        self._keep(text, StateSnapshot(length, state, is_branch), True)
            if (stop == end).all():
                return
            start = stop

    def _keep(self, text: Text, snapshot: StateSnapshot, is_wanted: bool) -> None:
        """One that is not wanted, as an earlier turn's, is the first to go."""
        self._kept[text] = snapshot
        self._kept.move_to_end(text, last=is_wanted)
        if len(self._kept) > self._most:
            prompts = self._prompts.values()
            left = (start for start in self._kept if not any(each.continues(start) for each in prompts))
            del self._kept[next(left, next(iter(self._kept)))]
