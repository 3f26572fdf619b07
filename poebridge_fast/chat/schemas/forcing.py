"""Keeping short the text that a schema forces.

Before each mask, llguidance writes out all the text up to the next choice. With long strings in arrays of
fixed length, or behind links that multiply, that can be gigabytes. A schema that might force so much gets a
choice at each separator: a tab may stand for the space.
"""

import json
import math
import re
from typing import Any

_MOST_FORCED = 2**15  # characters
_SHORT = 32  # characters of a value that any number of required keys may share
# With one way to space the JSON, its punctuation and keys are forced, and no answer can loop on whitespace.
_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FREE = _FIXED | {"item_separator": r",[ \t]", "key_separator": r":[ \t]"}


def spacing(root: Any, linked: dict[str, Any]) -> dict[str, Any]:
    """llguidance's options for a rewritten schema and its `$defs`."""
    return _FIXED if _Estimate(linked).of(root) <= _MOST_FORCED else _FREE


def may_force_much(expression: str) -> bool:
    """Whether a rule has that choice. If so, a grammar that is written in its place needs one too."""
    return json.dumps(_FREE)[1:-1] in expression


class _Estimate:
    """From above. Under `allOf`, one part's count can repeat another's text, so all counts multiply."""

    def __init__(self, linked: dict[str, Any]) -> None:
        self._linked, self._sizes, self._copies = linked, dict[str, float](), 1.0
        self._keys, self._shares_values = 1.0, False

    def of(self, root: Any) -> float:
        size = self._size(root)
        return size * self._copies * (self._keys if self._shares_values else 1)

    def _size(self, schema: Any) -> float:
        if not isinstance(schema, dict):
            return 1
        self._copies *= max(schema.get("minItems", 0), schema.get("minProperties", 0), 1)
        self._keys *= max(len(schema.get("required", ())), 1)
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        shared = sum(map(self._size, [*patterns.values(), schema.get("additionalProperties")]))
        self._shares_values |= shared > _SHORT
        parts = [
            *named.values(),
            schema.get("items"),
            *schema.get("prefixItems", ()),
            *schema.get("allOf", ()),
        ]
        size = shared + sum(map(self._size, parts)) + len(json.dumps([*named, *schema.get("required", ())]))
        size += sum(max(map(self._size, schema.get(key, ())), default=0) for key in ("anyOf", "oneOf"))
        size += max(len(json.dumps(each)) for each in [schema.get("const"), *schema.get("enum", ())])
        size += sum(map(_repeated, [schema.get("pattern", ""), *patterns])) + schema.get("minLength", 0)
        if "$ref" in schema:
            if (name := schema["$ref"].rpartition("/")[2]) not in self._sizes:
                self._sizes[name] = math.inf  # for a schema that holds itself
                self._sizes[name] = self._size(self._linked.get(name))
            size += self._sizes[name]
        return size


def _repeated(pattern: str) -> float:
    """At least the length of a text that the pattern forces. Only the counts of groups can multiply."""
    counts = re.findall(r"([\w.\]])?\{\s*(\d+)", pattern)
    plain = len(pattern) + sum(float(n) for atom, n in counts if atom)
    return plain * math.prod(max(float(n), 1) for atom, n in counts if not atom)
