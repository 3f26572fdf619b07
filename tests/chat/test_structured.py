"""Tools and schemas: how each kind of template gets them, what their grammars allow, and prompt files."""

import json
import random

import numpy as np
import pytest
import transformers

from poebridge_fast.answering import fields
from poebridge_fast.answering.encoder import Encoder
from poebridge_fast.answering.prompt import Prompt
from poebridge_fast.answering.settings import Settings
from poebridge_fast.chat import token_bytes
from poebridge_fast.chat.calls import GRANITE, HERMES, LLAMA3, MISTRAL, QWEN3_CODER

from ..batch import test_prompting
from ..batch.test_reading import lines, user
from ..cli import test_cli
from ..cli.test_cli import MINI, assert_refused, edited_target

matcher = pytest.importorskip("poebridge_fast.chat.matcher")
jsonschema = pytest.importorskip("jsonschema")
generate, answer = test_cli.generate, test_prompting.answer

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "c": {"enum": ["red", "é"]}},
    "required": ["n", "c"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
STRICT = {"type": "function", "function": TOOL["function"] | {"strict": True}}
GOOD, BAD = '{"n": 7, "c": "é"}', '{"n": 700, "c": "é"}'


def template(call="", tools=True, roles="system user assistant tool", ending=""):
    return (
        ("{% if tools %}{{ tools | tojson }}{% endif %}" if tools else "")
        + f"{{% for m in messages if m.role in {roles.split()} %}}[{{{{ m.role }}}}]{{{{ m.content }}}}"
        + (f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}" if call else "")
        + f";{{% endfor %}}{{% if add_generation_prompt %}}[assistant]{ending}{{% endif %}}"
    )


def written(key):
    return '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'.replace("KEY", key)


STRICT_TURNS = """{%- for m in messages %}
{%- if (m.role in ('user', 'tool')) != (loop.index is odd) or (m.tool_calls and m.content) %}
{{- raise_exception('out of turn') }}{% endif %}{% endfor -%}"""
TEMPLATES = {
    "hermes": template(f"<tool_call>\n{written('arguments')}\n</tool_call>{{# </think> #}}"),
    "mistral": template(f"[TOOL_CALLS][{written('arguments')}]"),
    "llama": template(written("parameters")),
    "unknown": template("call {{ c.function.name }} with {{ c.function.arguments }}"),
    "none": template(tools=False, roles="user assistant"),
    "coder": template("<tool_call>\n<function={{ c.function.name }}>{{ c.function.arguments | tojson }}"),
    "smollm3": '<tool_call>{"name": ...}' + template(),
    "granite": "<|tool_call|> followed by a JSON list" + template(roles="user assistant tool tool_response"),
    "strict": STRICT_TURNS + template(written("parameters")),
    "opened": template(tools=False, ending="<think>{# </think> #}"),
    "switch": template(tools=False, ending="{% if enable_thinking is false %}<think></think>{% endif %}"),
}


@pytest.fixture(scope="module")
def dialects(tmp_path_factory):
    found = {}
    for name, text in TEMPLATES.items():
        changes = {"chat_template": text, "extra_special_tokens": ["[TOOL_CALLS]"]}
        target = edited_target(tmp_path_factory.mktemp(name), "tokenizer_config.json", **changes)
        tokenizer = transformers.AutoTokenizer.from_pretrained(target)
        tokens = token_bytes.vocabulary(tokenizer, 304, [tokenizer.eos_token_id])
        found[name] = Encoder(str(target), Settings(max_new_tokens=9), True).live(2000), tokenizer, tokens
    return found


def encode(dialects, name, messages=None, tools=(), arguments=None, **settings):
    encoder, tokenizer, _ = dialects[name]
    settings["chat_template_kwargs"] = (arguments or {}) | ({"tools": list(tools)} if tools else {})
    encoded = encoder(Prompt(messages or [user("q")], "the request", fields.read(settings, "the request")))
    return encoded, tokenizer.decode(encoded.ids)


def allows(dialects, name, text, **settings):
    _, tokenizer, tokens = dialects[name]
    constraint = matcher.Matcher(tokens, encode(dialects, name, **settings)[0].grammar)
    for token in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]:
        if not np.unpackbits(constraint.allowed(()), bitorder="little")[token]:
            return False
        constraint.advance([token])
    return True


def hermes(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "calls", "is_own"),
    [("hermes", HERMES, True), ("mistral", MISTRAL, True), ("llama", LLAMA3, True)]
    + [("coder", QWEN3_CODER, True), ("smollm3", HERMES, True), ("granite", GRANITE, True)]
    + [(name, HERMES, False) for name in ("unknown", "none")],
)
def test_every_template_gets_the_tools_the_calls_and_their_results(dialects, name, calls, is_own):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"n": 41}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        user("q"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "It is 42.", "tool_call_id": "1"},
        {"role": "system", "content": "Now in French."},
    ]
    encoded, text = encode(dialects, name, messages, [TOOL])
    assert encoded.form.calls == calls and encoded.grammar is None
    assert ("You can call these functions" not in text) == is_own and text.count('"maximum": 99') == 1
    places = [text.index(each) for each in ("Be brief.", '{"n": 41}', "It is 42.", "Now in French.")]
    assert places == sorted(places) and (name != "none" or text.count("[user]") == 2)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("smollm3", f"[assistant]{hermes('{}')};[tool]a;[tool]b;"),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {}}];[tool_response]a;[tool_response]b;'),
        (
            "none",
            f"[assistant]{hermes('{}')};[user]The function returned:\na\n\nThe function returned:\nb\n\n"
            "Now answer my question in words, unless it needs a different call.;",
        ),
    ],
)
def test_results_come_in_the_models_own_way_or_ask_for_an_answer(dialects, name, ending):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]}
    messages = [user("q"), call, *({"role": "tool", "content": each} for each in "ab")]
    text = encode(dialects, name, messages, [TOOL])[1]
    assert text.endswith(f"{ending}[assistant]")
    later = [*messages, {"role": "assistant", "content": "c"}, user("r")]
    assert encode(dialects, name, later, [TOOL])[1].startswith(text)  # so its prefix stays cached


def test_a_chat_that_a_strict_template_refuses_is_given_to_it_as_text(dialects):
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('{"n": 1}', "")]
    messages = [
        {"role": "assistant", "content": "Hi."},
        user("a"),
        user("b"),
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "content": "c"},
    ]
    assert encode(dialects, "strict", messages, [TOOL])[1].endswith(
        '[user];[assistant]Hi.;[user]a\n\nb;[assistant]Wait.\n{"name": "f", "parameters": {"n": 1}}; '
        '{"name": "f", "parameters": {}};[user]The function returned:\nc;[assistant]'
    )


def test_a_tool_choice_of_none_leaves_the_tools_out(dialects):
    encoded, text = encode(dialects, "hermes", tools=[TOOL], tool_choice="none")
    assert (encoded.form.calls, text) == (None, "[user]q;[assistant]")


def test_thinking_follows_the_prompts_end_and_the_effort(dialects):
    def thought(name, **arguments):
        form = encode(dialects, name, arguments=arguments)[0].form
        return form.thought is not None, form.in_thought

    assert [thought("opened"), thought("switch"), thought("none")] == [(1, 1), (1, 0), (0, 0)]
    assert [thought("switch", reasoning_effort=x) for x in ("none", "high")] == [(0, 0), (1, 0)]
    assert thought("none", reasoning_effort="none") == (0, 0)
    for name, effort in (("none", "high"), ("opened", "none")):
        with pytest.raises(ValueError, match="reasoning_effort"):
            thought(name, reasoning_effort=effort)


REQUIRED = {"tools": [TOOL], "tool_choice": "required"}
OTHER = {"type": "function", "function": {"name": "g"}}
NAMED = {"tools": [TOOL, OTHER], "tool_choice": {"type": "function", "function": {"name": "g"}}}


@pytest.mark.parametrize(
    ("name", "settings", "allowed", "banned"),
    [
        ("none", {"response_format": FORMAT}, [GOOD], [BAD, GOOD[:-1], f"{GOOD} ", f"<think></think>{GOOD}"]),
        ("none", {"response_format": {"type": "json_object"}}, ["{}", BAD], ["[]", "1"]),
        ("hermes", {"response_format": FORMAT}, [GOOD, f"<think>a {{</think>\n\n{GOOD}"], ["<think>a"]),
        ("opened", {"response_format": FORMAT}, [f"a</think>{GOOD}"], [GOOD, f"a</think>{BAD}"]),
        ("hermes", REQUIRED, [hermes(GOOD), f"{hermes(GOOD)}\n{hermes(GOOD)}"], ["a", hermes(BAD)]),
        ("none", NAMED, [hermes("{}", "g")], [hermes(GOOD), hermes(GOOD, "g")]),
        ("hermes", {"tools": [STRICT]}, ["a", f"a\n{hermes(GOOD)}"], [f"a\n{hermes(BAD)}"]),
        ("hermes", {"tools": [TOOL], "response_format": FORMAT}, [GOOD, hermes(GOOD)], ["a"]),
        ("llama", REQUIRED, [f'{{"name": "f", "parameters": {GOOD}}}'], [hermes(GOOD)]),
        ("llama", {"tools": [STRICT]}, ["a {}"], [f'{{"name": "f", "parameters": {BAD}}}']),
        ("mistral", REQUIRED, [f'[TOOL_CALLS][{{"name": "f", "arguments": {GOOD}}}]'], ["[TOOL_CALLS][]"]),
    ],
)
def test_what_a_grammar_allows(dialects, name, settings, allowed, banned):
    assert [text for text in allowed + banned if allows(dialects, name, text, **settings)] == allowed


def test_a_matcher_gives_each_path_the_mask_of_that_text(dialects):
    _, tokenizer, tokens = dialects["none"]
    grammar, draw = encode(dialects, "none", response_format=FORMAT)[0].grammar, random.Random(0)
    walker, text = matcher.Matcher(tokens, grammar), []
    while len(text) < 12:
        paths = [()]
        for _ in range(12):
            fresh, path = matcher.Matcher(tokens, grammar), draw.choice(paths)
            fresh.advance([*text, *path])
            mask = walker.allowed(path)
            assert np.array_equal(mask, fresh.allowed(()))
            token = draw.choice(np.unpackbits(mask, bitorder="little").nonzero()[0].tolist())
            paths += [(*path, token)] * (token != tokenizer.eos_token_id)
        walker.advance(chunk := list(draw.choice(paths[1:3])))
        text += chunk


def test_a_tokenizer_that_llguidance_cannot_read_is_named():
    words = transformers.BertTokenizer({word: i for i, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "a"])})
    with pytest.raises(ValueError, match="need a tokenizer that llguidance can read"):
        token_bytes.vocabulary(words, 9, [2])


def test_only_a_schema_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(dialects):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    strict, *lenient = (
        {"type": "json_schema", "json_schema": {"schema": schema} | each}
        for each in ({"strict": True}, {"strict": False}, {"strict": None}, {})
    )
    with pytest.raises(ValueError, match=r"cannot be enforced at #/uniqueItems"):
        encode(dialects, "none", response_format=strict)
    assert all(allows(dialects, "none", "[1]", response_format=each) for each in lenient)


@pytest.mark.parametrize("flags", [[], ["--draft", "none"]], ids=["windows", "lookup"])
def test_a_prompt_file_gets_schemas_and_calls_and_resumes(answer, flags):
    records = [
        {"prompt": "a", "response_format": FORMAT},
        {"prompt": "b", "max_tokens": 4},
        {"prompt": "c", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        {"prompt": "d", "max_tokens": 3, "logit_bias": {"33": 100}, "presence_penalty": "0,5"},
    ]
    code, answers, warned = answer(records, "--seed", 0, *flags)
    shaped, plain, called, biased = answers
    assert (code, warned) == (0, [])
    jsonschema.validate(json.loads(shaped["completion"]), SCHEMA)
    (call,) = called["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    assert [x["finish_reason"] for x in answers] == ["stop", "length", "tool_calls", "length"]
    assert biased["completion"] == biased["completion"][0] * 3 and "tool_calls" not in plain
    assert shaped["settings"]["response_format"] == FORMAT
    code, resumed, _ = answer([*records, records[0]], *flags)
    assert (code, resumed[:4], len(resumed)) == (0, answers, 5)


def test_a_record_that_a_stop_cuts_short_of_its_schema_reports_length(answer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(test_cli.TARGET)
    commas = [i for name, i in tokenizer.get_vocab().items() if "," in name]
    number = {"type": "json_schema", "json_schema": {"schema": {"const": 12}}}
    call = {"tools": [TOOL], "tool_choice": "required"}
    cases = [
        ({"response_format": FORMAT, "stop": ","}, "length"),
        ({"response_format": FORMAT, "stop": "}"}, "length"),
        ({"response_format": FORMAT, "stop_token_ids": commas}, "length"),
        ({"response_format": FORMAT, "stop_token_ids": [tokenizer.eos_token_id]}, "stop"),
        ({"response_format": number, "stop": "2"}, "length"),
        ({"response_format": number}, "stop"),
        (call | {"stop_token_ids": commas}, "length"),
        (call | {"stop": "<tool_call>"}, "length"),
        (call | {"stop": "</tool_call>"}, "tool_calls"),
    ]
    _, found, _ = answer([{"prompt": "a"} | fields for fields, _ in cases], "--seed", 0)
    assert [each["finish_reason"] for each in found] == [reason for _, reason in cases]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"response_format": {"type": "yaml"}}, '"response_format" must'),
        ({"response_format": FORMAT, "min_tokens": 5}, "min_tokens"),
        ({"tool_choice": "required"}, '"tool_choice" needs a function'),
        ({"logit_bias": {"999": 1}}, '"logit_bias" has 999'),
        ({"frequency_penalty": 3}, '"frequency_penalty" must be between'),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_one_is_refused_by_line_before_any_weights_load(generate, monkeypatch, tmp_path, field, cause):
    monkeypatch.setattr(
        "poebridge_fast.answering.plan.LoadedPair", lambda *_: pytest.fail("weights were loaded")
    )
    (tmp_path / "in.jsonl").write_text(lines({"prompt": "a"}, {"prompt": "a"} | field))
    result = generate("--input", tmp_path / "in.jsonl", "--output", "-", *MINI)
    assert_refused(result, cause)
    assert "line 2" in result[2]
