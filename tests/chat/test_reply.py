"""A reply's thought, content and calls, in each template's dialect, however its text is cut."""

import itertools
import json
import random
import re

import pytest
import transformers

from poebridge_fast.chat.calls import FORMATS, GEMMA4, GRANITE, HERMES, LLAMA3, MISTRAL, QWEN3_CODER
from poebridge_fast.chat.completion import Completion
from poebridge_fast.chat.dialect import THOUGHTS
from poebridge_fast.chat.events import Arguments, CallEnd, CallStart, Content, Parts
from poebridge_fast.chat.form import Form, Tags
from poebridge_fast.chat.reply import Parser, Reply
from poebridge_fast.engine.sequence import Delta, Logprobs

from ..cli.test_cli import TARGET

SCHEMA = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}, "b": {"type": "boolean"}}}
FUNCTIONS = {"f": {"parameters": SCHEMA}}
THINKS, OPENED = Form(THOUGHTS[0]), Form(THOUGHTS[0], in_thought=True)
TOOLS, ONE = (Form(THOUGHTS[0], False, HERMES, FUNCTIONS, one_call) for one_call in (False, True))
BARE, LISTED, CODER = (Form(calls=each, functions=FUNCTIONS) for each in (LLAMA3, MISTRAL, QWEN3_CODER))
REQUIRED = Form(calls=HERMES, functions=FUNCTIONS, must_call=True)
JSON, BARE_CALL = (f'{{"name": "f", "{key}": {{"n": 1}}}}' for key in ("arguments", "parameters"))
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
TAGGED = (
    "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>\n"
    "<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
BROKEN = '<tool_call>{"name": "f", "arguments": {n}}</tool_call>'
GEMMA = Form(THOUGHTS[2], calls=GEMMA4, functions=FUNCTIONS)
ANSWERS = Form(Tags("<think>", "</think>", answer=Tags("<response>", "</response>")))


def gemma(arguments):
    """A "'" is the token around a string."""
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("'", '<|"|>')


CASES = {
    "no tags": (TOOLS, " a < b <tool \n", "", None, []),
    "tags that the form lacks": (Form(), f"<think>a</think>{CALL}", "", None, []),
    "a thought": (THINKS, "\n<think>\na <\n\nb\n</think>\n\nc ", "a <\n\nb", "c ", []),
    "an opened thought": (OPENED, "a</think>b</think>", "a", "b</think>", []),
    "a thought that is cut off": (THINKS, "<think>a </thi", "a </thi", "", []),
    "a late tag": (THINKS, "a <think>b</think>", "", None, []),
    "half a tag": (THINKS, "<thi", "", None, []),
    "all three": (TOOLS, f"<think>a</think>\nb\n\n{CALL}\n{CALL}\n", "a", "b", [{"n": 1}] * 2),
    "a call in a thought": (TOOLS, f"<think>{CALL}</think>", CALL, "", []),
    "one call": (ONE, f"{CALL}{CALL}more", "", "", [{"n": 1}]),
    "a tag in a string": (
        TOOLS,
        CALL.replace('"n": 1', '"s": "</tool_call>"'),
        "",
        "",
        [{"s": "</tool_call>"}],
    ),
    "no closing tag": (TOOLS, CALL.removesuffix("</tool_call>"), "", "", [{"n": 1}]),
    "a call that is cut off": (TOOLS, f"a {CALL[:30]}", "", None, []),
    "a malformed call": (TOOLS, f"{BROKEN}\n{CALL}", "", BROKEN, [{"n": 1}]),
    "half a character": (TOOLS, CALL.replace('"n": 1', r'"s": "\ud800é"'), "", "", [{"s": "\ud800é"}]),
    "parameters in tags": (CODER, TAGGED, "", "", [{"n": 1, "s": "2", "b": True}]),
    "a bare call": (BARE, ' {"name": "f", "parameters": {"n": 1}}', "", "", [{"n": 1}]),
    "JSON that is no call": (BARE, '{"name": "Ann"}', "", None, []),
    "a list": (
        LISTED,
        f"a[TOOL_CALLS] {json.dumps([{'name': 'f', 'arguments': {}}] * 2)}",
        "",
        "a",
        [{}, {}],
    ),
    "words around a call": (TOOLS, f"a {CALL}\nb", "", "a b", [{"n": 1}]),
    "two calls in one tag": (TOOLS, f"<tool_call>\n{JSON}\n{JSON}\n</tool_call>", "", "", [{"n": 1}] * 2),
    "a list in a tag": (TOOLS, f"<tool_call>[\n{JSON},\n{JSON}\n]</tool_call>", "", "", [{"n": 1}] * 2),
    "an empty list": (TOOLS, "<tool_call>[]</tool_call>", "", None, []),
    "arguments beside the name": (TOOLS, '<tool_call>{"name": "f", "n": 1}</tool_call>', "", None, []),
    "a brace too soon": (TOOLS, f'<tool_call>{JSON}, "s": "a"}}}}</tool_call>', "", None, []),
    "no number": (TOOLS, CALL.replace("1", "NaN"), "", None, []),
    "two names": (TOOLS, CALL.replace('"f"', '"g", "name": "f"'), "", None, []),
    "a raw newline": (TOOLS, CALL.replace(" 1", '\n"\\"\n"'), "", "", [{"n": '"\n'}]),
    "talk after a required call": (REQUIRED, f"{CALL}\n<b>It is {CALL}", "", "", [{"n": 1}]),
    "a repeat": (REQUIRED, f"{CALL}\n{CALL.replace('1', '2')}\n{CALL * 9}", "", "", [{"n": 1}, {"n": 2}]),
    "bare calls": (BARE, f"{BARE_CALL}; {BARE_CALL};\n{BARE_CALL}", "", "", [{"n": 1}] * 3),
    "a bare call and words": (BARE, f"{BARE_CALL}\nDone {{}}.", "", "Done {}.", [{"n": 1}]),
    "a bare call and JSON": (BARE, f'{BARE_CALL}; {{"a": 1}}', "", '; {"a": 1}', [{"n": 1}]),
    "a list and words": (LISTED, f"[TOOL_CALLS][{JSON}]\n\nWait [1].", "", "Wait [1].", [{"n": 1}]),
    "Granite's list": (Form(calls=GRANITE), f"<|tool_call|>[{JSON}]", "", "", [{"n": 1}]),
    "Granite 3.1's list": (Form(calls=GRANITE), f"<tool_call>[{JSON}]", "", "", [{"n": 1}]),
    "JSON in place of tags": (CODER, CALL, "", "", [{"n": 1}]),
    "a channel": (GEMMA, "<|channel>thought\nthought\n<channel|>b", "thought", "b", []),
    "an opened channel": (Form(THOUGHTS[2], True), "thoughts<channel|>b", "thoughts", "b", []),
    "Gemma's values": (
        GEMMA,
        gemma("{s:'a\"\\n,}',o:{a b:[1,true,None,null],'k':''}}"),
        "",
        "",
        [{"s": 'a"\\n,}', "o": {"a b": [1, True, None, None], "k": ""}}],
    ),
    "Gemma with spaces": (GEMMA, gemma('{ n : 1,\n"s": "a\\n" } '), "", "", [{"n": 1, "s": "a\n"}]),
    "Gemma hands over": (GEMMA, f"a{gemma('{}') * 2}<|tool_response>b", "", "a", [{}, {}]),
    "Gemma's string with no quotes": (GEMMA, gemma("{s:a}"), "", None, []),
    "Gemma's numbers with no comma": (GEMMA, gemma("{n:[1\n2]}"), "", None, []),
    "Gemma's brace too soon": (GEMMA, gemma("{n:1},b:true}"), "", None, []),
    "Gemma's wrong bracket": (GEMMA, gemma("{n:1]"), "", None, []),
    "an answer in tags": (ANSWERS, "<think>a</think>\n<response>\nb\n</response>\n", "a", "b", []),
    "a quoted answer tag": (ANSWERS, "<response>a </response> b</response>", "", "a </response> b", []),
    "an answer that no tag opens": (ANSWERS, "a<response>b</response>", "", None, []),
    "a thought in words": (
        Form(THOUGHTS[3]),
        "Here is my thought process: a\nHere is my response: b",
        "a",
        "b",
        [],
    ),
}


def without_ids(parts):
    return [each.name if isinstance(each, CallStart) else each for each in parts.events]


def assert_well_formed(parts):
    """Each call has a start, arguments and an end. Only a whole call's arguments are ever a JSON object."""
    letters = {CallStart: "(", Arguments: "a", Content: "c"}
    marks = {CallEnd(True): ")", CallEnd(False): "!"}
    shape = "".join(marks.get(each) or letters.get(type(each), "r") for each in parts.events)
    assert re.fullmatch(r"r?(c|\(a\)|\(a!c)*", shape), shape
    for broken in re.finditer("a!", shape):
        with pytest.raises(json.JSONDecodeError):
            json.JSONDecoder().raw_decode(parts.events[broken.start()].text)


def streamed(form, text):
    """The whole reply, whose events must not depend on where the text is cut."""
    draw, found = random.Random(0), []
    for share in (0, 0.1, 0.3, 1):
        ends = [0, *(i for i in range(1, len(text)) if draw.random() < share), len(text)]
        parser, parts = Parser(form), Parts()
        for start, end in itertools.pairwise(ends):
            parser.feed(text[start:end], parts)
        parser.feed("", parts, is_last=True)
        found.append(without_ids(parts))
    assert found[1:] == found[:-1], text
    assert_well_formed(parts)
    return parts


def parsed(form, text):
    """The reasoning, the content and the calls."""
    parts = streamed(form, text)
    calls = [(call.name, json.loads(call.arguments.encode())) for call in parts.calls]
    return parts.reasoning, parts.content, calls


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "arguments"), CASES.values(), ids=CASES)
def test_the_parts_do_not_depend_on_the_cuts(form, text, reasoning, content, arguments):
    """A `content` of None is the whole text."""
    calls = [("f", each) for each in arguments]
    assert parsed(form, text) == (reasoning, text if content is None else content, calls)


def function(*pairs, name="f"):
    """A value that ends in "~" lacks its closing tag."""
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<function={name}>\n{body}</function>".replace("~\n</parameter>", "")


def wrapped(*functions):
    return "\n".join(["<tool_call>", *functions, "</tool_call>"])


QUOTED = wrapped(function(("n", 2)))
TAGGED_CASES = {
    "no closing tag": (wrapped(function(("s", "a~"), ("n", "1~"))), [{"s": "a", "n": 1}]),
    "that tag in a value": (wrapped(function(("s", "a\n</parameter>\nb"))), [{"s": "a\n</parameter>\nb"}]),
    "that tag at its end": (wrapped(function(("s", "a</parameter>"))), [{"s": "a</parameter>"}]),
    "other tags in a value": (
        wrapped(function(("s", "\n</function>\n</tool"))),
        [{"s": "\n</function>\n</tool"}],
    ),
    "a call in a value": (wrapped(function(("s", QUOTED), ("n", 1))), [{"s": QUOTED, "n": 1}]),
    "two functions": (wrapped(function(("n", 1)), function(("s", "a"))), [{"n": 1}, {"s": "a"}]),
    "no opening tag": (f"{function(('n', 1))}\n</tool_call>", [{"n": 1}]),
    "neither tag": (function(), [{}]),
    "one line": (wrapped(function(("n", 1), ("s", " a"))).replace("\n", ""), [{"n": 1, "s": " a"}]),
    "a function that is only named": (function(name="g"), []),
    "a key twice": (wrapped(function(("n", 1), ("n", 2))), []),
    "an unknown key in an open value": (wrapped(function(("s", "a~"), ("z", 2))), []),
    "words before a key": (wrapped(function(("n", 1))).replace("f>", "f>so"), []),
    "words between keys": (wrapped(function(("s", 1), ("n", 2))).replace("r>\n<p", "r>\nso\n<p"), []),
    "cut off": (wrapped(function(("s", "abc")))[:-26], []),
}


@pytest.mark.parametrize(("text", "arguments"), TAGGED_CASES.values(), ids=TAGGED_CASES)
def test_tags_give_the_right_arguments_or_content(text, arguments):
    assert parsed(CODER, text) == ("", "" if arguments else text, [("f", each) for each in arguments])


@pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: calls.openings[0])
@pytest.mark.parametrize("number", ["1e999", "0.12345678901234567890123", "12345678901234567890123"])
def test_a_number_keeps_its_digits(calls, number):
    parts, text = Parts(), calls.written([("f", {"n": 7})]).replace("7", number)
    Parser(Form(calls=calls, functions=FUNCTIONS)).feed(text, parts, is_last=True)
    assert [call.arguments for call in parts.calls] == [f'{{"n": {number}}}']


OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (OPTIONAL, {"None": None, "null": None, "1": "1", "True": "True", '"a"': '"a"'}),
        ({"type": "string"}, {"None": "None", " a\n": " a\n", "": ""}),
        ({"$ref": "#/$defs/level", "description": "d"}, {"1": "1"}),
        ({"allOf": [{"$ref": "#/$defs/level"}]}, {"1": "1"}),
        ({"enum": ["1", 2, None, "null"]}, {"1": "1", "2": 2, "None": None, "null": "null"}),
        ({"type": ["array", "string"]}, {"[1]": [1], "[a": "[a", "1": "1"}),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, {"1": 1, "1.5": "1.5", "a": "a"}),
        ({"type": "number"}, {" 1.5": 1.5, "None": None, "NaN": "NaN"}),
        ({}, {"1": 1, "False": False, '{"a": 1}': {"a": 1}, "a": "a"}),
        ({"$ref": "#/properties/x"}, {"1": 1}),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, values):
    parameters = {"properties": {"x": schema}, "$defs": {"level": {"enum": ["1", "2"]}}}
    form = Form(calls=QWEN3_CODER, functions={"f": {"parameters": parameters}})
    found = {text: parsed(form, wrapped(function(("x", text))))[2][0][1]["x"] for text in values}
    assert repr(found) == repr(values)


KEYWORDS = "type enum const anyOf oneOf allOf $ref properties required additionalProperties items pattern x"
JUNK = [None, True, False, 0, 1.5, "string", "object", "array", "#", "#/properties/x", "^(", [], {}]


def junk_schema(draw, depth=0):
    """Keywords with values of any type."""
    if depth > 2 or (depth and draw.random() < 0.5):
        return draw.choice(JUNK)
    if depth and draw.random() < 0.3:
        return [junk_schema(draw, depth + 1) for _ in range(2)]
    return {key: junk_schema(draw, depth + 1) for key in draw.sample(KEYWORDS.split(), draw.randint(1, 3))}


def test_a_schema_that_nothing_has_checked_loses_no_argument():
    draw = random.Random(0)
    for _ in range(1000):
        parameters = draw.choice([junk_schema(draw), *[{"properties": {"x": junk_schema(draw)}}] * 2])
        form, parts = Form(calls=QWEN3_CODER, functions={"f": {"parameters": parameters}}), Parts()
        Parser(form).feed(wrapped(function(("x", "[1]"))), parts, is_last=True)
        assert json.loads(parts.calls[0].arguments) in ({"x": [1]}, {"x": "[1]"})


SCRAPS = [*'{}[]",;:\\ \n<>', "é", "null", *THOUGHTS[0], *re.findall("<[^>]*>", TAGGED), "[TOOL_CALLS]"]
SCRAPS += ["<|tool_call>", "<tool_call|>", '<|"|>']


@pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: type(calls).__name__)
def test_a_damaged_reply_loses_no_word(calls):
    """Each word stands once in the text, and must come back once."""
    draw, called = random.Random(0), 0
    for _ in range(300):
        words = (f"w{i}x" for i in itertools.count())
        made = [calls.written([("f", {"s": next(words), "n": [next(words)]})]) for _ in range(2)]
        text = draw.choice(["", f"<think>{next(words)}</think>\n"]) + draw.choice(["", " ", "; "]).join(made)
        pieces = re.findall(r"w\d+x|<[^>]*>|\w+|.", text, re.DOTALL)
        for _ in range(draw.randrange(5)):
            place, scrap = draw.randrange(len(pieces)), draw.choice([*SCRAPS, *[next(words)] * 9, *[""] * 9])
            pieces[place : place + draw.randrange(2)] = [scrap]
        text = "".join(pieces)[: draw.choice([None, None, draw.randrange(len(text))])]
        functions = {"f": {"parameters": SCHEMA, "strict": draw.random() < 0.3}}
        found = parsed(Form(THOUGHTS[0], draw.random() < 0.1, calls, functions), text)
        assert sorted(re.findall(r"w\d+x", str(found))) == sorted(re.findall(r"w\d+x", text)), text
        called += bool(found[2])
    assert 60 < called < 280


@pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: type(calls).__name__)
@pytest.mark.parametrize("scrap", [" ", "</tool_call>", "<tool_call>{", "</function>", "<think>", "a"])
def test_the_parser_holds_no_text_to_read_again(calls, scrap):
    """It runs on the engine's thread, where its time must be linear in the text's length."""
    for start in ("", "<think>", calls.written([("f", {"s": "@"})]).partition("@")[0]):
        parser, parts = Parser(Form(THOUGHTS[0], False, calls, FUNCTIONS)), Parts()
        for piece in [start, *[scrap] * 100]:
            parser.feed(piece, parts)
        assert len(parser._text._text) < 30


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(
        TARGET, extra_special_tokens=[*THOUGHTS[1], *GEMMA.tags]
    )


def replied(tokenizer, text, size, form=THINKS, stops=(), budget=None):
    """With so many tokens to a round."""
    ids = tokenizer.encode(text, add_special_tokens=False)[:budget]
    completion = Completion(tokenizer, [tokenizer.eos_token_id], stops, tags=form.tags)
    reply, parts = Reply(completion, form, budget or 999), Parts()
    for start in range(0, len(ids), size):
        if reply.finish_reason is None:
            chunk = ids[start : start + size]
            logprobs = [Logprobs(-1.0, [])] * len(chunk)
            parts += reply.add(Delta(None, chunk, start + size >= len(ids), None, logprobs, 0))
    spoken = tokenizer.decode([each.id for each in parts.tokens])
    return parts.reasoning, parts.content, len(parts.calls), reply.finish_reason, completion.tokens, spoken


@pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: calls.openings[0])
def test_no_stop_inside_a_strict_call_passes_for_its_end(tokenizer, calls):
    parameters = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    form = Form(calls=calls, functions={"f": {"name": "f", "parameters": parameters, "strict": True}})
    text = calls.written([("f", {"a": 1, "b": 23})])
    for cut in range(text.index("1"), text.index("3") + 1):
        assert replied(tokenizer, f"{text[:cut]}~", 2, form, ["~"])[2:4] == (0, "length"), text[:cut]
    assert replied(tokenizer, f"{text}~", 2, form, ["~"])[2:4] == (1, "tool_calls")
    assert replied(tokenizer, "No call.~", 2, form, ["~"])[2:4] == (0, "stop")


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_stops_characters_and_tags_may_fall_inside_one_round(tokenizer, size):
    def count(text):
        return len(tokenizer.encode(text, add_special_tokens=False))

    end, text = tokenizer.eos_token, "<think>é</think>世界 STOP"
    stopped = replied(tokenizer, f"{text} more", size, stops=["STOP"])
    assert stopped == ("é", "世界 ", 0, "stop", count(text), text.removesuffix("STOP"))
    assert replied(tokenizer, f"ST{end}x", size, stops=["STOP"]) == ("", "ST", 0, "stop", 3, "ST")
    assert replied(tokenizer, "世界", size, budget=4)[:5] == ("", "世\ufffd", 0, "length", 4)
    assert replied(tokenizer, f"{CALL}{end}", size, TOOLS)[2:4] == (1, "tool_calls")
    assert replied(tokenizer, CALL * 2, size, ONE)[2:5] == (1, "tool_calls", count(CALL))
    special = replied(tokenizer, f"[THINK]a[/THINK]b{end}", size, Form(THOUGHTS[1]))
    assert special[:4] == ("a", "b", 0, "stop")
    text = "<|channel>thought\na<channel|>" + gemma("{s:'b'}") + "<|tool_response>"
    assert replied(tokenizer, f"{text}more", size, GEMMA)[:5] == ("a", "", 1, "tool_calls", count(text))
