"""/v1/messages, through Anthropic's client under strict validation."""

import itertools
import json

import pytest

from poebridge_fast import toy

from ..chat.test_structured import SCHEMA as STRICT_SCHEMA
from ..chat.test_structured import jsonschema
from .process import CHAT
from .scripted import FINAL, PLACE, SCHEMA, TEXT, THOUGHT
from .test_api import pair

anthropic = pytest.importorskip("anthropic")
TOOLS = [{"name": "weather", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}]
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def client(server, key="k3y"):
    url = f"http://{server.address}"
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def ask(*contents, **more):
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": each} for each in contents]
    return {"model": "toy", "max_tokens": 400, "messages": messages} | more


def both(server, fields):
    """The whole answer, which the stream's sum must equal, and the stream's own events."""
    whole = client(server).messages.create(**fields)
    with client(server).messages.stream(**fields) as stream:
        summed = stream.get_final_message()
    found = [
        (
            [x.model_dump(exclude={"id"}, exclude_none=True) for x in m.content],
            m.stop_reason,
            m.stop_sequence,
            m.usage.output_tokens,
        )
        for m in (whole, summed)
    ]
    assert found[0] == found[1]
    return whole, list(client(server).messages.create(**fields, stream=True))


def test_an_answer_is_the_chat_completions_and_is_counted(server):
    system, extra = {"role": "system", "content": "Be\nbrief."}, {"seed": 7, "temperature": 1.3}
    chat = server.api.chat.completions.create(
        model="toy", messages=[system, *CHAT["messages"]], extra_body=extra
    )
    blocks = [{"type": "text", "text": x, "cache_control": {"type": "ephemeral"}} for x in ("Be", "brief.")]
    fields = ask([{"type": "text", "text": toy.EXAMPLE}], system=blocks)
    message, _ = both(server, fields | THINKS | {"extra_body": extra})
    assert ([x.text for x in message.content], message.stop_reason) == (
        [chat.choices[0].message.content],
        "end_turn",
    )
    del fields["max_tokens"]
    counted, usage = client(server).messages.count_tokens(**fields).input_tokens, message.usage
    assert counted == chat.usage.prompt_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert (
        client(server)
        .messages.count_tokens(model="toy", messages=ask("word " * 900)["messages"])
        .input_tokens
        > 2048
    )


def test_the_whole_sequence_of_events_and_a_tool_loop(scripted):
    fields = ask("script:weather", tools=TOOLS, model="claude-opus-5", **THINKS)
    first, events = both(scripted, fields)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.name, call.input) == (THOUGHT, TEXT, "weather", PLACE)
    assert first.stop_reason == "tool_use" and thought.signature
    kinds = [(getattr(getattr(x, "delta", x), "type", x.type), getattr(x, "index", None)) for x in events]

    def block(index, *deltas):
        return [(kind, index) for kind in ("content_block_start", *deltas, "content_block_stop")]

    blocks = [
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
    ]
    ends = [("message_delta", None), ("message_stop", None)]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [("message_start", None), *blocks, *ends]
    assert kinds.count(("input_json_delta", 2)) > 1 and events[0].message.usage.cache_read_input_tokens > 0

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    second = client(scripted).messages.create(
        **fields | {"messages": ask("script:weather", first.content, [result])["messages"]}
    )
    assert second.content[-1].text == FINAL
    assert (
        second.usage.cache_read_input_tokens
        > first.usage.input_tokens + first.usage.cache_read_input_tokens - 64
    )


def test_an_omitted_thought_reaches_the_model_again(scripted):
    """As Claude Code asks. Another server's signature adds nothing to the prompt."""

    def next_prompt(content):
        result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "sunny"}
        messages = ask("script:weather", content, [result])["messages"]
        return (
            client(scripted).messages.count_tokens(model="toy", messages=messages, tools=TOOLS).input_tokens
        )

    def answer(display):
        thinking = {"type": "adaptive", "display": display}
        return both(scripted, ask("script:weather", tools=TOOLS, thinking=thinking))[0].content

    shown, omitted = answer("summarized"), answer("omitted")
    assert (shown[0].thinking, omitted[0].thinking) == (THOUGHT, "")
    foreign = [omitted[0].model_copy(update={"signature": "EqQBCgIYAhIM"}), *omitted[1:]]
    assert next_prompt(omitted) == next_prompt(shown) > next_prompt(foreign) == next_prompt(shown[1:])


def test_it_thinks_only_if_asked_and_within_its_budget(scripted):
    def kinds(**more):
        return [each.type for each in both(scripted, ask("script:final", **more))[0].content]

    assert kinds() == kinds(thinking={"type": "disabled"}) == ["text"]
    assert kinds(thinking={"type": "adaptive"}) == ["thinking", "text"]
    never_closes = {"logit_bias": {pair()[1].encode("<")[0]: -100}}
    for budget in (2, 30):
        thinking = {"type": "enabled", "budget_tokens": budget}
        message, _ = both(scripted, ask("script:endless", thinking=thinking, extra_body=never_closes))
        assert (message.content[-1].text, message.stop_reason) == (FINAL, "end_turn")
    assert 20 < message.usage.output_tokens_details.thinking_tokens <= 30 + len("</think>")


def test_a_streamed_call_that_breaks_ends_as_if_cut_off(scripted):
    fields = ask("script:broken", tools=TOOLS)
    *events, ending, _ = client(scripted).messages.create(**fields, stream=True)
    pieces = [
        each.delta.partial_json for each in events if hasattr(getattr(each, "delta", None), "partial_json")
    ]
    assert ending.delta.stop_reason == "max_tokens" and pieces and not "".join(pieces).endswith("}")
    assert [each.type for each in client(scripted).messages.create(**fields).content] == ["text"]


def test_stop_reasons_and_a_prefilled_answer(server):
    greedy = {"extra_body": {"temperature": 0}}
    text = both(server, ask(toy.EXAMPLE, **greedy))[0].content[0].text
    stopped, _ = both(server, ask(toy.EXAMPLE, stop_sequences=["zzz", "boxed"], **greedy))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "boxed")
    assert stopped.content[0].text == text[: text.index("boxed")]
    for budget in (0, 3):
        cut, _ = both(server, ask(toy.EXAMPLE, max_tokens=budget, **greedy))
        assert (cut.stop_reason, cut.usage.output_tokens, len(cut.content)) == (
            "max_tokens",
            budget,
            bool(budget),
        )
    full = client(server).messages.create(**ask("7" * 2020, extra_body={"ignore_eos": True}))
    assert full.stop_reason == "model_context_window_exceeded"
    head = text[: text.index(".") + 1]
    assert head + both(server, ask(toy.EXAMPLE, head, **greedy))[0].content[0].text == text


def test_a_choice_of_tool_and_a_format_are_enforced(server):
    tools, seeded = (
        [{"name": name, "input_schema": STRICT_SCHEMA} for name in "fg"],
        {"extra_body": {"seed": 0}},
    )
    message, _ = both(
        server, ask(toy.EXAMPLE, tools=tools, tool_choice={"type": "tool", "name": "g"}, **seeded)
    )
    assert [each.name for each in message.content] == ["g"]
    jsonschema.validate(message.content[0].input, STRICT_SCHEMA)
    shape = {"format": {"type": "json_schema", "schema": STRICT_SCHEMA}, "effort": "high"}
    message, _ = both(server, ask(toy.EXAMPLE, output_config=shape, **seeded))
    jsonschema.validate(json.loads(message.content[0].text), STRICT_SCHEMA)


def test_a_conversation_is_read_once_despite_its_header_its_dropped_thoughts_and_side_requests(scripted):
    api, contents, before = client(scripted).beta.messages, [], 0
    for turn in range(4):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={turn}a7;"}
        system = [header, {"type": "text", "text": "Count the apples. " * 100}]
        contents.append("script:final")
        message = api.create(**ask(*contents, system=system, **THINKS))
        contents.append(message.content)
        assert message.usage.cache_read_input_tokens > before - 64 and message.content[0].type == "thinking"
        before = message.usage.input_tokens + message.usage.cache_read_input_tokens
        for side in range(5):
            api.create(**ask(f"A title, {turn} {side}?", system=[header], max_tokens=3))
    assert before > 500


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
BAD = [
    ({"max_tokens": None}, '"max_tokens" is required'),
    ({"max_tokens": "9"}, '"max_tokens" must'),
    ({"messages": []}, '"messages" must'),
    ({"messages": [{"role": "tool", "content": "a"}]}, '"role"'),
    (ask(None), '"content" must'),
    (ask([IMAGE]), "images, audio and files are not supported"),
    (ask([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]), '"image"'),
    (
        ask(
            [{"type": "tool_result", "tool_use_id": "a"}] * 5000,
            "a",
            [{"type": "tool_result", "tool_use_id": "a"}] * 5000,
        ),
        "8192",
    ),
    (ask("a", [{"type": "tool_use", "id": "a", "name": "f", "input": "x"}], "b"), '"input"'),
    (ask("word " * 3000), "prompt is too long"),
    (ask("\ud800"), "not valid Unicode"),
    ({"system": 5}, '"system"'),
    ({"tools": [{"name": "f"}]}, '"input_schema"'),
    ({"tools": [TOOLS[0] | {"strict": "false"}]}, '"strict" must'),
    (ask([{"type": "tool_result", "tool_use_id": "a", "is_error": "false"}]), '"is_error" must'),
    ({"tools": TOOLS * 300}, "512"),
    ({"tool_choice": "auto"}, '"tool_choice" must'),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "web_search"}}, '"tool_choice" needs'),
    ({"thinking": {"type": "enabled"}}, '"budget_tokens"'),
    ({"stop_sequences": ["a"] * 33}, "32 strings"),
    ({"output_config": {"format": {"type": "xml"}}}, '"output_config"'),
]


@pytest.mark.parametrize(("fields", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_request_is_told_why_in_this_apis_form(server, fields, cause):
    response = server.ask(ask("a") | fields, "/v1/messages")
    error = anthropic.types.ErrorResponse.model_validate_json(response.text).error
    assert (response.status, error.type) == (400, "invalid_request_error") and cause in error.message


def test_its_key_and_the_list_of_models(scripted):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client(scripted, "other").messages.create(**ask("a"))
    assert caught.value.body["error"]["type"] == "authentication_error"
    assert [each.id for each in client(scripted).models.list()] == ["toy"]
