"""A record's answer depends on no other record, and a resumed file goes on as it began or not at all."""

import errno
import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from poebridge_fast.answering import loaded_pair
from poebridge_fast.engine.engine import Engine

from ..batch import test_prompting
from ..cli import test_cli
from ..cli.test_cli import DRAFT, GREEDY, MINI, TARGET, assert_refused, edited_target, greedy_answers
from .test_reading import lines

generate, calls, answer = test_cli.generate, test_cli.calls, test_prompting.answer

EXACT = ["--draft", TARGET, "--seed", 3]
MIXED = [
    {"prompt": "Hi", "max_tokens": 14, "temperature": 1.5},
    {"prompt": "Hi", "max_tokens": 14, "temperature": 1.5},
    {"prompt": "A longer one, to be read in pieces", "max_tokens": 2, "temperature": 0},
    {"turns": ["One", "Two"], "max_tokens": 5, "temperature": 0.9, "top_k": 4},
    {
        "prompt": "Hello",
        "max_tokens": 9,
        "temperature": 2,
        "top_p": 0.7,
        "repetition_penalty": 1.4,
        "stop": "e",
    },
    {"prompt": "Bye", "max_tokens": 3, "temperature": 1, "top_k": -1},
]
ABC = [{"prompt": text} for text in "abc"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.mark.parametrize("more", [[], ["--tree-size", 5, "--backend", "torch"]], ids=str)
def test_with_a_seed_an_answer_is_the_same_at_any_batch_size_and_after_a_resume(answer, output, more):
    code, wanted, _ = answer(MIXED, *EXACT, *more, "--batch-size", 1)
    assert code == 0 and [each["index"] for each in wanted] == list(range(6))
    assert wanted[0]["completion"] != wanted[1]["completion"]
    for size in (2, 8):
        output.unlink()
        assert answer(MIXED, *EXACT, *more, "--batch-size", size)[1] == wanted
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[::3]))
    assert sorted(answer(MIXED, "--draft", TARGET, "--batch-size", 3)[1], key=lambda a: a["index"]) == wanted


def test_records_that_need_generates_own_calls_are_answered_too(answer, tmp_path):
    target = edited_target(tmp_path, "generation_config.json", begin_suppress_tokens=list(range(60, 304)))
    code, found, _ = answer(ABC, *GREEDY, "--target", target)
    assert code == 0 and all(a["completion"][0] <= "\\" for a in found)


@pytest.mark.parametrize("more", [[], EXACT], ids=["windows", "tree"])
def test_a_nan_fails_only_its_own_record(generate, monkeypatch, tmp_path, output, more):
    load = loaded_pair.load_with_tokenizer

    def poisoned(*args, **options):
        model, tokenizer = load(*args, **options)
        model.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("~")] = math.nan
        return model, tokenizer

    monkeypatch.setattr(loaded_pair, "load_with_tokenizer", poisoned)
    (tmp_path / "in.txt").write_text("a\n~\nb\nc\n")
    code, _, err = generate(
        "--input", tmp_path / "in.txt", "--output", output, *MINI, *GREEDY, *more, "--batch-size", 2
    )
    assert (
        code == 1
        and "1 of 4 prompts went unanswered" in err
        and "line 2: the target's logits hold NaN" in err
    )
    assert [json.loads(line)["completion"] for line in output.read_bytes().splitlines()] == greedy_answers(
        "abc"
    )


def test_an_interruption_keeps_the_answers_that_waited_for_their_turn(answer, monkeypatch):
    step, steps = Engine.step, iter(range(4, -1, -1))

    def interrupted(*args):
        if not next(steps):
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(Engine, "step", interrupted)
    records = [{"prompt": "a", "min_tokens": 200, "max_tokens": 200}, {"prompt": "b", "max_tokens": 1}]
    code, found, _ = answer(records)
    assert (code, [each["index"] for each in found]) == (130, [1])


def changed_weights(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][-1] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("records", [ABC[:1], ABC], ids=["all done", "some left"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-new-tokens", 2], "max_new_tokens was 6 and is now 2"),
        (["--system-prompt", "t"], 'system_prompt was "s" and is now "t"'),
        (["--seed", 0], "seed was unset and is now 0"),
        (["--quantize", "int8"], 'quantize was unset and is now "int8"'),
        (["--dtype", "bfloat16"], 'dtype was "float32"'),
        ([], "have changed"),
    ],
    ids=str,
)
def test_a_resume_that_is_told_otherwise_is_refused(
    answer, generate, tmp_path, output, records, flags, cause
):
    target = shutil.copytree(TARGET, tmp_path / "target")
    answer(ABC[:1], *GREEDY, "--system-prompt", "s", "--target", target)
    output.write_bytes(before := output.read_bytes() + b'{"index": 1, "pro' * (len(records) > 1))
    (tmp_path / "in.jsonl").write_text(lines(*records))
    if not flags:
        changed_weights(target)
    assert_refused(generate("--input", tmp_path / "in.jsonl", "--output", output, *flags), cause)
    assert output.read_bytes() == before


@pytest.mark.parametrize(
    "first", [{"prompt": "a"}, {"prompt": "a", "temperature": 1, "max_tokens": 3}], ids=str
)
def test_a_resume_overrides_the_records_with_the_flags_that_it_began_with(answer, output, first):
    records = [first, {"prompt": "b", "temperature": 1.5, "max_tokens": 9, "stop": "x"}, {"prompt": "c"}]
    _, wanted, _ = answer(records, *EXACT, "--temperature", 0, "--max-new-tokens", 3, "--stop", "y")
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    assert answer(records, "--draft", TARGET, "--min-new-tokens", 0)[0] == 0
    assert [a["completion"] for a in answer(records, "--draft", TARGET)[1]] == [
        a["completion"] for a in wanted
    ]


def test_a_resume_may_name_a_default_but_not_override_records_with_it(answer):
    records = [{"prompt": "a", "max_tokens": 2}, {"prompt": "b", "max_tokens": 2, "temperature": 1}]
    answer(records[:1])
    assert answer(records, "--temperature", 0.2)[0] == 1
    assert answer(records, "--top-p", 0.95)[0] == 0


def test_a_model_is_known_by_its_content(answer, tmp_path):
    moved, other = (shutil.copytree(TARGET, tmp_path / name) for name in ("moved", "other"))
    changed_weights(other)
    answer(ABC[:1], *GREEDY)
    assert answer(ABC[:2], "--target", other)[0] == 1
    assert answer(ABC[:2], "--target", moved)[::2] == (0, [])


def test_an_edit_of_an_answered_records_settings_is_refused(answer):
    answer([{"prompt": "a", "max_tokens": 2}])
    assert answer([{"prompt": "a", "max_tokens": 3}])[0] == 1


def test_a_file_of_the_last_release_resumes_with_its_own_settings(generate, calls, tmp_path, output):
    """It has that release's defaults, no digests, and two runs that differed. Never edit its fields."""
    settings = {
        "mixture_weight": 0.0, "verify_window_size": 3, "tree_size": 4, "n_parallel_samples": 4,
        "max_lookahead": 256,
        "high_temperature": 0.7, "n_low_temp_samples": 1, "anneal_temp": True, "selection": "resample",
        "backend": "auto", "attention": "auto", "reuse_prefix": False, "chat_template": True,
        "max_new_tokens": 4,
        "temperature": 0.2, "top_p": 0.95, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0,
        "draft_dtype": "float32", "dtype": "float32",
    }  # fmt: skip
    made = {"completion": "x", "finish_reason": "length", "models": {"draft": TARGET, "target": TARGET}}
    earlier = [{"index": 0, **ABC[0], **made, "settings": settings | {"top_p": 0.5}}]
    output.write_text(before := lines(*earlier, {"index": 1, **ABC[1], **made, "settings": settings}))
    (tmp_path / "in.jsonl").write_text(lines(*ABC))
    files = ["--input", tmp_path / "in.jsonl", "--output", output, "--device", "cpu"]
    assert_refused(generate(*files, "--draft", DRAFT, "--target", TARGET), f"draft was {TARGET}")
    assert generate(*files)[0] == 0 and output.read_text().startswith(before)
    assert json.loads(output.read_text().removeprefix(before))["settings"] == settings
    assert all(p.dtype == torch.float32 for p in calls[0]["draft_model"].parameters())

    # Where every answered record had a temperature of its own, the default is still that release's.
    output.write_text(lines({"index": 0, **ABC[0], **made, "settings": settings | {"temperature": 1.0}}))
    (tmp_path / "in.jsonl").write_text(lines(ABC[0] | {"temperature": 1.0}, ABC[1]))
    assert generate(*files)[0] == 0 and calls[-1]["temperature"] == 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "field",
    [{"n": 3}, {"seed": 1.5}, {"stop_token_ids": "x"}, {"options": {"top_p": 7}}, {"tool_choice": "any"}],
    ids=str,
)
def test_a_field_that_the_last_release_passed_over_stops_only_an_unanswered_record(
    answer, generate, tmp_path, output, field
):
    (first,) = answer([ABC[0] | {"max_tokens": 2}])[1]
    output.write_text(lines({name: x for name, x in first.items() if name != "format"}))
    records = [ABC[0] | {"max_tokens": 2} | field, ABC[1]]
    code, found, _ = answer(records)
    assert (code, len(found)) == (0, 2)
    (tmp_path / "in.jsonl").write_text(lines(*records, ABC[2] | field))
    assert_refused(generate("--input", tmp_path / "in.jsonl", "--output", output), "line 3")


def test_a_value_that_only_the_last_release_took_becomes_no_default(answer, output):
    (first,) = answer(ABC[:1], "--max-new-tokens", 2)[1]
    usual, odd = first["settings"], {"repetition_penalty": 200}
    output.write_text(
        lines({name: x for name, x in first.items() if name != "format"} | {"settings": usual | odd})
    )
    code, found, _ = answer([ABC[0] | odd, ABC[1]])
    assert (code, found[1]["settings"]) == (0, usual)


def test_a_full_disk_is_named_with_its_file(generate, monkeypatch, tmp_path, output):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "in.txt").write_text("a\n")
    code, _, err = generate("--input", tmp_path / "in.txt", "--output", output, *MINI, *GREEDY)
    assert code == 1 and err.endswith(f"error: {output}: {os.strerror(errno.ENOSPC)}\n")


def test_a_resumed_run_keeps_its_chat_template_and_refuses_another(answer, output, tmp_path):
    text = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"
    (file := tmp_path / "chat.jinja").write_text(text)
    (config := tmp_path / "config.json").write_text(json.dumps({"chat_template": text}))
    _, wanted, _ = answer(ABC, *GREEDY, "--chat-template", file)
    assert wanted[0]["prompt_tokens"] < 10
    for flags in ([], ["--chat-template", config]):
        output.write_text(lines(wanted[0]))
        code, found, _ = answer(ABC, *flags)
        assert code == 0 and [x["completion"] for x in found] == [x["completion"] for x in wanted]
    output.write_text(lines(wanted[0]))
    file.write_text(f"{text}\t")
    assert answer(ABC)[:2] == (1, wanted[:1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read"),
        ("", "does not hold"),
        ("{% for", "--chat-template"),
        ("chatml", "would leave out"),
    ],
)
def test_a_bad_chat_template_is_refused(generate, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "chat.jinja").write_text(text)
    assert_refused(generate("Hi", *MINI, "--chat-template", tmp_path / "chat.jinja"), cause)
