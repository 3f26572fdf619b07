"""`poebridge generate --trace`."""

import io
import re

import pytest
import transformers
from rich.console import Console
from rich.style import Style
from rich.text import Text

from poebridge_fast import Candidate, Round, toy
from poebridge_fast.cli import trace_view
from poebridge_fast.cli.main import main
from poebridge_fast.cli.trace_view import TraceView

from . import test_cli
from .test_cli import MINI, TARGET

generate = test_cli.generate


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TARGET)


@pytest.fixture
def candidate(tokenizer):
    def make(kept, rest="", correction=None, temperature=0.2, weight=1.0):
        kept, rest = tokenizer(kept).input_ids, tokenizer(rest).input_ids
        token = None if correction is None else tokenizer(correction).input_ids[0]
        return Candidate(temperature, kept + rest, len(kept), token, 0.0, weight)

    return make


@pytest.fixture
def show(tokenizer):
    def run(*rounds, encoding="utf-8", screen=False, **options):
        file = io.TextIOWrapper(io.BytesIO(), encoding, newline="")
        colours = "256" if screen else None
        console = Console(file=file, force_terminal=screen, color_system=colours, _environ={}, **options)
        view = TraceView(tokenizer, tokenizer("Sum:").input_ids, console)
        for record in rounds:
            view(record)
        return file.buffer.getvalue().decode()

    return run


def alone(candidate, index=1):
    return Round(index, 0, 0, [candidate], 1.0, 0, candidate.kept + (candidate.correction is not None))


@pytest.fixture
def three(candidate):
    candidates = [
        candidate("12", "-7=5", "+", 0.2, 0.25),
        candidate("12+7=19", temperature=0.45, weight=0.75),
        candidate("", "9+7", "1", 0.7, 0.0),
    ]
    return Round(0, 0, 4, candidates, 1.6, 1, 7)


def test_everything_can_be_read_without_colour(show, three):
    assert show(three).splitlines() == [
        "  temp  weight  kept  kept[rejected→correction]discarded   > winner",
        "",
        "round 1: 7 new tokens (11 in all), effective sample size 1.60 of 3",
        "  0.20   0.250     2  12[-→+]7=5",
        "> 0.45   0.750     7  12+7=19",
        "  0.70   0.000     0  [9→1]+7",
    ]


def test_colour_marks_each_part_and_changes_no_text(show, three):
    lines = Text.from_ansi(show(three, screen=True, width=80)).split()
    assert [line.plain.rstrip() for line in lines] == show(three).splitlines()

    def colour(row, part):
        style = lines[row].get_style_at_offset(Console(), lines[row].plain.rindex(part))
        return style.color.get_truecolor()

    parts = {(3, "12"): trace_view.KEPT[0], (3, "[-"): trace_view.REJECTED, (3, "+"): trace_view.CORRECTION}
    for place, style in (parts | {(3, "7=5"): trace_view.DISCARDED, (4, ">"): trace_view.WINNER}).items():
        assert colour(*place) == Style.parse(style).color.get_truecolor()


def test_no_color_is_obeyed_on_a_terminal(tokenizer, three, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm-256color"}.items():
        monkeypatch.setenv(name, value)
    TraceView(tokenizer, [])(three)
    assert set(re.findall(r"\x1b\[([\d;]*)m", capsys.readouterr().out)) == {"0", "1"}  # bold is no colour


@pytest.mark.parametrize("screen", [False, True])
def test_generated_text_is_never_markup_or_a_terminal_code(show, candidate, screen):
    shown = show(alone(candidate("[red]:smile:[/]\x1b[2J\n", "\r\x07\x9b", "\x1b")), screen=screen, width=100)
    line = re.sub(r"\x1b\[[\d;]*m", "", shown).splitlines()[-1].rstrip()
    assert line.endswith(r"  [red]:smile:[/]\x1b[2J\n[\r→\x1b]\x07\x9b")


@pytest.mark.parametrize(("encoding", "text"), [("utf-8", "你é"), ("ascii", "\\u4f60\\xe9")])
def test_a_character_that_spans_tokens_or_rounds_is_shown_whole(show, tokenizer, encoding, text):
    ids = tokenizer("你é").input_ids
    whole, first, second = (
        alone(Candidate(0.2, part, len(part), None, 0, 1)) for part in (ids, ids[:2], ids[2:])
    )
    assert show(whole, encoding=encoding).endswith(f"  {text}\n")
    assert show(first, second, encoding=encoding).endswith(f"  {text}\n")


def test_a_narrow_screen_cuts_only_what_was_discarded(show, candidate):
    record = alone(candidate("1234567890" * 5, "x" + "y" * 50, "z"))
    lines = Text.from_ansi(show(record, screen=True, width=60)).plain.splitlines()[2:]
    assert max(map(len, lines)) <= 60
    assert "".join(line[22:].rstrip() for line in lines) == "1234567890" * 5 + "[x→z]..."
    assert show(record, width=60).endswith("[x→z]" + "y" * 50 + "\n")


def test_the_command_shows_every_round_and_then_the_same_answer(generate, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    argv = ["Hello", *MINI, "--seed", 1, "--max-new-tokens", 8]
    code, out, err = generate(*argv, "--trace")
    assert code == 0 and "\x1b" not in out and out.endswith("\n\n" + generate(*argv)[1])
    rounds = re.findall(r"round \d+: (\d+) new tokens.*\n((?:[ >] \d.*\n){4})", out)
    assert f"{sum(int(tokens) for tokens, _ in rounds)} tokens in" in err and f" {len(rounds)} rounds" in err
    for _, block in rounds:
        lines = block.split("\n")[:-1]
        assert [line[2:6] for line in lines] == ["0.20", "0.37", "0.53", "0.70"]
        assert [line[0] for line in lines].count(">") == 1


def test_a_trace_on_a_tree_shows_each_walk_and_its_last_draw(capsys):
    assert (
        main(
            [
                "generate",
                toy.EXAMPLE,
                "--draft",
                "toy",
                "--target",
                "toy",
                "--seed",
                "0",
                "--tree-size",
                "64",
                "--trace",
            ]
        )
        == 0
    )
    out = capsys.readouterr().out
    winners = [line[len("> 0.20   0.250     4  ") :] for line in out.splitlines() if line.startswith("> ")]
    told = "".join(re.sub(r"\[→(.*)\]$", r"\1", line) for line in winners)
    assert told.removesuffix("<|im_end|>") == out.splitlines()[-1] and "\\boxed{8}" in told
    assert "last draw" in out.splitlines()[0] and "rejected" not in out
