"""Snapshots of a state that cannot be cut, such as a recurrent layer's, for later prompts to go on from.

A prefill takes at most two. One lies a little before the prompt's end, where a chat's next turn still agrees
with it: templates drop thoughts, so the answer is often no prefix. The other lies where the prompt branches
off a cached text without a snapshot, as after a system prompt. So the second chat on one system prompt reads
it again, and no later one does.

An engine keeps `most_snapshots` of them, and drops the least recently used.
"""

from collections import OrderedDict
from collections.abc import Iterator
from collections.abc import Sequence as Many

import numpy as np

from .interfaces import Cached
from .prefixes import BLOCK, Saved, StateSnapshot, Text

TAIL = 16  # a prompt's last tokens, which open the answer, and which its next turn may spell otherwise


def most_snapshots(slots: int) -> int:
    return 2 * slots + 1


class Snapshots:
    """One model's. It holds none for a model that needs none."""

    def __init__(self, model: Cached, slots: int, rereads: int) -> None:
        """A drafter `rereads` so many shared tokens, so snapshots lie that much before a block's end."""
        self._model, self._most, self._rereads = model, most_snapshots(slots), rereads
        self._kept = OrderedDict[Text, StateSnapshot]()
        self._due: dict[
            int, dict[int, tuple[Text, bool]]
        ] = {}  # by slot and length: `_kept`'s key, `is_branch`

    def added_to(self, saved: Saved, ids: Many[int] | np.ndarray, salt: str = "") -> Saved:
        """With those that were taken of this text."""
        if not self._kept:
            return saved
        text = Text.of(ids, salt)
        found = (each for start, each in self._kept.items() if text.continues(start))
        return saved._replace(snapshots=(*saved.snapshots, *found))

    def begin(self, slot: int, prompt: list[int], salt: str, saved: Saved, shared: int) -> None:
        """For a prompt that goes on from `saved`, though `shared` tokens of it were in a cached text."""
        if not self._model.needs_snapshots:
            return
        used = next((each for each in saved.snapshots if each.state is saved.state), None)
        branch, turn = shared - shared % BLOCK, (len(prompt) - TAIL) // BLOCK * BLOCK
        marks = {max(turn - self._rereads, saved.length): False}
        if branch - saved.length >= BLOCK and (used is None or used.is_branch):
            marks[branch - self._rereads] = True
        marks.pop(0 if used is None else used.length, None)
        self._due[slot] = {length: (Text.of(prompt[: length + 1], salt), x) for length, x in marks.items()}
        for each in saved.snapshots:  # they may come from an earlier engine
            is_wanted = each.is_branch or (each is used and not self._due[slot])
            self._keep(Text.of(prompt[: each.length + 1], salt), each, is_wanted)

    def skip(self, slot: int) -> None:
        """For a prompt that no later one will go on from."""
        self._due.pop(slot, None)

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
            self._kept.popitem(last=False)
