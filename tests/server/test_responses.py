"""/v1/responses, through OpenAI's client under strict validation."""

import itertools
import json

import pytest

from poebridge_fast import toy

from ..chat.test_structured import SCHEMA as STRICT_SCHEMA
from ..chat.test_structured import jsonschema
from .process import CHAT, openai
from .scripted import FINAL, PATCH, PLACE, SCHEMA, TEXT, THOUGHT

WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
ASK = {"model": "gpt-5-codex", "input": "script:weather", "tools": [WEATHER, {"type": "web_search"}]}


def comparable(response):
    return [
        x.model_dump(exclude={"id", "call_id"}, exclude_none=True) for x in response.output
    ], response.status


def streamed(server, **fields):
    """The events, checked against each other."""
    events = list(server.api.responses.create(**fields, stream=True))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    for index, item in enumerate(events[-1].response.output):
        added, *inner, done = [each for each in events if getattr(each, "output_index", None) == index]
        assert done.item == item and added.item.status == "in_progress"
        assert {added.item.id, *(each.item_id for each in inner)} == {item.id}
        text = (
            item.content[0].text
            if hasattr(item, "content")
            else getattr(item, "arguments", None) or item.input
        )
        assert "".join(getattr(each, "delta", "") for each in inner) == text
    return events


def test_an_answer_is_the_chat_completions(server):
    settings = {"model": "toy", "temperature": 1.3, "extra_body": {"seed": 7, "top_k": 5}}
    chat = server.api.chat.completions.create(
        messages=[{"role": "system", "content": "Be\n\nbrief."}, *CHAT["messages"]], **settings
    )
    parts = [{"type": "input_text", "text": toy.EXAMPLE}]
    items = [
        {"role": "developer", "content": "brief."},
        {"type": "message", "role": "user", "content": parts},
    ]
    response = server.api.responses.create(
        instructions="Be", input=items, reasoning={"effort": "high"}, **settings
    )
    assert (response.output_text, response.status) == (chat.choices[0].message.content, "completed")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (
        chat.usage.prompt_tokens,
        chat.usage.completion_tokens,
    )


def test_the_whole_sequence_of_events(scripted):
    events = streamed(scripted, **ASK)
    kinds = [each.type.removeprefix("response.") for each in events]

    def item(name, has_part=True):
        inner = ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]
        return ["output_item.added", *(inner if has_part else inner[1:3]), "output_item.done"]

    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments", False)]
    assert [kind for kind, _ in itertools.groupby(kinds)] == ["created", "in_progress", *items, "completed"]
    assert kinds.count("function_call_arguments.delta") > 1
    thought, message, call = (response := events[-1].response).output
    assert (thought.content[0].text, message.content[0].text) == (THOUGHT, TEXT)
    assert (call.name, json.loads(call.arguments)) == ("weather", PLACE)
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens / 2
    assert [each.type for each in response.tools] == ["function"]
    assert comparable(scripted.api.responses.create(**ASK)) == comparable(response)
    with scripted.api.responses.stream(**ASK) as stream:
        assert stream.get_final_response().output_text == TEXT


def test_a_calls_output_comes_back_and_only_that_is_read(scripted):
    first = scripted.api.responses.create(**ASK)
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sunny"}
    items = [{"role": "user", "content": ASK["input"]}, *first.output, output]
    second = scripted.api.responses.create(**ASK | {"input": items})
    assert second.output_text == FINAL
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 64
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens - 20


def test_text_and_calls_keep_their_order_and_no_effort_means_no_thought(scripted):
    ask = ASK | {"input": "script:twice", "reasoning": {"effort": "none"}}
    assert [x.type for x in streamed(scripted, **ask)[-1].response.output] == ["function_call"] * 2 + [
        "message"
    ]
    assert len(scripted.api.responses.create(**ask, parallel_tool_calls=False).output) == 1


def test_a_custom_tool_in_a_namespace_gets_its_text(scripted):
    tools = [
        {
            "type": "namespace",
            "name": "edit",
            "description": "",
            "tools": [{"type": "custom", "name": "patch"}],
        }
    ]
    ask = {"model": "x", "input": "script:patch", "tools": tools}
    call = streamed(scripted, **ask)[-1].response.output[-1]
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "edit", "patch", PATCH)
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    items = [{"role": "user", "content": "a"}, call, output]
    assert scripted.api.responses.create(**ask | {"input": items}).output_text == FINAL


@pytest.mark.parametrize(
    ("more", "ending"),
    [({"input": "script:broken"}, "completed"), ({"max_output_tokens": 100}, "incomplete")],
)
def test_a_streamed_call_that_breaks_is_never_whole(scripted, more, ending):
    last = streamed(scripted, **ASK | more)[-1]
    (call,) = (each for each in last.response.output if each.type == "function_call")
    assert (last.type, call.status) == (f"response.{ending}", "incomplete")
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)
    whole = scripted.api.responses.create(**ASK | more)
    assert [each.type for each in whole.output] == [
        "reasoning",
        "message",
    ] and "<tool_call>" in whole.output_text


def test_a_text_format_and_allowed_tools_are_enforced(server):
    ask = {"model": "toy", "input": toy.EXAMPLE, "temperature": 2, "extra_body": {"seed": 0}}
    shape = {"type": "json_schema", "name": "x", "schema": STRICT_SCHEMA, "strict": True}
    jsonschema.validate(
        json.loads(server.api.responses.create(**ask, text={"format": shape}).output_text), STRICT_SCHEMA
    )
    tools = [WEATHER | {"name": name, "parameters": STRICT_SCHEMA} for name in "fgh"]
    counts = set()
    for name in "gh":
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        response = server.api.responses.create(
            **ask, tools=tools, tool_choice=choice, parallel_tool_calls=False
        )
        assert [each.name for each in response.output] == [name]
        counts.add(response.usage.input_tokens)
    assert counts == {server.api.responses.create(**ask, tools=tools, max_output_tokens=1).usage.input_tokens}


def test_logprobs(server):
    ask = {"model": "toy", "input": toy.EXAMPLE, "temperature": 0, "top_logprobs": 2}
    events = streamed(server, **ask)
    (part,) = events[-1].response.output[0].content
    assert "".join(x.token for x in part.logprobs) == part.text and len(part.logprobs[0].top_logprobs) == 2
    assert comparable(server.api.responses.create(**ask)) == comparable(events[-1].response)


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
BAD = [
    ({"previous_response_id": "resp_1"}, '"previous_response_id" is not supported'),
    ({"conversation": "conv_1"}, '"conversation" is not supported'),
    ({"background": True}, '"background" is not supported'),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "keeps no state"),
    ({"input": []}, "has no message"),
    ({"input": 5}, '"input" must be a list'),
    ({"input": [{"role": "user", "content": "a"}] * 8193}, "8192"),
    ({"input": "\ud800"}, "not valid Unicode"),
    ({"input": "word " * 3000}, "maximum context length"),
    (user(IMAGE), "images, audio and files are not supported"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": [IMAGE]}]}, '"input_image"'),
    ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, '"call_id"'),
    ({"input": [{"role": "wizard", "content": "a"}]}, '"role"'),
    ({"input": [{"type": "shell_call"}]}, '"shell_call"'),
    ({"instructions": ["a"]}, '"instructions"'),
    ({"tools": [WEATHER | {"strict": "false"}]}, '"strict" must'),
    ({"tools": [WEATHER] * 513}, "512"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, '"name"'),
    ({"tool_choice": {"type": "web_search"}}, "Hosted tools cannot run"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "g"}}, '"tool_choice" needs'),
    ({"text": {"format": {"type": "json_schema"}}}, '"text.format"'),
    (
        {"text": {"format": {"type": "json_schema", "schema": {"$ref": "#"}, "strict": True}}},
        "cannot be enforced",
    ),
    ({"max_output_tokens": 0}, '"max_output_tokens" must'),
    ({"top_logprobs": 21}, '"top_logprobs" must'),
    ({"reasoning": "high"}, '"reasoning" must'),
    ({"n": 2}, '"n" is not supported'),
]


@pytest.mark.parametrize(("fields", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_request_is_told_why(server, fields, cause):
    response = server.ask({"input": "a"} | fields, "/v1/responses")
    error = json.loads(response.text)["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error") and cause in error["message"]


def test_another_name_needs_the_flag(server):
    with pytest.raises(openai.NotFoundError, match="--any-model-name"):
        server.api.responses.create(model="gpt-5", input="a")
