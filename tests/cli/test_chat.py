"""`poebridge chat`: its history, its cache, and Ctrl-C."""

import io
import signal
from functools import partial

import pytest

from poebridge_fast.cli.main import main
from poebridge_fast.cli.terminal import printable
from poebridge_fast.host.batcher import Batcher

from ..batch.test_reading import assistant, user
from .test_cli import GREEDY, MINI, edited_target, greedy_answers


@pytest.fixture
def steps(monkeypatch):
    """Each round's delta. A test may set `steps.hook`, which is called before each."""

    class Seen(list):
        hook = None

    seen, step = Seen(), Batcher.step

    def watched(batcher):
        if seen.hook is not None:
            seen.hook()
        seen.extend(deltas := step(batcher))
        return deltas

    monkeypatch.setattr(Batcher, "step", watched)
    return seen


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(["chat", *MINI, *GREEDY, *map(str, flags)]), *capsys.readouterr()

    return run


def prompts(steps):
    return list({delta.sequence: (len(delta.sequence.prompt), delta.reused) for delta in steps}.values())


def test_each_turn_sees_the_history_and_reads_only_what_is_new(chat, steps):
    code, out, _ = chat("Hello\n\nTwo\\\nlines\n/clear\nHello\n/exit\nunread\n")
    (first,) = greedy_answers(["Hello"])
    (second,) = greedy_answers([[user("Hello"), assistant(first), user("Two\nlines")]])
    assert (code, out) == (0, printable(f"{first}\n{second}\n{first}\n"))
    (length, cold), (_, warm), (_, again) = prompts(steps)
    assert cold == 0 and warm >= length and again == length - 1


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN], ids=["shell", "background"])
def test_ctrl_c_ends_the_answer_but_not_the_chat_or_its_cache(chat, steps, handler, request):
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    steps.hook = lambda: len(steps) == 2 and signal.raise_signal(signal.SIGINT)
    code, _, err = chat("Hello\nMore\n", "--draft", "none", "--tree-size", 1)
    assert code == 0 and "interrupted; 3 tokens" in err and "budget; 6 tokens" in err
    (length, _), (_, reused) = prompts(steps)
    assert reused >= length and signal.getsignal(signal.SIGINT) is handler


def test_old_turns_make_room_and_a_message_that_cannot_fit_is_named(chat, steps, tmp_path):
    target = edited_target(tmp_path, "config.json", max_position_embeddings=200)
    code, _, err = chat("Hello there\n" * 6 + "word " * 200 + "\nHello\n", "--target", target)
    assert code == 0 and "oldest turns are forgotten" in err and "error: the message is too long" in err
    assert len(prompts(steps)) == 7 and max(prompts(steps))[0] <= 175


def test_a_model_without_a_template_is_refused(chat, tmp_path):
    code, _, err = chat("", "--target", edited_target(tmp_path, "tokenizer_config.json", chat_template=None))
    assert code == 1 and "has no chat template" in err
