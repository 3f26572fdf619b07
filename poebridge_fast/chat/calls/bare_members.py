"""A call's keys and bare values, turned into JSON as they arrive."""

from ..events import Call
from ..form import MalformedError, Preview
from .arguments import Arguments
from .bare_values import BareValue
from .json_calls import call_of, escaped, preview_of, with_escapes

_START = 32  # characters of a value that may show it to be a string


class BareMembers:
    """After `open`, each member takes `begin`, any number of `add`, and `end`.

    A string is passed on piece by piece. Any other value waits for its end, since it is a string after all if
    it is not valid JSON. Only `call` raises, so that a reader goes on to the end of a malformed call.
    """

    def __init__(self, name: str, arguments: Arguments) -> None:
        self._name, self.arguments = name, arguments
        self._json: list[str] = []
        self._keys: set[str] = set()
        self.is_malformed = False

    def open(self) -> Preview:
        return self._write("{")

    def begin(self, key: str) -> Preview:
        self._value, self._pieces = BareValue(self.arguments, key), list[str]()
        self._start, self._is_string = "", False
        comma = ", " if self._keys else ""
        self.is_malformed |= key in self._keys
        self._keys.add(key)
        return self._write(f'{comma}"{escaped(key)}": ')

    def add(self, piece: str) -> Preview:
        self._pieces.append(piece)
        if self._is_string:
            return self._write(escaped(piece))
        self._start = (self._start + piece)[:_START]
        self._is_string = self._value.is_string(self._start)
        return self._write(f'"{escaped("".join(self._pieces))}' if self._is_string else "")

    def end(self) -> Preview:
        try:
            value = self._value.read("".join(self._pieces))
        except MalformedError:
            value, self.is_malformed = "", True
        return self._write('"' if self._is_string else with_escapes(value))

    def call(self) -> Call:
        if self.is_malformed:
            raise MalformedError
        return call_of(self._name, "".join([*self._json, "}"]))

    def _write(self, text: str) -> Preview:
        self._json.append(text := "" if self.is_malformed else text)
        return preview_of(self._name, text)
