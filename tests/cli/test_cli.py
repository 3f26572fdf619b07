"""`poebridge generate PROMPT`: its output, its choice of pair and settings, and how it fails."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from poebridge_fast import fast_generate, load_draft_model, presets
from poebridge_fast.answering.loaded_pair import LoadedPair
from poebridge_fast.chat.completion import Completion
from poebridge_fast.chat.form import Form
from poebridge_fast.chat.reply import Reply
from poebridge_fast.cli import downloads, placement
from poebridge_fast.cli.main import build_parser, main
from poebridge_fast.cli.streaming import Printer
from poebridge_fast.cli.terminal import printable
from poebridge_fast.engine.sequence import Delta
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.decoder.native_target import NativeTarget

from .. import hub, machines

ROOT = Path(__file__).parents[2]
DRAFT, TARGET = (str(ROOT / "tests/data/mini-pair" / role) for role in ("draft", "target"))
MINI = ["--draft", DRAFT, "--target", TARGET, "--device", "cpu", "--dtype", "float32"]
GREEDY = ["--temperature", "0", "--mixture-weight", "0", "--max-new-tokens", "6"]
COMMAND = [sys.executable, "-m", "poebridge_fast"]
STATISTICS = r"(\d+) tokens in [\d.]+ s \([\d.]+ tokens/s\), (\d+) rounds \(([\d.]+) tokens a round\)\n"


@pytest.fixture
def generate(capsys):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""

    def run(*argv):
        capsys.readouterr()
        code = main(["generate", *map(str, argv)])
        return code, *capsys.readouterr()

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


@pytest.fixture
def no_weights(monkeypatch):
    def fail(*_, **__):
        pytest.fail("weights were loaded")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", fail)


@pytest.fixture
def calls(monkeypatch):
    """For each prompt: what the engine gets, under the names of `fast_generate`'s arguments."""
    seen, make = [], LoadedPair.sequence

    def spy(pair, prompt, options, stream=0):
        sequence = make(pair, prompt, options, stream)
        seen.append(
            vars(options)
            | sequence.sampling._asdict()
            | {"model": pair.model, "draft_model": pair.draft, "tokenizer": pair.tokenizer}
            | {"input_ids": [sequence.prompt], "max_new_tokens": sequence.max_new_tokens}
            | {"seed": sequence.seed, "salt": sequence.salt}
            | {"min_new_tokens": sequence.penalties.min_new_tokens}
            | {"repetition_penalty": sequence.penalties.repetition}
        )
        return sequence

    monkeypatch.setattr(LoadedPair, "sequence", spy)
    return seen


def printed(completion, tokens):
    """Print these tokens as an answer, one a round."""
    printer = Printer(Reply(completion, Form(), len(tokens)))
    for count, token in enumerate(tokens, 1):
        if printer.reply.finish_reason is None:
            printer.add(Delta(None, [token], count == len(tokens), None, [], 0))


def force(monkeypatch, *answers):
    """Make the target give these tokens, in slots 0, 1 and so on."""
    score = NativeTarget.score

    def forced(self, state, ids, layout):
        logits = score(self, state, ids, layout)
        places = (state.new_tokens[:, None] + layout.depths()).expand(len(ids), -1)
        for row, answer, place in zip(logits, answers, places, strict=True):
            row.scatter_(1, torch.tensor(answer)[place.clamp(max=len(answer) - 1), None], 1e4)
        return logits

    monkeypatch.setattr(NativeTarget, "score", forced)


def chat_ids(tokenizer, content):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids


def greedy_answers(contents):
    """What transformers' own generate() says, under the settings of GREEDY."""
    model, tokenizer = load_with_tokenizer(TARGET, "cpu", "float32")
    answers = []
    for ids in (chat_ids(tokenizer, content) for content in contents):
        out = model.generate(ids, do_sample=False, max_new_tokens=6, repetition_penalty=1.0)
        answers.append(tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True))
    return answers


def edited_target(folder, file, **changes):
    target = shutil.copytree(TARGET, folder / "target")
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def assert_refused(result, cause):
    code, out, err = result
    assert code in (1, 2) and out == ""
    assert re.fullmatch(r"poebridge: error: [^\n]+\n", err), err
    assert cause in err


def test_greedy_text_is_that_of_generate(generate):
    code, out, err = generate("Hello", *MINI, *GREEDY)
    assert (code, out) == (0, printable(greedy_answers(["Hello"])[0]) + "\n")
    assert re.fullmatch("poebridge: " + STATISTICS, err)[1] == "6"


def test_a_masked_drafters_defaults_are_the_papers_whatever_the_targets_config(generate):
    model, tokenizer = load_with_tokenizer(TARGET, "cpu", "float32")
    ids = chat_ids(tokenizer, "Hello")
    want = fast_generate(
        model, ids, draft_model=load_draft_model(DRAFT, "cpu", "float32"), mixture_weight=0.3,
        n_parallel_samples=4,
        verify_window_size=32, max_lookahead=256, high_temperature=0.7, do_sample=True, temperature=0.2,
        top_p=0.95, top_k=0, repetition_penalty=1.0, seed=5, max_new_tokens=12, return_dict_in_generate=True,
    )  # fmt: skip
    _, out, err = generate("Hello", *MINI, "--seed", 5, "--max-new-tokens", 12)
    assert (
        out == printable(tokenizer.decode(want.sequences[0, ids.shape[1] :], skip_special_tokens=True)) + "\n"
    )
    stats = want.stats
    assert re.search(STATISTICS, err).groups() == (
        str(stats.new_tokens),
        str(stats.rounds),
        f"{stats.tokens_per_round:.2f}",
    )


@pytest.mark.parametrize(
    ("config", "flags", "wanted"),
    [
        ({"do_sample": False}, [], {"temperature": 0}),
        ({"temperature": 0.6, "top_k": 20, "top_p": None}, [], {"temperature": 0.6, "top_k": 20, "top_p": 1}),
        (
            {"repetition_penalty": 1.3, "top_k": -1},
            ["--top-p", 0.5],
            {"repetition_penalty": 1.3, "top_k": 0, "top_p": 0.5},
        ),
        ({"do_sample": False, "temperature": 0.6}, ["--top-p", 0.9], {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": None}, ["--top-k", -1], {"temperature": 1, "top_k": 0}),
        ({"temperature": 0}, ["--min-p", 0.1], {"temperature": 1, "min_p": 0.1}),
        ({"do_sample": False}, ["--top-p", 0.9, "--temperature", 0], {"temperature": 0}),
        ({"do_sample": False}, ["--repetition-penalty", 1.2, "--seed", 1], {"temperature": 0}),
        ({"do_sample": False, "top_k": None}, ["--temperature", 2], {"temperature": 2, "top_k": 50}),
    ],
    ids=str,
)
def test_with_an_exact_drafter_the_targets_config_decides(generate, calls, tmp_path, config, flags, wanted):
    target = edited_target(
        tmp_path, "generation_config.json", **{"do_sample": True, "max_new_tokens": 2} | config
    )
    assert generate("Hello", *MINI, "--draft", TARGET, "--target", target, *flags)[0] == 0
    assert (wanted | {"max_new_tokens": 2}).items() <= calls[0].items()


def test_every_flag_arrives(generate, calls):
    given = dict(
        mixture_weight=0.5, n_parallel_samples=3, verify_window_size="auto", max_lookahead=9, seed=0,
        high_temperature=0.0, n_low_temp_samples=2, kv_window=0, selection="logit_gap", backend="torch",
        attention="sdpa", max_new_tokens=3, min_new_tokens=2, temperature=0.9, top_p=0.5, top_k=7,
        min_p=0.1, repetition_penalty=1.2,
    )  # fmt: skip
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    others = ["--no-anneal-temp", "--no-chat-template", "--draft-dtype", "float16"]
    assert generate("Hello", *MINI, *flags, *others)[0] == 0
    (asked,) = calls
    assert {name: asked[name] for name in given} == given and asked["anneal_temp"] is False
    assert (asked["model"].dtype, asked["draft_model"].dtype) == (torch.float32, torch.float16)
    assert asked["tokenizer"].decode(asked["input_ids"][0]) == "Hello"


def test_a_target_with_no_chat_template_gets_the_prompt_as_it_is(generate, calls, tmp_path):
    target = edited_target(tmp_path, "tokenizer_config.json", chat_template=None)
    assert generate("Hello", *MINI, *GREEDY, "--target", target)[0] == 0
    assert calls[0]["tokenizer"].decode(calls[0]["input_ids"][0]) == "Hello"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "PROMPT"),
        ([""], "the prompt is empty"),
        ([" \n"], "the prompt is empty"),
        (["caf\udce9"], "not valid Unicode"),
        (["two", "words"], "unrecognized arguments: words"),
        (["x", "--mixture", "0.5"], "--mixture"),
        (["x", "--mixture-weight", "1.5"], "--mixture-weight must be between 0 and 1"),
        (["x", "--temperature", "nan"], "--temperature must be finite"),
        (["x", "--top-p", "-1"], "--top-p"),
        (["x", "--top-k", "many"], "--top-k"),
        (["x", "--repetition-penalty", "0"], "--repetition-penalty"),
        (["x", "--n-parallel-samples", "100000"], "--n-parallel-samples"),
        (["x", "--verify-window-size", "wide"], "--verify-window-size"),
        (["x", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["x", "--max-new-tokens", "5000"], "4096 positions"),
        (["x " * 4000], "the prompt is too long"),
        (["x", "--dtype", "int8"], "--dtype"),
        (["x", "--device", "gpu"], "--device gpu is not a device"),
        (["x", "--draft-device", "cuda:99"], "--draft-device cuda:99 does not exist"),
        (["x", "--target", "/no/such/folder"], "/no/such/folder"),
        (["x", "--draft", "/no/such/folder"], "/no/such/folder"),
        (["x", "--draft", TARGET, "--target", DRAFT], "swapped"),
        (["x", "--input", "a", "--output", "b"], "either"),
        (["--input", "a"], "--output"),
        (["x", "--stop", ""], "--stop is empty"),
        (["x", "--chat-template-kwargs", "thinking=off"], "is not a JSON object"),
        (["x", "--chat-template-kwargs", '{"tokenize": true}'], "does not suit"),
        (["x", "--system-prompt", "y", "--no-chat-template"], "a system prompt, but no chat template"),
        (["x", "--prompt-field", "a"], "--prompt-field needs --input"),
        (["x", "--batch-size", "2"], "--batch-size needs --input"),
        (["--input", "a", "--output", "b", "--batch-size", "0"], "--batch-size"),
        (["--input", "a", "--output", "b", "--trace"], "--trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_line_before_any_weights_load(generate, no_weights, argv, cause):
    assert_refused(generate(*MINI, *argv), cause)


def test_half_a_pair_is_refused(generate):
    assert_refused(generate("x", "--draft", TARGET), "--draft needs --target")


def test_a_truncated_checkpoint_is_one_line(generate, tmp_path):
    target = shutil.copytree(TARGET, tmp_path / "target")
    os.truncate(target / "model.safetensors", 5000)
    assert_refused(generate("x", *MINI, "--target", target), "truncated")


@pytest.mark.parametrize(
    ("fault", "code", "err"),
    [
        (KeyboardInterrupt(), 130, ""),
        (BrokenPipeError(), 141, ""),
        (RuntimeError("one\n  two \x1b[2J"), 1, "poebridge: error: one two \\x1b[2J\n"),
        (KeyError("odd"), 1, "poebridge: error: KeyError: 'odd' (PYTHONDEVMODE=1 shows the traceback)\n"),
    ],
)
def test_faults_end_without_a_traceback(generate, monkeypatch, fault, code, err):
    def fail(*_):
        raise fault

    monkeypatch.setattr(placement, "place", fail)
    assert generate("x", *MINI) == (code, "", err)


def test_a_warning_is_one_line(generate, monkeypatch):
    monkeypatch.setattr(downloads, "notice", lambda _: warnings.warn("one\ntwo", stacklevel=1))
    code, _, err = generate("x", *MINI, *GREEDY)
    assert (code, err.splitlines()[:-1]) == (0, ["poebridge: warning: one two"])


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é你"), ("ascii", "\\xe9\\u4f60")])
def test_streamed_text_is_never_a_terminal_code(monkeypatch, encoding, accent):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding, newline=""))
    tokens = tokenizer("[red]a \x1b]0;b\x07\r\x9b\u202e\té你\nz$").input_ids
    printed(Completion(tokenizer, end_ids=tokenizer("$").input_ids), tokens)
    assert out.buffer.getvalue().decode() == f"[red]a \\x1b]0;b\\x07\\r\\x9b\\u202e\t{accent}\nz"


@pytest.mark.parametrize(
    ("free_gb", "flags", "seat", "want"),
    [
        ([], [], (0, 1), (presets.SMOL, "cpu", "cpu")),
        ([24], [], (0, 1), (presets.SMOL, "cuda:0", "cuda:0")),
        ([40], [], (0, 1), (presets.PAPER, "cuda:0", "cuda:0")),
        ([20, 80], [], (0, 1), (presets.PAPER, "cuda:1", "cuda:1")),
        ([24, 24], [], (0, 1), (presets.PAPER, "cuda:1", "cuda:0")),
        ([24, 8], [], (0, 1), (presets.SMOL, "cuda:0", "cuda:0")),
        ([40], ["--dtype", "float32"], (0, 1), (presets.SMOL, "cuda:0", "cuda:0")),
        ([80], ["--device", "cpu"], (0, 1), (presets.SMOL, "cpu", "cpu")),
        ([80, 80], ["--draft-device", "cuda:1"], (0, 1), (presets.PAPER, "cuda:1", "cuda:0")),
        ([80, 80], ["--device", "cuda"], (1, 2), (presets.PAPER, "cuda:1", "cuda:1")),
        ([24, 24], [], (1, 2), (presets.SMOL, "cuda:1", "cuda:1")),
        ([24] * 4, [], (1, 2), (presets.PAPER, "cuda:3", "cuda:1")),
        ([28], ["--draft-quantize", "fp8"], (0, 1), (presets.PAPER, "cuda:0", "cuda:0")),
    ],
)
def test_the_default_pair_is_the_papers_where_it_fits(monkeypatch, free_gb, flags, seat, want):
    machines.with_gpus(monkeypatch, free_gb)
    draft, target = placement.place(build_parser().parse_args(["generate", "x", *flags]), None, *seat)
    assert ((draft.name, target.name), draft.device, target.device) == want


def test_the_download_is_announced_only_as_far_as_it_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "try_to_load_from_cache", lambda *_: None)
    assert downloads.notice(presets.PAPER) == f"downloading about 30 GB: {' and '.join(presets.PAPER)}"
    assert downloads.notice([DRAFT, "toy"]) is None
    monkeypatch.setattr(downloads, "try_to_load_from_cache", lambda _, file: str(tmp_path / file))
    for number, wanted in ((1, f"downloading about 2.4 GB: {presets.SMOL[1]}"), (2, None)):
        with open(tmp_path / f"model-0000{number}-of-00002.safetensors", "wb") as shard:
            shard.truncate(10**9)  # a sparse file
        assert downloads.notice(["none", presets.SMOL[1]]) == wanted


@pytest.mark.parametrize("names", [presets.SMALL, ("roberta-base", "gpt2")])
def test_the_small_pair_has_its_own_settings(names):
    settings = presets.settings(*names)
    assert (settings["max_lookahead"], settings["temperature"]) == (8, 0.5)


@pytest.mark.slow
@pytest.mark.download
def test_roberta_drafts_what_gpt2_says(generate):
    draft, target = map(hub.require, presets.SMALL)
    flags = ["--draft", draft, "--target", target, "--device", "cpu", *GREEDY, "--max-new-tokens", 3]
    code, out, err = generate("One, two, three,", *flags)
    assert (code, out) == (0, " four, five\n") and re.fullmatch(f"poebridge: {STATISTICS}", err)


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("flags", [[], ["--quantize", "int4"]], ids=str)
def test_the_default_pair_on_a_cpu_answers_a_question(generate, flags):
    for name in presets.SMOL:
        hub.require(name)
    code, out, err = generate("What is the capital of France?", "--device", "cpu", "--temperature", 0, *flags)
    assert code == 0 and "Paris" in out
    assert re.fullmatch(
        f"poebridge: using HuggingFaceTB/SmolLM2-135M-Instruct with .*\npoebridge: {STATISTICS}", err
    )


@pytest.mark.slow
def test_help_bad_flags_and_bad_files_do_not_wait_for_torch():
    script = (
        "import sys; from poebridge_fast.cli.main import main;"
        "codes = main(['generate', '--help']), main(['generate', 'x', '--top-p', '2']),"
        "main(['generate', '--input', 'pyproject.toml', '--output', '-', '--prompt-field', 'absent']);"
        "assert codes == (0, 1, 1) and not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "code"), [("close", 141), ("interrupt", 130)])
def test_a_real_process_ends_quietly(how, code):
    endless = ["--min-new-tokens", "3000", "--max-new-tokens", "3000", "--max-lookahead", "8", "--seed", "0"]
    with subprocess.Popen(
        [*COMMAND, "generate", "x", *MINI, *endless, *(["--trace"] if how == "close" else [])],
        cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:  # fmt: skip
        assert process.stdout.read(1)
        process.stdout.close() if how == "close" else process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", code)
