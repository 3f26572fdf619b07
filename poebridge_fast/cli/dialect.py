"""How a chat template marks thoughts and tool calls, and rewriting a chat for what the template lacks."""

import json
import re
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

    def adapted(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """The messages and tools to give the template. What it would drop or refuse becomes plain text."""
        if tools and self.own_calls is None:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
            system = "\n\n".join([*own, _TOOLS_PROMPT.format(tools=listed)])
            messages, tools = [{"role": "system", "content": system}, *messages[len(own) :]], []
        adapted: list[Message] = []
        was_recast = False
        for place, message in enumerate(messages):
            recast = self._as_user(message, place)
            message = self._with_calls_written(message) if recast is None else recast
            # Some templates insist that the user and the assistant take turns.
            if (recast or was_recast) and adapted and adapted[-1]["role"] == message["role"] == "user":
                adapted[-1] = adapted[-1] | {"content": f"{adapted[-1]['content']}\n\n{message['content']}"}
            else:
                adapted.append(message)
            was_recast = recast is not None
        return adapted, tools

    def _as_user(self, message: Message, place: int) -> Message | None:
        role, content = message["role"], message["content"]
        if role == "tool" and not (self.own_calls and "MARK-result" in self._tool_probe):
            return {"role": "user", "content": f"The function returned:\n{content}"}
        if role == "system" and not self._takes_system[place > 0]:
            return {"role": "user", "content": content}
        return None

    def _with_calls_written(self, message: Message) -> Message:
        if not message.get("tool_calls") or (self.own_calls and "MARK-call" in self._tool_probe):
            return message
        functions = (call.get("function", call) for call in message["tool_calls"])
        calls = (
            json.dumps({k: f.get(k) for k in ("name", "arguments")}, ensure_ascii=False) for f in functions
        )
        parts = [message["content"], *(f"{HERMES.tags.open}\n{x}\n{HERMES.tags.close}" for x in calls)]
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, parts))}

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
        return self._rendered(messages, tools=[{"type": "function", "function": function}])

    @cached_property
    def _takes_system(self) -> list[bool]:
        """As the first message, and as a later one."""
        system, user, assistant = (
            {"role": x, "content": f"MARK-{x}"} for x in ("system", "user", "assistant")
        )
        return ["MARK-system" in self._rendered(x) for x in ([system, user], [user, assistant, system, user])]

    def _rendered(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception:  # a template raises what it likes
            return ""
