"""A reply's calls as events, which are sent while each call is still being written."""

import bisect

from .events import Arguments, Call, CallEnd, CallStart, Event
from .form import MalformedError, Preview, new_call_id


class CallStream:
    """Takes a call's previews, and then either `finish` or `abandon`."""

    def __init__(self, drops_repeats: bool) -> None:
        """If it `drops_repeats`, a call is held back for as long as it could repeat an earlier one."""
        self._drops_repeats = drops_repeats
        self._earlier: dict[str, list[str]] = {}  # the sorted arguments of each function's calls
        self._reset()

    def _reset(self) -> None:
        self._name, self._length = "", 0
        self._sent: list[str] = []
        self._held: list[str] = []
        self._alike = (0, 0)  # the range of the earlier arguments that begin as the previews do

    def add(self, preview: Preview) -> None:
        earlier = self._earlier.get(preview.name, [])
        start, end = self._length, self._length + len(preview.text)
        if not self._name:
            self._name, self._alike = preview.name, (0, len(earlier))
        self._alike = (
            bisect.bisect_left(earlier, preview.text, *self._alike, key=lambda each: each[start:end]),
            bisect.bisect_right(earlier, preview.text, *self._alike, key=lambda each: each[start:end]),
        )
        self._held.append(preview.text)
        self._length = end

    def news(self) -> list[Event]:
        """The events of the previews that have not been sent, unless the call could still be a repeat."""
        return self._release() if self._held and self._alike[0] == self._alike[1] else []

    def finish(self, call: Call) -> list[Event]:
        """The call's remaining events. A repeat that is dropped has none."""
        previewed = "".join([*self._sent, *self._held])
        if self._name not in ("", call.name) or not call.arguments.startswith(previewed):
            raise MalformedError  # what has been sent cannot be taken back
        self._name = call.name
        self._held.append(call.arguments[len(previewed) :])
        is_repeat = self._drops_repeats and not self._remember(call)
        events = [] if is_repeat else [*self._release(), CallEnd(True)]
        self._reset()
        return events

    def abandon(self) -> list[Event]:
        """The remaining events of a call that is cut off or malformed."""
        events = self.news()
        events += [CallEnd(False)] if self._sent else []
        self._reset()
        return events

    def _remember(self, call: Call) -> bool:
        """Return whether the call is new."""
        earlier = self._earlier.setdefault(call.name, [])
        place = bisect.bisect_left(earlier, call.arguments)
        if is_new := earlier[place : place + 1] != [call.arguments]:
            earlier.insert(place, call.arguments)
        return is_new

    def _release(self) -> list[Event]:
        start = [] if self._sent else [CallStart(new_call_id(), self._name)]
        self._sent.append("".join(self._held))
        self._held = []
        return [*start, Arguments(self._sent[-1])]
