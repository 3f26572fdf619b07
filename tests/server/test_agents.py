"""Agent frameworks at their defaults, and what holds on every route."""

import asyncio
import contextlib
import json
import re

import pytest

from .process import eventually
from .scripted import FINAL, PLACE, SCHEMA

SECRET = "zebra-crossing"
MESSAGES = [{"role": "user", "content": SECRET}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": SECRET},
    "/v1/responses": {"input": SECRET},
    "/v1/messages": {"messages": MESSAGES},
}
COUNTING = {"/v1/messages/count_tokens": {"messages": MESSAGES}}


@pytest.fixture
def asked(scripted, monkeypatch):
    """Points the frameworks at the server, as the docs do. It lists the cities that were asked for."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{scripted.address}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://{scripted.address}")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "k3y")
    return []


def weather_for(asked):
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "sunny"

    return weather


@pytest.mark.slow
def test_openai_agents_runs_a_tool_loop(asked):
    agents = pytest.importorskip("agents")
    agent = agents.Agent(name="a", instructions="Be brief.", tools=[agents.function_tool(weather_for(asked))])

    async def run():
        whole = await agents.Runner.run(agent, "script:weather")
        streamed = agents.Runner.run_streamed(agent, "script:weather")
        assert [each async for each in streamed.stream_events()]
        return [whole.final_output, streamed.final_output]

    assert (asyncio.run(run()), asked) == ([FINAL] * 2, [PLACE["city"]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("model", ["openai:toy", "anthropic:toy"])
def test_pydantic_ai_runs_a_tool_loop(asked, model, streams):
    agent = pytest.importorskip("pydantic_ai").Agent(
        model, instructions="Be brief.", tools=[weather_for(asked)]
    )

    async def follow(_, events):
        async for _ in events:
            pass

    result = asyncio.run(agent.run("script:weather", event_stream_handler=follow if streams else None))
    assert (result.output, asked) == (FINAL, [PLACE["city"]])


def test_a_chat_completions_arguments_come_as_they_are_written(scripted):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

    def calls(script):
        messages, found = [{"role": "user", "content": script}], {}
        chunks = list(
            scripted.api.chat.completions.create(model="x", messages=messages, tools=tools, stream=True)
        )
        for delta in (each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()):
            assert (delta.index in found) == (delta.id is None) == (delta.function.name is None)
            found.setdefault(delta.index, []).append(delta.function.arguments)
        return list(found.values()), chunks[-1].choices[0].finish_reason

    (first, second), reason = calls("script:twice")
    assert [json.loads("".join(x)) for x in (first, second)] == [PLACE, {"city": "Oslo"}]
    assert len(first) > 1 and reason == "tool_calls"
    (broken,), reason = calls("script:broken")
    assert not "".join(broken).endswith("}") and reason == "stop"


@pytest.mark.parametrize("path", BODIES | COUNTING)
def test_each_route_has_the_guards_and_its_own_form_of_error(scripted, server, path):
    body = (BODIES | COUNTING)[path] | {"max_tokens": 1}
    refused = {
        (401, "authentication_error"): scripted.ask(body, path, Authorization="", **{"x-api-key": "k"}),
        (403, "permission_error"): scripted.ask(body, path, Origin="http://example.test"),
        (404, "not_found_error"): server.ask(body | {"model": "other"}, path),
        (405, "invalid_request_error"): scripted.ask(path=path),
        (413, "request_too_large"): scripted.ask(b" " * (8 * 2**20 + 1), path),
        (400, "invalid_request_error"): scripted.ask(b"[" * 100_000, path),
    }
    for (status, kind), response in refused.items():
        found = json.loads(response.text)
        wanted = ("error", kind) if "messages" in path else (None, "invalid_request_error")
        assert (response.status, found.get("type"), found["error"]["type"]) == (status, *wanted)
    assert server.ask(body, path, Host="example.test").status == 403
    assert scripted.ask(body, path, Authorization="", **{"x-api-key": "k3y"}).status == 200


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_full_queue_answers_503_and_clients_that_leave_free_their_slots(scripted, path):
    endless = BODIES[path] | {"max_tokens": 1900, "ignore_eos": True, "temperature": 3, "stream": True}
    left = scripted.log.count(f"{path}: 499")
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(contextlib.closing(scripted.open(endless, path)))
        scripted.wait_for(running=2, waiting=2)
        response = scripted.ask(endless, path)
        assert (response.status, response.getheader("Retry-After")) == (503, "1")
    scripted.wait_for(running=0)
    eventually(lambda: scripted.log.count(f"{path}: 499") == left + 4)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_each_request_gets_one_line_of_log_without_its_text(scripted, path, streams):
    before = scripted.log
    scripted.ask(BODIES[path] | {"max_tokens": 40, "ignore_eos": True, "stream": streams}, path)
    scripted.ask(path=f"/{SECRET}"), scripted.ask(path="/health")
    counts = r"\d+ prompt tokens \(\d+ cached\), 40 new, the first after [\d.]+ s, then [\d.]+ tokens/s"
    lines = rf"poebridge: {path}: 200 in [\d.]+ s, {counts}\npoebridge: another path: 404 in [\d.]+ s\n"
    assert re.fullmatch(lines, scripted.log.removeprefix(before)) and SECRET not in scripted.log
