"""`poebridge generate --input --output`: reading prompts, storing answers, resuming, and torchrun."""

import json
import os
import re
import socket
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from poebridge_fast.batch import work_queue
from poebridge_fast.batch.answers import open_answers
from poebridge_fast.batch.prompts import FilePrompt, read_prompts
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.method import Method

from ..cli import test_cli
from ..cli.test_cli import GREEDY, MINI, ROOT, assert_refused, edited_target, greedy_answers

generate, calls, no_weights = test_cli.generate, test_cli.calls, test_cli.no_weights

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}]
CONTENTS = ["Hi", CHAT, "Zoë has 3 €\nand a much longer prompt", "a\u2028b", "Hi"]
TEXTS = ["What is 12 + 7?", "Привет, κόσμε, 世界, مرحبا 👩‍💻", 'a\u2028b\x0c"c"', "{not json}"]

# Written by release 0.1.0. Every later release must resume from these very bytes: never edit them.
STORED = (
    '{"index": 2, "prompt": "Zoë has 3 €\\nand a much longer prompt", "completion": "So \\"3\\".\\u2028"}\n'
    '{"index": 1, "messages": [{"role": "system", "content": "Be brief."}, '
    '{"role": "user", "content": "你好"}], "completion": "你好！"}\n'  # noqa: RUF001
).encode()
STORED_ANSWERS = {2: {"completion": 'So "3".\u2028'}, 1: {"completion": "你好！"}}  # noqa: RUF001


def record(content):
    return {"prompt" if isinstance(content, str) else "messages": content}


def json_lines(contents):
    return "".join(json.dumps(record(content), ensure_ascii=False) + "\n" for content in contents)


def flags(folder, contents=CONTENTS):
    (folder / "in.jsonl").write_text(json_lines(contents), "utf-8")
    return ["--input", str(folder / "in.jsonl"), "--output", str(folder / "out.jsonl"), *MINI, *GREEDY]


def first_fields(line):
    """Those that every release writes."""
    return dict(list(json.loads(line).items())[:3])


def stored(folder):
    return [first_fields(line) for line in (folder / "out.jsonl").read_text("utf-8").splitlines()]


def records(contents):
    pairs = enumerate(zip(contents, greedy_answers(contents), strict=True))
    return [{"index": i, **record(content), "completion": text} for i, (content, text) in pairs]


@pytest.fixture(scope="module")
def want():
    return records(CONTENTS)


@pytest.fixture
def prompts():
    return [FilePrompt(content, f"line {i + 1}") for i, content in enumerate(CONTENTS)]


SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-bare": lambda text: text.encode("utf-16-le"),
    "blank-lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no-last-newline": lambda text: text[:-1].encode(),
    "joined": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them_read_the_same(tmp_path, saved):
    for name, text, contents in [
        ("a.txt", "\n".join(TEXTS) + "\n", TEXTS),
        ("a.jsonl", json_lines(CONTENTS), CONTENTS),
        ("json-lines.txt", json_lines(CONTENTS), CONTENTS),
    ]:
        (tmp_path / name).write_bytes(SAVED[saved](text))
        assert [prompt.content for prompt in read_prompts(tmp_path / name)] == contents


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a",}', "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b'["a"]', "is not an object"),
        (b'{"question": "a"}', 'its fields are ["question"]'),
        (b'{"prompt": 3}', "must be a string"),
        (b'{"prompt": " "}', "is empty"),
        (b'{"prompt": "a", "messages": []}', "both"),
        (b'{"messages": []}', "at least one message"),
        (b'{"messages": [{"role": "user"}]}', "message 1"),
        (b'{"prompt": "\\ud83d"}', "not valid Unicode"),
        ('{"prompt": "café"}'.encode("cp1252"), "save the file as UTF-8"),
        (b"\0\0", "NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_any_weights_load(generate, no_weights, tmp_path, line, cause):
    argv = flags(tmp_path)
    (tmp_path / "in.jsonl").write_bytes(b'{"prompt": "fine", "id": 7}\r\n\r\n' + line)
    assert_refused(result := generate(*argv), cause)
    assert "in.jsonl line 3" in result[2] and not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, 'line 2 has "messages"'),
        (
            "{{ raise_exception('no system role') if messages[1] else messages[0].content }}",
            "line 2 does not suit",
        ),
    ],
)
def test_a_chat_that_the_target_cannot_take_is_named(generate, no_weights, tmp_path, template, cause):
    target = edited_target(tmp_path, "tokenizer_config.json", chat_template=template)
    assert_refused(generate(*flags(tmp_path), "--target", target), cause)


@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [
        ("--input", "absent.txt", "absent.txt: No such file"),
        ("--input", "blank.txt", "no prompts"),
        ("--input", "table.xlsx", "is compressed or binary"),
        ("--output", "absent/out.jsonl", "No such file"),
        ("--output", ".", "not a regular file"),
        ("--output", "in.jsonl", "is the input file"),
    ],
)
def test_unusable_files_are_refused(generate, no_weights, tmp_path, flag, name, cause):
    (tmp_path / "blank.txt").write_text("\n \n")
    assert_refused(generate(*flags(tmp_path), flag, tmp_path / name), cause)


@pytest.mark.parametrize("size", [2, 8])
def test_batched_answers_are_those_of_generate(generate, tmp_path, want, size):
    code, out, err = generate(*flags(tmp_path), "--batch-size", size)
    assert (code, out, stored(tmp_path)) == (0, "", want)
    assert "5/5" in err and "5 prompts, 30 tokens" in err


def test_a_seed_repeats_but_a_repeated_prompt_is_sampled_anew(generate, tmp_path):
    argv = [*flags(tmp_path, ["Hi", "Hi"]), "--temperature", 1, "--seed", 2**64 - 1, "--batch-size", 1]
    generate(*argv)
    first = stored(tmp_path)
    (tmp_path / "out.jsonl").unlink()
    generate(*argv)
    assert stored(tmp_path) == first and first[0]["completion"] != first[1]["completion"]


def test_answers_are_stored_as_they_come_and_a_rerun_adds_the_rest(
    generate, calls, monkeypatch, tmp_path, want
):
    argv, step, seen = [*flags(tmp_path), "--batch-size", 1], Engine.step, []

    def interrupted_once(*args):
        if not seen and len(stored(tmp_path)) == 2:
            seen.append(stored(tmp_path))
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(Engine, "step", interrupted_once)
    assert generate(*argv)[0] == 130 and seen == [want[:2]]
    assert generate(*argv)[0] == 0 and stored(tmp_path) == want
    assert generate(*argv) == (0, "", f"poebridge: {tmp_path / 'out.jsonl'} already answers all 5 prompts\n")
    assert len(calls) == 5 + 1  # the one that was interrupted


def test_the_stored_format_is_still_written(tmp_path, prompts):
    with open_answers(tmp_path / "out.jsonl", prompts) as answers:
        answers.add(STORED_ANSWERS)
    assert (tmp_path / "out.jsonl").read_bytes() == STORED


@pytest.mark.parametrize(
    "before",
    [
        STORED,
        b"\xef\xbb\xbf" + STORED.replace(b"\n", b"\r\n\r\n"),
        STORED.replace(b'{"i', b'{"score": 1, "i'),
    ],
    ids=["as-written", "saved-on-windows", "with-added-fields"],
)
def test_the_stored_format_still_resumes(generate, tmp_path, want, before):
    (tmp_path / "out.jsonl").write_bytes(before)
    code, _, err = generate(*flags(tmp_path))
    assert code == 0 and re.search("2 answers in .* do not record their models", err)
    after = (tmp_path / "out.jsonl").read_bytes()
    assert after.startswith(before)
    assert [first_fields(line) for line in after[len(before) :].splitlines()] == [want[0], want[3], want[4]]


def test_a_line_that_the_first_release_left_torn_is_answered_again(generate, tmp_path, want):
    (tmp_path / "out.jsonl").write_bytes(STORED + b'{"index": 0, "prompt": "Hi", "completion": "Hel')
    argv = flags(tmp_path)
    # That release dropped ids, so its lines have none.
    (tmp_path / "in.jsonl").write_text(json_lines(CONTENTS).replace("}\n", ', "id": 7}\n'), "utf-8")
    assert generate(*argv)[0] == 0
    assert (tmp_path / "out.jsonl").read_bytes().startswith(STORED)
    assert stored(tmp_path)[2:] == [want[0], want[3], want[4]]


def test_answers_under_other_ids_belong_to_other_input(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text('{"index": 0, "prompt": "Hi", "completion": "a", "id": 1, "models": {}}\n')
    with (
        pytest.raises(ValueError, match="its id is not"),
        open_answers(path, [FilePrompt("Hi", "line 1", id=11)]),
    ):
        pass


def test_a_chat_that_the_first_release_took_for_a_text_resumes(tmp_path):
    path, chat = tmp_path / "out.jsonl", [{"role": "user", "content": "Hi"}]
    path.write_text(json.dumps({"index": 0, "prompt": json.dumps(chat), "completion": "a"}) + "\n")
    with open_answers(path, [FilePrompt(chat, "line 1")]) as answers:
        assert answers.done == {0}


def test_a_line_torn_among_its_later_fields_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    path, prompts = tmp_path / "out.jsonl", [FilePrompt("Hi", "line 1", id="é")]
    whole = '{"index": 0, "prompt": "Hi", "completion": "a", "id": "é", "models": {"draft": "b"}}\n'.encode()
    for size in range(len(whole) - 1):
        path.write_bytes(whole[:size])
        with open_answers(path, prompts) as answers:
            answers.add({0: {"completion": "a", "models": {"draft": "b"}}})
        assert path.read_bytes() == whole


def test_an_output_torn_at_any_byte_resumes(tmp_path, prompts, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    path, first = tmp_path / "out.jsonl", STORED.index(b"\n")
    for size in range(len(STORED) + 1):
        path.write_bytes(STORED[:size])
        with open_answers(path, prompts) as answers:
            assert len(answers.done) == (size >= first) + (size >= len(STORED) - 1)
            answers.add({i: fields for i, fields in STORED_ANSWERS.items() if i not in answers.done})
        assert path.read_bytes() == STORED


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (b"my notes", "line 1 is not an answer"),
        (b'{"prompt": "Hi"}\n', "line 1 is not an answer"),
        (b"\x89PNG\xff\x00", "line 1 is not an answer"),
        (STORED + b"my notes", "line 3 is not an answer"),
        (STORED[:30] + b"\n" + STORED, "line 1 is not an answer"),
        (STORED.replace(b"brief", b"kind") + b'{"ind', "line 2 belongs to other input"),
        (STORED.replace(b'"index": 2', b'"index": 9'), "line 1 belongs to other input"),
        (b'{"index": 0, "prompt": "Other", "completion": "torn', "line 1 is not an answer"),
    ],
    ids=range(8),
)
def test_any_other_file_is_refused_and_left_alone(generate, no_weights, tmp_path, before, cause):
    (tmp_path / "out.jsonl").write_bytes(before)
    assert_refused(generate(*flags(tmp_path)), cause)
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_runs_cannot_share_an_output(generate, no_weights, tmp_path, prompts):
    with open_answers(tmp_path / "out.jsonl", prompts):
        assert_refused(generate(*flags(tmp_path)), "another run is writing")


def test_an_over_long_prompt_costs_only_its_own_answer(generate, tmp_path, want):
    code, _, err = generate(*flags(tmp_path, [*CONTENTS[:2], "x " * 4000, *CONTENTS[3:]]))
    assert (code, stored(tmp_path)) == (1, want[:2] + want[3:])
    first, *_, last = err.splitlines()
    assert "line 3 is too long" in first and "1 of 5 prompts went unanswered" in last


@pytest.mark.parametrize(
    ("fault", "cause"), [(torch.OutOfMemoryError, "out of memory"), (IndexError, "IndexError: planted")]
)
def test_a_prompt_that_raises_costs_only_its_own_answer(generate, monkeypatch, tmp_path, want, fault, cause):
    make_room = Method.make_room

    def cramped(self, length, max_length):
        if length > 200:
            raise fault("planted")
        make_room(self, length, max_length)

    monkeypatch.setattr(Method, "make_room", cramped)
    code, _, err = generate(*flags(tmp_path, [*CONTENTS[:2], "x " * 200, *CONTENTS[3:]]))
    assert (code, stored(tmp_path)) == (1, want[:2] + want[3:])
    assert f"line 3: {cause}" in err.splitlines()[-1]


@pytest.fixture
def teams(monkeypatch):
    store, ranks = dist.HashStore(), iter(range(3))
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(store, next(ranks), 3)]))
    return [work_queue.WorkQueue() for _ in range(3)]


def test_a_team_takes_each_batch_once(teams):
    def follow(member):
        assert member.plan() == "plan"
        for batch in member.take():
            member.send(batch)
        member.leave()

    threads = [threading.Thread(target=follow, args=[member]) for member in teams[1:]]
    for thread in threads:
        thread.start()
    teams[0].publish("plan", list(range(50)))
    assert sorted(teams[0].receive(to_the_end=True)) == list(range(50))
    for thread in threads:
        thread.join()


def test_a_team_waits_for_no_process_that_failed_or_vanished(teams, monkeypatch):
    leader, failing, _ = teams
    leader.publish("plan", ["a", "b"])
    failing.send(next(failing.take()))
    failing.leave("no disk")
    results = leader.receive(to_the_end=True)
    assert next(results) == "a"
    with pytest.raises(RuntimeError, match="process 1 failed: no disk"):
        next(results)
    monkeypatch.setattr(work_queue, "PATIENCE", 0)
    with pytest.raises(RuntimeError, match="run again to resume"):
        next(leader.receive(to_the_end=True))
    leader.close()
    assert failing.plan() is None and list(failing.take()) == []


# The command, where each process notes the prompts that it takes, and waits until the other has one too.
WATCHED = """
import os, pathlib, sys, time
from poebridge_fast.cli import main
from poebridge_fast.batch.work_queue import WorkQueue

def take(queue, real=WorkQueue.take, folder=pathlib.Path(__file__).parent):
    for item in real(queue):
        with open(folder / f"took{os.environ['RANK']}", "a") as file:
            print(item[0], file=file)
        while len(list(folder.glob("took*"))) < 2:
            time.sleep(0.05)
        yield item

WorkQueue.take = take
sys.exit(main.main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("machines", [1, 2])
def test_two_processes_finish_what_one_began(generate, tmp_path, machines):
    contents = [*CONTENTS, *(f"Prompt {'!' * i}" for i in range(7))]
    generate(*flags(tmp_path, contents[:3]))
    os.truncate(tmp_path / "out.jsonl", (tmp_path / "out.jsonl").stat().st_size - 4)
    (tmp_path / "watched.py").write_text(WATCHED)
    (tmp_path / "second").mkdir()  # the second machine has neither file
    argv = [*flags(tmp_path, contents), "--input", "in.jsonl", "--output", "out.jsonl", "--batch-size", "2"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [
        sys.executable, "-m", "torch.distributed.run", f"--nnodes={machines}",
        f"--nproc-per-node={2 // machines}", "--master-addr=127.0.0.1", f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]  # fmt: skip
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    jobs = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", tmp_path / "watched.py", "generate", *argv],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path},
        )
        for node, folder in enumerate([tmp_path, tmp_path / "second"][:machines])
    ]
    try:
        assert [job.wait(300) for job in jobs] == [0] * machines
    finally:
        for job in jobs:
            job.terminate()
    assert sorted(stored(tmp_path), key=lambda answer: answer["index"]) == records(contents)
    taken = [int(index) for rank in (0, 1) for index in (tmp_path / f"took{rank}").read_text().split()]
    assert sorted(taken) == list(range(2, 12)) and not list((tmp_path / "second").iterdir())
