"""Prompt files in the shapes of public sets, and as people save them. No model is loaded."""

import gzip
import io
import json
import re
import sys

import pytest

from poebridge_fast.answering.settings import Settings
from poebridge_fast.batch.prompts import read_prompts


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


SYSTEM = {"role": "system", "content": "Be brief."}
CODE = '\n\ndef twice(x):\n    """Double it."""\n'
QUESTIONS = [{"id": "a7", "question": "What is 6 x 7?", "answer": "42"}, {"question": "And 2 x 2?"}]
ALPACA = [
    {"instruction": "Name a river.", "input": "", "output": "The Nile."},
    {"instruction": "Translate.", "input": "Bonjour", "output": "Hello"},
]
SHAREGPT = {
    "id": "x_0",
    "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}],
}
BATCH = {
    "custom_id": "r1",
    "method": "POST",
    "url": "/v1/chat/completions",
    "body": {"model": "some-model", "messages": [SYSTEM, user("Hi")], "max_tokens": 3},
}
TUNING = {"messages": [SYSTEM, user("Hi"), assistant("Hello")]}
TABLE = 'id,prompt\n1,"One, two;\n\nthree ""4"""\n2, five six \n'
TABLE_PROMPTS = ['One, two;\n\nthree "4"', " five six "]


@pytest.fixture
def read(tmp_path):
    def run(name, text, *fields, **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_prompts(tmp_path / name, fields, **options)

    return run


def contents(prompts):
    return [prompt.content for prompt in prompts]


def refused(cause):
    return pytest.raises(ValueError, match=re.escape(cause))


@pytest.mark.parametrize("name", ["a.jsonl", "part1", "a.txt"])
@pytest.mark.parametrize(
    "text",
    [
        lines(*QUESTIONS),
        json.dumps(QUESTIONS),
        json.dumps(QUESTIONS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in QUESTIONS),
    ],
    ids=["lines", "array", "indented", "from-jq"],
)
def test_records_are_never_sent_raw_and_the_message_says_what_to_pass(read, name, text):
    with refused("pass --prompt-field question"):
        read(name, text)
    found = [(prompt.content, prompt.id, prompt.unused) for prompt in read(name, text, "question")]
    assert found == [("What is 6 x 7?", "a7", ("answer",)), ("And 2 x 2?", None, ())]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(QUESTIONS)[:-9],
        json.dumps(QUESTIONS, indent=2)[:-9],
        "My questions\n" + lines(*QUESTIONS),
        "\n".join(map(repr, QUESTIONS)),
    ],
    ids=["cut-array", "cut-indented", "title", "python"],
)
def test_broken_records_are_not_sent_raw_either(read, text):
    with refused("line 1 is not JSON"):
        read("part1", text)


@pytest.mark.parametrize("name", ["part1", "a.csv"])
@pytest.mark.parametrize(
    "title", ["My prompts\n", "My prompts,\n,\n", "Prompts, March; draft\n\n", "Prompt,\n,\n", "Messages\n"]
)
def test_a_table_below_a_title_reads_as_the_clean_one(read, name, title):
    assert [(p.id, p.content) for p in read(name, title + "id,prompt\n1,a\n")] == [("1", "a")]


def test_a_txt_is_text(read):
    texts = ["Name three things", "question,answer", "prompt"]
    assert contents(read("a.txt", "\n".join(texts))) == texts


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        *(("temperature", cell, 0.5) for cell in (".5", "0,5", " +0.50", "5e-1", "50%")),
        *(("max_tokens", cell, 1000) for cell in ("1,000", "1 000", "1000.0", "1E+03")),
        ("top_k", "-1", 0),
        ("stop", "['a', 'b']", ["a", "b"]),
        ("stop", "[end]", ["[end]"]),
        *(("stop_token_ids", cell, [7]) for cell in ("7", "7.0", "[7.0]", "['7']")),
    ],
)
def test_cells_as_people_write_them(read, column, cell, value):
    (prompt,) = read("a.csv", f'prompt,{column}\na,"{cell}"\n')
    assert list(prompt.settings.given.values()) == [value]


def test_a_number_with_two_readings_is_refused(read):
    with refused("must be an integer, not '1.000'"):
        read("a.csv", "prompt,max_tokens\na,1.000\n")
    with refused("must be a list of token ids, such as"):
        read("a.csv", 'prompt,stop_token_ids\na,"151,645"\n')


def test_a_json_value_is_neither_parsed_twice_nor_replaced_by_a_default(read):
    chat = json.dumps([user("Hi")])
    (prompt,) = read("a.jsonl", lines({"prompt": chat, "stop": "[]", "system": "", "top_k": -1}))
    assert (prompt.content, prompt.settings.given) == (
        chat,
        {"stop": ["[]"], "system_prompt": "", "top_k": 0},
    )
    for value in ('""', "[]", "Infinity"):
        with refused('"temperature" must be'):
            read("a.jsonl", f'{{"prompt": "a", "temperature": {value}}}')


def test_a_pipe_is_read_like_a_file(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines(*QUESTIONS).encode())))
    with refused('standard input line 1 has no "prompt"'):
        read_prompts("-")


@pytest.mark.parametrize(
    "first", ["Rhyme cat, question, dog", "Hello,world", "[INST] Hi [/INST]", '{"a": 1} is what?', "[1, 2]"]
)
def test_plain_text_stays_plain_text(read, first):
    assert contents(read("a.txt", f"{first}\nNext\n")) == [first, "Next"]


def test_a_stray_object_in_plain_text_is_pointed_out(read):
    with pytest.warns(UserWarning, match="line 3 looks like JSON"):
        assert contents(read("a.txt", 'One\nTwo\n{"a": 1}\n')) == ["One", "Two", '{"a": 1}']


def test_humaneval_keeps_its_whitespace_and_may_be_compressed(read):
    data = gzip.compress(lines({"task_id": "T/0", "prompt": CODE, "entry_point": "twice"}).encode())
    (prompt,) = read("a.jsonl.gz", data)
    assert (prompt.content, prompt.id) == (CODE, "T/0")
    with refused("compressed"):
        read("part1", data)
    with refused("not a whole gzip file"):
        read("a.jsonl.gz", data[:-9])


def test_mt_bench_keeps_every_turn(read):
    two, one = read("a.jsonl", lines({"question_id": 0, "turns": ["A", "B"]}, {"turns": ["C"]}))
    assert (two.content, two.later_turns, two.id, one.content, one.later_turns) == ("A", ["B"], 0, "C", [])
    assert two.next_turn("a").content == [user("A"), assistant("a"), user("B")]
    with refused("turns in one chat, pass --prompt-field prompt"):
        read("a.jsonl", lines({"prompt": ["A", "B"]}))
    assert read("a.jsonl", lines({"prompt": ["A", "B"]}), "prompt")[0].later_turns == ["B"]


def test_alpaca_never_loses_its_input(read):
    for fields in ([], ["instruction"]):
        with refused("pass --prompt-field instruction --prompt-field input"):
            read("a.json", json.dumps(ALPACA), *fields)
    with refused('has no "inptu"'):
        read("a.json", json.dumps(ALPACA), "instruction", "inptu")
    found = read("a.json", json.dumps(ALPACA), "instruction", "input")
    assert contents(found) == ["Name a river.", "Translate.\n\nBonjour"]


@pytest.mark.parametrize(
    ("text", "place", "chat"),
    [
        (json.dumps([SHAREGPT]), "item 1", [user("Hi"), assistant("Hello")]),
        (lines(TUNING), "line 1", TUNING["messages"]),
    ],
    ids=["sharegpt", "fine-tuning"],
)
def test_a_chat_that_ends_on_the_assistant_needs_a_choice(read, text, place, chat):
    with refused(f"{place} ends on the assistant's message: pass --last-assistant drop"):
        read("a.json", text)
    assert contents(read("a.json", text, last_assistant="drop")) == [chat[:-1]]
    assert contents(read("a.json", text, last_assistant="continue")) == [chat]


def test_a_batch_request_gives_its_id_and_settings(read):
    (prompt,) = read("a.jsonl", lines(BATCH))
    assert (prompt.content, prompt.id) == ([SYSTEM, user("Hi")], "r1")
    assert (prompt.settings.given, prompt.unused) == ({"max_new_tokens": 3}, ("model",))


def test_flags_go_over_a_records_own_settings(read):
    record = {"prompt": "Hi", "max_tokens": 9.0, "temperature": "hot", "top_k": 5, "stop": "x", "top_p": None}
    record |= {"tools": '[{"name": "f"}]', "chat_template_kwargs": {"a": 1, "b": 1}, "label": 2}
    flags = {"temperature": 0.0, "top_k": 5, "chat_template_kwargs": {"b": 2}}
    (prompt,) = read("a.jsonl", lines(record), flags=Settings(**flags))
    template = {"tools": [{"name": "f"}], "a": 1, "b": 2}
    wanted = flags | {"max_new_tokens": 9, "stop": ["x"], "chat_template_kwargs": template}
    assert (prompt.settings | Settings(**flags)).given == wanted
    assert (prompt.overridden, prompt.unused) == (("temperature", "b"), ("label",))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "max_tokens": 0}, '"max_tokens" must be'),
        ({"prompt": "a", "temperature": "hot"}, '"temperature" must be a number'),
        ({"prompt": "a", "stop": [""]}, '"stop" must be'),
        ({"prompt": "a", "system": 3}, '"system" must be a string'),
        ({"prompt": "a", "chat_template_kwargs": [1]}, "must be an object"),
        ({"prompt": "a", "id": "\ud83d"}, "not valid Unicode"),
        ({"messages": [SYSTEM, user("a")], "system": "Other"}, "keep one"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, 'type "image_url"'),
        ({"messages": "Hi"}, "must be a list"),
        ({"messages": [assistant("a")]}, "no message but the assistant's"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, 'is from "narrator"'),
        ({"turns": ["a", " "]}, "an empty turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(read, record, cause):
    with pytest.raises(ValueError, match=f"line 2.*{re.escape(cause)}"):
        read("a.jsonl", lines({"prompt": "fine"}, record), last_assistant="drop")


def separated(separator):
    return re.sub(r"(?m)^(id|\d),", rf"\1{separator}", TABLE)


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "part1"])
@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        separated(";"),
        "sep=;\n" + separated(";"),
        TABLE.replace("id,prompt", "ID,Prompt"),
        separated("|"),
        separated("\t").replace("\n", "\r\n").encode("utf-16"),
        "\n" + TABLE.replace("\n2,", "\n,\n\n2,") + ",\n",
        TABLE.replace("\n2,", "\n\ufeffid,prompt\n2,"),
    ],
    ids=["clean", "excel", "semicolons", "sep", "capitals", "bars", "unicode-text", "blank-rows", "joined"],
)
def test_tables_as_people_save_them_read_the_same(read, name, saved):
    assert [(p.id, p.content) for p in read(name, saved)] == list(zip("12", TABLE_PROMPTS, strict=True))


def test_a_tables_cells_can_hold_settings_and_chats(read):
    text = 'ID, Ask, Max Tokens, system\n7, "a, b", 5, 42\n8, c, , \n'
    found = [(p.id, p.content, p.settings.given) for p in read("a.csv", text, "Ask")]
    assert found == [("7", "a, b", {"max_new_tokens": 5, "system_prompt": "42"}), ("8", "c", {})]
    chat = json.dumps([user("Hi")]).replace('"', '""')
    assert contents(read("a.csv", f'messages\n"{chat}"\n')) == [[user("Hi")]]
    assert contents(read("a.csv", "prompt\nOne, two; three\n")) == ["One, two; three"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,prompt,note\n1,One, two,\n", "line 2 has 4 cells"),
        ('id,prompt\n1,"a\nb"\n2,"c\n3,d\n', "line 4 has a stray double quote"),
        ("id,prompt\n1,\n", 'line 2: "prompt" is empty'),
        ("prompt,prompt\na,b\n", 'names "prompt" twice'),
        ("id;prompt,long\n1;a\n", "has both ',' and ';'"),
        ("id,Question\n1,a\n", "pass --prompt-field question"),
        ("a,b\nid,prompt\n1,a\n", "first row must be its header"),
        ("id,prompt\n", "holds no prompts"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_an_unclear_table_is_refused(read, text, cause):
    with refused(cause):
        read("a.csv", text)


def test_a_txt_that_begins_like_a_table_brings_a_warning(read):
    with pytest.warns(UserWarning, match="begins like a table.*--prompt-field"):
        assert contents(read("a.txt", text := "id\tprompt\n1\tWhy?")) == text.splitlines()


def test_yaml_is_named(read):
    with refused("is YAML"):
        read("a.yaml", "- prompt: Hi\n  answer: Hello\n")


@pytest.mark.parametrize("role", ["assistant", "Assistant", "gpt"])
def test_a_chat_in_any_cell_is_a_chat_and_its_answer_is_not_sent(read, role):
    cell = json.dumps([user("Hi"), {"role": role, "content": "Hello"}]).replace('"', '""')
    with refused("ends on the assistant"):
        read("a.csv", f'chat\n"{cell}"\n', "chat")
    assert contents(read("a.csv", f'prompt\n"{cell}"\n', last_assistant="drop")) == [[user("Hi")]]
