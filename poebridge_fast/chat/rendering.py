"""A chat as the text of the target's template. Nothing that the template would leave out goes unnoticed.

A message, tools or documents that it leaves out are an error. Any other field or argument brings a warning.
"""

import contextlib
import itertools
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from . import chats
from .chats import Chat, Message
from .dialect import Dialect
from .form import Form

# A template may serve these without naming them.
_PLAIN_FIELDS = ("role", "content", "weight", "tool_call_id", "tool_calls")
_NEEDED = ("tools", "documents")  # without these, the target would answer another question
# The variables that turn thinking on, each with a pattern that shows a template to read it.
_SWITCHES = {"enable_thinking": "enable_thinking", "thinking": r"elif thinking -?%}"}  # Granite 3.2 and 3.3
_MARK = "mark {} to look for"
_MOST_BETWEEN = 4096  # characters from one message to the next, in which it is looked for
_BOUNDARY = "qzboundaryzq"  # no template escapes it, and no text is likely to hold it


class Rendered(NamedTuple):
    text: str
    form: Form
    boundaries: tuple[int, ...] = ()  # as an `Encoded`'s, but in characters


class Renderer:
    def __init__(self, tokenizer: Any, thinks: bool, is_live: bool = False) -> None:
        """Unless it `thinks`, `enable_thinking` is off by default. For `is_live`, see `Encoder.live`."""
        self._tokenizer, self._dialect = tokenizer, Dialect(tokenizer)
        self.thinks, self._is_live = thinks, is_live
        self._losses: dict[str, str] = {}  # what the template has no use for, and the first prompt with it

    def __call__(self, chat: Chat, continues: bool) -> Rendered:
        """A record that puts no rule on its reply gets the template's own prompt and the model's text.

        If the template cannot take its tools or calls, it is rendered as on the server. Calls in a format
        that we chose for the model are then read as on the server too.
        """
        arguments = chat.template_arguments
        template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
        if chat.thinking_budget == 0 and _switch(template):
            arguments = {"enable_thinking": False} | arguments
        messages = chats.for_template(chat.messages, chat.system_prompt, template)
        if is_raw := not (self._is_live or _has_rules(chat)):
            try:
                return Rendered(self._text(messages, arguments, continues, chat.origin), Form())
            except ValueError:
                if not (arguments.get("tools") or any(message.get("tool_calls") for message in messages)):
                    raise
        form = _tool_form(chat)
        others = {name: value for name, value in arguments.items() if name != "tools"}
        offered = arguments["tools"] if form.functions else []
        for rewritten, tools, calls in self._dialect.rewrites(messages, offered):
            given = others | ({"tools": tools} if tools else {})
            try:
                text = self._text(rewritten, given, continues, chat.origin)
            except ValueError as error:
                refusal = str(error)
                continue
            if is_raw and tools == offered:
                return Rendered(text, Form())
            thought, in_thought = (None, False) if continues else self._dialect.thought(template, text)
            form = replace(
                form, thought=thought, in_thought=in_thought, calls=calls if form.functions else None
            )
            is_shared = self._is_live and not continues
            return Rendered(text, form, self._boundaries(rewritten, given, text) if is_shared else ())
        raise ValueError(refusal)

    def warn_of_losses(self) -> None:
        for loss, origin in self._losses.items():
            warnings.warn(f"the target's chat template {loss} (first in {origin})", stacklevel=1)

    def _text(self, messages: list[Message], arguments: dict[str, Any], continues: bool, origin: str) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
            arguments = self._with_thinking(arguments, template)
            ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
            render = partial(
                self._tokenizer.apply_chat_template, chat_template=template, tokenize=False, **ending
            )
            text = render(messages, **arguments)
            lost = _lost(messages, text, partial(render, **arguments))
            lost = lost or _ignored(messages, arguments, text, render)
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"{origin} does not suit the target's chat template: {error}") from error
        fields = [name for m in messages for name, value in m.items() if value and name not in _PLAIN_FIELDS]
        named = {*re.findall(r"\w+", template), *_NEEDED}
        unused = [name for name in dict.fromkeys((*arguments, *fields)) if name not in named]
        if "reasoning_effort" in unused:
            lost.append('"reasoning_effort"')
        if lost:
            raise ValueError(f"{origin} has {lost[0]}, which the target's chat template would leave out")
        for name in () if self._is_live else unused:
            self._losses.setdefault(f'has no use for "{name}"', origin)
        return text

    def _boundaries(self, messages: list[Message], arguments: dict[str, Any], text: str) -> tuple[int, ...]:
        """It renders the chat again with marks in those places. There are none if that changes all else."""
        roles, marked = [each["role"] for each in messages], [each.copy() for each in messages]
        if "user" not in roles:
            return ()
        first, last = roles.index("user"), len(roles) - 1 - roles[::-1].index("user")
        for message, is_start in ((marked[first], True), (marked[last], False), (marked[-1], False)):
            content = message["content"]
            place = len(content) - len(content.lstrip()) if is_start else len(content.rstrip())
            message["content"] = content[:place] + _BOUNDARY + content[place:]
        template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
        given = self._with_thinking(arguments, template) | {"tokenize": False, "add_generation_prompt": True}
        with contextlib.suppress(Exception):  # a template raises what it likes
            pieces = self._tokenizer.apply_chat_template(marked, **given).split(_BOUNDARY)
            if len(pieces) == 4 and "".join(pieces) == text:
                return tuple(itertools.accumulate(map(len, pieces[:-1])))
        return ()

    def _with_thinking(self, arguments: dict[str, Any], template: str) -> dict[str, Any]:
        """A `reasoning_effort` turns thinking on or off, unless the template reads it."""
        if (switch := _switch(template)) == "thinking" and "enable_thinking" in arguments:
            arguments = dict(arguments)
            arguments.setdefault(switch, arguments.pop("enable_thinking"))
        if "reasoning_effort" in arguments and "reasoning_effort" not in template:
            thinks = arguments["reasoning_effort"] not in ("none", "minimal")
            if switch or thinks == (self._dialect.thought(template, "")[0] is not None):
                arguments = {switch or "enable_thinking": thinks} | arguments
                del arguments["reasoning_effort"]
        return {switch: False} | arguments if switch and not self.thinks else arguments


def _switch(template: str) -> str | None:
    return next((name for name, sign in _SWITCHES.items() if re.search(sign, template)), None)


def _has_rules(chat: Chat) -> bool:
    """Whether it asks anything of its reply's form. Tools that are not in OpenAI's layout ask nothing."""
    if chat.response_format is not None or chat.tool_choice != "auto" or chat.thinking_budget is not None:
        return True
    with contextlib.suppress(ValueError):
        functions = chats.functions(chat.template_arguments.get("tools") or []).values()
        return any(each.get("strict") or not chat.parallel_tool_calls for each in functions)
    return False


def _tool_form(chat: Chat) -> Form:
    """With no format of calls yet."""
    choice = chat.tool_choice
    try:
        functions = chats.functions(chat.template_arguments.get("tools") or [])
    except ValueError as error:
        raise ValueError(f"{chat.origin}: {error}") from error
    names, mode = _allowed(choice, list(functions))
    if not functions.keys() >= set(names) or (mode == "required" and not names):
        raise ValueError(f'{chat.origin}: "tool_choice" needs a function that is not among its "tools"')
    if not names:
        return Form()
    is_named = isinstance(choice, dict) and choice["type"] == "function"
    return Form(
        functions={name: each for name, each in functions.items() if name in names},
        one_call=is_named or not chat.parallel_tool_calls,
        must_call=mode == "required",
        may_be_json=mode == "auto" and chat.response_format is not None,
        bans_some=len(set(names)) < len(functions),
    )


def _allowed(choice: Any, listed: list[str]) -> tuple[list[str], str]:
    """The functions that a `tool_choice` allows, and its mode. The prompt lists the others all the same."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}:
            return [each["function"]["name"] for each in tools], mode
        case {"function": {"name": name}}:
            return [name], "required"
    return [] if choice == "none" else listed, choice


def _ignored(
    messages: list[Message], arguments: dict[str, Any], text: str, render: Callable[..., str]
) -> list[str]:
    """What the text is the same without. A template may name an argument, and still make no use of it."""
    trials = {name: (messages, arguments | {name: None}) for name in _NEEDED if arguments.get(name)}
    if any(message.get("tool_calls") for message in messages):
        without_calls = [{key: x for key, x in m.items() if key != "tool_calls"} for m in messages]
        trials["tool_calls"] = without_calls, arguments
    found = []
    for name, (fewer_messages, fewer_arguments) in trials.items():
        with contextlib.suppress(Exception):  # a template that cannot do without it has a use for it
            found += [f'"{name}"'] if render(fewer_messages, **fewer_arguments) == text else []
    return found


def _lost(messages: list[Message], text: str, render: Callable[[list[Message]], str]) -> list[str]:
    """A template passes over what it does not know, in silence. It may also rewrite what it does know.

    Each message is looked for just after the one before, so a long chat takes one pass. Those that are not
    there are rendered again as marks.
    """
    marks, place = {}, 0
    for i, message in enumerate(messages):
        content = message["content"].strip()
        if (found := text.find(content, place, place + len(content) + _MOST_BETWEEN)) < 0:
            marks[i] = _MARK.format(i)
        else:
            place = found + len(content)
    if not marks:
        return []
    marked = render([m | {"content": marks.get(i, m["content"])} for i, m in enumerate(messages)])
    seen = set(re.findall(_MARK.format(r"\d+"), marked))
    return [f'a "{messages[i]["role"]}" message' for i, mark in marks.items() if mark not in seen]
