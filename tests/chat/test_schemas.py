"""Schemas: their limits, what a strict one lets through, and what is passed over in others."""

import copy
import itertools
import json
import random
import re
import signal
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from bench.hostile_schemas import COSTLY, INTEGER, LONG, TOO_LARGE, array, chain, late, optional, string
from poebridge_fast import presets
from poebridge_fast.chat import grammar, schemas, token_bytes
from poebridge_fast.chat.calls import HERMES, QWEN3_CODER
from poebridge_fast.chat.completion import Completion
from poebridge_fast.chat.form import Form
from poebridge_fast.chat.schemas import trial

matcher = pytest.importorskip("poebridge_fast.chat.matcher")
jsonschema = pytest.importorskip("jsonschema")

SPELLINGS = ["<|im_end|>", "<secret>", "<code>", "[note]", "a <wide> b", "e\u0301"]
NUMBER = {"type": "number"}


class Writer:
    """The toy's tokenizer with more added tokens, under a schema."""

    def __init__(self):
        self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(presets.target_path("toy"))
        tokenizer.add_tokens(["<secret>"], special_tokens=True)
        tokenizer.add_tokens(
            ["<code>", "[note]", transformers.AddedToken("<wide>", lstrip=True, rstrip=True)]
        )
        self.end = tokenizer.eos_token_id
        self.tokens = token_bytes.vocabulary(tokenizer, len(tokenizer) + 3, [self.end])
        self._names = [self.tokens.decode_str([i]) for i in range(self.tokens.vocab_size)]

    def matcher(self, schema, is_strict=True):
        rules = f"start: {schemas.expression(schema, is_strict, schemas.Budget())}"
        matcher.check(rules)
        return matcher.Matcher(self.tokens, rules, is_strict)

    def allowed(self, schema, texts, is_strict=True):
        """Those of the texts that are whole answers, however they are cut into tokens."""
        fresh = self.matcher(schema, is_strict)
        return [text for text in texts if self._spells(copy.copy(fresh), text.encode())]

    def answer(self, constraint, draw, liked="", most=150):
        """A random one, as a client would get it. None unless it is finished."""
        completion, ending = Completion(self.tokenizer, [self.end]), ("]", "}", '"', ",", "<|im_end|>")
        while not completion.stopped and completion.tokens < most and (ids := options(constraint)):
            likes = ending if draw.random() < 0.1 else liked if draw.random() < 0.95 else ()
            token = draw.choice([i for i in ids if self._names[i] in likes] or ids)
            completion.add(token)
            constraint.advance([token])
        return completion.text if completion.stopped else None

    def _spells(self, constraint, text):
        while text:
            pieces = {self.tokens.decode_bytes([i]): i for i in options(constraint) if i != self.end}
            if not (piece := max((x for x in pieces if text.startswith(x)), key=len, default=b"")):
                return False
            constraint.advance([pieces[piece]])
            text = text[len(piece) :]
        return self.end in options(constraint)


def options(constraint):
    return np.unpackbits(constraint.allowed(()), bitorder="little").nonzero()[0].tolist()


@pytest.fixture(scope="module")
def writer():
    return Writer()


def closed(**named):
    return {"type": "object", "properties": named, "required": [*named], "additionalProperties": False}


@pytest.mark.parametrize("is_strict", [True, False])
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_schema_past_a_limit_is_refused_before_it_is_compiled(monkeypatch, name, is_strict):
    monkeypatch.setattr(trial, "run", lambda *_: pytest.fail("it was compiled"))
    with pytest.raises(ValueError, match=r"pass(es)? the limit of \d+"):
        schemas.expression(TOO_LARGE[name], is_strict, schemas.Budget())


def test_schemas_at_the_limits_are_enforced(writer):
    assert writer.allowed(optional(1000), ['{"p3": 1, "p999": 2}', "[]"]) == ['{"p3": 1, "p999": 2}']
    deep = '{"a": true, "b": ' + "[" * 48 + "1" + "]" * 48 + "}"
    assert writer.allowed(chain(48, array, INTEGER), [deep, deep.replace("1", "[]")]) == [deep]
    assert writer.allowed({"enum": ["x" * 8192, "y"]}, ['"y"', '"x"']) == ['"y"']


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_schema_is_followed_or_else_refused_if_it_is_strict(writer, name):
    assert options(writer.matcher(COSTLY[name], is_strict=False))
    try:
        assert options(writer.matcher(COSTLY[name]))
    except ValueError as error:
        assert "the schema cannot be enforced" in str(error)


@pytest.mark.parametrize("name", ["a forced tree", "a forced list", "a forced list in two parts", "no end"])
def test_no_schema_forces_more_than_one_long_string_at_a_time(writer, name):
    from llguidance import LLMatcher

    bare = LLMatcher(writer.tokens, f"start: {schemas.expression(COSTLY[name], True, schemas.Budget())}")
    assert bare.consume_tokens(writer.tokens.greedy_tokenize('{"a": true, "b": ['))
    assert 3000 < len(bare.compute_ff_bytes()) < len(LONG["const"]) + 50


def test_an_ordinary_schema_has_one_spacing(writer):
    schema = closed(a=array(closed(b=string(r"^\d{2}$")), minItems=2), c={"additionalProperties": INTEGER})
    text = '{"a": [{"b": "12"}, {"b": "34"}], "c": {}}'
    assert writer.allowed(schema, [text, text.replace(", ", ",\t"), text.replace(": ", ":\t")]) == [text]


@pytest.mark.parametrize("name", ["chained links", "optional properties"])
def test_a_grammar_that_ends_its_trial_is_refused_and_the_next_is_compiled(name):
    with pytest.raises(ValueError, match="too much time or memory"):
        matcher.check(f"start: %json {json.dumps(TOO_LARGE[name])}")
    with pytest.raises(ValueError, match="unknown name"):
        matcher.check(f"start: missing_{len(name)}")


def signalled(monkeypatch, *signals):
    """The next trials' own processes get these."""
    borrow, left = trial._borrow, list(signals)

    def doomed():
        process = borrow()
        if left:
            process.send_signal(left.pop())
            process.wait()
        return process

    monkeypatch.setattr(trial, "_borrow", doomed)
    monkeypatch.setattr(trial, "_known", {})


def test_a_kill_from_outside_is_not_held_against_a_grammar(monkeypatch):
    signalled(monkeypatch, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="killed twice"):
        trial.run('start: "a"', 1)
    assert trial.run('start: "a"', 1)[0] is None


def test_a_crash_is_remembered(monkeypatch):
    signalled(monkeypatch, signal.SIGABRT)
    assert [trial.run('start: "a"', 1)[0] for _ in range(2)] == [trial.TOO_COSTLY] * 2


def test_slow_masks_end_all_the_answers_of_a_request_and_no_other(writer, monkeypatch):
    clock = iter(np.arange(0, 100, matcher.MASK_SECONDS + matcher.SPARE_SECONDS / 2.5))
    monkeypatch.setattr(matcher, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    slow = writer.matcher(INTEGER)
    twin = copy.copy(slow)
    assert [bool(options(each)) for each in (slow, twin, slow, twin, slow)] == [1, 1, 1, 0, 0]
    assert "too slow" in twin.error and options(writer.matcher(INTEGER))


def test_a_pause_of_the_process_inside_a_mask_is_not_blamed_on_the_schema(writer, monkeypatch):
    clock = itertools.chain([0, 5], itertools.repeat(5))
    monkeypatch.setattr(matcher, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    paused = writer.matcher(INTEGER)
    assert options(paused) == options(paused) != [] and paused.error is None


@pytest.mark.parametrize(
    ("schema", "allowed", "banned"),
    [
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, "0.5 0.25 0.000001", "0 0.0 0.51 -0"),
        (NUMBER | {"minimum": 0, "exclusiveMaximum": 1}, "0 0.9 0.99", f"1 1.0 0.{'9' * 20}"),
        (NUMBER | {"minimum": 1, "exclusiveMinimum": True}, "1.5 2 1000", f"1 1.0 1.{'0' * 20}1"),
        (NUMBER | {"minimum": 0.5, "maximum": 0.55}, "0.5 0.52 0.55", "0.4 0.56"),
        (NUMBER | {"exclusiveMinimum": -0.5, "exclusiveMaximum": 0}, "-0.4 -0.49", "0 -0 -0.0 -0.5"),
        (NUMBER | {"minimum": -1.8e308, "maximum": 3.4e38}, "0 -2.5 1000000000000000000", "1e39"),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, f"0 {2**62 + 1}", f"{2**63} {-(2**63) - 1}"),
        (INTEGER | {"exclusiveMinimum": 2**53}, f"{2**53 + 2} {2**60 + 1}", f"{2**53}"),
        (INTEGER | {"minimum": 1234567890123456789}, "1234567890123457789", "1234567890123456768"),
        ({"enum": [10**18, 2**53, 3.141592653589793]}, f"{10**18} {2**53} 3.141592653589793", "3"),
        ({"type": "string", "maxLength": 2**40}, '"a"', "1"),
        ({"items": [INTEGER], "additionalItems": False}, "[1]", "[true]"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"$defs": {"a": {"$anchor": "one", "const": 1}}, "$ref": "#one"}, "1", "2"),
        ({"$id": "urn:x", "$defs": {"a/b": {"$id": "one", "const": 1}}, "$ref": "#/$defs/a~1b"}, "1", "2"),
        ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": False}, "[[[]]]", "[1]"),
    ],
)
def test_what_a_strict_schema_allows(writer, schema, allowed, banned):
    assert writer.allowed(schema, f"{allowed} {banned}".split()) == allowed.split()


def test_no_escape_lets_a_named_key_take_another_value(writer):
    texts = ['{"a": 1, "b": "\\n"}', '{"a": 1, "\\u0061": ""}', '{"\\u000a": ""}']
    assert writer.allowed({"properties": {"a": INTEGER, "\n": INTEGER}}, texts) == texts[:1]


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_tokens_spelling_is_written_as_text(writer, text):
    for schema, value in (({"const": text}, text), (closed(**{text: {"enum": [text]}}), {text: text})):
        assert json.loads(writer.answer(writer.matcher(schema), random.Random(0))) == value


def test_a_string_may_hold_the_added_tokens_that_are_not_special(writer):
    constraint, added = writer.matcher({"type": "string"}), writer.tokenizer.get_added_vocab()
    constraint.advance(writer.tokenizer.encode('"'))
    assert {name for name, i in added.items() if i in options(constraint)} == {"<code>", "[note]", "<wide>"}
    assert max(options(constraint)) < len(writer.tokenizer)


# A part that cannot be enforced, where it lies, the cause, and a value that is then allowed.
UNENFORCED = [
    (string("^(?!-)[a-z-]{1,8}$"), "/pattern", "look-around", '"-a"'),
    (string(r"(a)\1"), "/pattern", "backreferences", '"b"'),
    (string("^(a?){5000}a{5000}$"), "/pattern", "too complex", '"b"'),
    (string("["), "/pattern", "unclosed", '"b"'),
    (array({"type": "string"}, uniqueItems=True), "/uniqueItems", "not supported", '["a", "a"]'),
    (INTEGER | {"not": {"const": 1}}, "/not", "not supported", "1"),
    ({"type": "string", "format": "colour"}, "/format", "colour", '"red"'),
    (
        INTEGER | {"const": 1234567890123456789},
        "/const",
        "1234567890123456789 has more",
        "1234567890123456789",
    ),
    (NUMBER | {"enum": [0.30000000000000004]}, "/enum", "more digits", "0.30000000000000004"),
    (INTEGER | {"minimum": 10**30}, "", "beyond", f"{10**30}"),
    (INTEGER | {"minimum": 2**60 + 1, "maximum": 2**60 + 2}, "", "no number between", f"{2**60 + 1}"),
    (NUMBER | {"minimum": 5, "maximum": 1}, "", "range is empty: no number", "3"),
    (NUMBER | {"minimum": 1, "exclusiveMaximum": 1}, "", "range is empty", "3"),
    (INTEGER | {"exclusiveMinimum": 1, "maximum": 1.8}, "", "range is empty: no integer", "3"),
    ({"type": "string", "format": "date", "maxLength": 9}, "/format", "(?i)unsatisfiable|empty", '"b"'),
    (INTEGER | {"multipleOf": 0}, "/multipleOf", "wrong form", "1"),
    (INTEGER | {"oneOf": [{"minimum": 0}, {"maximum": 5}]}, "/oneOf", "may overlap", "1"),
    (INTEGER | {"$ref": "other.json"}, "/$ref", "its own schema", "1"),
    (INTEGER | {"required": True}, "/required", "wrong form", "1"),
    ({"type": "object", "minProperties": 2}, "/minProperties", "twice", '{"a": 1, "b": 1}'),
    (
        {"type": "object", "patternProperties": {"^(?!x)": {}}, "additionalProperties": False},
        "/patternProperties",
        "look-around",
        '{"a": 1}',
    ),
    (string("^a$", const="b"), "/pattern", "(?i)unsatisfiable|empty", '"b"'),
]


@pytest.mark.parametrize(("part", "place", "cause", "value"), UNENFORCED)
def test_a_part_that_cannot_be_enforced_is_named_if_strict_and_else_passed_over(
    writer, part, place, cause, value
):
    schema = closed(n=string("^[a-c]$"), x={"$ref": "#/$defs/X"}) | {"$defs": {"X": part}}
    with pytest.raises(ValueError, match=re.escape(f"at #/$defs/X{place}: ")) as raised:
        writer.matcher(schema)
    assert re.search(cause, str(raised.value))
    texts = [f'{{"n": "a", "x": {value}}}', f'{{"n": "d", "x": {value}}}', '{"n": "a", "x": null}']
    assert writer.allowed(schema, texts, is_strict=False) == texts[:1]


def call_grammar(calls, **parameters):
    functions = {
        name: {"name": name, "parameters": x, "strict": name == "strict"} for name, x in parameters.items()
    }
    matcher.check(rules := grammar.of_reply(Form(calls=calls, functions=functions, must_call=True), None, {}))
    return rules


@pytest.mark.parametrize("calls", [HERMES, QWEN3_CODER], ids=["json", "tags"])
def test_only_a_strict_tool_is_refused_and_by_its_name(calls):
    for part, place, _, _ in UNENFORCED:
        schema = {"properties": {"x": part, "y": array(optional(2), minItems=2**40)}}
        assert '"loose' in call_grammar(calls, loose=schema, strict=COSTLY["a huge length"]).replace("\\", "")
        with pytest.raises(ValueError, match=f'"strict", .* at #/.defs/X{re.escape(place)}: '):
            call_grammar(calls, loose=schema, strict=closed(x={"$ref": "#/$defs/X"}) | {"$defs": {"X": part}})


@pytest.mark.parametrize("schema", [optional(1000), COSTLY["wide objects"]], ids=["one", "several"])
def test_freeing_its_keys_gets_no_wide_answer_refused(schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert trial.run(grammar.of_reply(Form(), wanted, {}), 0.8)[0] is None


def test_a_call_with_its_keys_in_any_order_forces_little_too(writer):
    from llguidance import LLMatcher

    bare = LLMatcher(writer.tokens, call_grammar(HERMES, strict=COSTLY["an endless key"]))
    start = '<tool_call>\n{"name": "strict", "arguments": {"a": true, "b": {'
    assert bare.consume_tokens(writer.tokens.greedy_tokenize(start))
    assert bare.compute_ff_bytes() == f'"{"k" * 4000}":'.encode()


def test_the_time_for_trials_does_not_limit_the_number_of_tools(writer):
    budget = schemas.Budget()
    schemas.expression(COSTLY["disjoint choices"], False, budget)
    for is_strict in (True, False):
        constraint = matcher.Matcher(
            writer.tokens, f"start: {schemas.expression({'const': 7}, is_strict, budget)}"
        )
        assert writer.answer(constraint, random.Random(0)) == "7"


def test_where_llguidance_gives_up_only_a_strict_answer_fails(writer):
    rules = 'start: ("x" | "y") "=" (' + " | ".join(f'"=" "{i}"' for i in range(9000)) + ")"
    strict, loose = (matcher.Matcher(writer.tokens, rules, each) for each in (True, False))
    assert options(strict) == options(loose)
    for each in (strict, loose):
        each.advance(writer.tokenizer.encode("x="))
    assert options(strict) == [] and "too complex" in strict.error
    assert len(options(loose)) >= writer.tokens.vocab_size and loose.error is None


def test_multiples_that_would_overflow_together_are_refused(writer):
    with pytest.raises(ValueError, match="#/allOf/2/multipleOf: it is too large"):
        writer.matcher(INTEGER | {"allOf": [{"multipleOf": each} for each in (1627, 1637, 1657)]})


@pytest.mark.parametrize(
    "pattern",
    [
        r"^[\w.+-]+@[\w-]+(\.[\w-]+)+$",
        "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
        r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$",
        r"^https?://\S+$",
        r"^\p{L}[\p{L} ]{0,200}$",
        r"\.(png|jpe?g)$",
    ],
)
def test_ordinary_patterns_are_kept_in_a_schema_that_is_not_strict(writer, pattern):
    assert writer.allowed(late(string(pattern)), ['{"a": true, "b": "!"}'], is_strict=False) == []


def random_number(draw):
    size = draw.choice([0, 1, 10, 2**31, 2**53, 10**17, 1234567890123456789, 2**63, 10**22])
    small = draw.choice([0, 0.5, 0.1, 0.55, 1e-7, 1e-25, 1.005, draw.random(), round(draw.random() * 99, 2)])
    return draw.choice([1, 1, -1]) * draw.choice(
        [size, size + draw.randint(-2, 2), float(size), small, small]
    )


def random_schema(draw, depth=0):
    def word():
        return "".join(draw.choices([*SPELLINGS, "a", " ", '"', "\n", "é"], k=draw.randint(1, 2)))

    def inner():
        return random_schema(draw, depth + 1)

    match draw.randrange(5 if depth > 1 else 10):
        case 0 | 1 | 2:
            least = random_number(draw)
            most = draw.choice([random_number(draw), least + draw.choice([1, 0.5, 0.01, 1000])])
            names = [draw.choice(["m", "exclusiveM"]) + x for x in ("inimum", "aximum")]
            ends = list(zip(names, sorted([least, most]), strict=True))
            kind = draw.choice(["number", "number", "integer", ["integer", "null"]])
            return {"type": kind} | dict(draw.choice([ends, ends, ends[:1], ends[1:]]))
        case 3:
            return {"const": draw.choice([word(), random_number(draw), {word(): [random_number(draw)]}])}
        case 4:
            return {"enum": [word(), word(), draw.choice([None, random_number(draw)])]}
        case 5:
            return array(inner(), minItems=draw.randint(0, 2), maxItems=draw.choice([2, 2**40]))
        case 6:
            return {draw.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [inner(), inner()]}
        case 7:
            return {"type": "object", "properties": {word(): inner()}, "additionalProperties": inner()}
        case _:
            return closed(**{word(): inner() for _ in range(2)})


@pytest.mark.parametrize("seed", range(4))
def test_every_finished_answer_passes_its_random_strict_schema(writer, seed):
    draw, finished = random.Random(seed), 0
    for _ in range(60):
        schema = random_schema(draw)
        try:
            fresh = writer.matcher(schema)
        except ValueError as error:
            assert "the schema cannot be enforced at #" in str(error)
            continue
        for liked in ("", "0", "9", "0.", "9."):  # runs of these digits end next to a bound
            text = writer.answer(constraint := copy.copy(fresh), draw, tuple(liked))
            assert constraint.error is None, schema
            if text is not None:
                assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
                finished += 1
    assert finished > 120


def test_a_range_holds_just_the_short_numbers_between_its_bounds(writer):
    draw, numbers = (
        random.Random(0),
        [Decimal(n) / 100 for n in (0, 1, 5, 10, 50, 55, 99, 100, 101, 150, 1000)],
    )
    texts = sorted({f"{(sign * each).normalize() + 0:f}" for each in numbers for sign in (1, -1)})
    for _ in range(40):
        names = [draw.choice(["m", "exclusiveM"]) + x for x in ("inimum", "aximum")]
        schema = NUMBER | dict(zip(names, sorted(map(float, draw.sample(texts, 2))), strict=True))
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        assert writer.allowed(schema, texts) == [x for x in texts if is_valid(json.loads(x))], schema
