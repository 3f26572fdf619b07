"""What reaches the target from a record and the flags, and what an answer says of itself."""

import io
import json
import sys
from dataclasses import replace

import pytest
import transformers

from bench.hostile_schemas import TOO_LARGE
from poebridge_fast.answering.encoder import Encoder, TooLongError
from poebridge_fast.answering.prompt import Prompt
from poebridge_fast.answering.settings import Settings
from poebridge_fast.batch.prompts import read_prompts
from poebridge_fast.cli.terminal import printable
from poebridge_fast.models.checkpoints.checkpoint import Checkpoint

from ..cli import test_cli
from ..cli.test_cli import (
    DRAFT,
    GREEDY,
    MINI,
    TARGET,
    assert_refused,
    chat_ids,
    edited_target,
    force,
    greedy_answers,
)
from .test_reading import BATCH, QUESTIONS, SYSTEM, TUNING, assistant, lines, user

generate, calls = test_cli.generate, test_cli.calls

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}!{% endif %}{% endif %}"
)
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"x": 1}'}}]}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TARGET)


@pytest.fixture
def answer(generate, tmp_path):
    """Runs the command on these records, and gives its exit code, the answers, and its warnings."""

    def run(records, *argv):
        (tmp_path / "in.jsonl").write_text(lines(*records))
        files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
        code, _, err = generate(*files, *MINI, *argv)
        answers = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
        return code, answers, [line.split("warning: ")[1] for line in err.splitlines() if "warning: " in line]

    return run


@pytest.fixture
def rendered(tmp_path, tokenizer):
    target = edited_target(tmp_path, "tokenizer_config.json", chat_template=TEMPLATE)

    def run(record, chat=True, **flags):
        (tmp_path / "in.jsonl").write_text(lines(record))
        (prompt,) = read_prompts(tmp_path / "in.jsonl", last_assistant="continue", flags=Settings(**flags))
        encoder = Encoder(str(target), Settings(max_new_tokens=6), chat, flags=Settings(**flags))
        ids = prompt.encoded(encoder).ids
        encoder.warn_of_losses()
        return tokenizer.decode(ids)

    return run


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("record", "flags", "want"),
    [
        ({"messages": [user(PARTS)]}, {}, "[user]a\nb;[assistant]"),
        ({"prompt": "a", "system": "s"}, {}, "[system]s;[user]a;[assistant]"),
        ({"messages": [SYSTEM, user("a")]}, {"system_prompt": "s"}, "[system]s;[user]a;[assistant]"),
        ({"messages": [SYSTEM, user("a")]}, {"system_prompt": ""}, "[user]a;[assistant]"),
        ({"prompt": "a", "tools": [{"name": "f"}]}, {}, '[{"name": "f"}][user]a;[assistant]'),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}}, {}, "[user]a;[assistant]!"),
        ({"messages": [CALL, user("a")]}, {}, '[assistant]{"x": 1};[user]a;[assistant]'),
        (TUNING, {}, "[system]Be brief.;[user]Hi;[assistant]Hello"),
        (
            {"messages": [{"role": "developer", "content": "s"}, user("a")]},
            {},
            "[system]s;[user]a;[assistant]",
        ),
    ],
    ids=[
        "parts",
        "system",
        "system-flag",
        "no-system",
        "tools",
        "arguments",
        "tool-call",
        "continued",
        "developer",
    ],
)
def test_a_record_reaches_the_chat_template_whole(rendered, record, flags, want):
    assert rendered(record, **flags) == want


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"prompt": "a", "chat_template_kwargs": {"thinking": False}}, 'no use for "thinking"'),
        ({"messages": [user("a") | {"name": "Ann"}]}, 'no use for "name"'),
    ],
    ids=["argument", "field"],
)
def test_what_the_template_passes_over_is_named(rendered, record, fault):
    with pytest.warns(UserWarning, match=fault):
        assert rendered(record) == "[user]a;[assistant]"


@pytest.mark.parametrize(
    ("start", "is_read"),
    [
        ("{% if 'tools' in messages[0] %}{{ messages[0]['tools'] }}{% endif %}", True),  # as Phi-4-mini's
        ('{{ tools | tojson }}<tool_call>{"name": ...}', False),  # as SmolLM3's, which writes no calls
    ],
)
def test_a_record_gets_the_tools_and_calls_that_a_template_ignores(tmp_path, tokenizer, start, is_read):
    template = start + "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
    target = edited_target(tmp_path, "tokenizer_config.json", chat_template=template)
    messages = [user("a"), CALL, {"role": "tool", "content": "It is 42."}]
    (tmp_path / "in.jsonl").write_text(lines({"messages": messages, "tools": [{"name": "find_it"}]}))
    (prompt,) = read_prompts(tmp_path / "in.jsonl")
    encoder = Encoder(str(target), Settings(max_new_tokens=6), True)
    record, request = prompt.encoded(encoder), prompt.encoded(encoder.live(None))
    assert all(each in tokenizer.decode(record.ids) for each in ("find_it", '{"x": 1}', "It is 42."))
    assert record.ids == request.ids and (record.form == request.form) == is_read


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
        {"tools": [{"name": "f"}], "parallel_tool_calls": False},
    ],
    ids=["strict", "one call"],
)
def test_a_records_rules_for_calls_hold_as_on_the_server(tmp_path, fields):
    (tmp_path / "in.jsonl").write_text(lines({"prompt": "a"} | fields))
    (prompt,) = read_prompts(tmp_path / "in.jsonl")
    target = edited_target(tmp_path, "tokenizer_config.json", chat_template=TEMPLATE)
    encoder = Encoder(str(target), Settings(max_new_tokens=6), True)
    record, request = prompt.encoded(encoder), prompt.encoded(encoder.live(None))
    assert record == replace(request, boundaries=()) and (record.grammar or record.form.one_call)


def test_a_records_reasoning_effort_switches_thinking_or_is_refused(rendered, generate, tmp_path):
    assert rendered({"prompt": "a", "reasoning_effort": "none"}) == "[user]a;[assistant]!"
    (tmp_path / "in.jsonl").write_text(lines({"prompt": "a", "reasoning_effort": "high"}))
    result = generate("--input", tmp_path / "in.jsonl", "--output", "-", *MINI)
    assert_refused(result, 'line 1 has "reasoning_effort"')


def test_a_message_that_the_template_would_leave_out_is_refused(rendered):
    with pytest.raises(ValueError, match='line 1 has a "Player" message'):
        rendered({"messages": [{"role": "Player", "content": "Quiet"}, user("a")]})


@pytest.mark.parametrize(
    "record", [{"turns": ["a", "b"]}, {"prompt": "a", "system": "s"}, {"prompt": "a", "tools": [{"a": 1}]}]
)
def test_what_needs_a_template_is_refused_without_one(rendered, record):
    with pytest.raises(ValueError, match="no chat template is in use"):
        rendered(record, chat=False)


def test_the_prompting_flags_reach_one_prompt(generate, calls, tmp_path, tokenizer):
    target = edited_target(tmp_path, "tokenizer_config.json", chat_template=TEMPLATE)
    flags = ["--system-prompt", "s", "--chat-template-kwargs", '{"enable_thinking": false}']
    assert generate("a", *MINI, *GREEDY, "--target", target, *flags)[0] == 0
    assert tokenizer.decode(calls[0]["input_ids"][0]) == "[system]s;[user]a;[assistant]!"


@pytest.mark.parametrize(
    "field",
    [
        {"num_beams": 2},
        {"n": 3},
        {"logprobs": True},
        {"ebnf": 'root ::= "a"'},
    ],
    ids=str,
)
def test_a_field_that_would_be_ignored_is_refused_by_line(generate, tmp_path, field):
    neutral = {"response_format": {"type": "text"}, "frequency_penalty": 0, "logit_bias": {}, "tools": []}
    (tmp_path / "in.jsonl").write_text(lines({"prompt": "a"} | neutral, {"prompt": "a"} | field))
    result = generate("--input", tmp_path / "in.jsonl", "--output", "-", *MINI)
    assert_refused(result, f'line 2 has "{next(iter(field))}"')


def test_a_default_that_every_record_replaces_is_not_checked(answer, tmp_path):
    target = edited_target(tmp_path, "config.json", max_position_embeddings=128)
    assert answer([{"prompt": "a", "max_tokens": 2}], "--target", target)[0] == 0


def test_an_answer_says_what_made_it(answer, tokenizer):
    code, (found,), warned = answer(QUESTIONS[:1], *GREEDY, "--prompt-field", "question")
    assert found.pop("flags") == {"max_new_tokens": 6, "temperature": 0}
    assert {role: len(digest) for role, digest in found.pop("digests").items()} == {"draft": 64, "target": 64}
    settings, question = found.pop("settings"), QUESTIONS[0]["question"]
    assert (code, warned) == (0, ["these fields of the input are not used: answer"])
    assert found == {
        "index": 0,
        "prompt": question,
        "completion": greedy_answers([question])[0],
        "id": "a7",
        "finish_reason": "length",
        "prompt_tokens": chat_ids(tokenizer, question).shape[1],
        "completion_tokens": 6,
        "models": {"draft": DRAFT, "target": TARGET},
        "format": 2,
    }
    want = {"mixture_weight": 0, "n_parallel_samples": 4, "max_new_tokens": 6, "top_p": 0.95}
    assert (want | {"dtype": "float32", "chat_template": True}).items() <= settings.items()


def test_an_end_token_finishes_its_own_row(answer, monkeypatch, tokenizer):
    force(monkeypatch, tokenizer("x<|im_end|>").input_ids, tokenizer("xxxxx<|im_end|>").input_ids)
    found = answer([{"prompt": "a"}, {"prompt": "b"}], *GREEDY)[1]
    told = [(a["completion"], a["finish_reason"], a["completion_tokens"]) for a in found]
    assert told == [("x", "stop", 2), ("xxxxx", "stop", 6)]


def test_a_records_own_settings_are_honoured_unless_a_flag_is_given(answer, calls):
    records = [BATCH, {"prompt": "a", "max_tokens": 2, "temperature": 0.9, "top_p": 0.5}, BATCH]
    code, found, warned = answer(records, "--top-p", 0.8, "--seed", 0)
    used = [(c["max_new_tokens"], c["temperature"], c["top_p"]) for c in calls]
    assert (code, used) == (0, [(3, 0.2, 0.8), (2, 0.9, 0.8), (3, 0.2, 0.8)])
    told = {a["index"]: (a.get("id"), a["completion_tokens"], a["settings"]["temperature"]) for a in found}
    assert told == {0: ("r1", 3, 0.2), 1: (None, 2, 0.9), 2: ("r1", 3, 0.2)}
    assert [warning.split(": ")[1] for warning in warned] == ["model", "top_p"]


def test_a_records_seed_gives_one_answer_wherever_it_stands(answer, calls):
    records = [{"prompt": "a", "temperature": 2, "max_tokens": 8, "seed": seed} for seed in (5, 6, 5)]
    code, found, warned = answer(records, "--draft", "none")
    first, other, again = (each["completion"] for each in found)
    assert (code, warned, [each["seed"] for each in calls]) == (0, [], [5, 6, 5])
    assert first == again != other


def test_a_records_salt_reaches_the_engine_but_not_the_output(answer, calls):
    code, found, _ = answer([{"prompt": "a", "cache_salt": "pepper"}, {"prompt": "a"}], *GREEDY)
    assert (code, [each["salt"] for each in calls]) == (0, ["pepper", ""]) and "pepper" not in str(found)


def test_each_turn_is_answered_after_the_one_before(answer, tokenizer):
    records = [{"turns": ["A", "B"]}, {"turns": ["C"]}, {"turns": ["D", "x " * 4000]}]
    code, (two, one), _ = answer(records, *GREEDY)
    first, single = greedy_answers(["A", "C"])
    chat = [user("A"), assistant(first), user("B")]
    assert (code, two["completion"], one["completion"], "later_turns" in one) == (1, first, single, False)
    assert two["later_turns"] == [
        {
            "prompt": "B",
            "completion": greedy_answers([chat])[0],
            "finish_reason": "length",
            "prompt_tokens": chat_ids(tokenizer, chat).shape[1],
            "completion_tokens": 6,
        }
    ]
    assert answer(records[:2], *GREEDY) == (0, [two, one], [])
    assert answer([{"turns": ["A", "Other"]}, records[1]], *GREEDY)[0] == 1


def test_a_stop_string_ends_its_own_row_and_the_stream(answer, generate):
    (whole,) = greedy_answers(["Hello"])
    stop = next(character for character in whole[1:] if character not in (whole[0], "\ufffd"))
    want = whole[: whole.index(stop)]
    stopped, free = answer([{"prompt": "Hello", "stop": stop}, {"prompt": "Hello"}], *GREEDY)[1]
    assert (stopped["completion"], stopped["finish_reason"]) == (want, "stop")
    assert (free["completion"], free["finish_reason"]) == (whole, "length")
    _, out, err = generate("Hello", *MINI, *GREEDY, f"--stop={stop}", "--stop", "never")
    assert out == printable(want) + "\n"
    assert stopped["completion_tokens"] < 6 and f" {stopped['completion_tokens']} tokens in" in err


def test_a_dash_is_standard_input_and_output(generate, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    argv = ["--input", "-", "--output", "-", *MINI, *GREEDY]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    code, out, _ = generate(*argv)
    assert (code, json.loads(out)["completion"]) == (0, greedy_answers(["Hi"])[0])
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines(*QUESTIONS).encode())))
    assert_refused(generate(*argv), "--prompt-field question")


def test_a_huge_prompt_is_not_tokenised_whole(monkeypatch, tokenizer):
    real = type(tokenizer).__call__

    def bounded(self, text, **options):
        assert len(text) < 100_000
        return real(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", bounded)
    encoder = Encoder(TARGET, Settings(max_new_tokens=6), chat_template=False)
    with pytest.raises(TooLongError, match="line 2 is too long: its 50000000 characters"):
        encoder(Prompt("word " * 10_000_000, "line 2"))
    assert len(encoder(Prompt("<|endoftext|>" * 4000, "many characters, but few tokens")).ids) == 4000


def test_a_server_refuses_megabytes_of_spaces_without_tokenising_them(monkeypatch, tokenizer):
    encoder = Encoder(TARGET, Settings(max_new_tokens=6), chat_template=True).live(2**17)
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *_, **__: pytest.fail("it was tokenised"))
    with pytest.raises(TooLongError, match="pass the limit of 2097152"):
        encoder(Prompt([user(" " * 8_000_000)], "it"))
    with pytest.raises(TooLongError, match="pass the limit of 2097152"):
        encoder.read_plain(" " * 8_000_000, Settings(), "it")


def test_a_bad_schema_costs_only_its_own_line(generate, tmp_path):
    deep = {"type": "null"}
    for _ in range(400):
        deep = {"type": "array", "items": deep}
    chained = TOO_LARGE["chained links"]
    schemas = [{"type": "nonsense"}, {"$ref": "#/none"}, {"enum": []}, deep, "text", None, {"const": 1}]
    formats = [{"type": "json_schema", "json_schema": {"schema": x, "strict": True}} for x in schemas]
    tool = {"name": "f", "parameters": schemas[1], "strict": True}
    records = [{"response_format": x} for x in formats] + [{"tools": [tool], "tool_choice": "required"}, {}]
    records.append({"response_format": {"type": "json_schema", "json_schema": {"schema": chained}}})
    (tmp_path / "in.jsonl").write_text(lines(*({"prompt": "a"} | each for each in records)))
    code, out, err = generate("--input", tmp_path / "in.jsonl", "--output", "-", *MINI, *GREEDY)
    found = {each["index"]: each["completion"] for each in map(json.loads, out.splitlines())}
    assert (code, found) == (1, {6: "1", 8: greedy_answers("a")[0]})
    assert all(f"line {number}: " in err for number in (1, 2, 3, 4, 5, 6, 8, 10))


def test_a_record_is_encoded_once_and_a_stream_needs_no_digest(generate, monkeypatch, tmp_path):
    seen, read = [], Encoder.read
    monkeypatch.setattr(Encoder, "read", lambda self, prompt: seen.append(prompt) or read(self, prompt))
    monkeypatch.setattr(Checkpoint, "digest", lambda _: pytest.fail("the weights were hashed"))
    (tmp_path / "in.txt").write_text("a\nb\n")
    assert generate("--input", tmp_path / "in.txt", "--output", "-", *MINI, *GREEDY)[0] == 0
    assert [prompt.content for prompt in seen] == ["a", "b"]
