"""A function's schema as a grammar in Gemma 4's syntax. A part that the syntax cannot hold is JSON."""

import re
from typing import Any

from ..key_order import keywords
from ..rules import Rules, either, holding, literal
from ..schemas import TYPES
from .arguments import Arguments
from .bare_values import bare_string, has_type, needs_quotes

QUOTE = '<|"|>'
PUNCTUATION = r'{}\[\],:"<'  # a class of the characters that end a bare key or word
_WORD = rf"[^\x00-\x20{PUNCTUATION}]+"
_BARE_KEY = f"{_WORD}( {_WORD})*"


class GemmaArguments(Arguments):
    comma, colon, any_key, writes_all = ",", ":", f"/{_BARE_KEY}/", True

    def _key(self, key: str) -> str:
        return literal(key) if re.fullmatch(_BARE_KEY, key) else super()._key(key)

    def _own_syntax(self, rules: Rules, schema: Any) -> str | None:
        own = keywords(schema)
        if not own:
            return None if schema is False else either(*(self.value(rules, {"type": x}) for x in TYPES))
        if isinstance(values := [own["const"]] if "const" in own else own.get("enum"), list):
            is_plain = not self.is_strict or len(own) == 1 + ("type" in own)
            return _choices(rules, values, own.get("type"), self.is_strict) if is_plain else None
        if own.get("type") == "string" and not (self.is_strict and needs_quotes(own)):
            return _quoted(rules, f"{bare_string(own, self.is_strict)} & ~{holding(QUOTE)}")
        return None


def _choices(rules: Rules, values: list[Any], kind: Any, is_strict: bool) -> str | None:
    """None if no string is among the values."""
    kinds = kind if isinstance(kind, list) else [kind]
    values = [each for each in values if any(has_type(each, x) for x in kinds)]
    strings = {each for each in values if isinstance(each, str) and QUOTE not in each}
    if not strings:
        return None
    rules.charge({"enum": sorted(strings)})
    others = [each for each in values if not (isinstance(each, str) and each in strings)]
    quoted = _quoted(rules, either(*map(literal, sorted(strings))))
    return either(quoted, rules.part({"enum": others}, is_strict)) if others else quoted


def _quoted(rules: Rules, text: str) -> str:
    """Where the quote is no special token, the lexer needs the whole string as one lexeme to find its end."""
    quote = rules.tag(QUOTE)
    if QUOTE in rules.added:
        return f"{quote} {rules.terminal(text)} {quote}"
    return rules.terminal(f"{quote} ({text}) {quote}")
