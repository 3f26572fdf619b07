"""Ids to text and back under SentencePiece, where a token's text depends on its neighbours."""

import json
import random

import pytest
import transformers

from poebridge_fast.answering.encoder import Encoder
from poebridge_fast.answering.prompt import Prompt
from poebridge_fast.answering.settings import Settings
from poebridge_fast.chat.completion import Completion

from ..cli import test_cli
from ..cli.test_cli import MINI, TARGET, force
from ..factory import tiny_target

generate = test_cli.generate

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = ["<unk>", "<s>", "</s>", *BYTES, "▁", "▁shore", "▁and", "line", *"werothn"]


def ids(*tokens):
    return [TOKENS.index(token) for token in tokens]


def spelt(text):
    return [BYTES[byte] for byte in text.encode()]


@pytest.fixture(scope="module")
def llama():
    vocabulary = {token: i for i, token in enumerate(TOKENS)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True)


@pytest.fixture(scope="module")
def target(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_target(len(TOKENS), "llama")
    model.generation_config.eos_token_id = llama.eos_token_id
    model.save_pretrained(folder)
    llama.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("tokens", "want"),
    [
        (["▁shore"], " shore"),
        (["▁shore", "line", *spelt("\n"), "▁", "▁and", *spelt("\n"), "▁and"], " shoreline\n  and\n and"),
        (["<s>", "▁shore", *spelt("你"), "</s>", "▁and"], " shore你"),
        (["line", *spelt("\n"), *spelt("你")[:1]], "line\n\ufffd"),
    ],
    ids=["space", "lines", "special", "half-a-character"],
)
def test_a_stream_and_a_file_keep_every_space(generate, monkeypatch, target, tmp_path, tokens, want):
    force(monkeypatch, ids(*tokens, "</s>"))
    (tmp_path / "in.txt").write_text("we row to the")
    argv = [*MINI, "--target", target, "--max-new-tokens", 8, "--draft", target]
    assert generate("we row to the", *argv)[1] == want + "\n"
    assert (
        json.loads(generate("--input", tmp_path / "in.txt", "--output", "-", *argv)[1])["completion"] == want
    )


def test_a_new_message_does_not_begin_with_a_space(llama):
    completion = Completion(llama, [])
    for token in ids("▁shore", "▁and"):
        completion.add(token)
    assert completion.text == "shore and"


def test_a_stop_string_may_name_a_special_token(llama):
    completion = Completion(llama, [], ["<s>"])
    for token in ids("line", "<s>", "▁and"):
        completion.add(token)
    assert (completion.text, completion.stopped) == ("line", True)


@pytest.mark.parametrize(
    ("stops", "want"),
    [
        (["<s> and"], "line shore"),
        (["re<s>"], "line sho"),
        (["<s>line", "<"], "line shore and"),
        (["e<s> and</s>"], "line shor"),
        (["<s> shore", "s>"], "line"),
    ],
)
def test_a_stop_string_may_hold_special_tokens(llama, stops, want):
    completion, shown = Completion(llama, ids("</s>"), stops), 0
    for token in ids("line", "<s>", "▁shore", "<s>", "▁and", "</s>"):
        shown = max(shown, completion.settled())
        completion.add(token)
    assert (completion.text, completion.stopped) == (want, True) and shown <= len(want)


def test_a_prompt_gets_one_bos(target, llama):
    encoder = Encoder(target, Settings(max_new_tokens=1), chat_template=False)
    for text, count in [("we", 1), ("<s>we", 1), ("<s><s>we", 2)]:
        found = encoder(Prompt(text, "the prompt")).ids
        assert found[:count] == ids("<s>") * count and found.count(llama.bos_token_id) == count


def test_byte_pairs_read_as_they_do_all_at_once():
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(TARGET), random.Random(0)
    for _ in range(200):
        tokens, completion = rng.choices(range(len(tokenizer)), k=12), Completion(tokenizer, [], context=[40])
        for token in tokens:
            completion.add(token)
        completion.close()
        assert completion.text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stops", "want", "count"),
    [
        (["ore an"], " sh", 2),
        (["line", "d", "e and"], " shor", 2),
        (["dline"], " shore an", 3),
        (["we shore", "line!"], " shore andline", 3),  # one would begin in the prompt, and one never ends
    ],
)
def test_no_part_of_a_stop_string_is_streamed(llama, capsys, stops, want, count):
    completion = Completion(llama, [], stops, context=ids("w", "e"))
    test_cli.printed(completion, ids("▁shore", "▁and", "line"))
    assert (completion.text, completion.tokens, capsys.readouterr().out) == (want, count, want)
