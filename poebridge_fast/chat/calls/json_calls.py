"""What the formats share in which a call is a JSON object with a name and arguments."""

import json
import re
from typing import Any

from ..events import Call
from ..form import Form, MalformedError, Reading
from ..rules import Rules, either, literal
from ..scanner import Scanner, Waiting
from .arguments import Arguments

# What JSON has outside its strings, but for brackets. Any other character, such as a tag's, ends the reading.
_PLAIN = r"\w\s,:.+\-"
_STRING, _BEFORE_KEY = re.compile(r'"(?:[^"\\]|\\.)*+"'), re.compile(r'\s*[{,]\s*(?=")')
_COLON, _CONTROL = re.compile(r"\s*:\s*"), re.compile(r"[\x00-\x1f]")
_DECODER = json.JSONDecoder(parse_constant=int, strict=False)  # `int` refuses NaN and Infinity


def loaded(text: str) -> Any:
    """Its strings may hold raw control characters."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError from error


def call_of(name: str, arguments: str) -> Call:
    """The arguments stay the model's own text, so that no number is rounded. Only escapes are added."""
    if not isinstance(loaded(arguments), dict):
        raise MalformedError
    text = _STRING.sub(lambda string: _CONTROL.sub(lambda x: json.dumps(x[0])[1:-1], string[0]), arguments)
    return Call(*(each.encode(errors="backslashreplace").decode() for each in (name, text)))


def read_call(text: Scanner) -> Waiting[Call]:
    found = _members((yield from _object(text)))
    name, _, _ = (loaded(found.pop(key, "null")) for key in ("name", "id", "type"))
    arguments = found.pop("arguments" if "arguments" in found else "parameters", "{}")
    if found or not isinstance(name, str):
        raise MalformedError
    return call_of(name, loaded(arguments) if arguments.startswith('"') else arguments)


def read_calls(text: Scanner, *ends: str) -> Reading:
    """A list of calls, or bare ones that are followed by one of the `ends`."""
    yield from text.space()
    is_list = yield from text.skip("[")
    while True:
        yield from text.space()
        call = yield from read_call(text)
        yield from text.space()
        mark = yield from text.peek("{", *ends, *([", {", ",{", ",\n", "]"] if is_list else []))
        if not (mark or (yield from text.is_at_end())):
            raise MalformedError
        yield call
        yield from text.skip(",", "]")
        if not mark.startswith((",", "{")):
            return


def one(rules: Rules, name: str, arguments: Arguments, key: str = "arguments") -> str:
    """The grammar of one call. Its lexemes are cut as JSON's are, since the lexer never goes back."""
    head = ("{", '"name"', ": ", json.dumps(name, ensure_ascii=False), ", ", f'"{key}"', ": ")
    return f'{" ".join(map(literal, head))} {arguments.as_json(rules)} "}}"'


def any_one(rules: Rules, form: Form, key: str = "arguments") -> str:
    calls = (one(rules, name, Arguments(each), key) for name, each in form.functions.items())
    return rules.rule(either(*calls))


def any_list(rules: Rules, form: Form) -> str:
    call = any_one(rules, form)
    return f'" "? "[" {call} (", " {call})* "]"'


def written(calls: list[tuple[str, Any]], key: str = "arguments") -> list[str]:
    return [json.dumps({"name": name, key: arguments}, ensure_ascii=False) for name, arguments in calls]


def _object(text: Scanner) -> Waiting[str]:
    """The text from a brace to the one that closes it."""
    pieces, depth = [(yield from text.skip("{"))], 1
    while pieces[-1] and depth:
        pieces.append((yield from text.run(_PLAIN)))
        pieces.append(mark := (yield from text.skip(*'{}[]"')))
        depth += (mark in ("{", "[")) - (mark in ("}", "]"))
        while mark == '"':
            pieces.append((yield from text.run(r'^"\\')))
            pieces.append((yield from text.character()))
            if pieces[-1] != "\\":
                break
            pieces.append((yield from text.character()))
    return "".join(pieces)


def _members(text: str) -> dict[str, str]:
    """The text of each value in an object, by its key."""
    loaded(text)
    found, place = {}, 0
    while before := _BEFORE_KEY.match(text, place):
        key, place = _DECODER.raw_decode(text, before.end())
        if key in found or not (colon := _COLON.match(text, place)):
            raise MalformedError
        _, place = _DECODER.raw_decode(text, colon.end())
        found[key] = text[colon.end() : place]
    return found
