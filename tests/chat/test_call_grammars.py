"""Each format's grammar beside its parser: what the one allows, the other reads as valid calls."""

import itertools
import json
import random

import numpy as np
import pytest
import transformers

from poebridge_fast.chat import grammar, token_bytes
from poebridge_fast.chat.calls import FORMATS, GEMMA4, HERMES, LLAMA3, QWEN3_CODER
from poebridge_fast.chat.completion import Completion
from poebridge_fast.chat.dialect import THOUGHTS
from poebridge_fast.chat.form import Form

from ..cli.test_cli import TARGET
from .test_reply import function, junk_schema, parsed, wrapped

matcher = pytest.importorskip("poebridge_fast.chat.matcher")
jsonschema = pytest.importorskip("jsonschema")

EACH_FORMAT = pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: calls.openings[0])
TAGS = sorted({*THOUGHTS[0], *THOUGHTS[2], *(tag for calls in FORMATS for tag in calls.tags)})
INTEGER, STRING, NULL = ({"type": each} for each in ("integer", "string", "null"))
SMALL = INTEGER | {"minimum": 3, "maximum": 9}


def of(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Model:
    """A tokenizer in which the tags are plain text, added tokens or special tokens."""

    def __init__(self, kind):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
        self._plain = transformers.AutoTokenizer.from_pretrained(TARGET)
        self.tokenizer.add_tokens([] if kind == "text" else TAGS, special_tokens=kind == "special")
        self.has_tags = kind != "text"
        self.end = self.tokenizer.eos_token_id
        self._tokens = token_bytes.vocabulary(self.tokenizer, len(self.tokenizer), [self.end])

    def matcher(self, form, wanted=None):
        return matcher.Matcher(
            self._tokens, grammar.of_reply(form, wanted, token_bytes.special(self.tokenizer))
        )

    def allows(self, form, text, wanted=None, spells_tags=False):
        constraint, tokenizer = self.matcher(form, wanted), self._plain if spells_tags else self.tokenizer
        for token in [*tokenizer.encode(text, add_special_tokens=False), self.end]:
            if token not in allowed(constraint):
                return False
            constraint.advance([token])
        return True

    def walk(self, form, draw, scraps):
        """A random reply that leans to the scraps, or None if it does not end."""
        constraint, wish = self.matcher(form), []
        completion = Completion(self.tokenizer, [self.end], tags=form.tags)
        while completion.tokens < 300:
            tokens = allowed(constraint)
            assert tokens, completion.text
            if not wish or wish[0] not in tokens:
                options = [ids for ids in scraps if ids[0] in tokens]
                wish = list(
                    draw.choice(options) if options and draw.random() < 0.9 else [draw.choice(tokens)]
                )
            token = self.end if self.end in tokens else wish.pop(0)
            completion.add(token)
            if completion.stopped:
                return completion.text
            constraint.advance([token])


def allowed(constraint):
    return np.unpackbits(constraint.allowed(()), bitorder="little").nonzero()[0].tolist()


@pytest.fixture(scope="module", params=["text", "added", "special"])
def model(request):
    return Model(request.param)


@pytest.fixture(scope="module")
def plain():
    return Model("text")


def form_of(calls, parameters, strict=True, **settings):
    functions = {"f": {"name": "f", "parameters": parameters, "strict": strict}}
    return Form(calls=calls, functions=functions, **{"must_call": True} | settings)


def assert_takes(model, form, good, bad=()):
    """Arguments, as the format itself writes them."""
    for arguments in [*good, *bad]:
        text = form.calls.written([("f", arguments)])
        assert model.allows(form, text) == any(arguments is each for each in good), text
    for arguments in good:
        assert parsed(form, form.calls.written([("f", arguments)])) == ("", "", [("f", arguments)])


@EACH_FORMAT
def test_no_harmless_token_after_a_required_call_commits_the_model(model, calls):
    form = form_of(calls, of("n", n=SMALL), strict=False)
    one, two, bad = (calls.written([("f", {"n": n} if n else {})]) for n in (3, 4, 0))
    for ending in ("", "\n", "\n\n", "\n<b>", " It is"):
        assert model.allows(form, one + ending) and parsed(form, one + ending) == ("", "", [("f", {"n": 3})])
    both = calls.written([("f", {"n": 3}), ("f", {"n": 4})])
    assert model.allows(form, both) and len(parsed(form, both)[2]) == 2
    assert not any(model.allows(form, text) for text in ("", "a", bad, f"{two}\n{bad}"))


@EACH_FORMAT
def test_a_strict_call_is_enforced_wherever_it_would_be_read(model, calls):
    form = form_of(calls, of("n", n=SMALL), must_call=False, thought=THOUGHTS[0])
    good, bad = (calls.written([("f", {"n": n})]) for n in (3, 1))
    starts = ["", "\n", "<think>a</think>\n\n", "\n<think>a</think>", f"{good}\n"]
    for start in starts + ["a <b "] * calls.opens_anywhere:
        assert model.allows(form, start + good), start
        assert not any(model.allows(form, start + bad, spells_tags=x) for x in (False, True)), start
    assert all(model.allows(form, text) for text in ("a", " a {}", "<b>", "<think>a</think>b"))


@EACH_FORMAT
def test_keys_may_come_in_any_order(plain, calls):
    span = of(count=INTEGER, start=INTEGER)
    backwards = {"start": 1, "count": 2}
    assert_takes(plain, form_of(calls, span, strict=False), [backwards, {"start": 1}, {}], [{"z": 1}])
    tree = of("n", left={"$ref": "#/$defs/tree"}, n=SMALL)
    spans = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2}, NULL]}
    schema = of("b", a=spans, b=SMALL, c={"$ref": "#/$defs/tree"}) | {"$defs": {"span": span, "tree": tree}}
    values = {"a": [backwards, {"z": 1}], "b": 3, "c": {"n": 3, "left": {"n": 4}}}
    good = [*map(dict, itertools.permutations(values.items())), {"b": 3, "a": None}]
    bad = [{"a": []}, {"b": 1}, {"b": 3, "a": [{}] * 3}, {"b": 3, "c": {"left": {"n": 3}}}]
    assert_takes(plain, form_of(calls, schema), good, [*bad, {"b": 3, "a": [{"count": "x"}]}])


@pytest.mark.parametrize("calls", [HERMES, QWEN3_CODER, GEMMA4])
@pytest.mark.parametrize("required", [2, 70])
def test_more_keys_than_a_rule_has_bits(plain, calls, required):
    keys = [f"k{i}" for i in range(80)]
    form = form_of(calls, of(*keys[:required], **dict.fromkeys(keys, SMALL)))
    good = dict.fromkeys([*keys[64:required], "k79", *reversed(keys[:required]), "k75"], 3)
    lacking = [{key: 3 for key in good if key != left_out} for left_out in ("k0", keys[required - 1])]
    assert_takes(plain, form, [good], lacking)


@pytest.mark.parametrize("calls", [HERMES, QWEN3_CODER, GEMMA4], ids=lambda calls: type(calls).__name__)
def test_a_deep_schema_keeps_its_keys_free(plain, calls):
    schema, value = SMALL, 3
    for _ in range(45):
        schema, value = of(a=SMALL, b=schema), {"b": value, "a": 3}
    assert_takes(plain, form_of(calls, schema), [value])


def answers(model, schema, strict, values):
    """Those that a `response_format` allows."""
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    return [each for each in values if model.allows(Form(), json.dumps(each), wanted)]


@pytest.mark.parametrize("strict", [False, True])
def test_no_order_of_keys_drops_an_optional_value_from_an_answer(plain, strict):
    span, backwards = of(count=INTEGER, start=INTEGER), {"start": 1, "count": 2}
    good = [backwards, {"count": 2, "start": 1}, {"z": 1, "count": 2}, {}]
    for schema in (span, span | {"x-note": 1}, {"properties": span["properties"]}):
        assert answers(plain, schema, strict, [*good, {"start": 1, "count": "x"}]) == good
    assert answers(plain, of(count=INTEGER), strict, good) == good
    union = {"anyOf" if strict else "oneOf": [{"$ref": "#/$defs/span"}, NULL]}
    listed = {"type": "array", "items": union, "$defs": {"span": span}}
    assert answers(plain, listed, strict, [[backwards, None], [1]]) == [[backwards, None]]


@pytest.mark.parametrize("strict", [False, True])
def test_the_required_keys_of_an_answer_keep_their_order(plain, strict):
    values = {"why": "a", "span": {"start": 1, "count": 2}, "note": "b"}
    orders = [*map(dict, itertools.permutations(values.items()))]
    named = {"why": STRING, "span": of(count=INTEGER, start=INTEGER), "note": STRING}
    assert [list(x) for x in answers(plain, of(*named, **named), strict, orders)] == [list(named)]
    found = answers(plain, of("span", "why", **named), strict, orders)
    assert [[key for key in each if key != "note"] for each in found] == [["why", "span"]] * 3
    keys = [f"k{i}" for i in range(70)]
    many, good = of(*keys, **dict.fromkeys(["last", *keys], SMALL)), dict.fromkeys([*keys, "last"], 3)
    assert len(answers(plain, many, strict, [good, {"k1": 3} | good, {"k69": 3} | good])) == 1


def test_a_link_by_name_still_holds_beside_optional_keys(plain):
    schema = of(a={"$ref": "#small"}, b=SMALL) | {"$defs": {"small": SMALL | {"$anchor": "small"}}}
    assert answers(plain, schema, False, [{"a": 3}, {"a": 1}]) == [{"a": 3}]


def test_a_key_comes_only_once(plain):
    form, text = form_of(HERMES, of(a=SMALL, b=SMALL)), HERMES.written([("f", {"a": 3, "b": 3})])
    assert plain.allows(form, text) and not plain.allows(form, text.replace('"b"', '"a"'))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, ["", 'a "b"\n\nc\n', "a</parameter></function>", "None"], []),
        (STRING | {"minLength": 2, "maxLength": 3}, ["éé", "a\nb"], ["é", "abcd"]),
        (STRING | {"pattern": r"^[a-c]\d$"}, ["a1"], ["a", "a12", "a\u0661"]),
        ({"anyOf": [STRING, NULL]}, [None, "1", "Nonesuch"], []),
        ({"enum": ["1", "a b", 2, True]}, ["1", "a b", 2, True], ["a", 3, False]),
        ({"type": "boolean"}, [True, False], [1]),
        ({"anyOf": [STRING, {"type": "array", "items": SMALL}]}, ["a", "1", [3, 4]], [[1]]),
        ({"type": ["string", "integer"]}, [1, "1 a"], []),
        ({}, [1, "a", {"a": [None]}], []),
    ],
)
def test_a_bare_value_is_enforced_as_the_template_writes_it(plain, schema, good, bad):
    assert_takes(
        plain, form_of(QWEN3_CODER, of("x", x=schema)), *([{"x": x} for x in xs] for xs in (good, bad))
    )


def test_what_bare_values_cannot_enforce_is_written_as_json(plain):
    form = form_of(QWEN3_CODER, of("x", x=STRING | {"format": "date"}))
    quoted = wrapped(function(("x", '"2020-01-02"')))
    assert plain.allows(form, quoted) and parsed(form, quoted)[2] == [("f", {"x": "2020-01-02"})]
    assert not plain.allows(form, quoted.replace("-01", "-13"))
    form = form_of(QWEN3_CODER, {"anyOf": [of("a", a=SMALL), of("b", b=SMALL)]})
    assert [plain.allows(form, HERMES.written([("f", {"b": n})])) for n in (3, 1)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, ["", 'a "b"\n\\n}<tool_call|><|"|'], [1, None]),
        (STRING | {"minLength": 2, "maxLength": 3}, ["éé", "a\nb"], ["", "é", "abcd"]),
        (STRING | {"pattern": r"^[a-c]\d$"}, ["a1"], ["a", "a12"]),
        ({"type": ["string", "null"], "enum": ["C", "F"]}, ["C"], ["K", None]),
        ({"enum": ["1", "", 2, True, '<|"|>']}, ["1", "", 2, True, '<|"|>'], ["2", 1, False]),
        ({"type": "array", "items": SMALL, "maxItems": 2}, [[], [3, 4]], [[1], [3, 4, 5]]),
        (of("a b", **{"a b": STRING, "None": NULL}), [{"None": None, "a b": "c", "z": [1]}], [{"a b": 1}]),
        ({}, [1.5, "a", {"a": [None, {"b": "c"}]}], []),
    ],
)
def test_gemmas_values_are_enforced_in_its_own_syntax(model, schema, good, bad):
    """A tag inside a string is tried only where the tokenizer writes it as text."""
    good, bad = ([{"x": x} for x in xs if not (model.has_tags and "<" in str(x))] for xs in (good, bad))
    assert_takes(model, form_of(GEMMA4, of("x", x=schema)), good, bad)


@pytest.mark.parametrize(
    ("schema", "text", "arguments", "mistake"),
    [
        (of("x", x=STRING | {"format": "date"}), '{x:"2020-01-02"}', {"x": "2020-01-02"}, ("-01", "-13")),
        (of("a:b", **{"a:b": SMALL}), '{"a:b":3}', {"a:b": 3}, ("3", "1")),
        ({"anyOf": [of("a", a=SMALL), of("b", b=SMALL)]}, '{"b": 3}', {"b": 3}, ("3", "1")),
    ],
)
def test_what_gemmas_syntax_cannot_enforce_is_written_as_json(model, schema, text, arguments, mistake):
    form, call = form_of(GEMMA4, schema), f"<|tool_call>call:f{text}<tool_call|>"
    assert model.allows(form, call) and parsed(form, call) == ("", "", [("f", arguments)])
    assert not model.allows(form, call.replace(*mistake))


def test_gemma_may_think_before_a_required_call_and_hand_over_after_it(model):
    form = form_of(GEMMA4, of("n", n=SMALL), thought=THOUGHTS[2])
    text = f"<|channel>thought\na<channel|>{GEMMA4.written([('f', {'n': 3})])}<|tool_response>"
    assert model.allows(form, text) and parsed(form, text) == ("a", "", [("f", {"n": 3})])
    with pytest.raises(ValueError, match="give the tool a name with no"):
        model.matcher(Form(calls=GEMMA4, functions={"a{": {}}, must_call=True))


def test_an_answer_in_json_is_not_taken_for_a_bare_call(plain):
    form = form_of(LLAMA3, of("n", n=SMALL), must_call=False, may_be_json=True)
    good, bad = (LLAMA3.written([("f", {"n": n})]) for n in (3, 1))
    texts = (good, bad, f"{bad}\n", '{"n": 1}\n')
    assert [plain.allows(form, text, {"type": "json_object"}) for text in texts] == [True, False, True, True]
    assert [len(parsed(form, text)[2]) for text in (good, f"{bad}\n")] == [1, 0]


@pytest.mark.parametrize("calls", [HERMES, QWEN3_CODER, GEMMA4], ids=lambda calls: type(calls).__name__)
def test_a_tool_that_is_not_strict_is_never_refused_for_its_keywords(plain, calls):
    draw = random.Random(0)
    lookahead = STRING | {"pattern": "^(?!-)[a-z-]{1,8}$"}
    for schema in [lookahead, {"$ref": {}}, {"$ref": "#/nowhere"}, *(junk_schema(draw) for _ in range(60))]:
        functions = form_of(calls, of("n", n=SMALL)).functions
        functions["g"] = {"name": "g", "parameters": of(x=schema, y=STRING)}
        form, text = Form(calls=calls, functions=functions), calls.written([("g", {"y": "a"})])
        assert plain.allows(form, text), schema
    with pytest.raises(ValueError, match='in the tool "f"'):
        plain.matcher(form_of(calls, of(x=lookahead)))


LEAVES = [
    *({"type": each} for each in ("string", "integer", "boolean", "null")),
    SMALL,
    STRING | {"minLength": 1, "maxLength": 4},
    STRING | {"pattern": "^[0-9N]{1,3}$"},
    STRING | {"pattern": "a"},
    {"enum": ["1", "None", "[", 2, None, False, "\n</parameter>"]},
    {"type": "string", "enum": ["a", 1]},
    {"const": [1]},
    {"type": ["string", "null"], "maxLength": 2},
    {"$ref": "#/$defs/small"},
    {"$ref": "#/$defs/small", "maximum": 4},
    {},
]


def random_schema(draw, depth):
    kind = (
        "object" if depth == 0 else draw.choice(["leaf"] * depth * 3 + ["object", "array", "anyOf", "anyOf"])
    )
    if kind == "object":
        properties = {key: random_schema(draw, depth + 1) for key in ("a", "ab", 'é"')}
        extra = draw.choice([{}, {"additionalProperties": False}, {"additionalProperties": SMALL}])
        return of(*draw.sample(list(properties), draw.randrange(4)), **properties) | extra
    if kind == "array":
        return {"type": "array", "items": random_schema(draw, depth + 1), "minItems": 1, "maxItems": 2}
    return (
        draw.choice(LEAVES) if kind == "leaf" else {"anyOf": [random_schema(draw, depth + 1) for _ in "ab"]}
    )


@pytest.mark.parametrize(
    ("calls", "kind"),
    [(HERMES, "text"), (LLAMA3, "text"), (QWEN3_CODER, "text"), (GEMMA4, "text"), (GEMMA4, "special")],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_no_finished_strict_call_breaks_its_schema(calls, kind):
    model, draw, finished = Model(kind), random.Random(0), 0
    words = ["None", "true", "1", " 5", "[1]", "a", 'a"', "ab>", *'"}],\n', "</function>"]
    words += ['<|"|>', '<|"|>', ":"] if calls is GEMMA4 else ["\n</parameter>"] * 3
    scraps = [model.tokenizer.encode(word, add_special_tokens=False) for word in words]
    for _ in range(80):
        schema = random_schema(draw, 0) | {"$defs": {"small": SMALL}}
        if text := model.walk(form := form_of(calls, schema), draw, scraps):
            _, content, found = parsed(form, text)
            assert (content, len(found)) == ("", 1), (text, json.dumps(schema))
            jsonschema.validate(found[0][1], schema)
            finished += 1
    assert finished > 40
