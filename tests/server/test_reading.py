"""A request's way to the engine: the defaults that it gets, and that slow ones hold up no others."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import pytest

from poebridge_fast import toy

from ..chat.test_structured import FORMAT
from .process import CHAT, PATIENCE, eventually, serving

SHORT = {"messages": CHAT["messages"], "max_tokens": 12}
# A schema takes until its folder has a file named "go".
PRELUDE = """
import pathlib, time
from poebridge_fast.answering.encoder import Encoder
from poebridge_fast.server import lifecycle
lifecycle.HEADER_SECONDS = 2
def shaped(encoder, encoded, shaped=Encoder.shaped, folder=pathlib.Path({folder!r})):
    while encoded.has_schemas and not (folder / "go").exists():
        (folder / "begun").touch()
        time.sleep(0.02)
    return shaped(encoder, encoded)
Encoder.shaped = shaped
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def greedy(folder):
    """Its target's config does not sample, but names a temperature at which answers differ."""
    config = Path(target := shutil.copytree(toy.TARGET, folder / "target"), "generation_config.json")
    changes = {"do_sample": False, "temperature": 5.0, "top_p": 1.0}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with serving("--target", target, prelude=PRELUDE.format(folder=str(folder))) as server:
        yield server


def texts(server, **fields):
    return [each["message"]["content"] for each in json.loads(server.ask(SHORT | fields).text)["choices"]]


def test_the_first_line_gives_the_defaults(server, greedy):
    assert "defaults: temperature 0.2, top_p 0.95, top_k 0," in server.log
    assert "defaults: greedy unless a request asks to sample, temperature 5, top_p 1," in greedy.log


def test_several_answers_or_a_sampling_setting_mean_sampling(greedy):
    (wanted,) = texts(greedy, temperature=0)
    assert texts(greedy) == [wanted] and texts(greedy, n=2, temperature=0) == [wanted] * 2
    assert len({wanted, *texts(greedy, n=3)}) == 4
    for fields in ({"top_p": 0.99}, {"top_k": 300}, {"min_p": 0.001}):
        assert texts(greedy, **fields) != [wanted]
    assert texts(greedy, seed=1) == texts(greedy, seed=1, temperature=5) != [wanted]


def test_schemas_hold_up_no_other_request(greedy, folder):
    with contextlib.ExitStack() as stack:
        body = SHORT | {"response_format": FORMAT}
        waiting = [stack.enter_context(contextlib.closing(greedy.open(body))) for _ in range(12)]
        eventually((folder / "begun").exists)
        for padding in ("", " " * 2**17):
            assert greedy.ask(SHORT | {"user": padding}).status == 200
        (folder / "go").touch()
        assert {each.getresponse().status for each in waiting} == {200}


@pytest.mark.parametrize("earlier", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_connection_that_never_ends_its_headers_is_closed(greedy, earlier):
    host, port = greedy.address.split(":")
    with socket.create_connection((host, port), PATIENCE) as connection:
        connection.sendall(earlier)
        while earlier and not connection.recv(4096).endswith(b"}"):
            pass
        connection.sendall(b"GET /health HTTP/1.1\r\n")

        def is_closed():
            try:
                connection.sendall(b"A: b\r\n")
            except ConnectionError:
                return True

        eventually(is_closed)


def test_a_request_may_outlast_the_limit_on_its_headers(greedy):
    host, port = greedy.address.split(":")
    body = json.dumps(SHORT).encode()
    with contextlib.closing(greedy.open(body[:1], **{"Content-Length": str(len(body))})) as slow:
        with socket.create_connection((host, port), PATIENCE) as silent:
            assert silent.recv(1) == b""
        slow.send(body[1:])
        assert slow.getresponse().status == 200
