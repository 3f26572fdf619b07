"""A schema, taken apart so that its grammar can allow the keys in any order.

llguidance writes an object's keys in the schema's order, so a model that begins with a later key loses the
optional ones before it. Objects with optional keys are therefore written out here, with the objects, arrays
and unions that hold them. All else goes to llguidance whole.
"""

import json
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from .rules import Rules, either, literal
from .schemas import ENDLESS, KEYWORDS, TYPES, may_force_much

_MOST_LINKS = 32  # in a row


def keywords(schema: Any) -> dict[str, Any]:
    """Those that limit a value."""
    return {key: x for key, x in schema.items() if key in KEYWORDS} if isinstance(schema, dict) else {}


def branches(schema: Any) -> list[Any]:
    """The schemas of which this one is the union, if it is one."""
    match own := keywords(schema):
        case {"anyOf": list(found)} if len(own) == 1:
            return found
        case {"type": list(types)}:
            return [own | {"type": each} for each in TYPES if each in types]
    return []


class Members(NamedTuple):
    """Of an object whose keys do not depend on each other."""

    schemas: dict[str, Any]
    required: set[str]
    extra: Any  # the schema of any other key

    def grammar(
        self, rules: Rules, named: dict[str, str], extra: str, between: str, keeps_order: bool = False
    ) -> str:
        required = [each for key, each in named.items() if key in self.required]
        optional = [each for key, each in named.items() if key not in self.required]
        return rules.any_order(required, optional, extra, between, keeps_order)


class Schema:
    # JSON's syntax. A format with a syntax of its own changes these, `_key` and `_own_syntax`.
    comma, colon = ", ", ": "
    any_key = r'/"[^"\\\x00-\x1f]*"/'  # with an escape, it could spell a named one
    writes_all = False  # or only the arrays and objects in which the order of keys can lose something

    def __init__(self, root: dict[str, Any], is_strict: bool, origin: str, is_answer: bool = False) -> None:
        """`origin` names it in an error. Unlike a call, an answer keeps its required keys in order."""
        self.root, self.is_strict, self._origin, self._is_answer = root, is_strict, origin, is_answer
        self._whole = ""
        self._written: dict[int, tuple[Any, str | None]] = {}  # by a schema's id, which it keeps in use

    def resolved(self, schema: Any, is_exact: bool = True) -> Any:
        """What a `$ref` stands for. If it `is_exact`, one with further limits beside it stays as it is."""
        for _ in range(_MOST_LINKS):
            match own := keywords(schema):
                case {"$ref": str(link), **others}:
                    target = self._target(link)
                case {"allOf": [target], **others}:
                    pass
                case _:
                    break
            if target is None or (is_exact and any(keywords(target).get(key) != own[key] for key in others)):
                break
            schema = target
        return schema

    def members(self, schema: Any) -> Members | None:
        own = keywords(self.resolved(schema))
        kind, named, required = own.pop("type", None), own.pop("properties", {}), own.pop("required", [])
        extra = own.pop("additionalProperties", True)
        if own or kind != "object" or not (isinstance(named, dict) and isinstance(required, list)):
            return None
        if not all(isinstance(key, str) and named.get(key, False) is not False for key in required):
            return None
        if extra is not False and any(each is False for each in named.values()):
            return None
        return Members({key: each for key, each in named.items() if each is not False}, set(required), extra)

    def check(self, rules: Rules) -> str:
        """The whole schema, with its keys in order."""
        try:
            self._whole = self._whole or rules.whole(self.root, self.is_strict)
        except ValueError as error:
            raise ValueError(f"in {self._origin}, {error}") from error
        return self._whole

    def as_json(self, rules: Rules) -> str:
        """The keys keep the schema's order where it cannot be written out, or an answer's is too costly."""
        whole, found = self.check(rules), None
        self._written = {}
        # A part is written alone only with its pointers from the root, and these name other places.
        has_names = re.search(r'"\$(id|anchor)": "', json.dumps(self.root | {"$id": None}))
        with rules.attempt():
            if not has_names and (written := self._reordered(rules, self.root)):
                found = rules.tried(written) if self._is_answer else written
        return found or rules.rule(whole)

    def value(self, rules: Rules, schema: Any) -> str:
        """A rule for a part of the schema. It raises if that cannot stand alone."""
        return self._reordered(rules, schema) or rules.part(self._alone(schema), self.is_strict)

    def _reordered(self, rules: Rules, schema: Any) -> str | None:
        """None if llguidance's own rule for the schema will do."""
        if id(schema := self.resolved(schema)) not in self._written:
            self._written[id(schema)] = schema, (name := rules.name())  # for a schema that holds itself
            found = self._own_syntax(rules, schema) or self._union(rules, schema)
            found = found or self._array(rules, schema) or self._object(rules, schema)
            self._written[id(schema)] = schema, found and rules.define(name, found)
        return self._written[id(schema)][1]

    def _own_syntax(self, rules: Rules, schema: Any) -> str | None:
        """For a value that is not written as JSON writes it."""
        return None

    def _key(self, key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def _separator(self, usual: str) -> str:
        """A choice at each one keeps short the text that a large schema forces."""
        return either(*map(literal, [usual, f"{usual[0]}\t"] if may_force_much(self._whole) else [usual]))

    def _union(self, rules: Rules, schema: Any) -> str | None:
        own = keywords(schema)
        if "oneOf" in own and not self.is_strict:
            own = {"anyOf" if key == "oneOf" else key: each for key, each in own.items()}
        elif "properties" in own:
            own = {"type": list(TYPES)} | own
        found = [each for each in branches(own) if each is not False]
        if not any(self._reordered(rules, each) for each in found):
            return None
        return either(*(self.value(rules, each) for each in found))

    def _array(self, rules: Rules, schema: Any) -> str | None:
        own = keywords(schema)
        items, least, most = own.pop("items", True), own.pop("minItems", 0), own.pop("maxItems", None)
        if own != {"type": "array"} or type(least) is not int or type(most) not in (int, type(None)):
            return None
        most = None if most is None or most >= ENDLESS else most
        if least >= ENDLESS or (most is not None and most < max(least, 1)) or items is False:
            return None
        if not (item := self.value(rules, items) if self.writes_all else self._reordered(rules, items)):
            return None
        count = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({self._separator(self.comma)} {item}){{{count}}}"
        return f'"[" ({item} {more}){"" if least > 0 else "?"} "]"'

    def _object(self, rules: Rules, schema: Any) -> str | None:
        if (members := self.members(schema)) is None:
            return None
        has_optional = len(members.schemas) > len(members.required)
        may_skip = has_optional and (len(members.schemas) > 1 or members.extra is not False)
        values = (*members.schemas.values(), members.extra)
        if not (self.writes_all or may_skip or any(self._reordered(rules, each) for each in values)):
            return None
        keys = {key: self._key(key) for key in members.schemas}
        colon = self._separator(self.colon)
        named = {
            key: f"{keys[key]} {colon} {self.value(rules, each)}" for key, each in members.schemas.items()
        }
        extra = ""
        if members.extra is not False:
            others = f" & ~{either(*keys.values())}" if keys else ""
            unnamed = rules.terminal(self.any_key + others)
            extra = f"{unnamed} {colon} {self.value(rules, members.extra)}"
        if named and not (has_optional or self.writes_all):
            inside = ' ", " '.join(named.values()) + (f' (", " {extra})*' if extra else "")
        else:
            inside = members.grammar(rules, named, extra, literal(self.comma), self._is_answer)
        return f'"{{" {inside} "}}"'

    def _target(self, link: str) -> Any:
        """None unless the link is a JSON pointer into the schema."""
        start, *steps = unquote(link).split("/")
        found: Any = self.root if start == "#" else None
        for step in steps:
            found = {str(i): each for i, each in enumerate(found)} if isinstance(found, list) else found
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _alone(self, schema: Any) -> dict[str, Any]:
        """A part of the schema, with all that it refers to."""
        links: list[str] = []

        def copied(value: Any, key: str = "") -> Any:
            if key == "$ref":
                links.extend([] if value in links else [value])
                return f"#/$defs/{links.index(value)}"
            if key in ("const", "enum") or not isinstance(value, dict | list):
                return value
            if isinstance(value, list):
                return [copied(each) for each in value]
            if key in ("properties", "patternProperties", "dependentSchemas"):
                return {name: copied(each) for name, each in value.items()}
            if "$ref" in (own := keywords(value)) and self._target(str(own["$ref"])) is None:
                if self.is_strict:
                    raise ValueError("only a pointer can be followed")
                del own["$ref"]
            return {name: copied(each, name) for name, each in own.items()}

        alone = copied(schema) if isinstance(schema, dict) else {}
        # `links` grows while it is read.
        found = {str(i): copied(self._target(link)) for i, link in enumerate(links)}
        return alone | ({"$defs": found} if found else {})
