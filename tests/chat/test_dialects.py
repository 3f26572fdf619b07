"""Templates with the habits of Gemma 4's and Granite 3.3's."""

import pytest
import transformers

from poebridge_fast.chat.calls import GEMMA4
from poebridge_fast.chat.chats import Chat
from poebridge_fast.chat.dialect import THOUGHTS
from poebridge_fast.chat.form import Tags
from poebridge_fast.chat.rendering import Renderer

from ..batch.test_reading import user
from ..cli.test_cli import TARGET

# Results stand inside the model's turn, and the text beside a call follows them and ends that turn.
GEMMA = """{{ tools | map(attribute="function.description") | join }}
{%- for m in messages if m.role != "tool" %}
{%- if m.role == "user" %}[user]{{ m.content }};[model]{% else %}
{%- if m.reasoning_content and m.tool_calls %}<|channel>thought {{ m.reasoning_content }}<channel|>{% endif %}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{}<tool_call|>
{%- for r in messages if r.tool_call_id == c.id %}({{ r.content }}){% endfor %}{% endfor %}
{%- if m.content %}{{ m.content }};{% endif %}{% endif %}{% endfor %}
{%- if messages[-1].role == "user" and not enable_thinking %}<|channel>thought <channel|>
{%- elif opens %}<|channel>thought{{ "\\n" }}{% endif %}"""
GRANITE = """{% if documents %}Cite.
{%- elif thinking %}Use <think></think> and <response></response>.{% endif %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds."}}]
CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
LOOP = [
    user("q"),
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "content": "r", "tool_call_id": "1"},
]
CALL = "<|tool_call>call:f{}<tool_call|>(r)"


@pytest.fixture(scope="module")
def render():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)

    def rendered(template, messages, **arguments):
        tokenizer.chat_template = template
        chat = Chat(messages, "the request", template_arguments=arguments)
        return Renderer(tokenizer, True, is_live=True)(chat, False)

    return rendered


def test_text_beside_a_call_does_not_end_gemmas_turn(render):
    text, form, _ = render(GEMMA, LOOP, tools=TOOLS)
    assert text == f"Finds.[user]q;[model]<|channel>thought Hm.\n\nWait.<channel|>{CALL}"
    assert form.calls is GEMMA4 and LOOP[1]["content"] == "Wait."
    later = [*LOOP, {"role": "assistant", "content": "Done."}, user("s")]
    assert f"Hm.<channel|>{CALL}Wait.\n\nDone.;[user]s" in render(GEMMA, later, tools=TOOLS)[0]
    assert f"{CALL}Wait.;[user]s" in render(GEMMA, [*LOOP, user("s")], tools=TOOLS)[0]


def test_gemmas_thought_follows_the_prompts_end(render):
    def thought(messages, **arguments):
        form = render(GEMMA, messages, tools=TOOLS, **arguments)[1]
        return form.thought, form.in_thought

    assert thought(LOOP[:1]) == (None, False)
    assert thought(LOOP[:1], reasoning_effort="high") == thought(LOOP) == (THOUGHTS[2], False)
    assert thought(LOOP, opens=True) == (THOUGHTS[2], True)


def test_granites_answer_has_tags_only_where_the_prompt_asks_for_them(render):
    asked = render(GRANITE, [user("q")], thinking=True)[1].thought
    assert asked == Tags("<think>", "</think>", answer=Tags("<response>", "</response>"))
    assert render(GRANITE, [user("q")])[1].thought == THOUGHTS[0]


def test_an_effort_sets_granites_switch(render):
    texts = [render(GRANITE, [user("q")], reasoning_effort=each)[0] for each in ("none", "high")]
    assert texts == ["[user]q;", "Use <think></think> and <response></response>.[user]q;"]
