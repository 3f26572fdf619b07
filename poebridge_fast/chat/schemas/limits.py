"""How large a schema may be, strict or not. docs/serving.md states these limits."""

import json
from typing import Any

from . import trial

MOST_BYTES = 2**18  # in all the schemas of a reply
MOST_DEPTH = 100  # of objects and arrays in a schema's text, and of schemas inside each other through links
MOST_LINKED = 1000  # schemas that a `$ref` points to
MOST_PROPERTIES = 1000  # of one object
MOST_CHARACTERS = 8192  # in a key, a pattern, or a string of a `const` or an `enum`
ENDLESS = 2**24  # no answer has so many characters or items
_SECONDS = 0.4  # of CPU time, for one trial. None begins once those of its kind have taken so long


class LimitError(ValueError):
    def __init__(self, limit: str, place: str = "#") -> None:
        super().__init__(f"the schema passes the limit of {limit}, at {short(place)}")


def short(place: str) -> str:
    return place if len(place) < 200 else f"{place[:80]}...{place[-100:]}"


class Trials:
    """Trials of one kind, and the time that is left for them."""

    def __init__(self) -> None:
        self._seconds = _SECONDS

    @property
    def is_spent(self) -> bool:
        return self._seconds <= 0

    def fault(self, expression: str, fuel: int = 0) -> str | None:
        """Why llguidance cannot enforce a rule, or could not in the time that is left."""
        if self.is_spent:
            return trial.TOO_COSTLY
        found, seconds = trial.run(f"start: {expression}", _SECONDS, fuel)
        self._seconds -= seconds
        return found


class Budget:
    """What the schemas of one reply may cost together. Make one for each grammar."""

    def __init__(self) -> None:
        self._bytes, self.compiles, self.walks = 0, Trials(), Trials()

    def charge(self, schema: Any) -> None:
        self._bytes += len(json.dumps(schema))
        if self._bytes > MOST_BYTES:
            raise ValueError(f"the schemas to enforce pass the limit of {MOST_BYTES} bytes")
