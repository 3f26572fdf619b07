"""A schema as one that llguidance enforces exactly, or a refusal that names the place."""

import json
import math
import re
from decimal import Decimal
from functools import cached_property
from typing import Any

from . import bounds, forcing, formats, trial
from .document import Document
from .limits import (
    ENDLESS,
    MOST_CHARACTERS,
    MOST_DEPTH,
    MOST_LINKED,
    MOST_PROPERTIES,
    Budget,
    LimitError,
    short,
)

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_JOINING = {"allOf", "anyOf", "oneOf", "$ref"}
_UNENFORCED = {
    "not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
_HARMLESS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
# Those that llguidance may refuse. Each is left out with the keywords that depend on it.
_SUSPECTS = (
    ("pattern",), ("format",), ("multipleOf",), ("minProperties",), ("maxProperties",),
    ("patternProperties", "additionalProperties"), ("allOf",), ("oneOf",), ("anyOf",), ("$ref",),
    ("enum",), ("const",), ("minLength",), ("minItems",), ("required",),
)  # fmt: skip
# All that limit a value. Any other is a note.
KEYWORDS = {"type", "properties", "items", "prefixItems", "additionalItems", *_COUNTS, *bounds.KEYWORDS}
KEYWORDS |= _UNENFORCED | {key for keys in _SUSPECTS for key in keys}
# Each keyword, the type that it limits, and the other keywords that go into the same lexeme.
_LEXEMES = {
    "pattern": ("string", "format", "minLength", "maxLength"),
    "multipleOf": ("number", "minimum", "maximum"),
}
# A trial's vocabulary is far smaller than a model's. So what needs more than a real mask's fuel would
# fail later, and only what needs much less is safe.
_FULL_FUEL, _LOW_FUEL = 200_000, 30_000
_NEEDS_ESCAPE = re.compile("[\0-\7\v\x0e-\x1f\x7f]")  # JSON has only \u for these


class _RefusalError(ValueError):
    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"the schema cannot be enforced at {short(place)}: {cause}")


class Rewriter:
    """The result has no notes, only numbers that llguidance holds exactly, and only links to `$defs`."""

    def __init__(self, document: Document, is_strict: bool, budget: Budget) -> None:
        self._document, self._is_strict = document, is_strict
        self._compiles, self._walks = budget.compiles, budget.walks
        self._names: dict[int, str] = {}  # of the linked schemas, by identity
        self._linked: dict[str, Any] = {}
        self._parts: list[tuple[str, dict[str, Any]]] = []  # with their places, each after those inside it
        self._ends: dict[str, int] = {}  # how many parts there were once a linked schema was whole
        self._escaped_at: str | None = None  # the place of a string with a control character
        self._is_joined = False  # whether any value must satisfy several parts

    def expression(self) -> str:
        root = self._schema(self._document.root, 1)
        if self._is_strict:
            self._check_multiples()
        text = self._text(root)
        # Once the time is spent, as by hundreds of tools, only the whole grammar has a trial.
        if (
            root.keys() <= {"type"}
            or self._compiles.is_spent
            or (cause := self._compiles.fault(text)) is None
        ):
            return text
        self._mend(cause)
        if self._is_strict:
            raise _RefusalError("#", cause)
        text = self._text(root)
        return self._text(_bare(root)) if self._compiles.fault(text) else text

    def _schema(self, schema: Any, depth: int) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError("a schema must be an object, true or false")
        place, found = self._document.place(schema), dict[str, Any]()
        if depth > MOST_DEPTH:
            raise LimitError(f"{MOST_DEPTH} levels", place)
        for key in schema:
            try:
                found |= self._keyword(schema, key, depth + 1)
            except (LimitError, _RefusalError):
                raise
            except ValueError as error:
                self._pass_over(f"{place}/{key}", error)
        if schema.keys() & bounds.KEYWORDS:
            try:
                within = bounds.closed(schema)
                found |= {"allOf": [*found.get("allOf", ()), within]} if "anyOf" in within else within
            except ValueError as error:
                self._pass_over(place, error)
        self._try_masks(found, place)
        if self._is_strict and found.get("minProperties", 0) > len(set(found.get("required", ()))) + 1:
            raise _RefusalError(f"{place}/minProperties", "a key could be written twice to reach it")
        if schema.keys() & _JOINING:
            self._is_joined |= len(found.keys() - {"type"}) > 1 or len(found.get("allOf", ())) > 1
        if found:
            self._parts.append((place, found))
        return found

    def _keyword(self, schema: dict[str, Any], key: str, depth: int) -> dict[str, Any]:
        """What stands for one keyword. Those that JSON Schema does not know are notes."""
        value, place = schema[key], f"{self._document.place(schema)}/{key}"
        match key, value:
            case "type", _:
                if not all(x in TYPES for x in (value if value and isinstance(value, list) else [value])):
                    raise ValueError(f"a type must be one of {', '.join(TYPES)}")
            case ("const", _) | ("enum", list()) | ("pattern" | "format", str()):
                value = self._literal(value, place)
            case "required", list() if all(isinstance(each, str) for each in value):
                self._keys(value, place)
            case "multipleOf", int() | float() if 0 < value < math.inf and value is not True:
                value = bounds.exact(value)
            case "properties" | "patternProperties", dict():
                self._keys(list(value), place)
                self._is_joined |= key == "patternProperties"
                value = {name: self._member(each, place, depth) for name, each in value.items()}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", list():
                key = {"items": "prefixItems"}.get(key, key)  # as before draft 2020-12
                value = [self._member(each, place, depth) for each in value]
            case "additionalItems", _:
                return {"items": self._schema(value, depth)} if isinstance(schema.get("items"), list) else {}
            case "items" | "additionalProperties", _:
                value = self._schema(value, depth)
            case "$ref", str():
                value = f"#/$defs/{self._link(self._document.target(schema), place, depth)}"
            case _, int() | float() if key in _COUNTS and value >= 0:
                if value >= ENDLESS and key.startswith("max"):
                    return {}
                if value >= ENDLESS or value % 1:
                    raise ValueError(f"a count must be a whole number below {ENDLESS}")
                value = int(value)
            case _ if key in _UNENFORCED and (key, value) not in _HARMLESS:
                raise ValueError("this keyword is not supported")
            case _ if key in _COUNTS or key in ("properties", "prefixItems") or (key,) in _SUSPECTS:
                raise ValueError("its value has the wrong form")
            case _:
                return {}
        return {key: value}

    def _member(self, schema: Any, place: str, depth: int) -> Any:
        """One of several under a keyword. If it is no schema, the others still count."""
        if isinstance(schema, dict | bool):
            return self._schema(schema, depth)
        self._pass_over(place, "a schema must be an object, true or false")
        return True

    def _link(self, target: Any, place: str, depth: int) -> str:
        if id(target) not in self._names:
            if len(self._names) == MOST_LINKED:
                raise LimitError(f"{MOST_LINKED} linked schemas", place)
            name = self._names[id(target)] = str(len(self._names))
            self._linked[name] = self._schema(target, depth)
            self._ends[name] = len(self._parts)
        return self._names[id(target)]

    def _keys(self, keys: list[str], place: str) -> None:
        if len(keys) > MOST_PROPERTIES:
            raise LimitError(f"{MOST_PROPERTIES} properties in an object", place)
        self._literal(keys, place)

    def _literal(self, value: Any, place: str) -> Any:
        if isinstance(value, str):
            if len(value) > MOST_CHARACTERS:
                raise LimitError(f"{MOST_CHARACTERS} characters in a string", place)
            if _NEEDS_ESCAPE.search(value) and not place.endswith("/pattern"):
                self._escaped_at = place
        elif isinstance(value, dict):
            self._keys(list(value), place)
            return {key: self._literal(each, place) for key, each in value.items()}
        elif isinstance(value, list):
            return [self._literal(each, place) for each in value]
        return bounds.exact(value) if type(value) in (int, float) else value

    def _pass_over(self, place: str, cause: object) -> None:
        if self._is_strict:
            raise _RefusalError(place, cause)

    def _try_masks(self, part: dict[str, Any], place: str) -> None:
        """Some patterns and multiples compile, and then prove too complex in the middle of an answer."""
        alone = [
            (key, {"type": kind} | {name: part[name] for name in (key, *beside) if name in part})
            for key, (kind, *beside) in _LEXEMES.items()
            if key in part
        ]
        alone += [
            ("patternProperties", {"type": "string", "pattern": x}) for x in part.get("patternProperties", ())
        ]
        for key, schema in alone:
            text = "%json " + json.dumps(formats.spelt_out(schema) | {"x-guidance": {"lenient": True}})
            if self._is_strict and self._walks.is_spent:
                return
            cause = self._walks.fault(text, _FULL_FUEL if self._is_strict else _LOW_FUEL)
            if cause and (not self._is_strict or cause in (trial.TOO_COMPLEX, trial.TOO_COSTLY)):
                self._pass_over(f"{place}/{key}", cause)
                for each in next(keys for keys in _SUSPECTS if keys[0] == key):
                    part.pop(each, None)

    def _check_multiples(self) -> None:
        """llguidance multiplies two of them in 32 bits, and does not notice an overflow."""
        found = [(place, Decimal(repr(x["multipleOf"]))) for place, x in self._parts if "multipleOf" in x]
        if self._is_joined and len(found) > 1:
            decimals = max(-int(each.as_tuple().exponent) for _, each in found)
            whole = [int(each.scaleb(decimals)) for _, each in found]
            if math.lcm(*whole) * max(whole) >= 2**32:
                raise _RefusalError(f"{found[-1][0]}/multipleOf", "it is too large to combine with others")

    def _mend(self, cause: str) -> None:
        """Find the parts that llguidance refuses, from the inside out, and pass over as little as will do."""
        for count, (place, part) in enumerate(self._parts):
            if part.keys() <= {"type"} or not (own := self._compiles.fault(self._text(part, count))):
                continue
            if self._compiles.is_spent:
                return
            if self._is_strict and own != cause:  # nothing satisfies the part, but it may be optional
                continue
            for keys in (each for each in _SUSPECTS if each[0] in part):
                rest = {key: each for key, each in part.items() if key not in keys}
                if not self._compiles.fault(self._text(rest, count)):
                    place = f"{place}/{keys[0]}"
                    break
            else:
                rest = _bare(part)
            self._pass_over(place, cause)
            part.clear()
            part.update(rest)

    def _text(self, root: dict[str, Any], count: int | None = None) -> str:
        """With a `count`, a linked schema that is not among so many parts stands for any value."""
        linked: dict[str, Any] = {
            name: each if count is None or self._ends[name] <= count else {}
            for name, each in (self._linked.items() if '"$ref"' in json.dumps(root) else ())
        }
        options = forcing.spacing(root, linked) | {"lenient": not self._is_strict}
        if self._is_strict and self._has_other_keys:
            if self._escaped_at:
                raise _RefusalError(
                    self._escaped_at, 'a control character needs "additionalProperties": false in all objects'
                )
            options |= {"json_allowed_escapes": 'nrbtf"\\'}
        whole = _with_formats(root | ({"$defs": linked} if linked else {}))
        return "%json " + json.dumps(whole | {"x-guidance": options})

    @cached_property
    def _has_other_keys(self) -> bool:
        r"""If so, "\u0061" could pass for another key than "a", and take any value."""
        return any(
            "patternProperties" in part
            or (part.get("properties") and part.get("additionalProperties") is not False)
            for _, part in self._parts
        )


def _with_formats(schema: Any) -> Any:
    """Formats are spelt out last, so that a refusal names the keyword that the client wrote."""
    if isinstance(schema, list):
        return [_with_formats(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    found = dict(schema)
    for key in schema.keys() & {"properties", "patternProperties", "$defs"}:
        found[key] = {name: _with_formats(each) for name, each in schema[key].items()}
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}:
        found[key] = _with_formats(schema[key])
    return formats.spelt_out(found)


def _bare(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": part["type"]} if part.get("type") else {}
