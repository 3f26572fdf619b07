"""The input and the tools of OpenAI's /v1/responses, as a chat completion has them."""

from typing import Any, NamedTuple

from ... import checks
from ...chat.chats import Message
from ..request import MAX_MESSAGES, MAX_TOOLS, Json, flag, objects, string
from .history import History, text_of

STATELESS = 'this server keeps no state, so send the whole conversation as items in "input"'
CUSTOM_KEY = "input"  # a custom tool takes free text, so the model gets a function with this one string
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}
_ROLES = ("user", "assistant", "system", "developer")


class Tool(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False


class Tools:
    """Those that the client runs. Hosted ones, and any of an unknown type, are skipped."""

    def __init__(self) -> None:
        self.functions: list[Json] = []
        self.accepted: list[Json] = []  # as they were given
        self.by_name: dict[str, Tool] = {}  # the name that the model sees

    def add(self, tools: Any, namespace: str | None = None) -> None:
        for tool in objects(tools, "tools", MAX_TOOLS):
            if (kind := tool.get("type")) == "namespace" and namespace is None:
                self.add(tool.get("tools"), string(tool, "name", "a namespace"))
            elif kind in ("function", "custom"):
                own = Tool(string(tool, "name", f"a {kind} tool"), namespace, kind == "custom")
                self.by_name[name := _full_name(own.name, namespace)] = own
                self.functions.append({"type": "function", "function": {"name": name} | _function(tool)})
            else:
                string(tool, "type", "each tool")
                continue
            self.accepted += [tool] if namespace is None else []

    def choice(self, given: Any) -> Any:
        match given:
            case "auto" | "none" | "required":
                return given
            case {"type": "function" | "custom", "name": str()}:
                return _named(given)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": tools}:
                own = [
                    x for x in objects(tools, "tools", MAX_TOOLS) if x.get("type") in ("function", "custom")
                ]
                return {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": mode, "tools": list(map(_named, own))},
                }
        raise ValueError(
            '"tool_choice" must be "auto", "none", "required", {"type": "function", "name": NAME}, or '
            '{"type": "allowed_tools", "mode": MODE, "tools": [...]}. Hosted tools cannot run here'
        )


def messages(fields: Json, tools: Tools) -> list[Message]:
    """Some items add to the `tools`."""
    history, items = History(), fields.get("input", [])
    if "instructions" in fields and (instructions := string(fields, "instructions", "the request")):
        history.say("system", instructions)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for number, item in enumerate(objects(items, "input", MAX_MESSAGES), 1):
        origin = f'item {number} of "input"'
        match kind := item.get("type", "item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                checks.choice(f'the "role" of {origin}', role := item.get("role"), _ROLES)
                text = text_of(item.get("content"), origin, lambda part, _: part.get("refusal"))
                history.say("system" if role == "developer" else str(role), text)
            case "reasoning":
                if text := text_of(item.get("content") or item.get("summary", ""), origin):
                    history.think(text)
            case "function_call" | "custom_tool_call":
                given = string(item, "arguments" if kind == "function_call" else "input", origin)
                arguments = given if kind == "function_call" else {CUSTOM_KEY: given}
                history.call(string(item, "call_id", origin), _called(item, origin), arguments)
            case "function_call_output" | "custom_tool_call_output":
                history.result(string(item, "call_id", origin), text_of(item.get("output"), origin))
            case "additional_tools":
                tools.add(item.get("tools"))
            case "item_reference":
                raise ValueError(f'{origin} is an "item_reference", but {STATELESS}')
            case _:
                raise ValueError(f'{origin} has the type "{kind}", which is not supported')
    return history.messages()


def _function(tool: Json) -> Json:
    description = string({"description": ""} | tool, "description", "each tool")
    if tool["type"] == "function":
        given = {
            "description": description,
            "parameters": tool.get("parameters", {"type": "object", "properties": {}}),
        }
        return given | ({"strict": True} if flag(tool, "strict") else {})
    match tool.get("format"):
        case {"type": "grammar", "definition": str(grammar)}:
            description += f'\nIts "{CUSTOM_KEY}" must follow this grammar:\n{grammar}'
    return {"description": description, "parameters": _CUSTOM_SCHEMA}


def _named(tool: Json) -> Json:
    return {"type": "function", "function": {"name": _called(tool, '"tool_choice"')}}


def _called(item: Json, origin: str) -> str:
    return _full_name(string(item, "name", origin), item.get("namespace"))


def _full_name(name: str, namespace: Any) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name
