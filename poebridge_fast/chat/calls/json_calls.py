"""What the formats share in which a call is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Collection
from typing import Any

from ..events import Call
from ..form import Form, MalformedError, Preview, Previewing, Reading
from ..rules import Rules, either, literal
from ..scanner import Scanner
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


def escaped(text: str) -> str:
    """A piece of a string, as it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def with_escapes(value: str) -> str:
    """JSON text, without the raw control characters that `loaded` lets its strings hold."""
    return _STRING.sub(lambda string: _without_controls(string[0]), value)


def call_of(name: str, arguments: str) -> Call:
    """The arguments stay the model's own text, so that no number is rounded. Only escapes are added."""
    if not isinstance(loaded(arguments), dict):
        raise MalformedError
    return Call(_encodable(name), _encodable(with_escapes(arguments)))


def preview_of(name: str, text: str) -> Preview:
    return Preview(_encodable(name), _encodable(text))


def read_call(text: Scanner, names: Collection[str]) -> Previewing[Call]:
    """Only a call that has one of the `names` before its arguments has previews."""
    found = _members((yield from _object(text, names)))
    name, _, _ = (loaded(found.pop(key, "null")) for key in ("name", "id", "type"))
    arguments = found.pop("arguments" if "arguments" in found else "parameters", "{}")
    if found or not isinstance(name, str):
        raise MalformedError
    return call_of(name, loaded(arguments) if arguments.startswith('"') else arguments)


def read_calls(text: Scanner, form: Form, *ends: str) -> Reading:
    """A list of calls, or bare ones that are followed by one of the `ends`."""
    yield from text.space()
    is_list = yield from text.skip("[")
    while True:
        yield from text.space()
        call = yield from read_call(text, form.functions)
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


def rest_of_string(text: Scanner, name: str | None) -> Previewing[str]:
    """What follows a string's opening quote, with the closing one. With a call's `name`, it is previewed."""
    pieces, mark = [], ""
    while mark != '"' and not (yield from text.is_at_end()):
        if not (piece := (yield from text.some_of(r'^"\\'))):
            mark = yield from text.character()
            piece = mark if mark == '"' else mark + (yield from text.character())
        pieces.append(piece)
        if name:
            yield preview_of(name, _without_controls(piece))
    return "".join(pieces)


def _object(text: Scanner, names: Collection[str]) -> Previewing[str]:
    """The text from a brace to the one that closes it."""
    pieces, depth = [mark := (yield from text.skip("{"))], 1
    name, has_nested = None, False  # the name is set while the text is inside the arguments
    while mark and depth:
        plain = yield from text.run(_PLAIN)
        mark = yield from text.skip(*'{}[]"')
        if name:
            yield preview_of(name, plain)
        depth += (mark in ("{", "[")) - (mark in ("}", "]"))
        if depth < 2:
            name = None
        elif not has_nested:
            name, has_nested = _announced("".join([*pieces, plain, mark]), names), True
        if name:
            yield preview_of(name, mark)
        pieces += [plain, mark, (yield from rest_of_string(text, name)) if mark == '"' else ""]
    return "".join(pieces)


def _announced(head: str, names: Collection[str]) -> str | None:
    """The name in the start of a call, if that start ends with the opening brace of the arguments."""
    try:
        found = _members(head + "}}")
    except MalformedError:
        return None
    name = loaded(found.get("name", "null"))
    is_call = list(found)[-1] in ("arguments", "parameters") and isinstance(name, str) and name in names
    return name if is_call else None


def _without_controls(text: str) -> str:
    return _CONTROL.sub(lambda control: escaped(control[0]), text)


def _encodable(text: str) -> str:
    """Half of a surrogate pair becomes its escape."""
    return text.encode(errors="backslashreplace").decode()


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
