"""An argument in a format that writes strings without quotes, so that only the schema tells "1" from 1.

Other values are JSON, or Python's words. The grammar allows only texts that `read` gives a valid meaning.
"""

import json
import re
from typing import Any

from ..form import MalformedError
from ..key_order import branches, keywords
from ..rules import TEXT, Rules, either, literal
from ..schemas import ENDLESS
from .arguments import Arguments
from .json_calls import loaded

WORDS = {"null": None, "None": None, "true": True, "True": True, "false": False, "False": False}
_TYPES = {str: "string", int: "integer", float: "number", list: "array", dict: "object"}
_FIRST = {"string": '"', "integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": "{"}
# A pattern with anchors at its ends and nowhere else, so that it means the same as a lexeme.
_ANCHORED = re.compile(r"\^((?:\[\^|\(\?:|\\[^bBAzZ<>]|\((?!\?)|[^\\^$(])*+)\$")


class BareValue:
    def __init__(self, arguments: Arguments, key: str) -> None:
        self._arguments = arguments
        self._choices: set[str] = set()  # the strings of enums
        self._strings: list[dict[str, Any]] = []  # the schemas of other bare strings
        self._words: set[str] = set()  # the spellings of null, of booleans and of the integers in enums
        self._json: list[Any] = []  # the schemas of all else
        self._types: set[str] = set()  # what those may be
        extra = keywords(arguments.resolved(arguments.root)).get("additionalProperties")
        schema = arguments.properties.get(key, extra if isinstance(extra, dict) else {"type": "string"})
        waiting, seen = [schema], dict[int, Any]()  # by a branch's id, which it keeps in use
        try:
            while waiting:
                if id(branch := arguments.resolved(waiting.pop(), arguments.is_strict)) not in seen:
                    seen[id(branch)] = branch
                    waiting += self._sort(branch)
        except ValueError:
            self._choices, self._strings, self._words = set(), [], set()
            self._json, self._types = [schema], set(_FIRST)

    def read(self, text: str) -> str:
        """The value as JSON."""
        may_be_bare, quoted = self._choices or self._strings, json.dumps(text, ensure_ascii=False)
        word = text if may_be_bare else text.strip()
        if text in self._choices or word != word.strip():
            return quoted
        if word in WORDS:
            return json.dumps(WORDS[word]) if word in self._words or not may_be_bare else quoted
        try:
            value = loaded(word)
        except MalformedError:
            if self._arguments.is_strict and (not self._strings or re.match(self._first(), text)):
                raise
            return quoted
        kind = "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]
        fits = word in self._words or kind in self._types or (kind == "integer" and "number" in self._types)
        return word if fits or not may_be_bare else quoted

    def is_string(self, start: str) -> bool:
        """Whether `read` puts in quotes every text that begins so, unless it refuses the text."""
        may_be_json = any(re.match(f"[{_FIRST[kind]}]", start) for kind in self._types)
        may_be_word = any(word.startswith(start) for word in self._words)
        return bool(start and (self._choices or self._strings)) and not (may_be_json or may_be_word)

    def grammar(self, rules: Rules, allowed: str, end: str) -> str:
        """The value and its `end`. A bare string must also match `allowed`."""
        rules.charge({"enum": sorted(self._choices)} if self._choices else {})
        bare = [literal(each) for each in sorted(self._choices)]
        bare += [bare_string(each, self._arguments.is_strict) for each in self._strings]
        lexemes = [f"{either(*bare)} & {allowed} & ~(/{self._first()}/ {TEXT})"] if bare else []
        lexemes += map(literal, sorted(self._words))
        found = [rules.terminal(f"{either(*lexemes)} {literal(end)}")] if lexemes else []
        found += [f"{self._arguments.value(rules, each)} {literal(end)}" for each in self._shaped()]
        if not found:
            raise ValueError("no value is allowed")
        return either(*found)

    def _sort(self, schema: Any) -> list[Any]:
        """Note how the schema's values are written, or return its branches. It raises if only JSON can do."""
        own, is_strict = keywords(schema), self._arguments.is_strict
        loosely = {} if is_strict else {"anyOf": own.get("oneOf", own.get("anyOf"))}
        if found := branches(own) or branches(loosely):
            return found
        kind, values = own.get("type"), [own["const"]] if "const" in own else own.get("enum")
        if not own:
            return [] if schema is False else [{"type": each} for each in ("null", "boolean", *_FIRST)]
        if isinstance(values, list):
            if is_strict and len(own) > 1 + ("type" in own):
                raise ValueError
            self._sort_values(values, kind)
        elif is_strict and own.keys() & {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}:
            raise ValueError
        elif kind in ("null", "boolean"):
            self._sort_values([None] if kind == "null" else [True, False], kind)
        elif kind == "string" and not (is_strict and needs_quotes(own)):
            self._strings.append(own)
        elif isinstance(kind, str) and kind in _FIRST:
            self._json.append(schema)
            self._types.add(kind)
        else:
            raise ValueError
        return []

    def _sort_values(self, values: list[Any], kind: Any) -> None:
        others = []
        for value in values:
            own = _type_of(value)
            if self._arguments.is_strict and not has_type(value, kind):
                continue
            if own in ("null", "boolean"):
                self._words |= {word for word, each in WORDS.items() if each is value}
            elif own == "integer":
                self._words.add(str(value))
            elif own == "string" and not re.search("(^|\n)<[/pf]", value):  # that could be taken for a tag
                self._choices.add(value)
            else:
                others.append(value)
                self._types.add(own)
        self._json += [{"enum": others}] if others else []

    def _shaped(self) -> list[Any]:
        """The schemas that need a grammar of JSON. Beside a free string, any text has a valid meaning."""
        if self._strings and not self._arguments.is_strict:
            return []
        is_free = any(len(each) == 1 for each in self._strings)
        return [each for each in self._json if not (is_free and keywords(each).keys() == {"type"})]

    def _first(self) -> str:
        """The characters with which those begin, and so no bare string does. The lexer never goes back."""
        kinds = set()
        for own in map(keywords, self._shaped()):
            kinds |= {_TYPES.get(type(each)) for each in own.get("enum", ())} | {str(own.get("type"))}
        first = "".join(characters for kind, characters in _FIRST.items() if kind in kinds)
        return f"[{first}]" if first else r"[^\s\S]"


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null" if value is None else "boolean")


def has_type(value: Any, kind: Any) -> bool:
    """A `kind` of None allows every value."""
    return kind in (None, _type_of(value)) or (kind, _type_of(value)) == ("number", "integer")


def bare_string(schema: dict[str, Any], is_strict: bool) -> str:
    """A lexeme for a string with nothing escaped. A strict schema must not be one that `needs_quotes`."""
    if not is_strict:
        return TEXT
    from llguidance import regex_to_lark

    length = f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    pattern = _ANCHORED.fullmatch(schema.get("pattern", ""))
    return f"({length} & /(?:{regex_to_lark(pattern[1], 'dw')})/)" if pattern else length


def needs_quotes(schema: dict[str, Any]) -> bool:
    """Whether only JSON's grammar can enforce the string's limits."""
    lengths = [schema.get(name, 0) for name in ("minLength", "maxLength")]
    return bool(
        schema.keys() - {"type", "minLength", "maxLength", "pattern"}
        or any(type(each) is not int or not 0 <= each < ENDLESS for each in lengths)
        or not _ANCHORED.fullmatch(str(schema.get("pattern", "^$")))
    )
