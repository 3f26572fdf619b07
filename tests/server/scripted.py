"""A server whose toy model writes what a script says, in a template that has tools and thoughts.

A prompt names its script. A grammar then forces the text, so it takes the real way through the engine.
"""

import contextlib
import json
import re

from poebridge_fast.answering.loaded_pair import LoadedPair
from poebridge_fast.chat.matcher import Matcher
from poebridge_fast.chat.rules import literal

from .process import serving

# Like Qwen3's, it drops the thoughts that lie before the user's last message.
TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ (tools | tojson) ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' ~ m.role ~ '\\n' }}
{%- if m.reasoning_content and loop.index > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for c in m.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' ~ c.function.name ~ '", "arguments": ' ~ (c.function.arguments | tojson) }}
{{- '}\\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' }}{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
"""
PLACE = {"city": "Rome, the one in Italy, by the Tiber"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT, TEXT, FINAL, PATCH = "I should look.", "One moment.", "It is sunny in Rome.", '+ "é"\n- b'


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SCRIPTS = {
    "weather": literal(TEXT + call("weather", PLACE)),
    "twice": literal(call("weather", PLACE) + call("weather", {"city": "Oslo"}) + TEXT),
    "broken": literal(call("weather", PLACE).replace('"}}', '" and}}')),
    "patch": literal(call("edit__patch", {"input": PATCH})),
    "final": literal(FINAL),
}


def install():
    """In the server's process."""
    shaped = LoadedPair._constraint

    def constraint(pair, prompt):
        text = pair.tokenizer.decode(prompt.ids)
        names = re.findall(r"script:(\w+)", text.replace("<|im_start|>tool\n", "script:final "))
        if not names:
            return shaped(pair, prompt)
        if names[-1] == "endless":
            return Matcher(pair.vocabulary, f'start: "<think>" /[a-z ]*/ "</think>" {SCRIPTS["final"]}')
        thought = literal(f"<think>{THOUGHT}</think>") if prompt.form.thought else ""
        return Matcher(pair.vocabulary, f"start: {thought} {SCRIPTS[names[-1]]}")

    LoadedPair._constraint = constraint


@contextlib.contextmanager
def scripted_server(folder):
    (template := folder / "chat.jinja").write_text(
        TEMPLATE, "utf-8-sig", newline="\r\n"
    )  # as Notepad saves it
    flags = (
        "--chat-template",
        template,
        "--any-model-name",
        "--batch-size",
        2,
        "--max-queue",
        2,
        "--temperature",
        0,
    )
    flags += ("--max-new-tokens", 400)
    with serving(*flags, key="k3y", prelude="from tests.server.scripted import install; install()") as server:
        yield server
