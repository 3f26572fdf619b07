"""When each part of a call is sent."""

import time

import pytest

from poebridge_fast.chat.calls import FORMATS, HERMES, LLAMA3, QWEN3_CODER
from poebridge_fast.chat.events import Arguments, CallEnd, Content, Parts
from poebridge_fast.chat.form import Form
from poebridge_fast.chat.reply import Parser

from .test_reply import FUNCTIONS, OPENED, THINKS, streamed, without_ids

EACH_FORMAT = pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: calls.openings[0])
EACH_MODE = pytest.mark.parametrize("must_call", [False, True], ids=["free", "required"])


def sent(form, text):
    """The events so far, where the text goes on after an "@"."""
    parser, parts = Parser(form), Parts()
    for character in text.partition("@")[0]:
        parser.feed(character, parts)
    return without_ids(parts)


@EACH_FORMAT
@EACH_MODE
def test_a_string_is_sent_as_it_is_written(calls, must_call):
    form = Form(calls=calls, functions=FUNCTIONS, must_call=must_call)
    text = calls.written([("f", {"n": 1, "s": 'a "é"\n\\ }@ b'})])
    assert sent(form, text) == ["f", Arguments(r'{"n": 1, "s": "a \"é\"\n\\ }')]
    whole = Arguments(r'{"n": 1, "s": "a \"é\"\n\\ }@ b"}')
    assert without_ids(streamed(form, text)) == ["f", whole, CallEnd(True)]


@EACH_FORMAT
@EACH_MODE
def test_a_call_that_is_cut_off_is_ended_and_given_as_content(calls, must_call):
    text = calls.written([("f", {"s": "a@"})]).partition("@")[0]
    parts = streamed(Form(calls=calls, functions=FUNCTIONS, must_call=must_call), text)
    assert without_ids(parts) == ["f", Arguments('{"s": "a'), CallEnd(False), Content(text)]


@EACH_FORMAT
def test_a_required_call_waits_while_it_could_be_a_repeat(calls):
    form = Form(calls=calls, functions=FUNCTIONS, must_call=True)
    earlier = [("f", {"s": each}) for each in ("bc", "abc", "c")]
    events = without_ids(streamed(form, calls.written(earlier)))
    assert len(events) == 9
    assert sent(form, calls.written([*earlier, ("f", {"s": "abc@"})])) == events
    assert sent(form, calls.written([*earlier, ("f", {"s": "ac@"})])) == [
        *events,
        "f",
        Arguments('{"s": "ac'),
    ]
    assert without_ids(streamed(form, calls.written([*earlier, earlier[1]]))) == events


@EACH_FORMAT
def test_a_function_that_was_not_offered_is_not_announced(calls):
    assert sent(Form(calls=calls, functions=FUNCTIONS), calls.written([("g", {"s": "a@"})])) == []


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (Form(calls=HERMES, functions=FUNCTIONS), '<tool_call>{"arguments": {"n": 1}, "name": "f"}@'),
        (Form(calls=HERMES, functions=FUNCTIONS), r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}@'),
        (Form(calls=LLAMA3, functions=FUNCTIONS, may_be_json=True), LLAMA3.written([("f", {"n": 1})]) + "@"),
    ],
)
def test_what_may_be_no_call_is_sent_at_its_end(form, text):
    assert sent(form, text) == []
    assert without_ids(streamed(form, text[:-1])) == ["f", Arguments('{"n": 1}'), CallEnd(True)]


def test_the_closing_brace_waits_until_the_call_is_whole():
    form, text = Form(calls=HERMES, functions=FUNCTIONS), '<tool_call>{"name": "f", "arguments": {"n": {}}}'
    assert sent(form, text) == ["f", Arguments('{"n": {}')]
    assert sent(form, f"{text},") == ["f", Arguments('{"n": {}'), CallEnd(False), Content(f"{text},")]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("string", "None@", '"None'),
        ("string", "a\n@", '"a'),
        ("string", "a\n</parameter>\n@", '"a'),
        ("string", "a\n</parameter>\nb@", r'"a\n</parameter>\nb'),
        (["string", "null"], "None@", ""),
        (["string", "null"], "Nones@", '"Nones'),
        (["string", "array"], "[a@", ""),
        (["string", "array"], "a[@", '"a['),
        ("integer", "12@", ""),
    ],
)
def test_a_bare_value_waits_until_it_must_be_a_string(kind, value, expected):
    form = Form(calls=QWEN3_CODER, functions={"f": {"parameters": {"properties": {"x": {"type": kind}}}}})
    assert sent(form, QWEN3_CODER.written([("f", {"x": value})])) == ["f", Arguments(f'{{"x": {expected}')]


@EACH_FORMAT
def test_a_long_value_takes_linear_time(calls):
    def seconds(lines):
        text = calls.written([("f", {"s": f'{"a" * 200}"\n' * lines})])
        parser, began = Parser(Form(calls=calls, functions=FUNCTIONS)), time.thread_time()
        for start in range(0, len(text), 50):
            parser.feed(text[start : start + 50], Parts())
        return time.thread_time() - began

    assert min(seconds(4000) for _ in range(2)) < 30 * seconds(400)


def test_a_parser_is_thinking_from_the_opening_tag_to_the_closing_one():
    def states(form, *pieces):
        parser = Parser(form)
        found = [parser.is_thinking]
        for piece in pieces:
            parser.feed(piece, Parts())
            found.append(parser.is_thinking)
        return found

    assert states(THINKS, "<think", ">", "a</think", ">", "<think>") == [0, 0, 1, 1, 0, 0]
    assert states(OPENED, "a", "</think>") == [1, 1, 0]
