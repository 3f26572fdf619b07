"""A reply's thought, content and calls, in each template's dialect, however its text is cut."""

import itertools
import json
import random

import pytest
import transformers

from poebridge_fast.chat.completion import Completion
from poebridge_fast.chat.dialect import HERMES, LLAMA, MISTRAL, THOUGHTS, Form
from poebridge_fast.chat.reply import Parser, Parts, Reply
from poebridge_fast.engine.sequence import Delta, Logprobs

from ..cli.test_cli import TARGET

SCHEMA = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}, "b": {"type": "boolean"}}}
FUNCTIONS = {"f": {"parameters": SCHEMA}}
THINKS, OPENED = Form(THOUGHTS[0]), Form(THOUGHTS[0], in_thought=True)
TOOLS, ONE = (Form(THOUGHTS[0], False, HERMES, FUNCTIONS, one_call) for one_call in (False, True))
BARE, LISTED = (Form(calls=each, functions=FUNCTIONS) for each in (LLAMA, MISTRAL))
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
TAGGED = (
    "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>\n"
    "<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
BROKEN = '<tool_call>{"name": "f", "arguments": {n}}</tool_call>'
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
    "parameters in tags": (TOOLS, TAGGED, "", "", [{"n": 1, "s": "2", "b": True}]),
    "a bare call": (BARE, ' {"name": "f", "parameters": {"n": 1}}', "", "", [{"n": 1}]),
    "JSON that is no call": (BARE, '{"name": "Ann"}', "", None, []),
    "a list": (
        LISTED,
        f"a[TOOL_CALLS] {json.dumps([{'name': 'f', 'arguments': {}}] * 2)}",
        "",
        "a",
        [{}, {}],
    ),
}


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "arguments"), CASES.values(), ids=CASES)
def test_the_parts_do_not_depend_on_the_cuts(form, text, reasoning, content, arguments):
    """A `content` of None is the whole text."""
    draw = random.Random(0)
    for share in (0, 0.1, 0.3, 0.3, 1):
        ends = [0, *(i for i in range(1, len(text)) if draw.random() < share), len(text)]
        parser, parts = Parser(form), Parts()
        for start, end in itertools.pairwise(ends):
            parser.feed(text[start:end], parts)
        parser.feed("", parts, is_last=True)
        assert (parts.reasoning, parts.content) == (reasoning, text if content is None else content)
        assert [json.loads(call.arguments.encode()) for call in parts.calls] == arguments


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TARGET, extra_special_tokens=["[THINK]", "[/THINK]"])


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
