"""How a chat template marks thoughts and tool calls, and rewriting a chat for what the template lacks."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from .calls import FORMATS, HERMES
from .chats import Message
from .form import CallFormat, Tags

THOUGHTS = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>", "<channel|>", label="thought"),  # Gemma 4
    Tags("Here is my thought process:", "Here is my response:", label=" "),  # Granite 3.2
)
_ANSWER = Tags("<response>", "</response>")  # Granite 3.3's template asks for these beside a thought

_TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>
If one of them is needed, call it by writing:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter's name": "its value"}}}}
</tool_call>
You will then be given its result."""
# Without this, a small model answers a result with the same call. bench/tool_loops.py measures it.
_AFTER_RESULTS = "Now answer my question in words, unless it needs a different call."


class Rewrite(NamedTuple):
    messages: list[Message]
    tools: list[Any]  # for the template's own argument
    calls: CallFormat


class Dialect:
    """It learns what a template can do by rendering small chats."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def own_calls(self) -> CallFormat | None:
        """None unless the template lists tools, and writes calls in a known format."""
        known = (each for each in FORMATS if re.search(each.sign, self._tool_probe))
        return next(known, None) if "MARK-tool" in self._tool_probe else None

    def thought(self, template: str, prompt: str) -> tuple[Tags | None, bool]:
        """The tags of a thought that may follow this prompt, and whether the prompt has opened it."""
        tags, prompt = next((each for each in THOUGHTS if each.close in template), None), prompt.rstrip()
        if tags is None or prompt.endswith(tags.close):
            return None, False
        if _ANSWER.close in template and _ANSWER.close in prompt:
            tags = replace(tags, answer=_ANSWER)
        return tags, prompt.endswith(tags.open + tags.label)

    def rewrites(self, messages: list[Message], tools: list[Any]) -> Iterator[Rewrite]:
        """What to offer the template, ever plainer, until it takes one whole.

        Templates drop or refuse tools, late system messages, text beside calls, several calls, ids of other
        forms, and turns out of order. All that can be said as text, with the user and the assistant taking
        turns.
        """
        if self.own_calls or not tools:
            yield from self._plainer(Rewrite(messages, tools, self.own_calls or HERMES), bool(self.own_calls))
        if tools:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
            system = {"role": "system", "content": "\n\n".join([*own, _TOOLS_PROMPT.format(tools=listed)])}
            yield from self._plainer(Rewrite([system, *messages[len(own) :]], [], HERMES), False)

    def _plainer(self, chat: Rewrite, knows_calls: bool) -> Iterator[Rewrite]:
        messages = chat.messages
        first = messages[:1] if messages[0]["role"] == "system" else []
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[len(first) :]]
        if knows_calls or not any(m["role"] == "tool" or m.get("tool_calls") for m in messages):
            for each in [messages] if first + rest == messages else [messages, first + rest]:
                yield chat._replace(messages=_without_late_text(each) if self._puts_text_late else each)
        if knows_calls:  # such a template may have a role for results, but leave the calls to the content
            written = (_with_calls_written(message, chat.calls) for message in first + rest)
            role = chat.calls.result_role
            yield chat._replace(messages=[m | {"role": role} if m["role"] == "tool" else m for m in written])
        after_results = "" if knows_calls else _AFTER_RESULTS
        yield chat._replace(messages=first + _in_turns(_as_text(rest, chat.calls, after_results)))
        if first:
            yield chat._replace(messages=_in_turns(_as_text(messages, chat.calls, after_results)))

    @cached_property
    def _puts_text_late(self) -> bool:
        """Whether the text beside a call is written after the call's result, and a thought before it."""
        text = self._probe(content="MARK-text", reasoning_content="MARK-thought")
        return 0 <= text.find("MARK-thought") < text.find("MARK-result") < text.find("MARK-text")

    @cached_property
    def _tool_probe(self) -> str:
        return self._probe(content="")

    def _probe(self, **beside_call: str) -> str:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        function = {"name": "probe", "description": "MARK-tool", "parameters": parameters}
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "probe", "arguments": {"x": "MARK-call"}},
        }
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "tool_calls": [call], **beside_call},
            {"role": "tool", "content": "MARK-result", "tool_call_id": call["id"]},
        ]
        try:
            tools = [{"type": "function", "function": function}]
            return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:  # a template raises what it likes
            return ""


def _without_late_text(messages: list[Message]) -> list[Message]:
    """For Gemma 4's template, which ends the model's turn with the text beside a call, and opens no other.

    In the turn that is still open, such text joins the call's thought. The template drops the thoughts of
    earlier turns, so there it joins the turn's next message.
    """
    found = [dict(message) for message in messages]
    last_user = max((i for i, message in enumerate(found) if message["role"] == "user"), default=-1)
    others = [(i, message) for i, message in enumerate(found) if message["role"] != "tool"]
    for (i, message), (_, following) in itertools.pairwise([*others, (0, {"role": ""})]):
        if not (message.get("tool_calls") and (text := message["content"])):
            continue
        if i > last_user:
            thought = message.pop("reasoning", None) or message.get("reasoning_content") or ""
            message.update(content="", reasoning_content=f"{thought}\n\n{text}".strip())
        elif following["role"] == "assistant":
            message["content"], following["content"] = "", f"{text}\n\n{following['content']}".strip()
    return found


def _with_calls_written(message: Message, calls: CallFormat) -> Message:
    if not message.get("tool_calls"):
        return message
    functions = (call.get("function", call) for call in message["tool_calls"])
    written = calls.written([(each.get("name"), each.get("arguments")) for each in functions])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": f"{message['content']}\n{written}".lstrip()}


def _as_text(messages: list[Message], calls: CallFormat, after_results: str) -> Iterator[Message]:
    """`after_results` follows each result that the assistant is the next to speak after."""
    reply: Message = {"role": "assistant"}
    for message, following in itertools.pairwise([*messages, reply]):
        role, content = message["role"], _with_calls_written(message, calls)["content"]
        if role == "tool":
            content = f"The function returned:\n{content}"
            content += f"\n\n{after_results}" if after_results and following["role"] == "assistant" else ""
        yield {"role": "user" if role in ("tool", "system", "developer") else role, "content": content}


def _in_turns(messages: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message, and the user's comes first."""
    turns = [
        {"role": role, "content": "\n\n".join(message["content"] for message in own)}
        for role, own in itertools.groupby(messages, key=lambda message: message["role"])
    ]
    return [{"role": "user", "content": ""}, *turns] if turns and turns[0]["role"] == "assistant" else turns
