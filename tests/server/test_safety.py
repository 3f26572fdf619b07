"""What the server refuses, and that nobody else suffers for it."""

import contextlib
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.hostile_schemas import TOO_LARGE
from poebridge_fast.cli.main import main

from ..chat.test_structured import FORMAT, TOOL
from .process import CHAT, ENDLESS, PATIENCE, eventually, openai, serving

SHORT = CHAT | {"max_tokens": 2}
SECRET = "zebra-crossing"


def message(content, role="user", **more):
    return {"messages": [{"role": role, "content": content} | more]}


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body, "strict": True}}}


BAD = [
    (b"", "not JSON"),
    (b'{"messages": "\xff"}', "not JSON"),
    (b"[]", "JSON object"),
    (b"[" * 100_000, "nested too deeply"),
    ({"messages": []}, '"messages" must'),
    (message(SECRET, "wizard"), '"role"'),
    (message(None), '"content"'),
    (message(f"{SECRET}\ud800"), "not valid Unicode"),
    (message([{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]), "image_url"),
    (message(SECRET, images=["abc"]), '"images"'),
    ({"n": 129}, '"n" must be between'),
    ({"n": 17}, "more answers than the queue holds"),
    ({"temperature": float("nan")}, '"temperature" must'),
    ({"temperature": 10**400}, "too large"),
    ({"top_p": "95%"}, '"top_p" must'),
    ({"num_predict": "1,000"}, '"num_predict" must'),
    ({"stop_token_ids": [416]}, '"stop_token_ids" has 416'),
    ({"thinking_budget": "1k"}, '"thinking_budget" must'),
    ({"ebnf": 'root ::= "a"'}, '"ebnf" is not supported'),
    ({"options": {"mirostat": 2}}, '"mirostat" is not supported'),
    ({"max_tokens": 0}, '"max_tokens" must'),
    ({"seed": 1.5}, '"seed" must'),
    ({"stream": "yes"}, '"stream" must'),
    ({"stop": ["a"] * 33}, '"stop" can have'),
    ({"top_logprobs": 2}, '"logprobs"'),
    ({"logprobs": True, "top_logprobs": 21}, '"top_logprobs" must'),
    ({"logprobs": True, "top_logprobs": 20, "n": 16, "max_tokens": 1900}, '"max_tokens" can be 1560'),
    ({"repetition_penalty": 1e-45}, '"repetition_penalty" must'),
    ({"logit_bias": {"416": 1}}, '"logit_bias" has 416'),
    ({"mixture_weight": 2}, "mixture_weight must"),
    ({"tree_size": 4}, "start the server with its flag"),
    ({"guided_grammar": "a"}, '"guided_grammar" is not supported'),
    ({"guided_regex": "(?=a)b"}, "look-around"),
    ({"guided_regex": "a" * 9000}, "limit of 8192 characters"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "keep one"),
    ({"guided_regex": "a", "tools": [TOOL]}, 'leave out "tools"'),
    ({"structured_outputs": {"grammar": "a"}}, '"structured_outputs" must'),
    ({"guided_choice": ["a", 1]}, '"guided_choice" must'),
    ({"echo": True}, '"echo" is not supported'),
    ({"best_of": 3}, '"best_of" is not supported'),
    ({"functions": [{"name": "f"}]}, '"functions" is not supported'),
    ({"reasoning_effort": "high"}, '"reasoning_effort"'),
    ({"chat_template": "{{ 1 }}"}, '"chat_template" is not supported'),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "only the template's variables"),
    ({"tools": [{"type": "web_search"}]}, '"tools" must'),
    (
        {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}},
        '"tool_choice" needs',
    ),
    (schema({"enum": ["x" * 2**18]}), "262144"),
    (schema(TOO_LARGE["chained links"]), "limit of 100 levels"),
    (schema(TOO_LARGE["optional properties"]), "limit of 1000 properties"),
    (schema(TOO_LARGE["a long const"]), "limit of 8192 characters"),
    (schema({"const": 1234567890123456789}), '"response_format", the schema cannot be enforced at #/const'),
    (schema({"$ref": "#"}), "cannot be enforced"),
    ({"response_format": FORMAT, "ignore_eos": True}, '"ignore_eos"'),
]


@pytest.mark.parametrize(("body", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_request_is_told_why_and_only_its_status_is_logged(server, body, cause):
    before = server.log
    response = server.ask(body if isinstance(body, bytes) else CHAT | body)
    assert response.status == 400 and cause in json.loads(response.text)["error"]["message"]
    assert re.fullmatch(
        r"poebridge: /v1/chat/completions: 400 in [\d.]+ s\n", server.log.removeprefix(before)
    )


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [416]}, {"prompt": [-1]}, {"prompt": ""}, {"suffix": "a"}, {"max_tokens": 0}],
    ids=str,
)
def test_a_bad_completion_is_refused(server, fields):
    assert server.ask({"prompt": "a"} | fields, "/v1/completions").status == 400


def test_odd_values_harm_no_running_answer(server):
    odd = [
        {"min_tokens": 10**30},
        {"top_k": 10**30, "top_p": 0},
        {"temperature": 1e308},
        {"temperature": 1e-308, "mixture_weight": 1},
        {"seed": 2**64 - 1},
    ]
    body = ENDLESS | {"seed": 0, "max_tokens": 300}
    alone = json.loads(server.ask(body).text)["choices"]
    with contextlib.closing(server.open(body)) as running:
        statuses = [server.ask(SHORT | each).status for each in odd]
        assert json.loads(running.getresponse().read())["choices"] == alone
    assert statuses == [200] * len(odd) and "error" not in server.log


def test_a_request_cannot_make_it_load_anything(server, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        for place in (url, file.as_uri()):
            assert server.ask(CHAT | schema({"$ref": place})).status == 400
        for name in (url, str(tmp_path)):
            response = server.ask(CHAT | {"model": name})
            assert (response.status, json.loads(response.text)["error"]["code"]) == (404, "model_not_found")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("words", [3000, 10**6])
def test_a_prompt_past_the_context_has_its_own_code(server, words):
    with pytest.raises(openai.BadRequestError) as caught:
        server.api.chat.completions.create(**CHAT | message("word " * words))
    assert caught.value.code == "context_length_exceeded"


def test_a_large_body_is_refused_whether_or_not_it_says_its_size(server):
    assert server.ask(b" " * (8 * 2**20 + 1)).status == 413
    assert server.ask(iter([b" " * 2**20] * 9)).status == 413


def test_web_pages_cannot_use_it(server):
    for origin in ("http://example.test", "null", "http://localhost:3000"):
        for response in (server.ask(SHORT, Origin=origin), server.ask(method="OPTIONS", Origin=origin)):
            assert response.status == 403 and response.getheader("Access-Control-Allow-Origin") is None
    rebound = ("example.test:8000", "localhost.example.test", "127.0.0.1.example.test", "[", "")
    assert {server.ask(path="/v1/models", Host=host).status for host in rebound} == {403}
    assert {server.ask(SHORT, Host=host).status for host in ("localhost:1", "[::1]:8000", "127.0.0.1")} == {
        200
    }


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_503_and_a_disconnect_frees_its_slots(server, stream):
    abandoned = server.metric("abandoned_sequences_total")
    with contextlib.closing(server.open(ENDLESS | {"n": 16, "stream": stream})):
        server.wait_for(running=4, waiting=12)
        response = server.ask(SHORT)
        assert (response.status, response.getheader("Retry-After")) == (503, "1")
    server.wait_for(running=0)
    eventually(lambda: server.metric("abandoned_sequences_total") == abandoned + 16)
    assert server.ask(SHORT).status == 200


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", ""], "needs --api-key"),
        (["--api-key", ""], "is empty"),
        (["--allow-origin", "*"], "is not one origin"),
        (["--max-context", "9999"], "passes the target's 2048 positions"),
    ],
)
def test_unsafe_flags_are_refused(capsys, monkeypatch, flags, cause):
    monkeypatch.delenv("POEBRIDGE_API_KEY", raising=False)
    assert main(["serve", "--target", "toy", "--port", "0", *flags]) == 1 and cause in capsys.readouterr().err


def test_a_port_in_use_is_refused_before_the_weights_load(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--target", "no/such-model", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on" in capsys.readouterr().err


def test_a_key_an_allowed_origin_and_sigterm():
    origin = "http://localhost:3000"
    with serving("--allow-origin", origin, "--grace", PATIENCE, key="k3y") as server:
        for path in ("/v1/models", "/metrics", "/nothing"):
            assert {server.ask(path=path, Authorization=x).status for x in ("", "Bearer k", "k3y", "é")} == {
                401
            }
        assert server.ask(path="/health", Authorization="").status == 200
        allowed = server.ask(SHORT, Origin=origin, Host="behind.a.balancer")
        assert (allowed.status, allowed.getheader("Access-Control-Allow-Origin")) == (200, origin)
        preflight = {"Authorization": "", "Origin": origin, "Access-Control-Request-Method": "POST"}
        assert server.ask(method="OPTIONS", **preflight).status == 200
        assert server.ask(SHORT, Origin="http://localhost:3001").status == 403

        running = server.open(ENDLESS | message(SECRET) | {"max_tokens": 1000})
        server.wait_for(running=1)
        server.process.terminate()
        assert json.loads(running.getresponse().read())["usage"]["completion_tokens"] == 1000
        assert server.process.wait(PATIENCE) == 0 and SECRET not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_what_outlasts_the_grace_ends_with_an_error(number, code):
    with serving("--grace", 0, "--batch-size", 1) as server:
        stream = server.api.chat.completions.create(**CHAT, stream=True, extra_body=ENDLESS)
        waiting = server.open(ENDLESS)
        server.wait_for(running=1, waiting=1)
        server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert waiting.getresponse().status == 503 and server.process.wait(PATIENCE) == code
        assert len(server.log.splitlines()) == 4 and server.log.count(": 503 in") == 2


@pytest.mark.slow
def test_a_client_may_leave_in_a_long_round_after_sigterm():
    slow = """
import time
from poebridge_fast.host.batcher import Batcher
Batcher.step = lambda self, step=Batcher.step: time.sleep(1) or step(self)
"""
    with serving(prelude=slow) as server:
        with contextlib.closing(server.open(ENDLESS | {"stream": True})) as connection:
            eventually(lambda: server.metric("completion_tokens_total") > 0)
            server.process.terminate()
            connection.close()
        assert server.process.wait(PATIENCE) == 0


FAULTY = """
from poebridge_fast.server import answerer
from poebridge_fast.engine.engine import Engine
answerer.BODY_SECONDS, answerer.KEEP_ALIVE_SECONDS = 0.5, 0.001
step = Engine.step
def faulty(engine, *arguments):
    seeds = [each.seed for each in engine._slots]
    if 14 in seeds:  # as after an illegal access on a GPU
        torch.Tensor.item = lambda _: 1 / 0
    if {13, 14} & set(seeds):
        raise RuntimeError("a planted fault")
    return step(engine, *arguments)
Engine.step = faulty
"""


@pytest.mark.slow
def test_a_stalled_body_keep_alives_and_faults_of_the_engine():
    with serving(prelude=FAULTY) as server:
        assert server.ask(b"{", **{"Content-Length": "9"}).status == 408
        assert ": keep-alive" in server.ask(SHORT | message("word " * 300) | {"stream": True}).text
        bodies = [ENDLESS | {"seed": seed, "max_tokens": 200} for seed in (1, 2, 3)]
        before = [json.loads(server.ask(body).text)["choices"] for body in bodies]

        def retry(_):
            return {server.ask(SHORT | {"seed": 13}).status for _ in range(10)}

        with ThreadPoolExecutor(6) as clients:
            answers, retried = clients.map(server.ask, bodies), clients.map(retry, range(3))
            assert [json.loads(each.text)["choices"] for each in answers] == before
            assert list(retried) == [{500}] * 3
        assert server.ask(SHORT).status == 200
        failing = {"seed": 13, "max_tokens": 2, "stream": True}
        *_, error, failed = server.api.responses.create(
            model="toy", input="a", stream=True, extra_body=failing
        )
        assert (error.type, failed.type, failed.response.error.code) == (
            "error",
            "response.failed",
            "server_error",
        )
        last = server.ask(SHORT | failing, "/v1/messages").text.rpartition("event: error\ndata: ")[2]
        assert json.loads(last)["error"]["type"] == "api_error" and "/v1/messages: 500" in server.log
        with contextlib.suppress(ConnectionError):
            server.ask(SHORT | {"seed": 14})
        assert server.process.wait(PATIENCE) == 1  # so that a supervisor starts it anew


@pytest.mark.slow
def test_a_target_that_needs_its_own_steps_is_served_a_request_at_a_time():
    hook = """
from poebridge_fast.answering.loaded_pair import LoadedPair
load = LoadedPair.__init__
def hooked(pair, *places):
    load(pair, *places)
    pair.model.model.layers[0].register_forward_hook(lambda *_: None)
LoadedPair.__init__ = hooked
"""
    with serving(prelude=hook) as server:
        reply = server.api.chat.completions.create(**CHAT, n=2, temperature=0, logprobs=True)
        assert all("\\boxed{8}" in each.message.content and each.logprobs.content for each in reply.choices)
        assert json.loads(
            server.api.chat.completions.create(**CHAT, response_format=FORMAT).choices[0].message.content
        )
        assert server.ask(SHORT | {"mixture_weight": 0.5}).status == 400
