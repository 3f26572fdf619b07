"""How a chat template marks thoughts and tool calls, and rewriting a chat for what the template lacks."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .chats import Message


class Tags(NamedTuple):
    open: str
    close: str


class CallFormat(NamedTuple):
    """A call is a JSON object with a "name", between the tags. Without any, it is the whole message."""

    sign: str  # a pattern that the template's own text matches
    tags: Tags
    arguments: str = "arguments"  # their key
    is_list: bool = False  # one JSON array holds all the calls

    def written(self, calls: list[Any]) -> str:
        """OpenAI's calls, as the model would have written them."""
        functions = (call.get("function", call) for call in calls)
        objects = [{"name": each.get("name"), self.arguments: each.get("arguments")} for each in functions]
        if self.is_list:
            return self.tags.open + json.dumps(objects, ensure_ascii=False)
        texts = (json.dumps(each, ensure_ascii=False) for each in objects)
        return "\n".join(f"{self.tags.open}\n{text}\n{self.tags.close}".strip() for text in texts)


# Qwen and SmolLM3; also for a template with no format of its own, or an unknown one.
HERMES = CallFormat(r'<tool_call>\s*(\{"name"|<function=)', Tags("<tool_call>", "</tool_call>"))
MISTRAL = CallFormat(r'\[TOOL_CALLS\]\s*\[\{"name"', Tags("[TOOL_CALLS]", ""), is_list=True)
LLAMA = CallFormat(r'\{"name": "probe", "parameters": \{"x"', Tags("", ""), "parameters")
THOUGHTS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"))

_TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>
If one of them is needed, call it by writing:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter's name": "its value"}}}}
</tool_call>
You will then be given its result."""


@dataclass(frozen=True)
class Form:
    """What one reply may hold beside its content."""

    thought: Tags | None = None
    in_thought: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that it may call, by name
    one_call: bool = False

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (*(self.thought or ()), *(self.calls.tags if self.calls else ())) if tag]


class Dialect:
    """It learns what a template can do by rendering small chats."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def own_calls(self) -> CallFormat | None:
        """None unless the template lists tools, and writes calls in a known format."""
        known = (each for each in (HERMES, MISTRAL, LLAMA) if re.search(each.sign, self._tool_probe))
        return next(known, None) if "MARK-tool" in self._tool_probe else None

    def thought(self, template: str, prompt: str) -> tuple[Tags | None, bool]:
        """The tags of a thought that may follow this prompt, and whether the prompt has opened it."""
        tags, prompt = next((each for each in THOUGHTS if each.close in template), None), prompt.rstrip()
        if tags is None or prompt.endswith(tags.close):
            return None, False
        return tags, prompt.endswith(tags.open)

    def rewrites(
        self, messages: list[Message], tools: list[Any]
    ) -> Iterator[tuple[list[Message], list[Any]]]:
        """Messages and tools to offer the template, ever plainer, until it takes some whole.

        Templates drop or refuse late system messages, text beside calls, several calls, ids of other forms,
        and turns out of order. All that can be said as text, with the user and the assistant taking turns.
        """
        if tools and self.own_calls is None:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
            system = "\n\n".join([*own, _TOOLS_PROMPT.format(tools=listed)])
            messages, tools = [{"role": "system", "content": system}, *messages[len(own) :]], []
        first = messages[:1] if messages[0]["role"] == "system" else []
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[len(first) :]]
        if self.own_calls or not any(m["role"] == "tool" or m.get("tool_calls") for m in messages):
            yield messages, tools
            if first + rest != messages:
                yield first + rest, tools
        yield first + _in_turns(map(self._as_text, rest)), tools
        if first:
            yield _in_turns(map(self._as_text, messages)), tools

    def _as_text(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"The function returned:\n{content}"
        elif calls := message.get("tool_calls"):
            content = f"{content}\n{(self.own_calls or HERMES).written(calls)}".lstrip()
        return {"role": "user" if role in ("tool", "system", "developer") else role, "content": content}

    @cached_property
    def _tool_probe(self) -> str:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        function = {"name": "probe", "description": "MARK-tool", "parameters": parameters}
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "probe", "arguments": {"x": "MARK-call"}},
        }
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "MARK-result", "tool_call_id": call["id"]},
        ]
        try:
            tools = [{"type": "function", "function": function}]
            return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:  # a template raises what it likes
            return ""


def _in_turns(messages: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message, and the user's comes first."""
    turns = [
        {"role": role, "content": "\n\n".join(message["content"] for message in own)}
        for role, own in itertools.groupby(messages, key=lambda message: message["role"])
    ]
    return [{"role": "user", "content": ""}, *turns] if turns and turns[0]["role"] == "assistant" else turns
